"""Elementwise work that is put off until its result is needed, and that survives being interrupted.

The work hangs on the handle of every block that it reads or writes, and any use of one of them
finishes it first. So nobody can tell that it was put off, except by the disk traffic saved.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence

import torch

from offload_core._errors import OffloadError
from offload_core._interrupts import interrupts_held
from offload_core._paging.block import Access
from offload_core._paging.handle import Handle, Pending
from offload_core._tensor.call import resident
from offload_core._tensor.layout import CPU, first_byte, flat_bytes
from offload_core._tensor.paged import PagedTensor, view_of, wrap
from offload_core._tensor.tiles import Cut, cuts, suit_one_op, whole

# Allocates all that it needs, which may fail with no harm done, and returns what writes the results.
Kernel = Callable[[list[torch.Tensor]], Callable[[], object]]


class _TileWork(Pending):
    """Runs a kernel over matching tiles of some operands, and remembers how far it got."""

    def __init__(self, label: Hashable, accesses: Sequence[Access], kernel: Kernel) -> None:
        self._label, self._accesses, self._kernel = label, accesses, kernel
        self._cuts: list[Cut] | None = None
        self._tiles_done = 0
        self._is_torn = False

    @abstractmethod
    def _operands(self, handle: Handle) -> list[torch.Tensor]:
        """The first is paged. There are none once the work is done."""

    @abstractmethod
    def _step_down(self, handle: Handle) -> None: ...

    def can_resolve(self) -> bool:
        return not self._is_torn

    def resolve(self, handle: Handle) -> None:
        """If the disk fails, this raises between two tiles, and the next call goes on from there."""
        with handle.pager.guard.lock, torch.no_grad():
            if self._is_torn:
                raise OffloadError(
                    "An update of this tensor failed half-way, so its values are neither the old nor the new "
                    "ones. Load a checkpoint."
                )
            if not (operands := self._operands(handle)):
                return
            for cut in self._remaining_cuts(operands):
                with interrupts_held:
                    try:
                        self._run([cut(operand) for operand in operands])
                    except torch.OutOfMemoryError:
                        if self._is_torn or not handle.pager.give_back_device_memory():
                            raise
                        self._run([cut(operand) for operand in operands])
            with interrupts_held:
                self._step_down(handle)

    def _remaining_cuts(self, operands: list[torch.Tensor]) -> list[Cut]:
        if self._cuts is None:
            lead = operands[0]
            assert isinstance(lead, PagedTensor)
            is_whole = not lead.is_cpu and suit_one_op(operands, lead)
            self._cuts = [whole] if is_whole else list(cuts(lead, operands))
        return self._cuts[self._tiles_done :]

    def _run(self, tiles: list[torch.Tensor]) -> None:
        has_begun = False
        try:
            with resident(self._label, tiles, self._accesses, as_they_are=True) as plain:
                write = self._kernel(plain)
                has_begun = True
                write()
            self._tiles_done += 1
        except BaseException:
            self._is_torn = has_begun  # only now, because other threads look at it without the lock
            raise


class Scaling(_TileWork):
    """A whole block times a number. It does not keep the block alive: a dropped gradient is never scaled."""

    def __init__(self, tensor: PagedTensor, factor: torch.Tensor | float) -> None:
        super().__init__("scale", [Access.UPDATE], lambda tiles: functools.partial(tiles[0].mul_, factor))
        self.factor = factor
        self._layout = torch.empty(tensor.numel(), dtype=tensor.dtype, device="meta")
        self._device = tensor.device
        tensor._handle.note_write()
        tensor._handle.pending = self

    def is_waiting_on(self, tensor: PagedTensor) -> bool:
        """Whether the tensor's values are, so far, just its bytes times the factor."""
        return self._tiles_done == 0 and not self._is_torn and tensor.dtype == self._layout.dtype

    def is_moot_once_overwritten(self) -> bool:
        return True

    def _operands(self, handle: Handle) -> list[torch.Tensor]:
        return [wrap(handle, self._layout, self._device)] if handle.pending is self else []

    def _step_down(self, handle: Handle) -> None:
        handle.pending = None


class Deferred(_TileWork):
    """Work on several tensors. Whatever is already pending on one is set aside until this is done."""

    def __init__(
        self,
        label: Hashable,
        operands: Sequence[torch.Tensor],
        accesses: Sequence[Access],
        kernel: Kernel,
        *,
        in_tiles: bool = True,
    ) -> None:
        super().__init__(label, accesses, kernel)
        self._in_tiles = in_tiles
        if not in_tiles:
            self._cuts = [whole]
        # Views, because the caller's tensors may be given other data or another shape meanwhile.
        self._tensors = [view_of(t, t) if isinstance(t, PagedTensor) else t for t in operands]
        self._set_aside: dict[Handle, Pending | None] = {}
        for tensor, access in zip(self._tensors, accesses, strict=True):
            if isinstance(tensor, PagedTensor) and access is not Access.READ:
                tensor._handle.note_write()
        for tensor in self._tensors:
            if isinstance(tensor, PagedTensor):
                self._set_aside.setdefault(tensor._handle, tensor._handle.pending)
                tensor._handle.pending = self
        self._lead = next(iter(self._set_aside))
        self.pager = self._lead.pager

    @property
    def can_wait(self) -> bool:
        """Only if no operand can be read or changed without the engine's knowing."""
        return (
            self._in_tiles
            and len(self._set_aside) == len(self._tensors)
            and all(
                handle.pager is self.pager and not self.pager.is_aliased(handle.block)
                for handle in self._set_aside
            )
        )

    def abandon(self) -> None:
        self._is_torn, self._tensors, self._set_aside = True, [], {}

    def finish(self) -> None:
        self.resolve(self._lead)

    def can_preview(self, handle: Handle) -> bool:
        """Whether the block is one of the results, and the work can run on copies."""
        return (
            self.can_resolve()
            and self.can_wait
            and all(tensor.is_contiguous() for tensor in self._tensors)
            and self._accesses[self._index_of(handle)] is not Access.READ
        )

    def preview(self, handle: Handle, start: int, memory: torch.Tensor) -> None:
        """Change a copy of the block's bytes from `start` on as the work will, and leave it pending."""
        index = self._index_of(handle)
        # The same tiles as the work's own, because a vector kernel may round its last elements differently.
        for cut in self._remaining_cuts(self._tensors):
            tile = cut(self._tensors[index])
            first = first_byte(tile)
            low, high = max(start, first), min(start + len(memory), first + tile.nbytes)
            if low < high:
                copies = [_copy_as_it_is(cut(tensor)) for tensor in self._tensors]
                self._kernel(copies)()
                memory[low - start : high - start] = flat_bytes(copies[index])[
                    low - first : high - first
                ].cpu()

    def is_moot_once_overwritten(self) -> bool:
        return self._is_torn

    def _index_of(self, handle: Handle) -> int:
        """Only for work that can wait, whose operands have a handle each."""
        return list(self._set_aside).index(handle)

    def _operands(self, handle: Handle) -> list[torch.Tensor]:
        return self._tensors

    def _step_down(self, handle: Handle) -> None:
        for held, earlier in self._set_aside.items():
            if held.pending is self:
                held.pending = earlier
        self._set_aside, self._tensors = {}, []


def _copy_as_it_is(tile: torch.Tensor) -> torch.Tensor:
    assert isinstance(tile, PagedTensor)
    copy = torch.empty(tile.shape, dtype=tile.dtype, device=CPU)
    tile._handle.pager.read(tile._handle.block, [(first_byte(tile), flat_bytes(copy))])
    return copy.to(tile.device)
