"""Runs one batch on tensors that have shapes and no bytes, to count its memory and its arithmetic."""

import enum
import logging
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from offload_core._cli.display import without_logging
from offload_core._cli.jobs import Recipe
from offload_core._cli.training import next_token_loss
from offload_core._tensor.placing import Place, Placing
from offload_core._torch_private import FakeTensorMode, TorchDispatchMode, in_backward

logger = logging.getLogger(__name__)


class Role(enum.Enum):
    READ = enum.auto()
    LOOK_UP = enum.auto()  # of some rows
    GRADIENT = enum.auto()  # is complete


class Touch(NamedTuple):
    weight: int  # its place among the model's parameters
    role: Role
    is_backward: bool


class Work(NamedTuple):
    """Of the forward and backward pass of one batch."""

    peak_bytes: int  # activations, and gradients that are not paged yet
    flops: int
    touches: list[Touch]


def rehearse(model: Any, recipe: Recipe, placing: Placing) -> Work:
    """`model` is on the meta device, and is of no further use."""
    try:
        # torch logs a traceback for an op that fails, before it raises.
        with without_logging(), FakeTensorMode(allow_non_fake_inputs=True):
            _make_fake(model)
            tokens = torch.zeros(recipe.batch_size, recipe.sequence_length, dtype=torch.long)
            with _Counter(model, placing) as counter:
                next_token_loss(model.train(), tokens, tokens).backward()
    except Exception as error:  # a model's code may need values, and can fail in any way without them
        logger.warning(
            "This model cannot run without its weights (%s), so its activations and time are a rule of thumb.",
            type(error).__name__,
        )
        return _rule_of_thumb(model, recipe)
    return Work(counter.peak_bytes, counter.flops, counter.touches)


def _rule_of_thumb(model: Any, recipe: Recipe) -> Work:
    """Each matrix keeps its input and its output for the backward pass, which costs two forward passes."""
    tokens = recipe.batch_size * recipe.sequence_length
    matrices = [weight for weight in model.parameters() if weight.dim() >= 2]
    table = model.get_input_embeddings().weight
    forward, backward = [], []
    for index, weight in enumerate(model.parameters()):
        forward.append(Touch(index, Role.LOOK_UP if weight is table else Role.READ, False))
        backward += [Touch(index, Role.GRADIENT, True)] * weight.requires_grad
        backward += [Touch(index, Role.READ, True)] * (weight is not table)
    return Work(
        peak_bytes=tokens * sum(sum(weight.shape[-2:]) * weight.itemsize for weight in matrices),
        flops=6 * tokens * sum(weight.numel() for weight in matrices),
        touches=forward + backward[::-1],
    )


def _make_fake(model: nn.Module) -> None:
    """Unlike `to_empty`, this keeps ties."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                if isinstance(tensor, nn.Parameter):
                    fake = nn.Parameter(fake, tensor.requires_grad)
                fakes[tensor] = fake
            setattr(module, name, fakes[tensor])


class _Counter(TorchDispatchMode):
    def __init__(self, model: nn.Module, placing: Placing) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = self.peak_bytes = self._live_bytes = 0
        self.touches: list[Touch] = []
        self._weights = weakref.WeakKeyDictionary(
            (weight.untyped_storage(), index) for index, weight in enumerate(model.parameters())
        )
        self._known = weakref.WeakSet(self._weights)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._take_gradient)
        self._placing = placing
        self._large_shapes = {
            layer.weight.shape
            for layer in model.modules()
            if isinstance(layer, nn.Linear | nn.Embedding)
            and layer.weight.requires_grad
            and placing.is_large(layer.weight.nbytes)
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name == "_grouped_mm":
            result = _grouped_product(*args[:3])
            self.flops += 2 * args[0].numel() * result.size(-1)
        elif name == "add" and isinstance(args[0], torch.Tensor) and self._is_plain_gradient(args[0]):
            return args[0]  # autograd adds a tied weight's parts in place, but not under a dispatch mode
        else:
            result = op(*args, **kwargs)
            if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
                self.flops += _attention_flops(name, args)
            elif formula := flop_registry.get(op.overloadpacket):
                self.flops += formula(*args, **kwargs, out_val=result)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                if not self._takes_no_memory(name, tensor):
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        if op.namespace == "aten" and not op.is_view:
            for tensor in args:
                if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() in self._weights:
                    self._touch(tensor, Role.LOOK_UP if name == "embedding" else Role.READ)
        return result

    def _touch(self, weight: torch.Tensor, role: Role) -> None:
        self.touches.append(Touch(self._weights[weight.untyped_storage()], role, in_backward()))

    def _take_gradient(self, weight: torch.Tensor) -> None:
        self._touch(weight, Role.GRADIENT)
        weight.grad = None

    def _add(self, nbytes: int) -> None:
        self._live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _takes_no_memory(self, op_name: str, tensor: torch.Tensor) -> bool:
        """The engine writes a large gradient straight into pages, or else only its rows that are not zero."""
        if op_name == "add" and not self._placing.is_never_plain(tensor.nbytes):
            return False  # a tied weight's sum, of which one part is in the cache
        return tensor.shape in self._large_shapes and not (
            op_name == "mm" and self._is_plain_gradient(tensor)
        )

    def _is_plain_gradient(self, tensor: torch.Tensor) -> bool:
        is_large = tensor.shape in self._large_shapes
        return is_large and self._placing.of_product(tensor.nbytes) is Place.MAPPING


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """torch's own rule for its shape takes only bfloat16."""
    groups = [len(offsets)] if left.dim() == right.dim() == 2 else []
    return left.new_empty(*groups, left.size(-2), right.size(-1))


def _attention_flops(name: str, args: Any) -> int:
    is_backward = name.endswith("backward")
    query, key = args[1:3] if is_backward else args[:2]
    return (10 if is_backward else 4) * int(query.numel() * key.size(-2))
