"""Makes a module's parameters data-parallel: numbered, in buckets, with rank 0's values, and sharded."""

import functools
import itertools
import logging
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from offload_core import _torch_private
from offload_core._errors import ConfigError
from offload_core._paging.block import Kind
from offload_core._ranks import budget
from offload_core._ranks.broadcast import broadcast, scatter
from offload_core._ranks.param import Param, can_shard, params
from offload_core._ranks.reduce import Reducer
from offload_core._ranks.shard import Bucket
from offload_core._ranks.storage import Context, storage_of
from offload_core._sizes import MIB
from offload_core._tensor.convert import offload_module
from offload_core._tensor.paged import PagedTensor, block_of, handle_of, paged_copy
from offload_core._tensor.passes import ModuleHook, untraced
from offload_core._tensor.weights import is_pageable, named_buffers, named_weights

logger = logging.getLogger(__name__)


class Registry:
    def __init__(self, context: Context, reducer: Reducer, *, shards_weights: bool) -> None:
        self._context, self._reducer, self._shards_weights = context, reducer, shards_weights
        self._numbers = itertools.count()
        self._newborn: list[tuple[int, weakref.ref[torch.Tensor]]] = []
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._hooks = [
            module_hooks.register_module_parameter_registration_hook(lambda *_: self._checked.clear()),
            module_hooks.register_module_module_registration_hook(lambda *_: self._checked.clear()),
        ]

    def close(self) -> None:
        for weight in [weight for weight, param in params.items() if param.context is self._context]:
            del params[weight]
        self._shards_weights = False
        self._watched.clear()
        for hook in self._hooks:
            hook.remove()

    def offload(self, module: nn.Module) -> None:
        self._check_alike(module)
        offload_module(self._context.pager, module, self._page if self._shards_weights else None)
        self._register(module)

    def on_birth(self, module: nn.Module, newborn: object) -> None:
        """Inside `engine.init()`: a weight is sharded once its constructor has moved on."""
        waiting, self._newborn = self._newborn, []
        for owner, reference in waiting:
            if isinstance(weight := reference(), PagedTensor):
                if owner == id(module) or self._context.pager.is_aliased(block_of(weight)):
                    self._newborn.append((owner, reference))
                else:
                    self.shard(weight, "a weight")
        if isinstance(newborn, PagedTensor) and isinstance(newborn, nn.Parameter):
            self._newborn.append((id(module), weakref.ref(newborn)))

    def shard(self, weight: torch.Tensor, title: str) -> None:
        """In place, for its views too."""
        if self._shards_weights and isinstance(weight, PagedTensor) and storage_of(weight) is None:
            with torch.inference_mode(False), torch.no_grad():
                if can_shard(self._context, weight):
                    storage = scatter(self._context, next(self._numbers), title, weight)
                    handle_of(weight).give_away(storage)
                    storage.live_with(handle_of(weight))

    def register_additions(self, module: nn.Module, root: nn.Module) -> None:
        """Parameters that were added since, such as LoRA's, must start alike and be averaged too."""
        if module in self._watched and root not in self._checked:
            if any(w.requires_grad and _has_values(w) and w not in params for w in root.parameters()):
                self._check_alike(root)
                self._register(root)
            self._checked.add(root)

    def _check_alike(self, module: nn.Module) -> None:
        named = (*_own_weights(module), *named_buffers(module).items())
        own = [f"{name!r} as {t.dtype} of shape {tuple(t.shape)}" for name, t in named if _has_values(t)]
        activity = f"offload a {type(module).__name__}"
        first, *others = self._context.rendezvous.barrier("offload", activity, own)
        for rank, other in enumerate(others, start=1):
            for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing"):
                if ours != theirs:
                    raise ConfigError(
                        f"The ranks have different models: where rank 0 has {ours}, rank {rank} has {theirs}. "
                        "Build the same on all, or give each an engine of its own with Engine(distributed=False)."
                    )

    def _register(self, module: nn.Module) -> None:
        self._newborn, named = [], _own_weights(module)
        if foreign := [name for name, w in named if w in params and params[w].context is not self._context]:
            raise ConfigError(f"Parameter {foreign[0]!r} is already shared by another engine. Use that one.")
        new, all_gather = {name: w for name, w in named if w not in params}, self._context.all_gather
        sizes = [(name, w.nbytes * isinstance(w, PagedTensor)) for name, w in new.items()]
        for names in budget.buckets(sizes, all_gather.transit_bytes):
            bucket = Bucket([next(self._numbers) for _ in names])
            all_gather.largest_bucket_bytes = max(all_gather.largest_bucket_bytes, sum(names.values()))
            for number, name in zip(bucket.numbers, names, strict=True):
                self._reducer.watch(Param(self._context, number, new[name], repr(name), bucket))
        for name, weight in named:
            self.shard(weight, repr(name))
            params[weight].join_bucket()
            if isinstance(weight, PagedTensor):
                weight._sharing = params[weight]
                if not params[weight].is_split and weight.nbytes > MIB:
                    _warn_of_shared_storage()
        whole = {repr(name): t for name, t in (new | named_buffers(module)).items() if _has_values(t)}
        with torch.inference_mode(False), torch.no_grad():
            broadcast(self._context, {title: t for title, t in whole.items() if not storage_of(t)})
        # Wrappers such as PEFT's call a model's `forward` directly, past its own hooks.
        for hooked in (module, *module.children()):
            if hooked not in self._watched:
                self._watched.add(hooked)
                hooked.register_forward_pre_hook(_AdditionsHook(self, module), prepend=True)

    def _page(self, plain: torch.Tensor) -> PagedTensor:
        """A sharded copy, which is never whole in the swap space."""
        pager = self._context.pager
        if not can_shard(self._context, plain):
            return paged_copy(pager, plain, pager.device, kind=Kind.PARAMETERS)
        storage = scatter(self._context, next(self._numbers), "a weight", plain)
        return storage.new_tensor(plain, Kind.PARAMETERS)


class _AdditionsHook(ModuleHook):
    def __init__(self, registry: Registry, root: nn.Module) -> None:
        self._registry, self._root = weakref.ref(registry), weakref.ref(root)

    @untraced
    def __call__(self, module: nn.Module, *_: Any) -> None:
        registry, root = self._registry(), self._root()
        is_forward = not (_torch_private.in_backward() or _torch_private.is_transform_active())
        # A deep copy of the model has these hooks too, and is left alone until it is offloaded itself.
        if is_forward and torch.is_grad_enabled() and registry is not None and root is not None:
            registry.register_additions(module, root)


def _own_weights(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Without the aliases that a quantized weight has among its parts."""
    weights = [(name, w) for name, w in named_weights(module).items() if _has_values(w)]
    handles = {handle_of(w) for _, w in weights if isinstance(w, PagedTensor) and w._is_param}
    return [
        (name, w)
        for name, w in weights
        if not isinstance(w, PagedTensor) or w._is_param or handle_of(w) not in handles
    ]


def _has_values(tensor: torch.Tensor) -> bool:
    return (isinstance(tensor, PagedTensor) or is_pageable(tensor)) and tensor.numel() > 0


@functools.cache
def _warn_of_shared_storage() -> None:
    logger.warning(
        "Some parameters are views of one larger tensor. Every rank keeps those whole, with their gradients and "
        "optimizer state. Give each its own memory to have it partitioned."
    )
