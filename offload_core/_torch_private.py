"""Every use of torch's private API, each with its reason. Tested on the versions in docs/install.md."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch
import torch._subclasses
import torch.utils._python_dispatch

T = TypeVar("T", bound=torch.Tensor)

# What `__torch_dispatch__` is handed; torch gives the type no public name.
Op: TypeAlias = "torch._ops.OpOverload"

# Opts a subclass out of `__torch_function__`, so that torch takes the same paths as for a plain tensor.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# Tensors with shapes and no bytes. The meta device picks other kernels, and refuses transformers' masks.
FakeTensorMode = torch._subclasses.FakeTensorMode
# The only way to see every op, those of the backward pass included.
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode

_libraries: list[torch.library.Library] = []


def make_wrapper(cls: type[T], layout: torch.Tensor, device: torch.device, storage_bytes: int) -> T:
    """A tensor with a layout and no memory: the only way to make a wrapper subclass."""
    wrapper: T = torch.Tensor._make_wrapper_subclass(
        cls,
        layout.shape,
        strides=layout.stride(),
        storage_offset=layout.storage_offset(),
        dtype=layout.dtype,
        device=device,
        storage_size=storage_bytes,
    )
    # Native code that asks for its address gets an error, not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    if layout.is_conj() or layout.is_neg():
        copy_lazy_flags(layout, wrapper)
    return wrapper


def copy_lazy_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    """Conjugate and negative views are flags on a tensor, with no public setter."""
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)


# `tensor.data` and `tensor.grad`, past any subclass's override.
get_data: Callable[[torch.Tensor], torch.Tensor] = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
get_grad: Callable[[torch.Tensor], torch.Tensor | None] = torch._C.TensorBase.grad.__get__  # type: ignore[union-attr]
set_grad: Callable[[torch.Tensor, Any], None] = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]


def prepend_post_accumulate_hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """torch can only append, and calls the hooks in the order of their insertion."""
    earlier = list(tensor._post_accumulate_grad_hooks or ())
    tensor.register_post_accumulate_grad_hook(hook)
    hooks = tensor._post_accumulate_grad_hooks
    for key in earlier:
        hooks[key] = hooks.pop(key)


@contextlib.contextmanager
def with_subclass_dispatch() -> Iterator[None]:
    """Undo, for a while, a guard by which torch's native code has switched it off."""
    key, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(key.Python, False), exclude(key.PythonTLSSnapshot, False):
        yield


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether the tensor stands for many, as under `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or is_transform_active()


def set_layout(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Give a wrapper the layout of another from inside an in-place op, where autograd has had its say."""
    storage = torch._C.TensorBase.untyped_storage(source)
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)  # only this kernel takes a storage with no memory
        torch.ops.aten.set_.source_Storage_storage_offset(
            tensor, storage, source.storage_offset(), source.shape, source.stride()
        )


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`torch.utils.swap_tensors` without its refusal of weak references, which `nn.RNNBase` holds."""
    torch._C._swap_tensor_impl(tensor, other)


def has_other_owners(tensor: torch.Tensor) -> bool:
    """Whether a view or an autograd graph refers to this very tensor."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def write_count(tensor: torch.Tensor) -> int:
    """Autograd's version counter, which an inference tensor lacks."""
    return 0 if tensor.is_inference() else tensor._version


def reinstall_hooks(tensor: torch.Tensor) -> None:
    """Hooks are listed on the Python object but called from the native one; assigning links them again."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def device_in(*args: Any, **kwargs: Any) -> torch.device | None:
    """The device that these arguments of `Module.to` name, in any of its three forms."""
    device: torch.device | None = torch._C._nn._parse_to(*args, **kwargs)[0]
    return device


def remove_forward_hooks(module: torch.nn.Module, kind: type) -> None:
    """Only a hook's handle removes it in public, and a deep copy of a module has none."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key]


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Some gradients, such as `sgn`'s, are zeros with no memory behind them."""
    return tensor._is_zerotensor()


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def storage_id(storage: torch.UntypedStorage) -> int:
    """Unlike its address, this tells storages apart even if they overlap or are empty."""
    return int(storage._cdata)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors refer to the storage. One more reference is the Python object's."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def is_alias(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Comparing `untyped_storage()` would make two Python objects for every op."""
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def in_backward() -> bool:
    """No public call tells whether autograd is running on this thread."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Autograd calls this when the running backward pass ends, or drops it if that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """Like `after_backward`, but a pass that runs inside another, as for a reentrant checkpoint, passes it on."""
    waiting = [callback]

    def pass_on(*_: object) -> None:
        if waiting:
            after_outermost_backward(waiting.pop())

    def at_end() -> None:
        outer_node = torch._C._current_autograd_node()
        later_nodes = [node for node, _ in outer_node.next_functions if node] if outer_node else []
        for node in later_nodes:
            node.register_prehook(pass_on)
        if not later_nodes:
            waiting.pop()()

    after_backward(at_end)


def is_accumulating_gradient() -> bool:
    """Whether autograd is adding to a leaf's `.grad`. The leaf's hooks count as part of that."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def collectives_entered() -> int:
    """On the default process group, or 0 if there is none any more. torch counts them for its debugging aids."""
    group: Any = torch.distributed.group.WORLD
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:  # a backend that does not count
        return 0


def process_group_timeout() -> float:
    """In seconds, as given to `init_process_group`, which has no getter for it."""
    group: Any = torch.distributed.group.WORLD
    try:
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, RuntimeError, IndexError):
        return float(torch.distributed.default_pg_timeout.total_seconds())


SavingHooks: TypeAlias = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def saving_hooks() -> list[SavingHooks]:
    """This thread's stack of `saved_tensors_hooks`, outermost first. torch shows only its top."""
    hooks = _pop_saving_hooks()
    for pack, unpack in hooks:
        torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)
    return hooks


def set_saving_hooks(hooks: list[SavingHooks]) -> None:
    """The public context manager can only add to the top."""
    _pop_saving_hooks()
    for pack, unpack in hooks:
        torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def _pop_saving_hooks() -> list[SavingHooks]:
    autograd: Any = torch._C._autograd
    hooks: list[SavingHooks] = []
    while (top := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.insert(0, tuple(top))
        autograd._pop_saved_tensors_default_hooks()
    return hooks


def can_hook_saving() -> bool:
    """Not inside `disable_saved_tensors_hooks`."""
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def is_transform_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation would need rules for a custom function."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def schema(op: Op) -> torch.FunctionSchema:
    """Says which arguments an op writes, and which results are views."""
    return op._schema


# Calls an op past the Python method that only forwards to it.
kernel_of: Callable[[Op], Callable[..., Any]] = operator.attrgetter("_op")


def never_compile(function: Callable[..., Any]) -> None:
    """What `torch.compiler.disable` does to a function that only native code calls, at no cost for each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def allow_foreach(classes: list[type[torch.Tensor]]) -> None:
    """Clipping and optimizers each have a list of the types that they use `foreach` kernels for. DTensor joins both."""
    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        importlib.import_module(module)._foreach_supported_types.extend(classes)


def make_parameters_of(kind: type[T], make: Callable[[Any, T, bool], torch.Tensor]) -> None:
    """Subclasses of Parameter are made by a function that has no hook, and refuses a wrapper subclass as data."""
    native = torch.Tensor._make_subclass

    def make_subclass(cls: Any, data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, kind) and issubclass(cls, torch.nn.Parameter):
            return make(cls, data, any([*args[:1], kwargs.get("require_grad"), kwargs.get("requires_grad")]))
        return native(cls, data, *args, **kwargs)

    torch.Tensor._make_subclass = staticmethod(make_subclass)  # type: ignore[method-assign]


def split_optimizer_batches(batches: Callable[[list[torch.Tensor]], Iterator[list[int]]]) -> None:
    """Optimizers run their list kernels once for each group that one function returns. `batches` divides its groups."""
    module: Any = importlib.import_module("torch.optim.optimizer")
    group = module._group_tensors_by_device_and_dtype

    class Key(tuple[Any, ...]):  # a device and a dtype, which several groups now share
        __hash__, __eq__ = object.__hash__, object.__eq__

    def group_finely(lists: Any, with_indices: bool = False) -> dict[Any, Any]:
        def pick(column: list[Any], rows: list[int]) -> list[Any]:
            return [column[row] for row in rows] if column else column

        return {
            (Key(key) if number else key): ([pick(column, rows) for column in columns], pick(indices, rows))
            for key, (columns, indices) in group(lists, with_indices).items()
            for number, rows in enumerate(batches(columns[0]))
        }

    module._group_tensors_by_device_and_dtype = group_finely


def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """The native decomposition of an op that has no kernel of its own, as autograd would have run it.

    `op.decompose` prefers Python rewrites, whose rounding differs.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) or has_own_kernel(op, "cpu"):
        return None
    return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)


@functools.cache
def has_own_kernel(op: Op, device_type: str) -> bool:
    """Only the dispatcher knows which devices an op has a kernel for."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device_type))
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def without_torch_function() -> contextlib.AbstractContextManager[object]:
    """How a `__torch_function__` override calls the function that it overrides."""
    return torch._C.DisableTorchFunctionSubclass()


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """For every type of device. `torch.autocast` is for one, and clears its cache on the way out."""
    return torch._C._DisableAutocast()


def before_set_data(callback: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Call back before `a.data = b` where either is a wrapper subclass. True vouches for the assignment.

    With a plain `a`, torch would copy the wrapper's null storage into it, and crash on the next op.
    This check is the only op that it dispatches on the way.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(tensor: torch.Tensor, source: torch.Tensor) -> bool:
        native = torch._C.DispatchKey.CompositeImplicitAutograd
        return callback(tensor, source) or bool(op._op_dk(native, tensor, source))

    _on_subclasses(op, check)


def set_to_parts_of(kind: type[torch.Tensor]) -> None:
    """`a.set_(b, offset, size, stride)` would take the null storage of such a `b`, and crash on the next op.

    It is decomposed before any subclass sees it, but `a.set_(view)` is not.
    """
    op = torch.ops.aten.set_.source_Tensor_storage_offset

    def set_(tensor: Any, source: torch.Tensor, offset: int, size: list[int], stride: Any = ()) -> Any:
        if not (isinstance(source, kind) and source.is_contiguous()):  # torch refuses one that is not
            native = torch._C.DispatchKey.CompositeImplicitAutograd
            return op._op_dk(native, tensor, source, offset, size, stride)
        stride = stride or torch.empty(size, device="meta").stride()
        return tensor.set_(source.detach().as_strided(size, stride, source.storage_offset() + offset))

    _on_subclasses(op, set_)


def _on_subclasses(op: Op, kernel: Callable[..., Any]) -> None:
    """Plain tensors never reach this key."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    _libraries.append(library)


# The public functional form adds one to the step on each call, and a weight takes many calls.
fused_adamw: Callable[..., None] = torch._fused_adamw_
fused_adam: Callable[..., None] = torch._fused_adam_
# One launch for many small copies.
foreach_copy: Callable[[list[torch.Tensor], list[torch.Tensor]], object] = torch._foreach_copy_
