"""The lazy tensor: a true layout over a storage that is a recipe, until something needs its memory."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from offload_core import _torch_private
from offload_core._paging.block import Window
from offload_core._tensor.layout import Rows
from offload_core._tensor.lazy.recipes import Mapped, Recipe, Sweep, pick
from offload_core._tensor.paged import PagedTensor, Wrapper, plain_over
from offload_core._tensor.passes import untraced
from offload_core._torch_private import Op

_making_whole = threading.RLock()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """A recipe gives the same numbers whatever modes are on when it is evaluated."""
    with torch.no_grad(), _torch_private.without_autocast():
        yield


class Storage:
    """What a lazy tensor shares with its views: a matrix in row-major order, or real memory."""

    def __init__(self, content: Recipe | torch.UntypedStorage) -> None:
        self.content = content
        self.partial_reads = 0

    @property
    def nbytes(self) -> int:
        content = self.content
        if isinstance(content, Recipe):
            return content.height * content.width * content.dtype.itemsize
        return content.nbytes()

    def memory(self) -> torch.UntypedStorage:
        with _making_whole:
            if isinstance(recipe := self.content, Recipe):
                self.content = evaluate(recipe).untyped_storage()
            assert not isinstance(self.content, Recipe)
            return self.content


def evaluate(recipe: Recipe) -> torch.Tensor:
    sweep = Sweep(recipe)
    with computing():
        whole = sweep.copy(slice(0, recipe.height))
    sweep.forget_batches()
    return whole


def _of_plain(name: str) -> Callable[..., Any]:
    """A method that torch runs outside the dispatcher, on the tensor's memory."""

    @untraced
    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        plain = self._plain_alias().requires_grad_(self.requires_grad)
        result = getattr(plain, name)(*args, **kwargs)
        return self if result is plain else result

    return method


class LazyTensor(Wrapper):
    _storage: Storage
    # The package sets these.
    _call_function: ClassVar[Callable[..., Any]]
    _dispatch: ClassVar[Callable[..., Any]]

    @classmethod
    @untraced
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with _torch_private.without_torch_function():
            return LazyTensor._call_function(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _torch_private.without_torch_function():
            return LazyTensor._dispatch(op, args, kwargs or {})

    @property
    def recipe(self) -> Recipe | None:
        """Of its storage, unless that is whole."""
        content = self._storage.content
        return content if isinstance(content, Recipe) else None

    def _plain_alias(self) -> torch.Tensor:
        return plain_over(Window(self._storage.memory(), 0), self)

    @property
    def data(self) -> torch.Tensor:
        return _torch_private.get_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        value = value._plain_alias() if isinstance(value, PagedTensor) else value
        source = value if isinstance(value, LazyTensor) else over_plain(value)
        _torch_private.set_data(self, source)
        self._storage = source._storage

    __dlpack__ = _of_plain("__dlpack__")
    __reduce_ex__ = _of_plain("__reduce_ex__")
    apply_ = _of_plain("apply_")
    const_data_ptr = _of_plain("const_data_ptr")
    data_ptr = _of_plain("data_ptr")
    is_shared = _of_plain("is_shared")
    map_ = _of_plain("map_")
    numpy = _of_plain("numpy")
    share_memory_ = _of_plain("share_memory_")
    tolist = _of_plain("tolist")
    untyped_storage = _of_plain("untyped_storage")

    @untraced
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.grad_fn is None:
            return repr(self._plain_alias().requires_grad_(self.requires_grad))
        return f"{repr(self._plain_alias())[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        twin = copy.deepcopy(self._plain_alias().requires_grad_(self.requires_grad), memo)
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin


_torch_private.never_compile(LazyTensor.__torch_dispatch__)


def wrap(storage: Storage, layout: torch.Tensor, device: torch.device) -> LazyTensor:
    # Autograd gives a view its base's version counter, which an inference tensor refuses.
    with torch.inference_mode(False):
        tensor = _torch_private.make_wrapper(LazyTensor, layout, device, storage.nbytes)
    tensor._storage = storage
    return tensor


def over_plain(plain: torch.Tensor) -> LazyTensor:
    return wrap(Storage(plain.untyped_storage()), plain, plain.device)


def new_lazy(recipe: Recipe, shape: Sequence[int], order: list[int] | None = None) -> LazyTensor:
    """A dense tensor. `order` lists its dimensions as they lie in memory, from the outermost."""
    order = list(range(len(shape))) if order is None else order
    layout = torch.empty_permuted(shape, order, dtype=recipe.dtype, device="meta")
    return wrap(Storage(recipe), layout, recipe.tiling.device)


def meta_like(tensor: LazyTensor) -> torch.Tensor:
    meta = torch.empty(tensor._storage.nbytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
    meta = meta.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    _torch_private.copy_lazy_flags(tensor, meta)
    return meta


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, LazyTensor) and tensor.recipe is not None


def rows_of(tensor: LazyTensor) -> Rows | None:
    """The rows of its storage that the tensor's own are, if each is all or most of one."""
    recipe = tensor.recipe
    if recipe is None or recipe.dtype != tensor.dtype or tensor.is_neg() or tensor.is_conj():
        return None
    if tensor.dim() == 0 or tensor.numel() == 0 or tensor.stride(-1) != 1:
        return None
    first, column = divmod(int(tensor.storage_offset()), recipe.width)
    if not recipe.width // 2 < tensor.size(-1) <= recipe.width - column:
        return None
    rows = np.array([first], np.int64)
    for size, stride in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True):
        if size > 1 and stride % recipe.width:
            return None
        rows = np.add.outer(rows, np.arange(size) * (stride // recipe.width)).ravel()
    return rows


def as_matrix(tensor: torch.Tensor) -> Recipe | None:
    """A recipe for `tensor.flatten(0, -2)`, if there is one."""
    if not isinstance(tensor, LazyTensor) or (recipe := tensor.recipe) is None:
        return None
    if (rows := rows_of(tensor)) is None:
        return None
    matrix, column, width = pick(recipe, rows), int(tensor.storage_offset()) % recipe.width, tensor.size(-1)
    return matrix if width == recipe.width else Mapped(lambda tile: tile.narrow(1, column, width), [matrix])
