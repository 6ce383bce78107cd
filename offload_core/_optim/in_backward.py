"""`step_in_backward`: a weight is updated as soon as its gradient is complete, which is then dropped.

From then until `step()` the weight is not what plain PyTorch would have, and the gradient is gone.
Both refuse to be used, so whatever would have changed the numbers raises instead.
"""

from typing import Any

import torch

from offload_core._errors import OffloadError
from offload_core._interrupts import interrupts_held
from offload_core._optim.kernel import Hyperparameters
from offload_core._optim.update import Update, commit, own_handle
from offload_core._paging.handle import Handle, Refusal
from offload_core._tensor.paged import PagedTensor, absent_like, block_of, handle_of, is_ordinary

_EARLY_WEIGHT = (
    "This weight, or its optimizer state, was already updated during backward(), because of "
    "step_in_backward=True, and cannot be used until optimizer.step(). Gradient accumulation, a second "
    "backward() and skipping a step need step_in_backward=False."
)
_SPENT_GRADIENT = (
    "This gradient was used up during backward(), because of step_in_backward=True. Clipping, loss scaling, "
    "accumulation and anything else that reads gradients, as the transformers Trainer does, need "
    "step_in_backward=False."
)


class EarlyUpdates:
    def __init__(self) -> None:
        self._done: dict[torch.Tensor, tuple[Hyperparameters, list[Handle]]] = {}
        self._refusal = Refusal(_EARLY_WEIGHT, until_overwritten=False)

    def __contains__(self, weight: torch.Tensor) -> bool:
        return weight in self._done

    def update(self, weight: PagedTensor, state: dict[str, Any], group: dict[str, Any]) -> bool:
        """Says whether it did. If not, the gradient stays for `step()`."""
        gradient, handle = weight.grad, own_handle(weight, weight)
        assert gradient is not None
        if weight in self._done and handle.pending is not None:  # else a checkpoint was loaded since
            raise OffloadError(_EARLY_WEIGHT)
        is_usable = (
            isinstance(gradient, PagedTensor) or is_ordinary(gradient)
        ) and not gradient.requires_grad
        # Bytes that another parameter, or code outside the engine, can see must not change early.
        if not is_usable or weight.nbytes != block_of(weight).nbytes or handle.pager.is_aliased(handle.block):
            return False
        settings = Hyperparameters.of(group)
        with torch.no_grad(), interrupts_held:
            work = commit([Update(weight, state, settings)])
            assert work is not None
            handles = [handle, *(own_handle(weight, v) for v in state.values() if isinstance(v, PagedTensor))]
            self._done[weight] = settings, handles
            weight.grad = absent_like(weight, Refusal(_SPENT_GRADIENT, until_overwritten=True))
            work.finish()
            for updated in handles:
                updated.pending = self._refusal
        if gradient.is_cpu:
            handle.pager.heap.note_turnover(gradient.nbytes)
        return True

    def finish(self, groups: list[dict[str, Any]]) -> None:
        """At `step()`: the weights are now what they should be, unless the loop has changed its mind."""
        done = dict(self._done)
        self._lift_refusal()
        for group in groups:
            settings = Hyperparameters.of(group)
            for weight in group["params"]:
                if weight in done and done[weight][0] != settings:
                    raise OffloadError(
                        "The learning rate, or another setting, changed between backward() and step(), but with "
                        "step_in_backward=True the update had been made. Change it before backward()."
                    )
                if weight in done and not (
                    _is_spent(weight.grad) and own_handle(weight, weight) is done[weight][1][0]
                ):
                    raise OffloadError(
                        "A gradient or a weight was replaced between backward() and step(), but with "
                        "step_in_backward=True the update had been made. Use step_in_backward=False."
                    )

    def _lift_refusal(self, instead: Refusal | None = None) -> None:
        for _, handles in self._done.values():
            for handle in handles:
                if handle.pending is self._refusal:
                    handle.pending = instead
        self._done.clear()

    def give_up(self) -> None:
        """The step that a backward pass began will never end. What it changed must be loaded again."""
        self._lift_refusal(Refusal(_EARLY_WEIGHT, until_overwritten=True))

    __del__ = give_up


def _is_spent(gradient: torch.Tensor | None) -> bool:
    return isinstance(gradient, PagedTensor) and isinstance(handle_of(gradient).pending, Refusal)
