"""The paged tensor: a true shape, dtype and device over bytes that the pager keeps wherever it likes.

Ops reach `dispatch`. What torch does outside the dispatcher, with a raw address, is overridden here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import torch

from offload_core import _torch_private
from offload_core._errors import UnsupportedError
from offload_core._paging.block import Access, Block, Kind, Origin, Span, Window
from offload_core._paging.handle import Handle, Refusal, adopted_block, new_absent_block, new_block
from offload_core._paging.pager import Pager
from offload_core._tensor.addresses import held_by_call, is_asked_by_saver
from offload_core._tensor.layout import byte_range, first_byte, flat_bytes, is_dense
from offload_core._tensor.passes import note_use, untraced
from offload_core._tensor.sharing import Sharing
from offload_core._torch_private import Op

_OWN_ATTRIBUTES = ("_handle", "_is_param", "_pages_gradient", "_sharing", "_take_gradient")
# Printing shows only the edges of a large tensor, so it is not worth copying.
_MAX_COPIED_FOR_PRINTING = 1 << 22


class Wrapper(torch.Tensor):
    """What paged and lazy tensors have in common: a true layout, and no memory of their own."""

    def _plain_alias(self) -> torch.Tensor:
        """A plain tensor on the same device that shares its bytes for as long as it lives."""
        raise NotImplementedError

    def __float__(self) -> float:
        # `torch.tensor([wrapper[0]])` calls this with subclass dispatch switched off.
        with _torch_private.with_subclass_dispatch():
            return super().__float__()

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)


class PagedTensor(Wrapper):
    _handle: Handle
    _view_class: ClassVar[type[PagedTensor]]  # of its views and copies
    _own_class: ClassVar[type[torch.Tensor] | None] = None  # the subclass of Parameter that it stands for
    # The package sets these two.
    _dispatch: ClassVar[Callable[[Op, Sequence[Any], dict[str, Any]], Any]]
    _page_gradient_of: ClassVar[Callable[[PagedTensor], None]]
    _is_param = False  # what `isinstance(tensor, nn.Parameter)` asks of a subclass
    _pages_gradient = False
    _sharing: Sharing | None = None
    # Set by an optimizer that steps in backward. It says whether it has used the gradient up.
    _take_gradient: Callable[[PagedTensor], bool] | None = None

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries replace a parameter with `type(old)(data, **vars(old))`."""
        options = {name: value for name, value in kwargs.items() if name not in _OWN_ATTRIBUTES}
        return (cls._own_class or torch.nn.Parameter)(*args, **options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return PagedTensor._dispatch(op, args, kwargs or {})

    def _plain_alias(self) -> torch.Tensor:
        return plain_over(Window(_real_storage(self), 0), self)

    @property
    def data(self) -> torch.Tensor:
        return _torch_private.get_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if isinstance(value, PagedTensor):
            paged = value
        else:
            plain = value._plain_alias() if isinstance(value, Wrapper) else value
            paged = adopt(self._handle.pager, plain, self._handle.block.kind)
        paged._handle.store()
        _torch_private.set_data(self, paged)
        paged._handle.is_buffer |= self._handle.is_buffer
        kind, self._handle = self._handle.block.kind, paged._handle
        if self._handle.block.kind is Kind.OTHER:
            self._handle.block.kind = kind

    @property
    def grad(self) -> torch.Tensor | None:
        return _torch_private.get_grad(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        is_plain = isinstance(value, torch.Tensor) and is_ordinary(value) and not value.requires_grad
        if value is not None and is_plain and self._handle.pager.is_usable:
            value = adopt(self._handle.pager, value, Kind.GRADIENTS)  # it may be a view of the user's buffer
        _torch_private.set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        super().requires_grad_(mode)
        if self.is_leaf:
            self._handle.store()
            PagedTensor._page_gradient_of(self)  # `nn.Parameter(paged)` comes through here
        return self

    @untraced
    def untyped_storage(self) -> torch.UntypedStorage:
        # A saver asks for this again and again, and mostly only to compare it.
        return self._handle.alias_on_host(only_reads=is_asked_by_saver(), checks_again=False)

    @untraced
    def data_ptr(self) -> int:
        is_saving = is_asked_by_saver()  # it only compares the address, so the device need not have the bytes
        is_brief = not (is_saving or self.is_cpu or self._handle.pager.admission.can_stay_on_device())
        if is_brief and self.numel() and (held := held_by_call()) is not None:
            if (key := (self._handle, *byte_range(self))) not in held:
                held[key] = _for_kernel(self)
            return int(held[key].data_ptr())
        storage = _host_storage(self) if is_saving else _real_storage(self)
        self._handle.hold_for_address(for_long=not is_saving)
        return storage.data_ptr() + first_byte(self)

    @untraced
    def numpy(self, *, force: bool = False) -> Any:
        if not self.is_cpu and not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )
        array = _on_host(self).requires_grad_(self.requires_grad).numpy(force=force)
        if self._handle.block.remote is not None:
            array.flags.writeable = False  # it is a copy
        return array

    @untraced
    def tolist(self) -> Any:
        return plain_copy(self, torch.device("cpu")).tolist()

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # accelerate moves models to cpu:0, which torch takes for another device. The copies would be whole.
        if self._is_param and args and isinstance(args[0], torch.device) and args[0].type == "cpu":
            args = ("cpu", *args[1:])
        return super().to(*args, **kwargs)

    def apply_(self, function: Callable[..., Any]) -> torch.Tensor:
        return self.copy_(plain_copy(self).apply_(function))

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> torch.Tensor:
        raise UnsupportedError(
            "A paged tensor cannot be shared with another process, because its bytes move. "
            "Give each process its own engine."
        )

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain_alias().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def __dlpack_device__(self) -> Any:
        return torch.empty(0, device=self.device).__dlpack_device__()

    @untraced
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        pending = self._handle.pending
        if not self._handle.pager.is_usable or (pending is not None and not pending.can_resolve()):
            return f"PagedTensor(size={tuple(self.shape)}, dtype={self.dtype}, values unavailable)"
        plain = plain_copy(self) if self.numel() <= _MAX_COPIED_FOR_PRINTING else _on_host(self)
        if self.grad_fn is not None:
            return f"{repr(plain)[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)"
        return repr(_dress_like(self, plain))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain tensor on the host, which loads without this library."""
        plain = _dress_like(self, _on_host(self))
        vars(plain).update(user_attributes(self))
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedTensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        if id(self._handle) not in memo:  # views of one block stay views of one copy
            memo[id(self._handle)] = (copy_block(self, self._handle.pager, self.device), self._handle)
        twin = view_of(self, self, handle=memo[id(self._handle)][0])
        memo[id(self)] = twin
        twin.__class__, twin._is_param = type(self), self._is_param
        twin.requires_grad_(self.requires_grad)
        if not self._is_param:
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(user_attributes(self), memo))
        return twin


PagedTensor._view_class = PagedTensor
_torch_private.never_compile(PagedTensor.__torch_dispatch__)


def wrap(
    handle: Handle, layout: torch.Tensor, device: torch.device, cls: type[PagedTensor] = PagedTensor
) -> PagedTensor:
    """A paged tensor over a block, with the dtype, shape, strides and offset of `layout`."""
    if torch.is_inference_mode_enabled():
        # Autograd gives a view its base's version counter, which an inference tensor refuses.
        with torch.inference_mode(False):
            return wrap(handle, layout, device, cls)
    tensor = _torch_private.make_wrapper(cls, layout, device, handle.block.nbytes)
    tensor._handle = handle
    return tensor


def handle_of(tensor: PagedTensor) -> Handle:
    return tensor._handle


def block_of(tensor: PagedTensor) -> Block:
    return tensor._handle.block


def pager_of(tensor: PagedTensor) -> Pager:
    return tensor._handle.pager


def set_handle(tensor: PagedTensor, handle: Handle) -> None:
    """Give the tensor another block of the same layout. Its views keep the old one."""
    tensor._handle = handle


def view_of(tensor: PagedTensor, layout: torch.Tensor, handle: Handle | None = None) -> PagedTensor:
    return wrap(handle or tensor._handle, layout, tensor.device, tensor._view_class)


def meta_like(tensor: PagedTensor) -> torch.Tensor:
    """The tensor's layout without its bytes: torch can work out any view's layout from it."""
    elements = tensor._handle.block.nbytes // tensor.itemsize
    meta = torch.empty(elements, dtype=tensor.dtype, device="meta")
    meta = meta.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    _torch_private.copy_lazy_flags(tensor, meta)
    return meta


def plain_over(window: Window, tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the layout of `tensor`, over the memory that its block is in."""
    offset = window.shift // tensor.itemsize + tensor.storage_offset()
    plain = torch.empty(0, dtype=tensor.dtype, device=window.storage.device)
    plain.set_(window.storage, offset, tensor.shape, tensor.stride())
    _torch_private.copy_lazy_flags(tensor, plain)
    return plain


def new_paged(
    pager: Pager,
    like: torch.Tensor,
    device: torch.device,
    *,
    kind: Kind = Kind.OTHER,
    stable_key: Hashable | None = None,
    origin: Origin | None = None,
) -> PagedTensor:
    """Zeros, or the bytes at `origin`, with the dtype, shape and strides of a dense tensor."""
    handle = new_block(
        pager, like.nbytes, like.shape, like.itemsize, kind=kind, stable_key=stable_key, origin=origin
    )
    return wrap(
        handle, torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta"), device
    )


def absent_like(tensor: PagedTensor, refusal: Refusal) -> PagedTensor:
    """A tensor that takes no memory or swap space, and raises if it is used before it is overwritten."""
    layout = torch.empty_like(meta_like(tensor))
    handle = new_absent_block(tensor._handle.pager, layout.nbytes, layout.shape, layout.itemsize, refusal)
    return wrap(handle, layout, tensor.device)


def paged_copy(
    pager: Pager,
    plain: torch.Tensor,
    device: torch.device,
    *,
    kind: Kind = Kind.OTHER,
    stable_key: Hashable | None = None,
    is_ours: bool = False,
) -> PagedTensor:
    """If `is_ours`, nobody will write to `plain` again, so on a device the result takes over its memory."""
    plain = plain.detach().resolve_conj().resolve_neg()
    if not is_dense(plain):
        plain = plain.clone()
    paged = new_paged(pager, plain, device, kind=kind, stable_key=stable_key)
    pager.write(note_use(pager, "fill"), paged._handle.block, flat_bytes(plain), is_ours=is_ours)
    return paged


def plain_copy(tensor: PagedTensor, device: torch.device | None = None) -> torch.Tensor:
    with torch.no_grad():
        return torch.empty_like(meta_like(tensor), device=device or tensor.device).copy_(tensor)


def copy_block(tensor: PagedTensor, pager: Pager, side: torch.device, origin: Origin | None = None) -> Handle:
    """A new block with the bytes of the tensor's. They are copied on `side`, unless they are at `origin`."""
    old, block = tensor._handle, tensor._handle.block
    new = new_block(pager, block.nbytes, tensor.shape, tensor.itemsize, kind=block.kind, origin=origin)
    new.is_buffer = old.is_buffer
    if origin is None:
        everything = torch.empty(block.nbytes, dtype=torch.uint8, device="meta")
        wrap(new, everything, side).copy_(wrap(old, everything, side))
    return new


def adopt(pager: Pager, plain: torch.Tensor, kind: Kind) -> PagedTensor:
    """A paged tensor that shares a plain one's bytes, and takes them in once it is their only user."""
    if not is_ordinary(plain) or plain.device.type not in ("cpu", pager.device.type):
        raise UnsupportedError(
            f"A paged tensor cannot take the data of a {type(plain).__name__} with layout {plain.layout} "
            f"on {plain.device}. Replace the parameter in its module instead."
        )
    if plain.numel() == 0:
        return wrap(new_block(pager, 1, (), 1, kind=kind), plain, plain.device)
    return wrap(adopted_block(pager, plain, kind), plain, plain.device)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor is just strided bytes, with no behaviour of its own that paging would lose."""
    kind = type(tensor)
    return has_plain_bytes(tensor) and (
        kind is torch.Tensor or kind.__torch_function__ is _torch_private.NO_TORCH_FUNCTION
    )


def own_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    """The class that the tensor has, or would have, as a plain one."""
    if not isinstance(tensor, PagedTensor):
        return type(tensor)
    return tensor._own_class or (torch.nn.Parameter if tensor._is_param else torch.Tensor)


def has_plain_bytes(tensor: torch.Tensor) -> bool:
    return (
        not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (
            tensor.is_meta
            or tensor.is_nested
            or tensor.is_quantized
            or _torch_private.is_symbolic_zero(tensor)
        )
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_whole_block(tensor: PagedTensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0 and byte_range(tensor) == (0, tensor._handle.block.nbytes)


def is_worth_paging(pager: Pager, tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= max(pager.settings.min_paged_bytes, 1)


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def _real_storage(tensor: PagedTensor) -> torch.UntypedStorage:
    return _host_storage(tensor) if tensor.is_cpu else tensor._handle.alias_on_device()


def _for_kernel(tensor: PagedTensor) -> torch.Tensor:
    """Device memory with the tensor's bytes. Any but a packed weight may be written, and so is copied back later."""
    handle, pager, block = tensor._handle, tensor._handle.pager, tensor._handle.block
    pager.collect_aliases()
    is_packed = tensor.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    if not is_packed or block.kind is not Kind.PARAMETERS or handle.is_buffer:
        return plain_over(Window(handle.alias_on_device(until_next_pass=False), 0), tensor)
    handle.bring_up_to_date()
    label, span = note_use(pager, "address"), Span(block, *byte_range(tensor), Access.READ, on_device=True)
    if block.remote is not None:
        with block.remote.pin(label, span) as window:
            return plain_over(window, tensor)
    with pager.pin(label, [span]) as (window,):
        return plain_over(window, tensor)  # evicting it only drops the cache's own reference


@untraced
def _host_storage(tensor: PagedTensor) -> torch.UntypedStorage:
    return tensor._handle.alias_on_host(only_reads=is_asked_by_saver())


def _on_host(tensor: PagedTensor) -> torch.Tensor:
    plain = plain_over(Window(_host_storage(tensor), 0), tensor)
    return plain.cpu()


def _dress_like(tensor: PagedTensor, plain: torch.Tensor) -> torch.Tensor:
    if tensor._is_param:
        return torch.nn.Parameter(plain, tensor.requires_grad)
    return plain.requires_grad_(tensor.requires_grad)


def _prepare_set_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """`plain.data = paged` copies the wrapper's own storage, so first make that storage real."""
    if not all(isinstance(t, Wrapper) or has_plain_bytes(t) for t in (tensor, source)):
        return False
    if isinstance(source, Wrapper) and not isinstance(tensor, Wrapper):
        _torch_private.set_data(source, source._plain_alias())
    return True


_torch_private.before_set_data(_prepare_set_data)
_torch_private.set_to_parts_of(Wrapper)
