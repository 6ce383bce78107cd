"""Names that scripts import from DeepSpeed's `checkpoint`."""

from offload_core.deepspeed.checkpoint import utils

__all__ = ["utils"]
