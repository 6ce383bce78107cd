"""DeepSpeed's native extensions. Nothing here is compiled on first use."""

from offload_core.deepspeed.ops import adam, aio, op_builder

__all__ = ["adam", "aio", "op_builder"]
