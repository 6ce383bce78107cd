"""Lets one caller at a time at the caches, and nobody once they are closed or have been forked."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from accelerators import Accelerator
from offload_core._errors import OffloadError, StorageError, UnsupportedError
from offload_core._interrupts import interrupts_held
from offload_core._paging.aliases import Aliases
from offload_core._paging.block import Block
from offload_core._paging.caches import Caches
from offload_core._paging.peers import Peers


class Guard:
    def __init__(self, accelerator: Accelerator, caches: Caches, aliases: Aliases) -> None:
        self.lock = threading.RLock()
        self.is_busy = False
        self.refusal: str | None = None
        self.peers: Peers | None = None
        self.dead_blocks: deque[Block] = deque()  # they die at any moment, and the next caller frees them
        self._accelerator = accelerator
        self._caches = caches
        self._aliases = aliases

    def check_usable(self) -> None:
        if self.refusal is not None:
            raise OffloadError(self.refusal)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        self.check_usable()  # before the lock, which a fork may have copied while it was held
        with self.lock, interrupts_held:
            self.check_usable()
            if self.is_busy:
                raise OffloadError(
                    "A paged tensor was used in the middle of another op on this thread, probably from a "
                    "signal handler. Set a flag there, and act on it in the training loop."
                )
            if self._accelerator.is_capturing():
                raise UnsupportedError(
                    "A graph cannot be captured over paged tensors: it would keep their addresses, which move. "
                    "Run this model without graph capture, which includes torch.compile's modes "
                    "'reduce-overhead' and 'max-autotune', or capture a plain copy."
                )
            try:
                self.is_busy = True
                self.free_dead_blocks()
                yield
            except StorageError as error:
                if self.peers is not None:
                    self.peers.fail(str(error))
                raise
            finally:
                self.is_busy = False
                if self.peers is not None and self._caches.device is not None:
                    self._caches.device.link.mark_end_of_work()
                if self._aliases.may_be_mapped:
                    self._aliases.quiet_for_mappings()

    def free_dead_blocks(self) -> None:
        while self.dead_blocks:
            block = self.dead_blocks[0]
            if self._caches.blocks.get(block.key) is block:
                self._aliases.forget(block)
                self._caches.remove(block)
            block.pages.clear()
            self.dead_blocks.popleft()

    def refuse_after_fork(self) -> None:
        self.lock, self.peers = threading.RLock(), None
        self.refusal = self.refusal or (
            "A paged tensor was used in a forked process, such as a DataLoader worker, but its bytes "
            "belong to the parent. Give the worker a plain copy: torch.empty(t.shape, dtype=t.dtype).copy_(t)."
        )
