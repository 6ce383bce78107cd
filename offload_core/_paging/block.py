"""The records that the paging layer works on. docs/architecture.md explains how they relate."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from aio_kernels import ALIGNMENT
from offload_core._sizes import round_up

if TYPE_CHECKING:
    import mmap

    from accelerators import Event, Stream
    from aio_kernels import Request
    from offload_core._storage.source import SourceFile
    from offload_core._storage.swap import Slot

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
    ACTIVATIONS = "activations"
    OTHER = "other"


class Access(enum.Enum):
    READ = enum.auto()
    UPDATE = enum.auto()
    OVERWRITE = enum.auto()  # every byte is written, and none is read


class Home(enum.Enum):
    """Where a page's newest bytes are, unless its frame is dirty."""

    ZERO = enum.auto()
    SOURCE = enum.auto()
    SWAP = enum.auto()
    DEVICE = enum.auto()  # only in its buffer; a frame, if it has one, holds nothing


_ON_DISK = (Home.SOURCE, Home.SWAP)


class Content(enum.Enum):
    """What a page's frame holds."""

    NOTHING = enum.auto()
    CLEAN = enum.auto()
    DIRTY = enum.auto()


class Origin(NamedTuple):
    source: SourceFile
    offset: int


@dataclass(slots=True)
class Forecast:
    """When an op last used some pages, and how many ticks it took, when last seen, until they were needed again."""

    tick: int = 0
    gap: int = 0


class Slab(NamedTuple):
    """Pinned memory, as the backend gave it."""

    memory: torch.Tensor
    window: Window
    number: int


@dataclass(slots=True, eq=False, repr=False)
class Frame:
    """A run of a slab, linked to its neighbours. It is free if it has no page."""

    slab: Slab
    offset: int
    nbytes: int
    before: Frame | None = None
    after: Frame | None = None
    page: Page | None = None

    def first_bytes(self, nbytes: int) -> torch.Tensor:
        return self.slab.memory[self.offset : self.offset + nbytes]


@dataclass(slots=True, eq=False, repr=False)
class Page:
    """The unit of disk I/O, and the one record of where its bytes are in all three tiers."""

    block: Block
    start: int
    stop: int
    frame_bytes: int
    home: Home
    slot: Slot | None = None  # in the swap space, from when it is written there until it changes
    checksums: bytes | None = None  # of each `ALIGNMENT` bytes that were last written to the swap space
    buffer: Buffer | None = None  # if set, it has the newest bytes
    frame: Frame | None = None
    content: Content = Content.NOTHING
    pinned: bool = False
    # A frame travels with whatever is still using it: a disk request (a read if it holds
    # nothing, else a write), a copy to the device, a copy from the device.
    request: Request | None = None
    upload: Event | None = None
    download: Event | None = None
    forecast: Forecast | None = None  # of its last use
    next_use_tick: int = 0

    @property
    def memory(self) -> torch.Tensor:
        assert self.frame is not None
        return self.frame.first_bytes(self.frame_bytes)

    @property
    def is_on_disk_only(self) -> bool:
        return self.content is Content.NOTHING and self.request is None and self.home in _ON_DISK

    @property
    def is_zero(self) -> bool:
        return self.home is Home.ZERO and self.content is not Content.DIRTY


class Buffer:
    """Device memory that holds a run of one block's pages: a whole tensor, or a tile."""

    def __init__(self, pages: list[Page], storage: torch.UntypedStorage, stream: Stream) -> None:
        self.pages = list(pages)
        self.start, self.stop = pages[0].start, pages[-1].stop
        self.nbytes = self.stop - self.start
        self.storage, self.window = storage, Window(storage, -self.start)
        self.stream = stream  # the one in whose order this memory is reused once it is freed
        # The copies that the compute stream has not waited for yet.
        self.upload: Event | None = None
        self.download: Event | None = None
        self.is_dirty = self.is_small = self.pinned = False
        self.next_use_tick = 0
        self.views: dict[Hashable, torch.Tensor] = {}  # plain tensors over it, by layout

    def bytes_of(self, pages: Sequence[Page]) -> torch.Tensor:
        return self.window.bytes(pages[0].start, pages[-1].stop)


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
        self.mapping: mmap.mmap | None = None  # once there is one, the pages keep their slots
        self.is_aliased = False  # then the caches' bytes may be stale
        self.rows_were_read = False
        self.was_read_whole = False
        self.window: Window | None = None  # set only while all of it is in the host cache, in one piece
        self.buffer: Buffer | None = None  # likewise for the device cache
        self.forecast: Forecast | None = None  # in place of the pages' own, while it is the same for all
        self.pages: list[Page] = []
        home = Home.SOURCE if origin else Home.ZERO
        for start in range(0, nbytes, page_bytes):
            stop = min(start + page_bytes, nbytes)
            self.pages.append(Page(self, start, stop, round_up(stop - start, ALIGNMENT), home))
        self.frame_bytes = round_up(nbytes, ALIGNMENT)

    @functools.cached_property
    def read_on_device(self) -> Span:
        """The commonest use of a weight."""
        return Span(self, 0, self.nbytes, Access.READ, on_device=True)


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

    @property
    def buffer(self) -> Buffer | None:
        """The device memory that holds all of it, if any does."""
        buffer = self.pages[0].buffer
        return buffer if buffer is not None and self.stop <= buffer.stop else None

    def replaces(self, page: Page) -> bool:
        """Whether the page's old bytes do not matter."""
        return self.access is Access.OVERWRITE and self.start <= page.start and page.stop <= self.stop

    def split(self, max_bytes: int = 0) -> list[Span]:
        """Spans of whole pages: as many as fit `max_bytes`, and at least one."""
        count = max(max_bytes // self.block.page_bytes, 1)
        groups = (self.pages[index : index + count] for index in range(0, len(self.pages), count))
        bounds = ((max(self.start, pages[0].start), min(self.stop, pages[-1].stop)) for pages in groups)
        return [Span(self.block, start, stop, self.access, self.on_device) for start, stop in bounds]


class Window(NamedTuple):
    """Where a pinned span is: byte `b` of its block is byte `shift + b` of `storage`."""

    storage: torch.UntypedStorage
    shift: int

    def __repr__(self) -> str:  # a storage prints every one of its bytes
        return f"Window({self.storage.nbytes()} bytes on {self.storage.device}, shift={self.shift})"

    def bytes(self, start: int, stop: int) -> torch.Tensor:
        memory = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return memory.set_(self.storage, self.shift + start, (stop - start,), (1,))


class Remote(ABC):
    """Keeps a block's bytes in place of the caches. It needs the pager's lock, so its callers must not hold that."""

    @property
    @abstractmethod
    def is_changing(self) -> bool:
        """Whether it is being written, as in an optimizer's step."""

    @abstractmethod
    def dispatch(self, call: Any, rule: Callable[[Any], Any]) -> Any:
        """Run an op that has this block among its operands, by `rule` or in a better way."""

    @abstractmethod
    def pin(self, label: Hashable, span: Span) -> contextlib.AbstractContextManager[Window]: ...

    @abstractmethod
    def read(self, pieces: Iterable[tuple[int, torch.Tensor]]) -> None: ...

    @abstractmethod
    def whole_copy(self) -> Any:
        """The handle of an ordinary block with the same bytes. Writes to it go nowhere."""


def are_adjacent(pages: Sequence[Page]) -> bool:
    """Whether all the pages have frames, side by side and in order."""
    frame = pages[0].frame
    for page in pages:
        if frame is None or frame.page is not page:
            return False
        frame = frame.after
    return True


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
