"""Turns a config's buffer keys into an `Engine`, and puts a model on it."""

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from accelerators import Accelerator, AcceleratorError, CpuAccelerator, get_accelerator
from offload_core._engine import Engine
from offload_core._folders import swap_folders
from offload_core._integrations.deepspeed import runs
from offload_core._ranks.process_group import local_ranks, select_local_device
from offload_core._sizes import MIB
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """What a config asks of an engine. A budget of None means all that can be spared."""

    uses_nvme: bool
    folders: tuple[str, ...]
    host_bytes: int | None
    device_bytes: int | None
    min_paged_bytes: int
    partition_weights: bool
    io: tuple[tuple[str, int], ...]
    spans_ranks: bool

    @classmethod
    def of(cls, config: Config) -> "Placement":
        itemsize = (config.known_half_dtype or torch.float32).itemsize
        buffer_bytes = {
            OFFLOAD_PARAM: itemsize
            * (
                config[f"{OFFLOAD_PARAM}.buffer_count"] * config[f"{OFFLOAD_PARAM}.buffer_size"]
                + config[f"{OFFLOAD_PARAM}.max_in_cpu"]
            ),
            OFFLOAD_OPTIMIZER: torch.float32.itemsize
            * config[f"{OFFLOAD_OPTIMIZER}.buffer_count"]
            * config[f"{ZERO}.sub_group_size"],
        }
        on_nvme = [section for section in buffer_bytes if config[f"{section}.device"] == "nvme"]
        if on_nvme == [OFFLOAD_OPTIMIZER]:
            buffer_bytes[OFFLOAD_OPTIMIZER] = max(buffer_bytes[OFFLOAD_OPTIMIZER], _MIN_BESIDE_WEIGHTS_BYTES)
        live = config[f"{ZERO}.max_live_parameters"] + config[f"{ZERO}.prefetch_bucket_size"]
        return cls(
            uses_nvme=bool(on_nvme),
            folders=tuple(sorted({config[f"{section}.nvme_path"] for section in on_nvme} - {None})),
            host_bytes=sum(buffer_bytes[section] for section in on_nvme) if on_nvme else None,
            device_bytes=None if config[f"{OFFLOAD_PARAM}.device"] == "none" else live * itemsize,
            min_paged_bytes=config[f"{ZERO}.param_persistence_threshold"] * itemsize,
            partition_weights=config[f"{ZERO}.stage"] == 3,
            io=tuple(sorted(config.arguments("aio").items())),
            spans_ranks=comm.get_world_size() > 1,
        )

    def options(self) -> dict[str, Any]:
        return {
            "nvme_path": list(self.folders) or None,
            "host_memory": _affordable(self.host_bytes, CpuAccelerator(), local_ranks()),
            "device_memory": _affordable(self.device_bytes, get_accelerator(), 1),
            "min_paged_bytes": self.min_paged_bytes,
            "io": dict(self.io),
            "partition_weights": self.partition_weights,
        }

    def new_engine(self) -> Engine:
        return Engine(**self.options(), accelerator=get_accelerator(), distributed=self.spans_ranks)


def run_options(source: Config | ConfigSource) -> dict[str, Any]:
    """What a config asks of the engines of `offload run`."""
    config = source if isinstance(source, Config) else Config(source)
    select_local_device(get_accelerator())  # whose memory is about to be asked for
    options = Placement.of(config).options()
    if not isinstance(config.given.get(f"{ZERO}.param_persistence_threshold"), int):
        del options["min_paged_bytes"]  # the Trainer fills "auto" only once the model is loaded
    options["nvme_path"] = options["nvme_path"] and list(map(str, swap_folders(options["nvme_path"])))
    return {name: value for name, value in options.items() if value is not None}


def engine_of_run(config: Config | None) -> Engine:
    run = runs[-1]
    run.config = run.config or config
    engine: Engine = run.get_engine(for_now=True) if run.config is None else run.get_engine()
    folders = config and "nvme_path" not in run.given and run_options(config).get("nvme_path")
    if folders and not set(folders) <= set((run.options or {}).get("nvme_path", ())):
        logger.warning(
            "This config's nvme_path is not used, because the program's first config has placed the engine. "
            "To choose the folder, pass --nvme-path to offload run."
        )
    return engine


# Which engine pages the modules that were built in `zero.Init` or given to `initialize`.
_homes: weakref.WeakKeyDictionary[nn.Module, tuple[Placement, Engine]] = weakref.WeakKeyDictionary()


def note_home(module: nn.Module, placement: Placement, engine: Engine) -> None:
    _homes[module] = placement, engine


def place(model: nn.Module, config: Config) -> Engine:
    """Cast and page the model as the config says, whatever pages it now."""
    engine = engine_of_run(config) if runs else None
    if engine and comm.get_world_size() == 1 and any(isinstance(w, PagedTensor) for w in model.parameters()):
        engine.offload(model)  # it may have been loaded before the config was known, and casts need room
    cast(list(model.parameters()), config.half_dtype)
    buffer_dtype = config.dtype("data_types.buffer_dtype")
    cast(
        list(model.buffers() if buffer_dtype else _running_statistics(model)),
        buffer_dtype or config.half_dtype,
    )
    if engine is None:
        engine = _move_to_own_engine(model, Placement.of(config))
    else:
        runs[-1].on_offload(engine.offload(model), engine)
    if config[f"{ZERO}.stage"] == 3:
        mark(model.parameters())
    return engine


def _move_to_own_engine(model: nn.Module, placement: Placement) -> Engine:
    homes = [_homes[module] for module in model.modules() if module in _homes]
    # Weights that the ranks already share cannot move to another engine.
    request, engine = next(
        (home for home in homes if home[0] == placement or home[0].spans_ranks), (placement, None)
    )
    if request != placement:
        logger.warning(
            "The ranks already share this model, so it keeps the stage, offload and buffer settings of its first "
            "config. Give zero.Init and initialize the same one."
        )
    paged = [weight for weight in model.parameters() if isinstance(weight, PagedTensor)]
    if engine is None or any(pager_of(weight) is not engine._pager for weight in paged):
        # What is paged cannot become plain again, so the new engine must take the smallest too.
        least_bytes = min([placement.min_paged_bytes, *(weight.nbytes for weight in paged)])
        engine = dataclasses.replace(placement, min_paged_bytes=least_bytes).new_engine()
        for weight in paged:
            holder = nn.ParameterList([nn.Parameter(contiguous_copy(weight), requires_grad=False)])
            weight.data = engine.offload(holder)[0].data
    engine.offload(model)
    for module in model.modules():
        note_home(module, request, engine)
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


def _affordable(wanted_bytes: int | None, place: Accelerator, sharers: int) -> int | None:
    """DeepSpeed's default buffers are larger than many machines. Activations get the other half."""
    if wanted_bytes is None:
        return None
    with contextlib.suppress(AcceleratorError):  # a backend need not know its memory
        wanted_bytes = min(wanted_bytes, place.memory_info().free_bytes // (2 * sharers))
    return max(wanted_bytes, _MIN_BUDGET_BYTES)
