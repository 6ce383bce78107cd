"""DeepSpeed's native extensions. Nothing here is compiled on first use."""

from offload_core.deepspeed.ops import adam, op_builder

__all__ = ["adam", "op_builder"]
