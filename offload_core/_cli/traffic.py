"""The disk traffic of one rank of `offload finetune`, from a dry run of its steps through the host cache."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from offload_core._cli.footprint import Footprint
from offload_core._cli.jobs import Planning
from offload_core._cli.rehearsal import Role, Touch
from offload_core._optim.update import state_dtype, state_names
from offload_core._paging.block import Access, Block, Home, Kind, Span, choose_page_bytes
from offload_core._paging.dry_run import dry_caches
from offload_core._paging.order import Pass
from offload_core._ranks.budget import BUCKETS_IN_TRANSIT
from offload_core._settings import MIN_PAGED_BYTES
from offload_core._tensor.placing import Place, Placing
from offload_core._tensor.tiles import tile_bytes_in

# Steps to warm up, and steps to measure. Where much of the state is cached, steps differ by a fifth.
_FEW_STEPS, _MANY_STEPS = (3, 2), (4, 12)
# These keep a huge run quick to plan. Further batches are like the later ones, pages can grow, and a cache that is
# smaller than this share of the state saves next to nothing either way.
_MAX_BATCHES, _MAX_MEASURED_BATCHES, _MAX_PAGES, _LEAST_CACHED_SHARE = 8, 32, 3000, 1 / 64


class Traffic(NamedTuple):
    read: int
    written: int


def of_a_step(
    weights: Sequence[torch.Tensor],
    touches: Sequence[Touch],
    job: Planning,
    cache_bytes: int,
    is_on_host: bool,
) -> Traffic:
    run = _Run(weights, job, cache_bytes, is_on_host)
    touches = [touch for touch in touches if weights[touch.weight].nbytes >= MIN_PAGED_BYTES]
    batches = min(job.recipe.accumulate, _MAX_BATCHES)
    warm, measured = _MANY_STEPS if 4 * cache_bytes > run.state_bytes else _FEW_STEPS
    steps = []
    for _ in range(warm + min(measured, _MAX_MEASURED_BATCHES // batches)):
        costs = torch.tensor([run.batch(touches) for _ in range(batches)], dtype=torch.float64)
        further = (job.recipe.accumulate - batches) * costs[batches // 2 :].mean(0)
        steps.append(costs.sum(0) + further + torch.tensor(run.step()))
    return Traffic(*torch.stack(steps[warm:]).mean(0).long().tolist())


class _Run:
    """Uses blocks in the order, and in the pieces, that the tensor layer and AdamW would."""

    def __init__(
        self, weights: Sequence[torch.Tensor], job: Planning, cache_bytes: int, is_on_host: bool
    ) -> None:
        self._weights, self._ranks, self._is_on_host = weights, job.ranks, is_on_host
        self._is_partitioned = job.ranks > 1 and job.partition_weights
        self._budget_bytes = cache_bytes
        self.state_bytes = state_bytes = Footprint.of(weights).training_state // job.ranks
        self._capacity = max(cache_bytes, int(state_bytes * _LEAST_CACHED_SHARE))
        self._cache = dry_caches(self._capacity)
        self._coarseness = max(state_bytes // (_MAX_PAGES * choose_page_bytes([1], 4, cache_bytes)), 1)
        self._blocks: dict[tuple[int, str], Block] = {}
        self._awaiting_update: set[int] = set()
        self._needing_norm: set[int] = set()
        self._counted = Traffic(0, 0)
        self._is_backward = False

    def batch(self, touches: Sequence[Touch]) -> Traffic:
        looked_up = {touch.weight for touch in touches if touch.role is Role.LOOK_UP}
        self._is_backward = False
        self._cache.begin_pass(Pass("forward"))
        for index, role, is_backward in touches:
            if is_backward and not self._is_backward:
                self._end(Pass("forward"))
                self._is_backward = True
            self._update(index)
            if role is Role.GRADIENT:
                self._take_gradient(index, index in looked_up)
            elif role is Role.READ or self._is_gathered_whole(index):
                self._read(index)
            else:
                self._weight(index)  # rows go around the cache
        self._end(Pass("backward"))
        return self._count()

    def step(self) -> Traffic:
        for index in sorted(self._needing_norm):
            self._use_whole("norm", self._blocks[index, "gradient"], Access.READ)
        self._needing_norm.clear()
        self._awaiting_update = {index for index, name in self._blocks if name == "gradient"}
        if self._ranks > 1 and not self._is_partitioned:
            for index in sorted(self._awaiting_update):
                self._update(index)
                self._use_in_tiles("exchange", {self._weight(index): Access.OVERWRITE})
        self._end(Pass("step"))
        return self._count()

    def _is_gathered_whole(self, index: int) -> bool:
        return self._is_partitioned and self._weights[index].nbytes <= self._budget_bytes

    def _update(self, index: int) -> None:
        if index not in self._awaiting_update:
            return
        self._awaiting_update.remove(index)
        weight, gradient = self._weights[index], self._blocks.pop((index, "gradient"))
        state = [
            self._block(index, name, state_dtype(weight).itemsize) for name in state_names(weight, False)
        ]
        accesses = dict.fromkeys([self._weight(index), *state], Access.UPDATE)
        self._use_in_tiles("adamw", {gradient: Access.READ, **accesses})
        self._cache.remove(gradient)

    def _read(self, index: int) -> None:
        weight = self._weights[index]
        block = self._weight(index)
        if self._is_partitioned and block.nbytes > self._capacity // 4:  # it is copied out
            self._use_in_tiles("read", {block: Access.READ})
        else:
            self._use_whole("read", block, Access.READ)
        is_large = weight.dim() == 2 and weight.requires_grad and self._placing.is_large(weight.nbytes)
        if not (is_large and self._is_backward) or (index, "product") in self._blocks:
            return
        place = self._placing.of_product(weight.nbytes)
        if place is Place.CACHE:
            self._use_whole("product", self._block(index, "product", is_whole=True), Access.OVERWRITE)
        elif place is Place.TILES:
            self._use_in_tiles("product", {self._block(index, "product", is_whole=True): Access.OVERWRITE})

    @property
    def _placing(self) -> Placing:
        return Placing(self._budget_bytes, self._is_on_host, self._cache.is_short)

    def _take_gradient(self, index: int, is_looked_up: bool) -> None:
        """A large weight's comes in paged parts, one for a product and one for a look-up."""
        is_never_plain = self._placing.is_never_plain(self._weights[index].nbytes)
        if is_looked_up and is_never_plain:
            self._use_in_tiles("rows", {self._block(index, "rows", is_whole=True): Access.UPDATE})
        parts = [
            self._blocks.pop(key) for name in ("product", "rows") if (key := (index, name)) in self._blocks
        ]
        if len(parts) == 2:
            total = self._block(index, "sum", is_whole=True)
            self._use_in_tiles("sum", {total: Access.OVERWRITE, **dict.fromkeys(parts, Access.READ)})
            self._remove(parts)
            parts = [self._blocks.pop((index, "sum"))]
        elif parts and (self._ranks > 1 or (is_looked_up and not is_never_plain)):  # read into plain memory
            self._use_whole("sum", parts[0], Access.READ)
            self._remove(parts)
            parts = []
        if (gradient := self._blocks.get((index, "gradient"))) is not None:
            self._use_in_tiles("add", {gradient: Access.UPDATE, **dict.fromkeys(parts, Access.READ)})
            self._remove(parts)
            self._needing_norm.add(index)
        elif parts and self._ranks == 1:
            self._blocks[index, "gradient"] = parts[0]
            self._needing_norm.add(index)
        else:
            self._fill(index, self._block(index, "gradient"))
            self._remove(parts)

    def _fill(self, index: int, gradient: Block) -> None:
        chunk = self._budget_bytes // (BUCKETS_IN_TRANSIT * self._ranks) * self._coarseness
        if self._ranks > 1 and gradient.nbytes > chunk:  # it arrives in pieces, and with no norm
            starts = range(0, gradient.nbytes, chunk)
            parts = [Span(gradient, at, min(at + chunk, gradient.nbytes), Access.UPDATE) for at in starts]
            self._needing_norm.add(index)
        else:
            parts = Span(gradient, 0, gradient.nbytes, Access.OVERWRITE).split(self._cache.host.batch_bytes)
        for part in parts:
            self._use("fill", [part])

    def _weight(self, index: int) -> Block:
        return self._block(index, "weight", is_whole=not self._is_partitioned)

    def _block(self, index: int, name: str, itemsize: int | None = None, *, is_whole: bool = False) -> Block:
        """By default this rank's share."""
        if (index, name) not in self._blocks:
            weight = self._weights[index]
            shape = (
                weight.shape if is_whole or self._ranks == 1 else torch.Size([weight.numel() // self._ranks])
            )
            itemsize = itemsize or weight.itemsize
            page_bytes = choose_page_bytes(shape, itemsize, self._budget_bytes) * self._coarseness
            key, nbytes = self._cache.unused_key((index, name)), shape.numel() * itemsize
            block = Block(key=key, nbytes=nbytes, page_bytes=page_bytes, kind=Kind.OTHER, origin=None)
            for page in block.pages:
                page.home = Home.SWAP if name == "weight" else Home.ZERO
            self._cache.add(block)
            self._blocks[index, name] = block
        return self._blocks[index, name]

    def _use_whole(self, label: Hashable, block: Block, access: Access) -> None:
        if block.frame_bytes > self._capacity:
            self._use_in_tiles(label, {block: access})
        else:
            self._use(label, [Span(block, 0, block.nbytes, access)])

    def _use_in_tiles(self, label: Hashable, accesses: dict[Block, Access]) -> None:
        """Blocks that are used together have pages that line up."""
        pages = max(tile_bytes_in(self._capacity) // sum(block.page_bytes for block in accesses), 1)
        tiles = [
            Span(block, 0, block.nbytes, access).split(pages * block.page_bytes)
            for block, access in accesses.items()
        ]
        # A whole weight is longer than this rank's share of the state.
        for spans in zip(*tiles, strict=False):
            self._use(label, spans)

    def _use(self, label: Hashable, spans: Sequence[Span]) -> None:
        with self._cache.pin((label, self._is_backward), spans):
            pass

    def _end(self, label: Pass) -> None:
        self._cache.end_pass(label)
        self._cache.settle()

    def _remove(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._cache.remove(block)

    def _count(self) -> Traffic:
        """Since the last count."""
        before, stats = self._counted, self._cache.stats
        self._counted = Traffic(stats.bytes_read, stats.bytes_written)
        return Traffic(self._counted.read - before.read, self._counted.written - before.written)
