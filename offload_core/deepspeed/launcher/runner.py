"""What `accelerate launch` imports for a DeepSpeed setup, before it turns to torchrun."""

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"
