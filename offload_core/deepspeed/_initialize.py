"""The entry points of a DeepSpeed script."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from offload_core._errors import ConfigError, UnsupportedError
from offload_core.deepspeed._config import Config, ConfigSource
from offload_core.deepspeed.accelerator import get_accelerator
from offload_core.deepspeed.comm import init_distributed
from offload_core.deepspeed.runtime.engine import DeepSpeedEngine


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: None = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, DataLoader[Any] | None, Any]:
    """Cast and page `model` in place, and return the engine, the optimizer, the data loader and the scheduler.

    The config comes from `config` or from `args.deepspeed_config`. An optimizer or a scheduler that is
    passed, or a function that makes one, beats the config's.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"initialize() needs model=, a torch.nn.Module, and got {type(model).__name__}.")
    if mpu is not None or mesh_param is not None:
        raise UnsupportedError("Only data parallelism is built. Leave out mpu and mesh_param.")
    _refuse_deepspeeds_own(model, optimizer)
    from_args = [getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")]
    sources = [source for source in (config, config_params, *from_args) if source is not None]
    if not sources or any(source != sources[0] for source in sources):
        raise ConfigError(
            f"initialize() needs one DeepSpeed config, and got {len(sources)}. Pass config= or --deepspeed_config."
        )
    checked = Config(sources[0])
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    if hasattr(args, "device_rank"):  # as in DeepSpeed, it beats LOCAL_RANK
        get_accelerator().set_device(args.device_rank)
    engine = DeepSpeedEngine(checked, model, optimizer, model_parameters, lr_scheduler)
    engine.collate_fn = collate_fn
    if hasattr(args, "local_rank"):  # torchrun does not pass it
        args.local_rank = engine.local_rank
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--deepspeed` and `--deepspeed_config`, and their old names."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="A switch for the script's own use.")
    group.add_argument("--deepspeed_config", help="The path of the config file.")
    group.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser


def _refuse_deepspeeds_own(model: nn.Module, optimizer: object) -> None:
    """Where DeepSpeed is installed too, an import that was not changed still works."""
    if any(hasattr(weight, "ds_tensor") for weight in model.parameters()):
        raise ConfigError(
            "DeepSpeed itself has partitioned this model, which leaves its weights empty. Start the program with "
            "`offload run`, under which transformers' HfDeepSpeedConfig loads into pages."
        )
    if type(optimizer).__module__.startswith("deepspeed."):
        raise ConfigError(
            f"This {type(optimizer).__name__} is DeepSpeed's own, whose kernels cannot update paged weights. Use "
            "one from offload_core.deepspeed.ops.adam or torch.optim."
        )
