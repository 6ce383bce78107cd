"""Copies between the host cache and buffers. Unlike an op, a copy needs no adjacent frames, and no wait of the host."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from accelerators import Stream
from aio_kernels import Priority
from offload_core._paging.block import Access, Buffer, Content, Home, Page, Span
from offload_core._paging.host import HostCache
from offload_core._paging.link import Link


class Staging:
    def __init__(self, host: HostCache, link: Link) -> None:
        self.link = link
        self._host = host
        self._disk = host.disk

    def has_ready(self, pages: Sequence[Page], tick: int) -> bool:
        """Whether the pages can be uploaded with no wait for the disk. If not, their reads are started."""
        late = [page for page in pages if page.content is Content.NOTHING and page.home is not Home.ZERO]
        if any(page.is_on_disk_only for page in late):
            self._host.prefetch(Span(pages[0].block, pages[0].start, pages[-1].stop, Access.READ, True), tick)
        return all(self._disk.is_idle(page) and page.content is not Content.NOTHING for page in late)

    def upload(self, buffer: Buffer, pages: Sequence[Page], tick: int) -> None:
        """Start filling a new buffer. If that fails, it may be dropped at once."""
        link = self.link
        # Its memory may have been freed by an op that is still running.
        link.uploads.wait(link.compute.record())
        try:
            for run, frames in self._stage(pages, Access.READ, tick):
                buffer.upload = link.copy(link.uploads, buffer.bytes_of(run), frames)
                for page in run:
                    page.upload = buffer.upload
        except BaseException:
            link.release(buffer)
            raise

    def download(self, buffer: Buffer, pages: Sequence[Page], tick: int, *, after: Stream) -> None:
        """Start saving pages of the buffer, which are next needed at `tick`."""
        link = self.link
        link.downloads.wait(after.record())
        for run, frames in self._stage(pages, Access.OVERWRITE, tick):
            buffer.download = link.copy(link.downloads, frames, buffer.bytes_of(run))
            self._host.may_be_dirty = True
            for page in run:
                page.download, page.content, page.home = buffer.download, Content.DIRTY, Home.ZERO

    def supersede(self, pages: Iterable[Page]) -> None:
        """The device has newer bytes. The frames stay, for their download."""
        for page in pages:
            if page.request is not None:
                self._disk.abandon(page)
            self._disk.take_slot(page)
            self._host.prefetched.pop(page, None)
            page.block.window, page.content, page.home = None, Content.NOTHING, Home.DEVICE

    def _stage(
        self, pages: Sequence[Page], access: Access, tick: int
    ) -> Iterator[tuple[list[Page], torch.Tensor]]:
        """Frames for one block's pages, in runs that are side by side both there and in the slab.

        Queue each run's copy before asking for the next. The streams order it after earlier copies.
        """
        count = max(self._host.batch_bytes // pages[0].block.page_bytes, 1)
        for index in range(0, len(pages), count):
            yield from self._stage_batch(pages[index : index + count], access, tick)

    def _stage_batch(
        self, pages: Sequence[Page], access: Access, tick: int
    ) -> Iterator[tuple[list[Page], torch.Tensor]]:
        if absent := [page for page in pages if page.frame is None]:
            for page in absent:
                page.next_use_tick = tick
            if not self._place_beside(absent, set(pages), for_download=access is Access.OVERWRITE):
                assert len(pages) > 1  # the others were in the way
                for page in pages:
                    yield from self._stage_batch([page], access, tick)
                return
        if access is Access.READ:
            unread = [page for page in pages if page.content is Content.NOTHING]
            for page in unread:
                if page.request is None:
                    self._disk.start_read(page, Priority.DEMAND)
            for page in unread:
                self._disk.finish(page)
            for page in pages:
                self._host.prefetched.pop(page, None)
        elif self._host.is_oversubscribed:
            self._host.expect(pages, tick)
        runs = [[pages[0]]]
        for before, page in itertools.pairwise(pages):
            assert before.frame is not None
            if before.frame.after is page.frame and before.stop == page.start:
                runs[-1].append(page)
            else:
                runs.append([page])
        for run in runs:
            assert run[0].frame is not None
            yield run, run[0].frame.first_bytes(run[-1].stop - run[0].start)

    def _place_beside(self, pages: Sequence[Page], spared: set[Page], *, for_download: bool) -> bool:
        """In one run if that evicts nothing, since it is then one copy."""

        def may_evict(page: Page) -> bool:
            return not (page.pinned or page in spared)

        return self._host.place(pages, may_evict, seeds=0, for_download=for_download) or all(
            self._host.place([page], may_evict, for_download=for_download) for page in pages
        )
