"""Puts each of a program's models on an engine for the device where the program wants it.

An engine works alone, and joins no collective, until the program itself says that the ranks train a model together.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from accelerators import get_accelerator
from offload_core import _torch_private
from offload_core._construction import is_building
from offload_core._engine import Engine
from offload_core._errors import UnsupportedError
from offload_core._folders import swap_folders
from offload_core._integrations import ddp
from offload_core._integrations._loads import PlacedElsewhere, Request, requesting
from offload_core._integrations._patching import Function
from offload_core._loading import QuantizedError, has_native_kernels
from offload_core._ranks.param import is_data_parallel
from offload_core._ranks.process_group import has_other_ranks, rank_and_size, select_device
from offload_core._run.deepspeed import zero3_config
from offload_core._run.report import Report
from offload_core._settings import MIN_PAGED_BYTES
from offload_core._sizes import format_size
from offload_core._tensor.convert import provisional
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import PagedTensor, handle_of, pager_of
from offload_core._tensor.weights import is_pageable, is_wrapper, with_parts

_ANY_DEVICE = ("auto", "balanced", "balanced_low_0", "sequential")
# With these the library stores or splits the weights in a way of its own.
_OWN_PLACEMENTS = ("device_mesh", "distributed_config", "gguf_file", "parallel_config", "tp_plan", "tp_size")

_is_paused = ContextVar("is_paused", default=False)


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


class Placement:
    """A method that stands in for a library's function is given that, and then its arguments."""

    def __init__(self, report: Report, config_options: Callable[[], dict[str, Any]]) -> None:
        self._report, self.given, self._config_options = report, report.job.options, config_options
        self._lock = threading.RLock()
        # By device, whether the ranks share it, and options, which a DeepSpeed config may change.
        self._engines: dict[tuple[torch.device, bool, str], Engine] = {}
        self._counted = WeakIdKeyDictionary()
        register_optimizer_step_post_hook(lambda *_: report.tell())

    def load(self, from_pretrained: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = _device_of_map(kwargs.get("device_map")) if self._is_active() else None
        if device is not None and self._serves(device) and not any(map(kwargs.get, _OWN_PLACEMENTS)):
            # transformers' own rule.
            is_zero3 = hasattr(args[0], "config_class") and zero3_config() is not None
            engine = self.shared_engine() if is_zero3 else self._engine(device)
            is_unplaced = kwargs.get("device_map") is None and not is_zero3
            request = Request(engine._pager, True, get_accelerator().device, is_unplaced)
            try:
                with contextlib.suppress(QuantizedError), _paused():
                    with engine.init(), requesting(request):
                        loaded = from_pretrained(*args, **{**kwargs, "device_map": None})
                    self.count(loaded[0] if isinstance(loaded, tuple) else loaded)
                    return loaded
            except PlacedElsewhere as choice:
                return self.load(from_pretrained, args, {**kwargs, "device_map": choice.args[0]})
        with _paused():
            return from_pretrained(*args, **kwargs)

    def move(self, name: str, to: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """For `to`, and for the shorthands that are named after a type of device."""
        if (device := _target_of(name, args, kwargs)) is not None and self._can_page(module):
            is_for_compute = device.type == get_accelerator().device.type
            if is_for_compute and self._serves(device):
                self._offload(module, self._engine(device))
        return to(module, *args, **kwargs)

    def adapt(
        self, inject: Function, tuner: nn.Module, model: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """PEFT moves each new layer to the device, and calls the model's `forward` past its hooks."""
        with _paused():
            result = inject(tuner, model, *args, **kwargs)
        if (engine := self._home_of(tuner)) is not None and self._can_page(tuner):
            self._offload(tuner, engine)
        return result

    def replicate(
        self, init: Function, wrapper: nn.Module, /, module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        home = self._home_of(module) if has_other_ranks() and self._can_page(module) else None
        if home is None or not _can_share(
            module, inspect.signature(init).bind(wrapper, module, *args, **kwargs)
        ):
            init(wrapper, module, *args, **kwargs)
            return
        self._offload(module, self._engine(home.device, is_shared=True))
        # The new engine may have hooked this very function.
        DistributedDataParallel.__init__(wrapper, module, *args, **kwargs)  # type: ignore[arg-type]

    def shared_engine(self, *, for_now: bool = False) -> Engine:
        return self._engine(get_accelerator().device, is_shared=has_other_ranks() and not for_now)

    def options(self) -> dict[str, Any]:
        """The arguments of the engines: those of the command line, and for the rest what a config asks for."""
        return self._config_options() | self.given

    def _is_active(self) -> bool:
        """Inside `engine.init()` the program's own engine decides. A DataLoader's worker has no budget."""
        return not (_is_paused.get() or is_building() or torch.utils.data.get_worker_info())

    def _can_page(self, module: nn.Module) -> bool:
        weights = _weights_of(module)
        return (
            self._is_active()
            and all(
                pager_of(weight) in provisional if isinstance(weight, PagedTensor) else is_pageable(weight)
                for weight in weights
            )
            and any(weight.nbytes >= MIN_PAGED_BYTES for weight in weights)
            and not any(map(is_data_parallel, weights))
            and not any(map(_needs_plain_weights, module.modules()))
        )

    def _serves(self, device: torch.device) -> bool:
        """A process pages for the host and for one device."""
        own = next((place for place, *_ in list(self._engines) if place != CPU), None)
        if device.type == "cpu" or own is None:
            return device.type in ("cpu", get_accelerator().device.type)
        return _with_index(device) == own

    def _home_of(self, module: nn.Module) -> Engine | None:
        pagers = {pager_of(weight) for weight in _weights_of(module) if isinstance(weight, PagedTensor)}
        return next((engine for engine in list(self._engines.values()) if engine._pager in pagers), None)

    def _engine(self, device: torch.device, *, is_shared: bool = False) -> Engine:
        device, accelerator = _with_index(device), get_accelerator()
        with self._lock:
            if device != CPU:
                select_device(accelerator, device.index)
            options = self.options()
            if (key := (device, is_shared, repr(options))) not in self._engines:
                backend = accelerator if device.type == accelerator.device.type else "cpu"
                self._engines[key] = Engine(**options, accelerator=backend, distributed=is_shared)
                if not is_shared:
                    provisional.add(self._engines[key]._pager)
            return self._engines[key]

    def _offload(self, module: nn.Module, engine: Engine) -> None:
        with _paused():
            engine.offload(module)
        self.count(module)

    def count(self, module: nn.Module) -> None:
        report, weights = self._report, [w for w in _weights_of(module) if isinstance(w, PagedTensor)]
        if not weights:
            return
        weights = list({handle_of(weight): weight for weight in reversed(weights)}.values())
        new = [weight for weight in weights if weight not in self._counted]
        self._counted.update(dict.fromkeys(new))
        report.nbytes += sum(weight.nbytes for weight in new)
        if len(new) == len(weights):
            report.models[type(module).__name__] += 1
        options = self.options()
        budget = format_size(options["host_memory"]) + " of " if "host_memory" in options else ""
        folders = ", ".join(map(str, swap_folders(options.get("nvme_path"))))
        devices = "".join({f"{device}, " for device, *_ in list(self._engines) if device != CPU})
        report.place = f"between {devices}{budget}RAM and {folders}"
        if has_other_ranks():
            rank, size = rank_and_size()
            report.place += f", on rank {rank} of {size}"
            report.is_due &= rank == 0


def _weights_of(module: nn.Module) -> list[torch.Tensor]:
    return [weight for _, weight in with_parts(module.named_parameters()) if not is_wrapper(weight)]


def _can_share(module: nn.Module, call: inspect.BoundArguments) -> bool:
    """If not, DistributedDataParallel averages the gradients itself, in plain memory."""
    try:
        ddp._check(module, call.arguments)
    except UnsupportedError:
        return False
    return True


def _target_of(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
    if method == "to":
        return _torch_private.device_in(*args, **kwargs)
    place: Any = next(iter([*args, *kwargs.values()]), None)
    return torch.device(place) if isinstance(place, str | torch.device) else torch.device(method, place)


def _with_index(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return CPU
    return get_accelerator().device if device.index is None else device


def _device_of_map(device_map: Any) -> torch.device | None:
    """The one device that a `device_map` asks for, if it does not spread the model itself."""
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) != 1:
        return None
    (place,), device = places, get_accelerator().device
    if place is None:
        return torch.get_default_device()
    if place in _ANY_DEVICE:
        return device
    try:
        return torch.device(device.type, place) if isinstance(place, int) else torch.device(place)
    except (RuntimeError, TypeError):  # such as "disk", or a mistake for the library to name
        return None


def _needs_plain_weights(module: nn.Module) -> bool:
    """TorchScript, some quantized formats, accelerate's own offloading, and memory that other processes see."""
    return (
        isinstance(module, torch.jit.ScriptModule)
        or has_native_kernels(module)
        or "_hf_hook" in vars(module)
        or any(weight.is_cpu and weight.is_shared() for weight in module.parameters(recurse=False))
    )
