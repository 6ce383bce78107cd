"""The work of `offload finetune`."""
