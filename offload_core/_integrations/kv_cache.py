"""Pages the layers of transformers' KV caches that outgrow the room for activations.

A hook on the first block of an offloaded model sees the cache, whoever made it. In a pass that may fill the room,
that one cache's `update` is wrapped. Nothing else is changed, and a cache that fits stays as it was.
"""

import functools
import inspect
import logging
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from offload_core._errors import UnsupportedError
from offload_core._integrations._paged_layer import NAMES, PagedLayer, page_layer
from offload_core._paging.pager import Pager
from offload_core._sizes import MIB
from offload_core._tensor.paged import PagedTensor, is_ordinary
from offload_core._tensor.passes import ModuleHook, untraced
from offload_core._torch_private import is_transform_active

logger = logging.getLogger(__name__)

_LAYER_CLASSES = ("DynamicLayer", "DynamicSlidingWindowLayer")
_LAYER_METHODS = ("update", "reset", "reorder_cache", "batch_repeat_interleave", "batch_select_indices")
# By default, caches up to this size are not worth a look at the free memory.
_NEGLIGIBLE_BYTES = MIB

_budgets: "weakref.WeakKeyDictionary[Pager, _Budget]" = weakref.WeakKeyDictionary()
_hooked: "weakref.WeakKeyDictionary[nn.Module, _Budget]" = weakref.WeakKeyDictionary()


def page_kv_caches(pager: Pager, module: nn.Module) -> None:
    """For the transformers models in `module`, if there are any."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None:
        return
    for stack, first_block in _stacks(module, base, is_in_model=False):
        budget = _budgets.setdefault(pager, _Budget(pager))
        if _hooked.get(first_block) is not budget:
            _hooked[first_block], unwatch = budget, _Unwatch()
            first_block.register_forward_pre_hook(_Watch(budget, unwatch), with_kwargs=True)
            stack.register_forward_hook(unwatch, always_call=True)


def _stacks(module: nn.Module, base: type, *, is_in_model: bool) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The modules that hold an outermost list of blocks, each with the first of those."""
    is_in_model = is_in_model or isinstance(module, base)
    for child in module.children():
        if not (is_in_model and isinstance(child, nn.ModuleList)):
            yield from _stacks(child, base, is_in_model=is_in_model)
        elif len(child) and child[0] is not None:
            yield module, child[0]


class _Budget:
    """The plain memory of all the caches that one engine's models have used. A race only blurs the count."""

    def __init__(self, pager: Pager) -> None:
        self.pager = weakref.ref(pager)
        self.spare_bytes = 0.0  # the caches may grow by this much before they are counted again
        # What each has grown by, in its last watched pass, for each element of the first block's input.
        self.growth: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> "_Budget":
        return self

    def covers_this_pass(self) -> bool:
        """A model makes a cache in training too, which keeps what autograd has saved from being paged."""
        if not torch.is_grad_enabled():
            return True
        pager = self.pager()
        return pager is not None and pager.settings.activation_bytes is not None and bool(_pageable_classes())

    def has_room_for_pass(self, cache: Any, input_numel: int) -> bool:
        if (growth := self.growth.get(cache)) is None:
            self.spare_bytes = 0  # it may be full already, and what was free may be gone
        elif 0 < growth * input_numel <= self.spare_bytes:
            self.spare_bytes -= growth * input_numel
            return True
        return False

    def note_update(self, cache: Any, index: int, new_bytes: int, input_numel: int, *, grows: bool) -> None:
        layer, pager = cache.layers[index], self.pager()
        if pager is None or not pager.is_usable or type(layer) not in _pageable_classes():
            return
        self.growth[cache] = self.growth.get(cache, 0) + new_bytes / input_numel
        self.spare_bytes -= new_bytes
        if self.spare_bytes >= 0:
            return
        layer_bytes, least_bytes = _held_bytes(layer), len(NAMES) * pager.settings.min_paged_bytes
        held_bytes = sum(_held_bytes(each) for known in list(self.growth) for each in known.layers)
        if pager.settings.activation_bytes is not None:
            self.spare_bytes = pager.activation_budget.room() - held_bytes
        elif held_bytes < _NEGLIGIBLE_BYTES or layer_bytes < least_bytes:
            self.spare_bytes = max(_NEGLIGIBLE_BYTES - held_bytes, least_bytes - layer_bytes)
        else:  # an update copies its layer, and the rest of the program may grow too
            self.spare_bytes = (pager.activation_budget.room() - 2 * layer_bytes) / 2
        if self.spare_bytes < 0 and layer_bytes >= least_bytes:
            page_layer(layer, pager, ("kv cache", index, grows), grows=grows)
            self.spare_bytes += layer_bytes


def _held_bytes(layer: Any) -> int:
    """The copy of a paged layer counts too, since its next update makes it plain."""
    if isinstance(layer, PagedLayer):
        return 0
    tensors = [getattr(layer, name, None) for name in NAMES]
    return sum(
        # A sliding window is a view of all that the last pass attended to.
        tensor.untyped_storage().nbytes() if is_ordinary(tensor) else tensor.nbytes
        for tensor in tensors
        if type(tensor) in (torch.Tensor, PagedTensor) and tensor is not None
    )


@untraced
def _update(
    budget: _Budget,
    cache: Any,
    input_numel: int,
    grows: bool,
    /,
    key_states: torch.Tensor,
    value_states: torch.Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = type(cache).update(cache, key_states, value_states, layer_idx, *args, **kwargs)
    if budget.covers_this_pass():
        budget.note_update(
            cache, layer_idx, key_states.nbytes + value_states.nbytes, input_numel, grows=grows
        )
    return result


class _Unwatch(ModuleHook, threading.local):
    caches: tuple[weakref.ref[Any], ...] = ()  # those whose `update` this thread has wrapped

    def __call__(self, *_: object) -> None:
        if self.caches:
            self._unwrap()

    @untraced
    def _unwrap(self) -> None:
        caches, self.caches = self.caches, ()
        for reference in caches:
            if (cache := reference()) is not None:
                vars(cache).pop("update", None)


class _Watch(ModuleHook):
    def __init__(self, budget: _Budget, unwatch: _Unwatch) -> None:
        self._budget, self._unwatch = budget, unwatch
        self._library = sys.modules["transformers.cache_utils"]

    @untraced
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._unwatch()  # Ctrl-C skips the hook that ends a pass
        if not self._budget.covers_this_pass():
            return
        cache, input_numel = None, 0
        for value in (*args, *kwargs.values()):
            if self._library.Cache in type(value).__mro__:
                cache = value
            elif not input_numel and isinstance(value, torch.Tensor):
                input_numel = value.numel()
        if cache is None or not input_numel:
            return
        if hasattr(cache, "cross_attention_cache"):
            self._watch(cache.cross_attention_cache, input_numel, grows=False)
            cache = cache.self_attention_cache
        if type(cache).__hash__ is None or not self._budget.has_room_for_pass(cache, input_numel):
            self._watch(cache, input_numel, grows=True)

    def _watch(self, cache: Any, input_numel: int, *, grows: bool) -> None:
        pager = self._budget.pager()
        if pager is None or not pager.is_usable or is_transform_active():
            return
        if not _pageable_classes():
            _report_version(is_asked_for=pager.settings.activation_bytes is not None)
            return
        is_standard = type(cache).update is self._library.Cache.update and type(cache).__hash__ is not None
        if not is_standard or "update" in vars(cache) or getattr(cache, "offloading", True):
            return
        self._budget.growth[cache] = 0
        if {cache.layer_class_to_replicate, *map(type, cache.layers)}.intersection(_pageable_classes()):
            self._unwatch.caches += (weakref.ref(cache),)
            cache.update = functools.partial(_update, self._budget, cache, input_numel, grows)


@functools.cache
def _pageable_classes() -> tuple[type, ...]:
    """Empty, if this version's caches are not the ones that are known here."""
    library = sys.modules["transformers.cache_utils"]
    classes: list[Any] = [getattr(library, name, None) for name in _LAYER_CLASSES]
    parameters = list(inspect.signature(library.Cache.update).parameters)
    is_understood = (
        parameters[1:4] == ["key_states", "value_states", "layer_idx"]
        and all(hasattr(cls, method) for cls in classes for method in _LAYER_METHODS)
        and vars(classes[0]()).keys() >= {*NAMES}
    )
    return tuple(classes) if is_understood else ()


@functools.cache  # so that it warns once
def _report_version(*, is_asked_for: bool) -> None:
    """A program that did not ask for paging may well fit."""
    message = (
        f"transformers {sys.modules['transformers'].__version__} keeps its KV cache in a way that this version of "
        "offload-core cannot page. Upgrade offload-core, or pip install 'transformers>=5,<5.28'."
    )
    if is_asked_for:
        raise UnsupportedError(f"{message} To go on with the cache in memory, leave out activation_memory.")
    logger.warning(message)
