"""Makes `DistributedDataParallel` leave the gradients to the engine that already averages them."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from offload_core._errors import UnsupportedError
from offload_core._integrations._owners import owner_of
from offload_core._integrations._patching import Function, hooks_into
from offload_core._ranks.param import is_data_parallel, set_requires_gradient_sync
from offload_core._tensor.passes import untraced

_NEEDS_REDUCER = ("mixed_precision", "delay_all_reduce_named_params")


class WithoutReducer(DistributedDataParallel):
    """Has no buckets, which would hold every gradient whole. The options that tune them change nothing."""

    static_graph = find_unused_parameters = use_side_stream_for_tensor_copies = False
    require_backward_grad_sync = require_forward_param_sync = True
    __getstate__, __setstate__ = nn.Module.__getstate__, nn.Module.__setstate__

    def set_up(self, module: nn.Module, options: dict[str, Any]) -> None:
        nn.Module.__init__(self)
        self.module, self.dim = module, options.get("dim", 0)
        self.device = next(module.parameters()).device
        self.device_type = self.device.type
        self.output_device = self.device.index if options.get("device_ids") else None
        self.device_ids = None if self.output_device is None else [self.output_device]
        choices = options.get("forward_sync_buffers"), options.get("broadcast_buffers"), True
        self.broadcast_buffers = next(choice for choice in choices if choice is not None)
        self.parameters_to_ignore = _ignored(module)

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        return dist.group.WORLD

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._synchronize()
        if self.device_ids and (inputs or kwargs):
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])  # type: ignore[no-untyped-call]
        return self.module(*inputs, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        try:
            with super().no_sync():
                yield
        finally:  # the next pass may go round this wrapper
            set_requires_gradient_sync(self.module, self.require_backward_grad_sync)

    def join(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("join()", "Give all ranks the same number of batches.")

    join_hook = join

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("a communication hook", "Leave it out.")

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}  # Lightning asks for it

    @untraced
    def _synchronize(self) -> None:
        if self.broadcast_buffers and self.require_forward_param_sync:
            buffers = self.module.named_buffers()
            _broadcast([buffer.data for name, buffer in buffers if name not in self.parameters_to_ignore])
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled():
            set_requires_gradient_sync(self.module, self.require_backward_grad_sync)


def _broadcast(tensors: list[torch.Tensor]) -> None:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype, tensor.device].append(tensor)
    for group in groups.values():
        flat = torch.cat([tensor.flatten() for tensor in group])
        dist.broadcast(flat.view(torch.uint8), 0)
        for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _leave_gradients_to_the_engine(
    init: Function, self: Any, /, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    engine = owner_of(module)
    if engine is None or not any(map(is_data_parallel, module.parameters())):
        init(self, module, *args, **kwargs)
        return
    options = inspect.signature(init).bind(self, module, *args, **kwargs).arguments
    _check(module, options)
    if not all(map(is_data_parallel, module.parameters())):  # such as a value head, or LoRA's
        engine.offload(module)
    self.__class__ = _without_reducer(self.__class__)
    self.set_up(module, options)


@functools.cache
def _without_reducer(own_class: type) -> type:
    """A user's subclass keeps its methods, and its `super()` calls reach ours."""
    if issubclass(WithoutReducer, own_class):
        return WithoutReducer
    return type(own_class.__name__, (own_class, WithoutReducer), {})


def _check(module: nn.Module, options: dict[str, Any]) -> None:
    for name in _NEEDS_REDUCER:
        if options.get(name) is not None:
            _refuse(name, "Leave it out.")
    group, mesh = options.get("process_group"), options.get("device_mesh")
    if any(each is not None and each.size() != dist.get_world_size() for each in (group, mesh)):
        _refuse("a group of only some ranks", "Leave process_group and device_mesh out.")
    for name, weight in module.named_parameters():
        if name in _ignored(module) and (weight.requires_grad or not is_data_parallel(weight)):
            _refuse(f"an ignored parameter, {name!r}", "Keep that outside the wrapped module.")


def _ignored(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def _refuse(feature: str, advice: str) -> NoReturn:
    raise UnsupportedError(
        f"An engine averages this model's gradients over all ranks, so DistributedDataParallel cannot have "
        f"{feature}. {advice} Or make the engine with distributed=False, which partitions nothing."
    )


patch = hooks_into(
    "torch.nn.parallel.distributed", {"DistributedDataParallel.__init__": _leave_gradients_to_the_engine}
)
