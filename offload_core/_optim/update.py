"""AdamW's updates: the state that each weight needs, and when its arithmetic runs."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from offload_core._interrupts import interrupts_held
from offload_core._optim.kernel import HALF_DTYPES, Hyperparameters, adamw_kernel
from offload_core._paging.block import Access, Kind
from offload_core._paging.device import is_small
from offload_core._paging.handle import Handle
from offload_core._sizes import MIB
from offload_core._tensor.call import budget_of, resident
from offload_core._tensor.deferred import Deferred, Scaling
from offload_core._tensor.layout import have_same_layout
from offload_core._tensor.paged import (
    PagedTensor,
    block_of,
    handle_of,
    is_whole_block,
    meta_like,
    new_paged,
    pager_of,
)
from offload_core._tensor.sharing import split_of

STATE_NAMES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master")
_MAX_PLAIN_BATCH_BYTES = 256 * MIB


def state_dtype(weight: torch.Tensor, has_masters: bool = True) -> torch.dtype:
    return torch.float32 if has_masters and weight.dtype in HALF_DTYPES else weight.dtype


def state_names(weight: torch.Tensor, amsgrad: bool, has_masters: bool = True) -> list[str]:
    average, square, peak, master = STATE_NAMES
    return [
        average,
        square,
        *([peak] if amsgrad else []),
        *([master] if has_masters and weight.dtype in HALF_DTYPES else []),
    ]


def new_state(weight: torch.Tensor, name: str, has_masters: bool = True) -> torch.Tensor:
    """Zeros, which serve for a master too: an update takes the weight wherever the two disagree."""
    dtype = state_dtype(weight, has_masters)
    if not isinstance(weight, PagedTensor):
        return torch.zeros_like(weight, dtype=dtype)
    if (split := split_of(weight)) is not None:
        return split.new_state(name, dtype)
    layout = torch.empty_like(meta_like(weight), dtype=dtype)
    handle = handle_of(weight)
    return new_paged(
        handle.pager, layout, weight.device, kind=Kind.OPTIMIZER, stable_key=(name, handle.block.key)
    )


def own_handle(weight: torch.Tensor, tensor: PagedTensor) -> Handle:
    """Of the bytes that this rank updates, of a weight or its state."""
    part = tensor if (split := split_of(weight)) is None else split.own_part(tensor)
    assert isinstance(part, PagedTensor)
    return handle_of(part)


class Update:
    """Preparing one does all that can fail, and changes no value. Committing it does no I/O."""

    def __init__(self, weight: torch.Tensor, state: dict[str, Any], settings: Hyperparameters) -> None:
        gradient = weight.grad
        assert gradient is not None
        names = state_names(weight, settings.amsgrad, settings.has_masters)
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state.update(
            {name: new_state(weight, name, settings.has_masters) for name in names if name not in state}
        )
        if (split := split_of(weight)) is not None:
            split.split_state(state)
        if not have_same_layout(gradient, state["exp_avg"]):
            gradient = torch.empty_like(state["exp_avg"], dtype=gradient.dtype).copy_(gradient)
        if isinstance(weight, PagedTensor):
            handle_of(weight).release_dependents()
        self.operands = [weight, gradient, *(state[name] for name in names)]
        if split is not None:
            self.operands = [split.own_part(t, changes=t is not gradient) for t in self.operands]
        self.weight, self.state, self.settings = weight, state, settings
        self.catch_up()

    def catch_up(self) -> torch.Tensor | float | None:
        """Finish earlier work on the operands, except a clipping factor, which is returned."""
        factor = None
        for operand in self.operands:
            while isinstance(operand, PagedTensor) and (pending := handle_of(operand).pending) is not None:
                if (
                    operand is self.operands[1]
                    and isinstance(pending, Scaling)
                    and pending.is_waiting_on(operand)
                ):
                    factor = pending.factor
                    break
                pending.resolve(handle_of(operand))
        return factor

    def twins(self) -> list[Handle]:
        """The weight's handle and its master's, if nothing can write to either unnoticed."""
        weight, master = self.operands[0], self.operands[-1]
        if weight.dtype == master.dtype or not have_same_layout(weight, master):
            return []
        pair = [handle_of(t) for t in (weight, master) if isinstance(t, PagedTensor) and is_whole_block(t)]
        return pair if len(pair) == 2 and not any(h.pager.is_aliased(h.block) for h in pair) else []


def take_step(optimizer: torch.optim.Optimizer, updates: Iterable[Update]) -> None:
    """Each update that can waits for its weight's next use.

    The weight is then read once for both, and the disk works while the forward pass computes.
    """
    with interrupts_held:
        remaining = [work for batch in batches(updates) if (work := commit(batch)) is not None]
        for work in remaining:
            if not work.can_wait:
                work.finish()
        # The step is whole: what is left of it will be done, whatever happens next.
        for work in remaining:
            work.pager.passes.open_steps.pop(optimizer, None)


def batches(updates: Iterable[Update]) -> Iterator[list[Update]]:
    """A device updates small weights together, since a launch costs more than their arithmetic."""
    open_batches: dict[Hashable, tuple[list[Update], int]] = {}
    for update in updates:
        weight = update.operands[0]
        if isinstance(weight, PagedTensor):
            pager, budget_bytes = pager_of(weight), budget_of(weight)
            is_shared = weight.nbytes != block_of(weight).nbytes
            stands_alone, limit_bytes = (
                is_shared or not is_small(weight.nbytes, budget_bytes),
                budget_bytes // 16,
            )
        else:
            pager, stands_alone, limit_bytes = None, False, _MAX_PLAIN_BATCH_BYTES
        if stands_alone or weight.is_cpu:
            yield [update]
            continue
        key = update.settings, float(update.state["step"]), weight.dtype, weight.device, pager
        batch, nbytes = open_batches.pop(key, ([], 0))
        own_bytes = sum(operand.nbytes for operand in update.operands)
        if batch and nbytes + own_bytes > limit_bytes:
            yield batch
            batch, nbytes = [], 0
        batch.append(update)
        open_batches[key] = batch, nbytes + own_bytes
    for batch, _ in open_batches.values():
        yield batch


def commit(batch: Sequence[Update]) -> Deferred | None:
    """Returns the work that is left, if the weights are paged."""
    first = batch[0]
    factors = [update.catch_up() for update in batch]  # again, in case an earlier commit shares a block
    twins = [update.twins() for update in batch]
    # A weight that is known to be its master's rounding need not be read, which spares the link its bytes.
    trusts_masters = all(pair and pair[0].twin is not None and pair[0].twin is pair[1].twin for pair in twins)
    operands = [operand for update in batch for operand in update.operands]
    accesses = [Access.OVERWRITE if trusts_masters else Access.UPDATE, Access.READ]
    accesses = (accesses + [Access.UPDATE] * (len(first.operands) - 2)) * len(batch)
    step = float(first.state["step"]) + 1
    kernel = functools.partial(adamw_kernel, first.settings, step, factors, trusts_masters)
    for update in batch:
        update.state["step"] += 1
    torch.autograd.graph.increment_version([update.weight for update in batch])
    if not isinstance(first.weight, PagedTensor):
        with resident("adamw", operands, accesses, as_they_are=True) as tensors:
            kernel(tensors)()
        return None
    work = Deferred(
        "adamw from master" if trusts_masters else "adamw",
        operands,
        accesses,
        kernel,
        in_tiles=len(batch) == 1,
    )
    for pair in filter(None, twins):
        pair[0].twin = pair[1].twin = object()
    return work
