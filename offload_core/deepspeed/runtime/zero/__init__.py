"""Names that scripts import from DeepSpeed's `runtime.zero`."""

from offload_core.deepspeed.runtime.zero import offload_config, partition_parameters
from offload_core.deepspeed.zero import GatheredParameters, Init, ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "offload_config", "partition_parameters"]
