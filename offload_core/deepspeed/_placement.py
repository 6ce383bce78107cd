"""Turns a config's buffer keys into an `Engine`, and puts a model on it."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from accelerators import Accelerator, AcceleratorError, CpuAccelerator, get_accelerator
from offload_core._engine import Engine
from offload_core._errors import ConfigError
from offload_core._folders import swap_folders
from offload_core._ranks.launcher import local_ranks
from offload_core._ranks.param import is_data_parallel
from offload_core._ranks.process_group import select_local_device
from offload_core._run import current
from offload_core._run.deepspeed import configs
from offload_core._sizes import MIB
from offload_core._tensor.convert import provisional
from offload_core._tensor.paged import PagedTensor, pager_of
from offload_core.deepspeed import comm
from offload_core.deepspeed._attributes import mark
from offload_core.deepspeed._config import Config, ConfigSource
from offload_core.deepspeed._keys import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, ZERO

logger = logging.getLogger(__name__)

_MIN_BUDGET_BYTES = MIB
# With only the optimizer on NVMe, DeepSpeed keeps the whole model in memory beside its buffers.
_MIN_BESIDE_WEIGHTS_BYTES = 256 * MIB
_CAST_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Options = dict[str, Any]  # arguments of `Engine`

#: For each module that was built in `zero.Init` or given to `initialize`: what was asked for, and its engine.
homes: weakref.WeakKeyDictionary[nn.Module, tuple[Options, Engine]] = weakref.WeakKeyDictionary()


def engine_options(config: Config) -> Options:
    """What a config asks for, whether or not the machine has it. Only NVMe limits the host's memory."""
    itemsize = (config.known_half_dtype or torch.float32).itemsize
    weights = config[f"{OFFLOAD_PARAM}.buffer_count"] * config[f"{OFFLOAD_PARAM}.buffer_size"]
    states = config[f"{OFFLOAD_OPTIMIZER}.buffer_count"] * config[f"{ZERO}.sub_group_size"]
    buffer_bytes = {
        OFFLOAD_PARAM: (weights + config[f"{OFFLOAD_PARAM}.max_in_cpu"]) * itemsize,
        OFFLOAD_OPTIMIZER: states * torch.float32.itemsize,
    }
    on_nvme = [section for section in buffer_bytes if config[f"{section}.device"] == "nvme"]
    if on_nvme == [OFFLOAD_OPTIMIZER]:
        buffer_bytes[OFFLOAD_OPTIMIZER] = max(buffer_bytes[OFFLOAD_OPTIMIZER], _MIN_BESIDE_WEIGHTS_BYTES)
    live = config[f"{ZERO}.max_live_parameters"] + config[f"{ZERO}.prefetch_bucket_size"]
    return {
        "nvme_path": sorted({config[f"{section}.nvme_path"] for section in on_nvme} - {None}) or None,
        "host_memory": sum(buffer_bytes[section] for section in on_nvme) if on_nvme else None,
        "device_memory": None if config[f"{OFFLOAD_PARAM}.device"] == "none" else live * itemsize,
        "min_paged_bytes": config[f"{ZERO}.param_persistence_threshold"] * itemsize,
        "partition_weights": config[f"{ZERO}.stage"] == 3,
        "io": config.arguments("aio"),
        "distributed": comm.get_world_size() > 1,
    }


def new_engine(options: Options) -> Engine:
    return Engine(**options | _budgets(options), accelerator=get_accelerator())


def run_options(source: Config | ConfigSource) -> Options:
    """What a config asks of the engines of `offload run`."""
    config = source if isinstance(source, Config) else Config(source)
    select_local_device(get_accelerator())  # whose memory is about to be asked for
    options = engine_options(config)
    options |= _budgets(options)
    del options["distributed"]
    if not isinstance(config.given.get(f"{ZERO}.param_persistence_threshold"), int):
        del options["min_paged_bytes"]  # the Trainer fills "auto" only once the model is loaded
    options["nvme_path"] = options["nvme_path"] and list(map(str, swap_folders(options["nvme_path"])))
    return {name: value for name, value in options.items() if value is not None}


def engine_of_run(config: Config | None) -> Engine | None:
    """None without `offload run`."""
    if current.run is None:
        return None
    if config and not configs:
        configs.append(config)
    run = current.run.placement()
    engine = run.shared_engine(for_now=not configs)
    folders = config and "nvme_path" not in run.given and run_options(config).get("nvme_path")
    if folders and not set(folders) <= set(run.options().get("nvme_path", ())):
        logger.warning(
            "This config's nvme_path is not used, because the program's first config has placed the engine. "
            "To choose the folder, pass --nvme-path to offload run."
        )
    return engine


def place(model: nn.Module, config: Config) -> Engine:
    """Cast and page the model as the config says, whatever pages it now."""
    engine = engine_of_run(config)
    if engine and comm.get_world_size() == 1 and any(isinstance(w, PagedTensor) for w in model.parameters()):
        engine.offload(model)  # it may have been loaded before the config was known, and casts need room
    cast(list(model.parameters()), config.half_dtype)
    buffer_dtype = config.dtype("data_types.buffer_dtype")
    buffers = model.buffers() if buffer_dtype else _running_statistics(model)
    cast(list(buffers), buffer_dtype or config.half_dtype)
    if engine is None or current.run is None:
        engine = _move_to_own_engine(model, engine_options(config))
    else:
        current.run.placement().count(engine.offload(model))
    if config[f"{ZERO}.stage"] == 3:
        mark(model.parameters())
    return engine


def _move_to_own_engine(model: nn.Module, options: Options) -> Engine:
    # Weights that the ranks already share cannot move to another engine.
    known = {module: homes[module] for module in model.modules() if module in homes}
    shared = (part for part in known if any(map(is_data_parallel, part.parameters(recurse=False))))
    if len({known[part][1] for part in shared}) > 1:
        raise ConfigError(
            "On several ranks, the parts of a model must come from one zero.Init. Build them in one `with` block, "
            "or keep the object and enter it again."
        )
    home = next((each for each in known.values() if each[0] == options or each[0]["distributed"]), None)
    earlier, engine = home = home or (options, new_engine(options))
    if earlier != options:
        logger.warning(
            "The ranks already share this model, so it keeps the stage, offload and buffer settings of its first "
            "config. Give zero.Init and initialize the same one."
        )
    movable = [w for w in model.parameters() if isinstance(w, PagedTensor) and not is_data_parallel(w)]
    sources = set(map(pager_of, movable)) - {engine._pager, *provisional}
    provisional.update(sources)
    try:
        homes.update(dict.fromkeys(engine.offload(model).modules(), home))
    finally:
        provisional.difference_update(sources)  # they keep their other models
    return engine


def cast(tensors: list[torch.Tensor], dtype: torch.dtype | None) -> None:
    for tensor in tensors:
        if dtype is not None and tensor.dtype != dtype and tensor.dtype in _CAST_DTYPES:
            tensor.grad = None
            tensor.data = tensor.data.to(dtype)


def contiguous_copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The whole value in ordinary memory, as collectives need it."""
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _running_statistics(model: nn.Module) -> Iterator[torch.Tensor]:
    """Batch norm refuses statistics whose dtype is not that of its weight."""
    for module in model.modules():
        if "weight" in dict(module.named_parameters(recurse=False)):
            buffers = module.named_buffers(recurse=False)
            yield from (buffer for name, buffer in buffers if name in ("running_mean", "running_var"))


def _budgets(options: Options) -> Options:
    return {
        "host_memory": _affordable(options["host_memory"], CpuAccelerator(), local_ranks()),
        "device_memory": _affordable(options["device_memory"], get_accelerator(), 1),
    }


def _affordable(wanted_bytes: int | None, place: Accelerator, sharers: int) -> int | None:
    """DeepSpeed's default buffers are larger than many machines. Activations get the other half."""
    if wanted_bytes is None:
        return None
    with contextlib.suppress(AcceleratorError):  # a backend need not know its memory
        wanted_bytes = min(wanted_bytes, place.memory_info().free_bytes // (2 * sharers))
    return max(wanted_bytes, _MIN_BUDGET_BYTES)
