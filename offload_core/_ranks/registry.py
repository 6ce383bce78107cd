"""Makes a module's parameters data-parallel: numbered, in buckets, with rank 0's values, and sharded."""

import functools
import itertools
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from offload_core import _torch_private
from offload_core._errors import ConfigError
from offload_core._paging.block import Kind, Origin
from offload_core._ranks import budget
from offload_core._ranks.param import Param, can_shard, params
from offload_core._ranks.reduce import Reducer
from offload_core._ranks.shard import Bucket
from offload_core._ranks.storage import Context, ShardedStorage, storage_of
from offload_core._sizes import MIB
from offload_core._tensor.convert import offload_module
from offload_core._tensor.layout import flattened, is_dense
from offload_core._tensor.paged import PagedTensor, is_ordinary, is_whole_block, paged_copy, plain_copy
from offload_core._tensor.passes import ModuleHook, untraced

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
                if owner == id(module) or self._context.pager.is_lent(weight._handle.block):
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
                    storage = self._scatter(weight, title)
                    self._context.pager.give_away(weight._handle, storage)
                    storage.live_with(weight._handle)

    def broadcast_small(self, tensors: Sequence[torch.Tensor], *, compares: bool) -> list[int]:
        """Give them rank 0's values in one collective. To say which differed, the host waits for the device."""
        order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)  # keeps them aligned
        targets, device = [tensors[index].data for index in order], self._context.collectives.device
        own = torch.cat(
            [t.reshape(-1).contiguous().view(torch.uint8).to(device) for t in map(_plain, targets)]
        )
        new = self._context.from_rank_0("small", "share small tensors", own.clone() if compares else own)
        if compares and torch.equal(own, new):
            return []
        sizes = [target.nbytes for target in targets]
        values = [part.view(t.dtype).view(t.shape) for t, part in zip(targets, new.split(sizes), strict=True)]
        if not compares:
            _torch_private.foreach_copy(targets, values)
            return []
        differing = [
            i for i, same in enumerate(map(torch.equal, own.split(sizes), new.split(sizes))) if not same
        ]
        for index in differing:  # a constant may be expanded, and cannot be written
            with torch.inference_mode(targets[index].is_inference()):
                targets[index].copy_(values[index])
        return [order[index] for index in differing]

    def register_additions(self, module: nn.Module, root: nn.Module) -> None:
        """Parameters that were added since, such as LoRA's, must start alike and be averaged too."""
        if module in self._watched and root not in self._checked:
            if any(w.requires_grad and _has_values(w) and w not in params for w in root.parameters()):
                self._check_alike(root)
                self._register(root)
            self._checked.add(root)

    def _check_alike(self, module: nn.Module) -> None:
        named = (*module.named_parameters(), *module.named_buffers())
        own = [f"{name!r} as {t.dtype} of shape {tuple(t.shape)}" for name, t in named if _has_values(t)]
        first, *others = self._context.rendezvous.barrier(
            "offload", f"offload a {type(module).__name__}", own
        )
        for rank, other in enumerate(others, start=1):
            for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing"):
                if ours != theirs:
                    raise ConfigError(
                        f"The ranks have different models: where rank 0 has {ours}, rank {rank} has {theirs}. "
                        "Build the same on all, or give each an engine of its own with Engine(distributed=False)."
                    )

    def _register(self, module: nn.Module) -> None:
        self._newborn, named = [], [(name, w) for name, w in module.named_parameters() if _has_values(w)]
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
        with torch.inference_mode(False), torch.no_grad():
            whole = (*new.items(), *module.named_buffers())
            self._broadcast(
                [(repr(name), t) for name, t in whole if _has_values(t) and storage_of(t) is None]
            )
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
        return self._scatter(plain, "a weight").new_tensor(plain, Kind.PARAMETERS)

    def _scatter(self, tensor: torch.Tensor, title: str) -> ShardedStorage:
        storage = ShardedStorage(self._context, next(self._numbers), title, tensor)
        if (origin := self._common_origin(tensor, title)) is not None:
            offset = origin.offset + storage.share.start * tensor.itemsize
            storage.new_local(Kind.PARAMETERS, origin=Origin(origin.source, offset))
        else:
            storage.new_local(Kind.PARAMETERS)
            for start, memory in self._chunks_of_rank_0(tensor, title):
                storage.keep_own_bytes(start, memory)
        return storage

    def _broadcast(self, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        small: list[torch.Tensor] = []
        for title, tensor in named:
            if not is_dense(tensor) or (tensor.nbytes <= MIB and not isinstance(tensor, PagedTensor)):
                small.append(tensor)
            elif self._common_origin(tensor, title) is None:
                for start, memory in self._chunks_of_rank_0(tensor, title):
                    if self._context.collectives.rank != 0:
                        flattened(tensor).view(torch.uint8)[start : start + len(memory)].copy_(memory)
        if small:
            self.broadcast_small(small, compares=True)

    def _common_origin(self, tensor: torch.Tensor, title: str) -> Origin | None:
        """Where the tensor is in a pretrained model's file, if that is the very same file for all ranks."""
        is_paged = isinstance(tensor, PagedTensor) and is_whole_block(tensor)
        origin = tensor._handle.pager.untouched_origin(tensor._handle) if is_paged else None  # type: ignore[attr-defined]
        own = origin and (origin.source.identity, origin.offset)
        activity = f"offload {title}, {tensor.dtype} of shape {tuple(tensor.shape)}"
        notes = self._context.rendezvous.barrier((tensor.shape, tensor.stride(), tensor.dtype), activity, own)
        return origin if all(note == own for note in notes) else None

    def _chunks_of_rank_0(self, tensor: torch.Tensor, title: str) -> Iterator[tuple[int, torch.Tensor]]:
        context, own_bytes = self._context, flattened(tensor).view(torch.uint8)
        for start in range(0, len(own_bytes), context.chunk_bytes):
            chunk = own_bytes[start : start + context.chunk_bytes]
            memory = context.collectives.empty(len(chunk))
            if context.collectives.rank == 0:
                memory.copy_(chunk)
            yield start, context.from_rank_0("offload", f"offload {title}", memory)
            context.pager.heap.note_turnover(len(chunk))


class _AdditionsHook(ModuleHook):
    def __init__(self, registry: Registry, root: nn.Module) -> None:
        self._registry, self._root = weakref.ref(registry), weakref.ref(root)

    @untraced
    def __call__(self, module: nn.Module, *_: Any) -> None:
        registry, root = self._registry(), self._root()
        is_training = torch.is_grad_enabled() and not _torch_private.in_backward()
        # A deep copy of the model has these hooks too, and is left alone until it is offloaded itself.
        if (
            registry is not None
            and root is not None
            and is_training
            and not _torch_private.is_transform_active()
        ):
            registry.register_additions(module, root)


def _has_values(tensor: torch.Tensor) -> bool:
    return (isinstance(tensor, PagedTensor) or is_ordinary(tensor)) and tensor.numel() > 0


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return plain_copy(tensor) if isinstance(tensor, PagedTensor) else tensor


@functools.cache
def _warn_of_shared_storage() -> None:
    logger.warning(
        "Some parameters are views of one larger tensor. Every rank keeps those whole, with their gradients and "
        "optimizer state. Give each its own memory to have it partitioned."
    )
