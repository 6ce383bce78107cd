"""Averages gradients: sharded ones a bucket at a time as they appear, and the rest when the backward pass ends."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from offload_core import _torch_private
from offload_core._errors import DistributedError, UnsupportedError
from offload_core._paging.block import Kind
from offload_core._ranks.all_gather import BACKWARD
from offload_core._ranks.collectives import Wait, sum_dtype
from offload_core._ranks.param import Param, params
from offload_core._ranks.schedule import Op, Patience, Request
from offload_core._ranks.shard import Bucket
from offload_core._ranks.storage import Context, ShardedStorage, storage_of
from offload_core._sizes import MIB
from offload_core._tensor import norms
from offload_core._tensor.layout import flattened
from offload_core._tensor.paged import PagedTensor, handle_of, is_ordinary, paged_copy
from offload_core._tensor.passes import untraced

_ALL_REDUCE_BYTES = 256 * MIB
_PARTLY_AVERAGED = "Gradients were only partly averaged, because a backward pass raised."


class Reducer:
    def __init__(self, context: Context) -> None:
        self.params: weakref.WeakValueDictionary[int, Param] = weakref.WeakValueDictionary()
        self.in_flight: Callable[[], None] | None = None
        self._context, self._rendezvous, self._collectives = context, context.rendezvous, context.collectives
        # This rank's own gradients, flat, until their bucket is reduced.
        self._held: dict[int, torch.Tensor] = {}
        # Where their averages go. A hook may take that gradient off its weight meanwhile, and drop or keep it.
        self._targets: dict[int, ShardedStorage] = {}
        self._local: set[int] = set()  # parameters whose `.grad` is this rank's own
        self._partial: set[int] = set()  # those that only some ranks have given a gradient in this pass
        self._if_backward_raises: weakref.finalize[Any, Any] | None = None
        self._rendezvous.joiners["reduce"] = self._join

    def watch(self, param: Param) -> None:
        weight = param.weight
        self.params[param.number] = params[weight] = param
        if weight.is_floating_point() or weight.is_complex():
            required, weight.requires_grad = weight.requires_grad, True  # it may be unfrozen later
            _torch_private.prepend_post_accumulate_hook(weight, untraced(self._on_gradient))
            weight.register_hook(unserializable_hook(functools.partial(_on_addend, weakref.ref(param))))
            weight.requires_grad = required

    def is_local(self, param: Param) -> bool:
        """Whether it has a gradient that is yet to be averaged, such as one that the program has assigned."""
        gradient = param.weight.grad
        if gradient is None or (isinstance(gradient, PagedTensor) and _is_refused(gradient)):
            return False
        if param.is_split:
            return self._storage(param) is None and storage_of(gradient) is None
        return param.number in self._local or param.averaged is None or param.averaged() is not gradient

    def flush(self) -> None:
        """Reduce all that is held, and store the results."""
        while self._held:
            self._reduce(self.params[max(self._held)].bucket, Patience.ENDLESS)
        self.finish()

    def finish(self) -> None:
        if (store := self.in_flight) is not None:
            self.in_flight = None
            with torch.no_grad(), self._rendezvous.failing("store a gradient"):
                store()

    def average(self, numbers: Collection[int], activity: str) -> None:
        """The gradients of these parameters, and whatever the other ranks name."""
        local = [param for n in sorted(numbers) if (param := self.params.get(n)) and self.is_local(param)]
        with torch.no_grad(), self._rendezvous.failing(activity), self._rendezvous.lock:
            for param in local:
                if param.is_split:
                    self._hold(param, param.weight.grad)
            self.flush()
            notes = self._rendezvous.barrier("average", activity, [p.number for p in local if not p.is_split])
            batches: dict[tuple[torch.dtype, int], list[Param]] = defaultdict(list)
            nbytes = 0
            for param in map(self.params.__getitem__, sorted(set().union(*notes))):
                nbytes += param.weight.nbytes
                batches[sum_dtype(param.weight.dtype), nbytes // _ALL_REDUCE_BYTES].append(param)
            for (dtype, _), batch in batches.items():
                self._all_reduce(batch, dtype)
        self._local.difference_update(numbers)
        self._partial.clear()

    def _on_gradient(self, weight: torch.Tensor) -> None:
        """After autograd has accumulated it."""
        param, gradient = params.get(weight), weight.grad
        if param is None or gradient is None or param.context is not self._context:
            return
        param.is_accumulating = False
        if gradient.requires_grad:
            raise UnsupportedError(
                "backward(create_graph=True) cannot average gradients over ranks. Use torch.autograd.grad for "
                "the inner derivative, and a plain backward() for the outer one."
            )
        is_sharded = self._storage(param) is not None
        if not is_sharded:
            self._local.add(param.number)
        if not (param.requires_sync or is_sharded):
            if param.is_split:
                weight.grad = self._paged(param, gradient)
            return
        if self._if_backward_raises is None:  # it then drops its callbacks instead of calling them
            end = functools.partial(self._end_backward)
            self._if_backward_raises = weakref.finalize(end, self._rendezvous.fail, _PARTLY_AVERAGED)
            _torch_private.after_outermost_backward(end)
        if not param.is_split:
            return
        if not is_sharded:
            self._hold(param, gradient)
        others = filter(None, map(self.params.get, param.bucket.numbers))
        if all(p.number in self._held or not (p.weight.requires_grad and p.is_split) for p in others):
            self._reduce(param.bucket, Patience.LONG)
        # A weight that gets no gradient must not keep the others of its bucket in memory.
        plain = {number: held for number, held in self._held.items() if not isinstance(held, PagedTensor)}
        if sum(held.nbytes for held in plain.values()) > self._context.all_gather.largest_bucket_bytes:
            self._reduce(self.params[next(iter(plain))].bucket, Patience.LONG)

    def _end_backward(self) -> None:
        assert self._if_backward_raises is not None
        self._if_backward_raises.detach()
        self._if_backward_raises = None
        synced = [n for n in self._local if (param := self.params.get(n)) and param.requires_sync]
        self.average(synced, "end a backward pass")

    def _storage(self, param: Param) -> ShardedStorage | None:
        storage = storage_of(param.weight.grad)
        return storage if storage is not None and storage.owner == param.number else None

    def _ensure_storage(self, param: Param) -> ShardedStorage:
        if (storage := self._storage(param)) is None:
            storage = param.new_storage("gradient", param.weight)
            storage.owner, storage.complete = param.number, functools.partial(self._complete, param.number)
            storage.take_addend = functools.partial(self._take_addend, param.number)
            param.weight.grad = storage.new_tensor(param.weight, Kind.GRADIENTS)
        return storage

    def _paged(self, param: Param, gradient: torch.Tensor) -> torch.Tensor:
        pager, stable_key = self._context.pager, ("whole gradient", param.number)
        if not is_ordinary(gradient):
            return gradient
        return paged_copy(pager, gradient, gradient.device, kind=Kind.GRADIENTS, stable_key=stable_key)

    def _hold(self, param: Param, gradient: torch.Tensor | None) -> None:
        assert gradient is not None
        if param.number in self._held and self._targets[param.number] is not self._storage(param):
            self._reduce(param.bucket, Patience.ENDLESS)
        with torch.no_grad():
            flat, earlier = flattened(param.laid_like_weight(gradient)), self._held.get(param.number)
            self._held[param.number] = flat if earlier is None else earlier + flat
        self._collectives.use()
        self._local.discard(param.number)
        self._targets[param.number] = self._ensure_storage(param)
        weight = param.weight
        if isinstance(weight, PagedTensor) and weight._take_gradient is not None:  # it is about to be updated
            handle_of(weight).release_dependents()
            if (storage := storage_of(weight)) is not None:
                storage.is_in_use = False

    def _take_addend(self, number: int, addend: torch.Tensor) -> bool:
        if is_from_autograd := (param := self.params.get(number)) is not None and param.is_accumulating:
            self._hold(self.params[number], addend)
        return is_from_autograd

    def _complete(self, number: int) -> None:
        """Before a gradient is used. In the middle of a backward pass, that is by a hook."""
        if number in self._held:
            self._reduce(self.params[number].bucket, Patience.ENDLESS)
        self.finish()
        if number in self._partial:
            raise DistributedError(
                f"The gradient of {self.params[number].title} is not complete yet, because the ranks have taken "
                "different paths. Use it after backward() has returned."
            )

    def _reduce(self, bucket: Bucket, patience: Patience) -> None:
        numbers = [number for number in bucket.numbers if number in self._held]
        key, position = ("reduce", numbers), BACKWARD - 2 * bucket.numbers[0]
        activity = f"average the gradient of {self.params[numbers[0]].title}"
        self._launch(Request(Op.COLLECTIVE, activity, key, [True] * len(numbers), position, patience))

    def _join(self, request: Request) -> None:
        """A sum can be taken in parts, so a rank that has no gradient yet gives zeros, and may add its own later."""
        have_arrived = [number in self._held for number in request.key[1]]
        for param in map(self.params.__getitem__, request.key[1]):
            if param.number not in self._held and self.is_local(param):  # from an earlier pass
                self._hold(param, param.weight.grad)
        self._launch(request._replace(note=have_arrived))
        self.finish()

    @torch.no_grad()
    def _launch(self, request: Request) -> None:
        self._rendezvous.catch_up()
        batch = [self.params[number] for number in request.key[1]]
        own = [self._held.pop(param.number, None) for param in batch]
        awaited = [self._targets.pop(param.number, None) for param in batch]
        length = sum(param.own_numel for param in batch)
        chunk = self._context.all_gather.bucket_bytes // (self._collectives.size * batch[0].weight.itemsize)
        chunk = length if len(batch) > 1 else max(chunk, 1)  # only a weight that is alone can exceed a bucket
        for start in range(0, length, chunk):
            self.finish()
            rows = self._pack(batch, own, start, chunk)
            with self._rendezvous.lock:
                if (notes := self._rendezvous.agree(request)) is None:  # they wait in pages instead
                    for param, gradient, target in zip(batch, own, awaited, strict=True):
                        if gradient is not None and target is not None:
                            self._held[param.number] = self._paged(param, gradient)
                            self._targets[param.number] = target
                    return
                wait = self._collectives.reduce_scatter(rows)
            targets = [each or self._ensure_storage(p) for p, each in zip(batch, awaited, strict=True)]
            for param, storage, given in zip(batch, targets, zip(*notes, strict=True), strict=True):
                storage.note_change()
                self._partial.update([] if all(given) else [param.number])
            self.in_flight = functools.partial(
                self._store, batch, targets, wait, start, start + chunk >= length
            )
            request = Request(Op.BARRIER, request.activity, start, request.note)
            self._context.pager.heap.note_turnover(rows.nbytes * rows.is_cpu)

    def _pack(self, batch: list[Param], own: list[Any], start: int, chunk: int) -> torch.Tensor:
        """A row for each rank. A device's collective adds in the type that it is given, so that is fp32 at least."""
        ranks, sizes = self._collectives.size, [min(param.own_numel - start, chunk) for param in batch]
        dtype = functools.reduce(torch.promote_types, [param.weight.dtype for param in batch])
        dtype = dtype if self._collectives.is_gloo else sum_dtype(dtype)
        rows = self._collectives.empty(ranks * sum(sizes), dtype).view(ranks, -1)
        for param, gradient, place in zip(batch, own, rows.split(sizes, dim=1), strict=True):
            if gradient is None:
                place.zero_()
                continue
            self._collectives.use(gradient)
            full, last = gradient.tensor_split([(ranks - 1) * param.own_numel])
            place[:-1].copy_(full.view(ranks - 1, -1)[:, start : start + chunk])
            place[-1, : max(len(last) - start, 0)].copy_(last[start : start + chunk])
        return rows

    def _store(
        self, batch: list[Param], targets: list[ShardedStorage], wait: Wait, start: int, is_last: bool
    ) -> None:
        pager, means = self._context.pager, wait().div_(self._collectives.size).to(self._context.pager.device)
        sizes = [param.own_numel for param in batch] if len(batch) > 1 else [len(means)]
        for param, storage, total in zip(batch, targets, means.split(sizes), strict=True):
            weight, stable_key = param.weight, ("gradient", "shard", param.number)
            assert isinstance(weight, PagedTensor)
            count = storage.share.stop - storage.share.start
            mean = (total if weight.is_complex() else total.real)[: max(count - start, 0)].to(weight.dtype)
            if is_all_of_it := storage.local is None and start == 0 and is_last:
                storage.local = mean
            else:
                local = (
                    storage.new_local(Kind.GRADIENTS, stable_key) if storage.local is None else storage.local
                )
                local[start : start + len(mean)].add_(mean)
            if not is_last:
                continue
            if (weights := storage_of(weight)) is not None:
                weights.is_in_use = True
            is_complete = param.number not in self._partial and param.number not in self._held
            take = weight._take_gradient if storage is self._storage(param) else None
            if is_complete and take is not None and take(weight):
                storage.local = None
                continue
            if is_all_of_it:
                storage.local = paged_copy(
                    pager, mean, pager.device, kind=Kind.GRADIENTS, stable_key=stable_key
                )
            if len(mean) == count and isinstance(storage.local, PagedTensor):
                norms.remember(handle_of(storage.local), storage.local)

    def _all_reduce(self, batch: list[Param], dtype: torch.dtype) -> None:
        """What earlier passes left in a gradient is the same on all ranks, so averaging keeps it."""
        weights = [param.weight for param in batch]
        sizes = [weight.numel() for weight in weights]
        total = self._collectives.empty(sum(sizes), dtype)
        places = [part.view(weight.shape) for weight, part in zip(weights, total.split(sizes), strict=True)]
        gradients = []
        for param, weight in zip(batch, weights, strict=True):
            if weight.grad is None or weight.grad.layout is not torch.strided:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            gradients.append(weight.grad)
            param.averaged = weakref.ref(weight.grad)
        _torch_private.foreach_copy(places, gradients)
        self._collectives.all_reduce(total).div_(self._collectives.size)
        _torch_private.foreach_copy(gradients, places)


@untraced
def _on_addend(reference: "weakref.ref[Param]", _: torch.Tensor) -> None:
    if (param := reference()) is not None:
        param.is_accumulating = True


def _is_refused(tensor: PagedTensor) -> bool:
    return (pending := handle_of(tensor).pending) is not None and not pending.can_resolve()
