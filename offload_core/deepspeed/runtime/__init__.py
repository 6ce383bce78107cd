"""Names that scripts import from DeepSpeed's `runtime`."""

from offload_core.deepspeed.runtime import lr_schedules, zero

__all__ = ["lr_schedules", "zero"]
