"""DeepSpeed's interface over an `Engine`: `import offload_core.deepspeed as deepspeed`.

See docs/from-deepspeed.md.
"""

from offload_core.deepspeed import accelerator, comm, ops, runtime, utils, zero
from offload_core.deepspeed._auto import resolve_auto
from offload_core.deepspeed._engine import DeepSpeedEngine
from offload_core.deepspeed._initialize import add_config_arguments, initialize
from offload_core.deepspeed.accelerator import get_accelerator
from offload_core.deepspeed.comm import init_distributed

__all__ = [
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "resolve_auto",
    "runtime",
    "utils",
    "zero",
]
