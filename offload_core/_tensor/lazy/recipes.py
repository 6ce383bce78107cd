"""Recipes for the rows of a matrix. They never change, and hold nothing that the program can write to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from offload_core._tensor.call import Call, budget_of, fits, run
from offload_core._tensor.layout import Rows, runs, slices
from offload_core._tensor.matmul import row_tiles
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.snapshot import compact_copy, snapshot

Fetch = Callable[["Recipe", Rows], torch.Tensor]
_MM, _ADDMM = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


class Tiling(NamedTuple):
    device: torch.device
    batch_rows: int  # for each pass over the head's weight
    tile_rows: int  # for the other ops; it divides `batch_rows`


class Recipe(ABC):
    def __init__(
        self, height: int, width: int, dtype: torch.dtype, tiling: Tiling, inputs: Sequence[Recipe] = ()
    ) -> None:
        self.height, self.width, self.dtype, self.tiling, self.inputs = height, width, dtype, tiling, inputs
        self.depth: int = 1 + max((recipe.depth for recipe in inputs), default=0)

    @abstractmethod
    def evaluate(self, rows: Rows, fetch: Fetch) -> torch.Tensor:
        """These rows, in a tensor that must not be written to. `fetch` evaluates an input."""

    def empty(self, height: int) -> torch.Tensor:
        return torch.empty(height, self.width, dtype=self.dtype, device=self.tiling.device)


class Zeros(Recipe):
    def evaluate(self, rows: Rows, fetch: Fetch) -> torch.Tensor:
        return self.empty(1).zero_().expand(len(rows), -1)


class Stored(Recipe):
    """A copy of a matrix that is narrow, or expanded from a small one."""

    def __init__(self, matrix: torch.Tensor, tiling: Tiling) -> None:
        super().__init__(matrix.size(0), matrix.size(1), matrix.dtype, tiling)
        self._matrix = compact_copy(matrix)

    def evaluate(self, rows: Rows, fetch: Fetch) -> torch.Tensor:
        if self._matrix.stride(0) == 0:
            return self._matrix[:1].expand(len(rows), -1)
        return _take(self._matrix, rows)


class Mapped(Recipe):
    """A function that makes each row from the same row of its inputs."""

    def __init__(self, function: Callable[..., torch.Tensor], inputs: Sequence[Recipe]) -> None:
        # On no rows it gives the type of its result, and raises now what it would raise later.
        sample = function(*(recipe.empty(0) for recipe in inputs))
        super().__init__(inputs[0].height, sample.size(1), sample.dtype, inputs[0].tiling, inputs)
        self._function = function

    def evaluate(self, rows: Rows, fetch: Fetch) -> torch.Tensor:
        return self._function(*[fetch(recipe, rows) for recipe in self.inputs])


class Picked(Recipe):
    """Row `i` is row `rows[i]` of input `sources[i]`."""

    def __init__(self, inputs: Sequence[Recipe], sources: Rows, rows: Rows) -> None:
        super().__init__(len(rows), inputs[0].width, inputs[0].dtype, inputs[0].tiling, inputs)
        self.sources, self.rows = sources, rows

    def evaluate(self, rows: Rows, fetch: Fetch) -> torch.Tensor:
        return _merge(self, self.sources[rows], self.rows[rows], lambda i, own: fetch(self.inputs[i], own))


def pick(recipe: Recipe, rows: Rows) -> Recipe:
    if np.array_equal(rows, np.arange(recipe.height)):
        return recipe
    return Picked([recipe], np.zeros_like(rows), rows)


def replace(recipe: Recipe, rows: Rows, values: Recipe) -> Recipe:
    """`recipe` with `values` in the place of these rows, which are distinct."""
    if np.array_equal(rows, np.arange(recipe.height)):
        return values
    if isinstance(recipe, Picked):  # so that a loop over the rows does not nest
        inputs, sources, places = recipe.inputs, recipe.sources.copy(), recipe.rows.copy()
    else:
        inputs, sources, places = [recipe], np.zeros(recipe.height, np.int64), np.arange(recipe.height)
    sources[rows], places[rows] = len(inputs), np.arange(len(rows))
    return Picked([*inputs, values], sources, places)


def add_disjoint(first: Recipe, second: Recipe) -> Recipe | None:
    """Their sum, if each row is zeros in one of them, as in the gradients of a loop over sequences."""
    if not (isinstance(first, Picked) and isinstance(second, Picked) and first.dtype == second.dtype):
        return None
    has_first, has_second = (
        np.array([not isinstance(part, Zeros) for part in recipe.inputs])[recipe.sources]
        for recipe in (first, second)
    )
    if (has_first & has_second).any():
        return None
    sources = np.where(has_second, second.sources + len(first.inputs), first.sources)
    return Picked([*first.inputs, *second.inputs], sources, np.where(has_second, second.rows, first.rows))


class Product(Recipe):
    """`inputs @ weight.T + bias`. It is always computed in the same batches, so a row has the same bits each time."""

    def __init__(
        self, inputs: torch.Tensor, weight: PagedTensor, bias: torch.Tensor | None, tiling: Tiling
    ) -> None:
        super().__init__(len(inputs), len(weight), weight.dtype, tiling)
        self.weight = snapshot(weight)
        self.weight.outlives_engine = True
        self._inputs = compact_copy(inputs)
        self._bias = None if bias is None else compact_copy(bias)
        self._columns = [] if fits([weight], budget_of(weight)) else row_tiles(weight)
        self._last_batch: tuple[int, torch.Tensor] | None = None

    def evaluate(self, rows: Rows, fetch: Fetch) -> torch.Tensor:
        batches, places = np.divmod(rows, self.tiling.batch_rows)
        return _merge(self, batches, places, lambda index, own: _take(self._batch(index), own))

    def forget_batch(self) -> None:
        self._last_batch = None

    def _batch(self, index: int) -> torch.Tensor:
        if (last := self._last_batch) is not None and last[0] == index:
            return last[1]
        last = self._last_batch = None  # its memory is needed
        inputs = self._inputs[index * self.tiling.batch_rows :][: self.tiling.batch_rows]
        if self._columns:
            batch = self.empty(len(inputs))
            for columns in self._columns:
                batch[:, columns] = self._multiply(inputs, columns)
        else:
            batch = self._multiply(inputs, slice(None))
        self._last_batch = index, batch
        return batch

    def _multiply(self, inputs: torch.Tensor, columns: slice) -> torch.Tensor:
        """Past the dispatcher, which would find this product large enough to be lazy."""
        op, addend = (_MM, []) if self._bias is None else (_ADDMM, [self._bias[columns]])
        result: torch.Tensor = run(Call(op, [*addend, inputs, self.weight.tensor[columns].t()], {}))
        return result


class Sweep:
    """Evaluates a recipe tile by tile. What several of its parts need is computed once for a tile."""

    def __init__(self, root: Recipe) -> None:
        self._root = root
        self._readers, unvisited = Counter([root]), [root]
        while unvisited:
            for recipe in unvisited.pop().inputs:
                self._readers[recipe] += 1
                if self._readers[recipe] == 1:
                    unvisited.append(recipe)
        self.products = [recipe for recipe in self._readers if isinstance(recipe, Product)]
        self._shared: dict[tuple[Recipe, bytes], torch.Tensor] = {}

    def tiles(self) -> list[slice]:
        return slices(0, self._root.height, self._root.tiling.tile_rows)

    def batches(self) -> list[slice]:
        return slices(0, self._root.height, self._root.tiling.batch_rows)

    def evaluate(self, span: slice) -> torch.Tensor:
        """The result must not be written to."""
        if span.stop - span.start > self._root.tiling.tile_rows:
            return self.copy(span)
        try:
            return self._fetch(self._root, np.arange(span.start, span.stop))
        finally:
            self._shared.clear()

    def copy(self, span: slice) -> torch.Tensor:
        result = self._root.empty(span.stop - span.start)
        for tile in slices(span.start, span.stop, self._root.tiling.tile_rows):
            result[tile.start - span.start : tile.stop - span.start] = self.evaluate(tile)
        return result

    def forget_batches(self) -> None:
        """Until then each product keeps its last, which the next turn of a loop over sequences starts with."""
        for product in self.products:
            product.forget_batch()

    def _fetch(self, recipe: Recipe, rows: Rows) -> torch.Tensor:
        if self._readers[recipe] == 1 or not recipe.inputs:
            return recipe.evaluate(rows, self._fetch)
        key = recipe, rows.tobytes()
        if key not in self._shared:
            self._shared[key] = recipe.evaluate(rows, self._fetch)
        return self._shared[key]


def _take(matrix: torch.Tensor, rows: Rows) -> torch.Tensor:
    parts = [matrix[span] for _, span in runs(rows)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _merge(
    recipe: Recipe, sources: Rows, rows: Rows, fetch: Callable[[int, Rows], torch.Tensor]
) -> torch.Tensor:
    if (sources == sources[0]).all():
        return fetch(int(sources[0]), rows)
    result = recipe.empty(len(rows))
    for source in np.unique(sources).tolist():
        places = np.flatnonzero(sources == source)
        part = fetch(source, rows[places])
        for within, span in runs(places):
            result[span] = part[within]
        del part  # it may be a view of a whole batch
    return result
