"""The records that the paging layer works on. docs/architecture.md explains how they relate."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from aio_kernels import ALIGNMENT
from offload_core._sizes import round_up

if TYPE_CHECKING:
    import mmap

    from accelerators import Event
    from aio_kernels import Request
    from offload_core._paging.arena import Frame
    from offload_core._paging.order import Use
    from offload_core._paging.remote import Remote
    from offload_core._storage.checksums import Checksums
    from offload_core._storage.source import SourceFile
    from offload_core._storage.swap import Extent

_PAGE_QUANTUM_ELEMENTS = ALIGNMENT // 2
_MAX_PAGE_ELEMENTS = 4 << 20
# Each page costs Python time in every step. With fewer still, prefetched tiles would crowd the cache.
_PAGES_PER_BUDGET = 24
# A tensor a little longer than a page stays in one, since a short tail costs as much time as a whole page.
_MOST_IN_ONE_PAGE = 1.25


class Kind(enum.Enum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    OTHER = "other"


class Access(enum.Enum):
    READ = enum.auto()
    UPDATE = enum.auto()
    OVERWRITE = enum.auto()  # every byte is written, and none is read


class Home(enum.Enum):
    """Where a page's bytes are, unless it is dirty."""

    ZERO = enum.auto()
    SOURCE = enum.auto()
    SWAP = enum.auto()


class Content(enum.Enum):
    """What a page's frame holds."""

    NOTHING = enum.auto()
    CLEAN = enum.auto()
    DIRTY = enum.auto()


class Origin(NamedTuple):
    source: SourceFile
    offset: int


class Page:
    """The unit of caching and of disk I/O."""

    __slots__ = (
        "block",
        "checksums",
        "content",
        "download",
        "frame",
        "frame_bytes",
        "home",
        "index",
        "last_use",
        "next_use_tick",
        "pinned",
        "request",
        "start",
        "stop",
        "upload",
        "used_tick",
    )

    def __init__(self, block: Block, index: int) -> None:
        self.block = block
        self.index = index
        self.start = index * block.page_bytes
        self.stop = min(self.start + block.page_bytes, block.nbytes)
        self.frame_bytes = round_up(self.stop - self.start, ALIGNMENT)
        self.home = Home.SOURCE if block.origin else Home.ZERO
        self.checksums: Checksums | None = None  # of what was last written to the swap space
        self.frame: Frame | None = None
        self.content = Content.NOTHING
        self.pinned = False
        # A frame travels with whatever is still using it: a disk request (a read if it holds
        # nothing, else a write), a copy to the device, a copy from the device.
        self.request: Request | None = None
        self.upload: Event | None = None
        self.download: Event | None = None
        self.last_use: Use | None = None
        self.used_tick = 0
        self.next_use_tick = 0

    @property
    def memory(self) -> torch.Tensor:
        assert self.frame is not None
        return self.frame.memory

    @property
    def is_on_disk_only(self) -> bool:
        return self.content is Content.NOTHING and self.request is None and self.home is not Home.ZERO


class Block:
    """The bytes behind one paged tensor and its views: what a storage is to a plain tensor."""

    def __init__(self, *, key: int, nbytes: int, page_bytes: int, kind: Kind, origin: Origin | None) -> None:
        # A block that takes another's place, like the next step's gradient, gets the same key.
        self.key = key
        self.nbytes = nbytes
        self.page_bytes = page_bytes
        self.kind = kind
        self.origin = origin
        self.remote: Remote | None = None  # if set, the caches and the swap space know nothing of the block
        self.extent: Extent | None = None
        self.mapping: mmap.mmap | None = None
        self.rows_were_read = False
        self.was_read_whole = False
        self.window: Window | None = None  # set only while all of it is in the host cache, in one piece
        self.pages = [Page(self, index) for index in range(-(-nbytes // page_bytes))]
        self.frame_bytes = sum(page.frame_bytes for page in self.pages)


class Span:
    """The bytes `[start, stop)` of a block, as one op uses them."""

    __slots__ = ("access", "block", "frame_bytes", "on_device", "pages", "start", "stop")

    def __init__(self, block: Block, start: int, stop: int, access: Access, on_device: bool = False) -> None:
        self.block = block
        self.start = start
        self.stop = stop
        self.access = access
        self.on_device = on_device
        self.pages = block.pages[start // block.page_bytes : -(-stop // block.page_bytes)]
        self.frame_bytes = self.pages[-1].start + self.pages[-1].frame_bytes - self.pages[0].start

    def replaces(self, page: Page) -> bool:
        """Whether the page's old bytes do not matter."""
        return self.access is Access.OVERWRITE and self.start <= page.start and page.stop <= self.stop

    def split(self, max_bytes: int = 0) -> list[Span]:
        """Host spans of whole pages: as many as fit `max_bytes`, and at least one."""
        count = max(max_bytes // self.block.page_bytes, 1)
        groups = (self.pages[index : index + count] for index in range(0, len(self.pages), count))
        return [
            Span(self.block, max(self.start, pages[0].start), min(self.stop, pages[-1].stop), self.access)
            for pages in groups
        ]


class Window(NamedTuple):
    """Where a pinned span is: byte `b` of its block is byte `shift + b` of `storage`."""

    storage: torch.UntypedStorage
    shift: int

    def __repr__(self) -> str:  # a storage prints every one of its bytes
        return f"Window({self.storage.nbytes()} bytes on {self.storage.device}, shift={self.shift})"

    def bytes(self, start: int, stop: int) -> torch.Tensor:
        memory = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return memory.set_(self.storage, self.shift + start, (stop - start,), (1,))


def choose_page_bytes(shape: Sequence[int], itemsize: int, budget_bytes: int) -> int:
    """Pages hold whole rows where they can, so that tiles of rows share no page.

    Their length in elements ignores the dtype, so a weight's pages line up with its optimizer state's.
    """
    limit = min(budget_bytes // (_PAGES_PER_BUDGET * 4), _MAX_PAGE_ELEMENTS)
    row = math.prod(shape[1:])
    if len(shape) == 3 and row >= 16 * shape[0]:
        limit = min(limit, row)  # a stack of matrices, such as experts: each can be read alone
    elif limit < math.prod(shape) <= limit * _MOST_IN_ONE_PAGE:
        return round_up(round_up(math.prod(shape), _PAGE_QUANTUM_ELEMENTS) * itemsize, ALIGNMENT)
    whole_rows = math.lcm(row, _PAGE_QUANTUM_ELEMENTS)
    step = whole_rows if 0 < whole_rows <= limit else _PAGE_QUANTUM_ELEMENTS
    return round_up(max(limit // step, 1) * step * itemsize, ALIGNMENT)
