"""DeepSpeed's interface over an `Engine`: what `import deepspeed` gives under `offload run`.

See docs/from-deepspeed.md.
"""

from offload_core._integrations import real_deepspeed as _real_deepspeed
from offload_core._run.deepspeed import VERSION as _VERSION
from offload_core.deepspeed import accelerator, checkpoint, comm, ops, runtime, utils, zero
from offload_core.deepspeed._auto import resolve_auto
from offload_core.deepspeed._initialize import add_config_arguments, initialize
from offload_core.deepspeed.accelerator import get_accelerator
from offload_core.deepspeed.comm import init_distributed
from offload_core.deepspeed.runtime.engine import DeepSpeedEngine
from offload_core.deepspeed.utils import logger

__version__ = _VERSION
for _patch in _real_deepspeed.patches:  # for as long as the process lives
    _patch.__enter__()

__all__ = [
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "logger",
    "ops",
    "resolve_auto",
    "runtime",
    "utils",
    "zero",
]
