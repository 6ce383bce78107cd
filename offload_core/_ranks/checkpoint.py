"""All ranks write one checkpoint, and any number of ranks load it."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from offload_core._checkpoint import manifest
from offload_core._checkpoint.folder import Transaction, replacing
from offload_core._checkpoint.header import Entry
from offload_core._checkpoint.load import Load, refusing
from offload_core._checkpoint.reader import Reader
from offload_core._checkpoint.save import Records, Save, Tensors
from offload_core._checkpoint.stream import Stream
from offload_core._errors import CheckpointError, UnsupportedError
from offload_core._ranks.shard import share_of
from offload_core._ranks.storage import Context, storage_of
from offload_core._tensor.layout import CPU, flattened
from offload_core._tensor.paged import PagedTensor, handle_of, is_whole_block, meta_like, new_paged, pager_of

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Failure(NamedTuple):
    reason: str


def save_together(context: Context, describe: Callable[[], Save]) -> None:
    rank, size, job = context.collectives.rank, context.collectives.size, None

    def compare() -> tuple[str, dict[str, Any]]:
        nonlocal job
        job = describe()
        return _digest(job.tensors), job.own

    (digest, _), *others = run_on_all(context, "save a checkpoint", compare)
    if any(theirs != digest for theirs, _ in others):
        raise CheckpointError(
            "The ranks have passed different models or optimizers to save_checkpoint(). Pass the same on all."
        )
    assert job is not None
    job.content[manifest.OTHER_SAVERS] = [own for _, own in others]
    transactions: list[Transaction] = []  # rank 0 alone makes, names and deletes files

    def create_files() -> dict[str, str]:
        if rank != 0:
            return {}
        transactions.append(stack.enter_context(replacing(job.folder)))
        keys = [manifest.file_key(part, saver) for saver in range(size) for part in job.tensors]
        return job.create_files(transactions[0], keys)

    def fill() -> Records:
        own = _assigned_tensors(job.tensors, rank, size)
        for key in own:
            if not (path := job.folder / names[key]).exists():
                raise CheckpointError(
                    f"{path}, which rank 0 has made, is not there for this rank. All ranks must save to one "
                    "folder, on a file system that they share."
                )
        return job.fill(names, own, stream)

    def commit() -> None:
        for transaction in transactions:
            job.commit(transaction, {key: record for each in filled for key, record in each.items()})
        stack.close()

    with job.writing() as stream, contextlib.ExitStack() as stack:
        names = run_on_all(context, "prepare the folder for a checkpoint", create_files)[0]
        filled = run_on_all(context, "write its checkpoint files", fill)
        run_on_all(context, "commit a checkpoint", commit)


def _digest(tensors: dict[str, Tensors]) -> str:
    """Of all that decides which rank writes what."""
    described = {
        part: [(name, tensor.dtype, tensor.shape, bool(storage_of(tensor))) for name, tensor in named.items()]
        for part, named in tensors.items()
        if part != "extra"
    }
    return xxhash.xxh3_64_hexdigest(repr(described).encode())


def _assigned_tensors(tensors: dict[str, Tensors], rank: int, size: int) -> dict[str, Tensors]:
    """By file. Each sharded tensor is written whole by some rank. Of what every rank has, rank 0's is saved."""
    assigned = dict(tensors)
    for part in assigned.keys() - {"extra"}:
        sizes = {name: tensor.nbytes for name, tensor in assigned[part].items() if storage_of(tensor)}
        ranks = _assign(sizes, size, sum(t.nbytes for name, t in assigned[part].items() if name not in sizes))
        assigned[part] = {name: t for name, t in assigned[part].items() if ranks.get(name, 0) == rank}
    return {manifest.file_key(part, rank): named for part, named in assigned.items()}


class LoadTogether(Load):
    def __init__(
        self, context: Context, folder: Path, model: nn.Module, optimizer: Optimizer | None, strict: bool
    ) -> None:
        super().__init__(context.pager, folder, model, optimizer, strict)
        self._context, self.saver = context, context.collectives.rank

    def new_reader(self, stream: Stream) -> Reader:
        return _ShardReader(self._context, self.folder, stream)

    def run(self) -> None:
        context, shared = self._context, dict[str, _ShardReader]()

        def check() -> tuple[list[str], dict[str, dict[str, list[str]]]]:
            self.check(stream, files)
            for part, reader in self.readers.items():
                if part != "extra" and isinstance(reader, _ShardReader):
                    shared[part] = reader
            with refusing(self.folder):
                checksums = {part: reader.verify_assigned() for part, reader in shared.items()}
            return [*manifest.file_names(self.saved), *shared], checksums

        with self.reading() as (stream, files):
            notes = run_on_all(context, "load a checkpoint", check)
            if any(names != notes[0][0] for names, _ in notes):
                raise CheckpointError(
                    f"The ranks have found different checkpoints in {self.folder}, or differ in passing "
                    "optimizer=. Give all the same arguments, and a folder that all can read."
                )
            for _, checksums in notes:
                for part, reader in shared.items():
                    reader.share_checksums |= checksums[part]
            try:
                self.apply()
            except BaseException as error:
                context.rendezvous.fail(f"It could not load a checkpoint: {error}")
                raise
            run_on_all(context, "finish loading a checkpoint", lambda: None)


def warn_if_resized(job: Load, size: int) -> None:
    if (savers := len(manifest.savers(job.saved))) != size and job.saver == 0:
        logger.warning(
            "The checkpoint was saved by %d ranks and is loaded by %d. Ranks that were there get their own "
            "`extra` and random state; any others get rank 0's `extra`, and keep their random state.",
            savers,
            size,
        )


class _ShardReader(Reader):
    """The ranks verify the files between them, and then each reads only its share of a sharded tensor."""

    def __init__(self, context: Context, folder: Path, stream: Stream) -> None:
        super().__init__(context.pager, folder, stream)
        self._context, self._rank, self._size = context, context.collectives.rank, context.collectives.size
        self.share_checksums: dict[str, list[str]] = {}  # of each rank's share, for what has been verified

    def verify(self, names: Iterable[str] | None = None) -> None:
        super().verify(set(self._files if names is None else names) - self.share_checksums.keys())

    def verify_assigned(self) -> dict[str, list[str]]:
        """Returns the `share_checksums` of those tensors."""
        ranks = _assign({name: self.layout(name).nbytes for name in self._files}, self._size)
        layouts = {name: self.layout(name) for name, rank in ranks.items() if rank == self._rank}
        hashes = {name: [xxhash.xxh3_64() for _ in range(self._size)] for name in layouts}

        def observe(name: str, start: int, data: memoryview) -> None:
            layout = layouts[name]
            for rank, state in enumerate(hashes[name]):
                share = share_of(layout.numel(), rank, self._size)
                low, high = (max(index * layout.itemsize - start, 0) for index in (share.start, share.stop))
                state.update(data[low:high])

        self._read_whole(layouts, observe)
        return {name: [state.hexdigest() for state in states] for name, states in hashes.items()}

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        sharded = {name: t for name, t in targets.items() if isinstance(t, PagedTensor) and storage_of(t)}
        super().read({name: target for name, target in targets.items() if name not in sharded})
        if not sharded:
            return
        for target in sharded.values():
            handle_of(target).release_dependents()
        with self._context.rendezvous.writing(("load", len(sharded)), "load a checkpoint"):
            shares = [self._give_up_values(target) for target in sharded.values()]
            for (name, target), values in zip(sharded.items(), shares, strict=True):
                self._read_share(name, target, values)

    def _give_up_values(self, tensor: PagedTensor) -> torch.Tensor:
        storage = storage_of(tensor)
        assert storage is not None
        if storage.context is not self._context or not is_whole_block(tensor):
            raise UnsupportedError(
                f"A checkpoint cannot be loaded into part of {storage.title}, or by another engine than its own."
            )
        local = storage.values()
        assert isinstance(local, PagedTensor)
        handle_of(local).abandon_pending()
        storage.note_change()
        return local

    def _read_share(self, name: str, target: PagedTensor, values: torch.Tensor) -> None:
        share = share_of(target.numel(), self._rank, self._size)
        if not target.is_contiguous():  # a share goes by memory order, and the file by rows
            whole = new_paged(pager_of(target), meta_like(target), CPU)
            self._read_whole({name: whole})
            values.copy_(flattened(whole)[share])
            return
        checksum = self.share_checksums[name][self._rank]
        if target.requires_grad or not self.is_unchanged_original(values, checksum):
            entry = Entry(values, self._entries[name].offset + share.start * target.itemsize)
            self._check(self._stream.read(self._files[name], {name: entry}), {name: checksum})


def _assign(sizes: Mapping[str, int], ranks: int, head_start: int = 0) -> dict[str, int]:
    """A rank for each name, so that all get about as many bytes. Rank 0 has `head_start` already."""
    loads, assigned = [head_start] + [0] * (ranks - 1), {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        assigned[name] = loads.index(min(loads))
        loads[assigned[name]] += sizes[name]
    return assigned


def run_on_all(context: Context, activity: str, work: Callable[[], T]) -> list[T]:
    """Every rank's result. If the work fails on one rank, this raises on all."""
    try:
        result = work()
    except Exception as error:
        context.rendezvous.barrier(activity, activity, _Failure(str(error)))
        raise
    except BaseException as error:
        context.rendezvous.fail(f"It was interrupted when it was to {activity} ({error!r}).")
        raise
    notes: list[Any] = context.rendezvous.barrier(activity, activity, result)
    for rank, note in enumerate(notes):
        if isinstance(note, _Failure):
            raise CheckpointError(f"Rank {rank} could not {activity}: {note.reason}")
    return notes
