"""Names that scripts import from DeepSpeed's `runtime.zero`."""

from offload_core.deepspeed.runtime.zero import offload_config

__all__ = ["offload_config"]
