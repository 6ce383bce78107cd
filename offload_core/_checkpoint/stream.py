"""Moves tensors to and from a file through a few pinned buffers, hashing them on the way."""

import contextlib
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import xxhash

from aio_kernels import ALIGNMENT, File, Request
from offload_core._checkpoint.header import Entry
from offload_core._paging.pager import Pager
from offload_core._sizes import KIB, MIB, round_up
from offload_core._tensor.deferred import Deferred
from offload_core._tensor.layout import first_byte
from offload_core._tensor.paged import PagedTensor, block_of, handle_of, is_whole_block

_BUFFERS = 3
_BATCHES_PER_BUDGET = 32
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 256 * KIB, 8 * MIB

# Is shown a tensor's name, a byte's place in it, and the bytes from there on.
Observer = Callable[[str, int, memoryview], None]


class _Piece(NamedTuple):
    """The bytes `[start, stop)` of a tensor in row-major order, and their offset in the file."""

    name: str
    tensor: torch.Tensor
    start: int
    stop: int
    offset: int

    @property
    def end_offset(self) -> int:
        return self.offset + self.stop - self.start

    def within(self, buffer: torch.Tensor, buffer_offset: int) -> torch.Tensor:
        return buffer[self.offset - buffer_offset : self.end_offset - buffer_offset]


class Stream:
    """Entries must be in file order. Transfers return each tensor's checksum, and fail with OSError."""

    def __init__(self, pager: Pager) -> None:
        accelerator, settings = pager.accelerator, pager.settings
        share = round_up(settings.host_bytes // _BATCHES_PER_BUDGET, ALIGNMENT)
        self._batch_bytes = min(max(share, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
        # A batch starts and ends anywhere, and a transfer on whole blocks.
        memory = accelerator.pinned_empty(_BUFFERS * (self._batch_bytes + 2 * ALIGNMENT))
        self._buffers = list(memory.view(_BUFFERS, -1))
        self._io_handle = accelerator.aio_handle(**settings.io)
        self._queue = self._io_handle.queue

    def close(self) -> None:
        self._queue.close()
        self._buffers.clear()

    def write(self, file: File, header: bytes, entries: Mapping[str, Entry]) -> dict[str, str]:
        """The entries follow the header, and each other, with no gap."""
        hashes = {name: xxhash.xxh3_64() for name in entries}
        with _in_flight() as requests:
            requests.append(
                self._queue.write(file, 0, torch.frombuffer(bytearray(header), dtype=torch.uint8))
            )
            written, tail = len(header), self._buffers[0][:0]
            for batch, buffer in zip(self._batches(entries), itertools.cycle(self._buffers)):
                _wait(requests, leaving=_BUFFERS - 1)
                buffer[: len(tail)] = tail
                for piece in batch:
                    memory = piece.within(buffer, written)
                    _gather(piece, memory)
                    hashes[piece.name].update(memory.numpy().data)
                filled = batch[-1].end_offset - written
                whole = filled - filled % ALIGNMENT
                requests.append(self._queue.write(file, written, buffer[:whole]))
                written, tail = written + whole, buffer[whole:filled]
            requests.append(self._queue.write(file, written, tail))
            _wait(requests, leaving=0)
        return {name: state.hexdigest() for name, state in hashes.items()}

    def read(
        self, file: File, entries: Mapping[str, Entry], observe: Observer | None = None
    ) -> dict[str, str]:
        """Fill the entries' tensors. The bytes for a meta tensor are only hashed."""
        hashes = {name: xxhash.xxh3_64() for name in entries}
        file_bytes = os.fstat(file.fileno()).st_size
        arriving: deque[tuple[list[_Piece], torch.Tensor, int]] = deque()

        def take_oldest() -> None:
            batch, buffer, start = arriving.popleft()
            _wait(requests, leaving=len(arriving))
            for piece in batch:
                memory = piece.within(buffer, start)
                hashes[piece.name].update(memory.numpy().data)
                if observe is not None:
                    observe(piece.name, piece.start, memory.numpy().data)
                if not piece.tensor.is_meta:
                    _scatter(piece, memory)

        with _in_flight() as requests:
            for batch, buffer in zip(self._batches(entries), itertools.cycle(self._buffers)):
                if len(arriving) == _BUFFERS:
                    take_oldest()
                start = batch[0].offset - batch[0].offset % ALIGNMENT
                stop = min(round_up(batch[-1].end_offset, ALIGNMENT), file_bytes)
                requests.append(self._queue.read(file, start, buffer[: stop - start]))
                arriving.append((batch, buffer, start))
            while arriving:
                take_oldest()
        return {name: state.hexdigest() for name, state in hashes.items()}

    def checksum(self, tensor: torch.Tensor) -> str:
        state = xxhash.xxh3_64()
        for piece in self._pieces("", Entry(tensor, 0)):
            memory = piece.within(self._buffers[0], piece.offset)
            _gather(piece, memory)
            state.update(memory.numpy().data)
        return state.hexdigest()

    def _batches(self, entries: Mapping[str, Entry]) -> Iterator[list[_Piece]]:
        batch: list[_Piece] = []
        for name, entry in entries.items():
            for piece in self._pieces(name, entry):
                if batch and piece.end_offset - batch[0].offset > self._batch_bytes:
                    yield batch
                    batch = []
                batch.append(piece)
        if batch:
            yield batch

    def _pieces(self, name: str, entry: Entry) -> Iterator[_Piece]:
        tensor, step = entry.tensor.detach(), self._batch_bytes
        if isinstance(tensor, PagedTensor):
            # Whole pages: writing part of one means reading the rest.
            step = step - step % block_of(tensor).page_bytes or step
        for start in range(0, tensor.nbytes, step):
            yield _Piece(name, tensor, start, min(start + step, tensor.nbytes), entry.offset + start)


@contextlib.contextmanager
def _in_flight() -> Iterator[deque[Request]]:
    requests: deque[Request] = deque()
    try:
        yield requests
    finally:
        for request in requests:
            with contextlib.suppress(OSError):  # another error is already on its way up
                if not request.cancel():
                    request.wait()


def _wait(requests: deque[Request], *, leaving: int) -> None:
    while len(requests) > leaving:
        requests[0].wait()
        requests.popleft()


def _gather(piece: _Piece, memory: torch.Tensor) -> None:
    tensor = piece.tensor
    if (
        isinstance(tensor, PagedTensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    ):
        _read_around_the_cache(tensor, first_byte(tensor) + piece.start, memory)
        return
    for part, staged in _matching_parts(piece, memory):
        staged.copy_(part)


def _read_around_the_cache(tensor: PagedTensor, start: int, memory: torch.Tensor) -> None:
    """Nothing is evicted, so that a run can be saved from a swap drive that takes no more writes.

    An update that was put off then has nowhere to leave its results. It runs here on copies, and stays pending.
    """
    handle, is_local = handle_of(tensor), block_of(tensor).remote is None
    with handle.pager.guard.lock if is_local else contextlib.nullcontext():  # a `Remote` is not read under it
        work = handle.pending
        if is_local and isinstance(work, Deferred) and work.can_preview(handle):
            handle.pager.read(handle.block, [(start, memory)])
            work.preview(handle, start, memory)
        else:
            handle.bring_up_to_date()
            handle.pager.read(handle.block, [(start, memory)])


def _scatter(piece: _Piece, memory: torch.Tensor) -> None:
    tensor = piece.tensor
    if piece.start == 0 and isinstance(tensor, PagedTensor) and is_whole_block(tensor):
        tensor.zero_()  # moves no bytes, and the old ones, which may be unreadable, are then never fetched
    with torch.inference_mode(tensor.is_inference()):
        for part, staged in _matching_parts(piece, memory):
            part.copy_(staged)


def _matching_parts(piece: _Piece, memory: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    elements, itemsize = memory.view(piece.tensor.dtype), piece.tensor.itemsize
    for part in _row_major_views(piece.tensor, piece.start // itemsize, piece.stop // itemsize):
        yield part, elements[: part.numel()].view(part.shape)
        elements = elements[part.numel() :]


def _row_major_views(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that hold, in turn, the elements `[start, stop)` of the flattened tensor, whatever its strides."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    row = math.prod(tensor.shape[1:])
    while start < stop:
        index, column = divmod(start, row)
        if column == 0 and (rows := (stop - start) // row):
            yield tensor[index : index + rows]
            start += rows * row
        else:
            count = min(row - column, stop - start)
            yield from _row_major_views(tensor[index], column, column + count)
            start += count
