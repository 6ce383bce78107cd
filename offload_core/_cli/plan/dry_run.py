"""Runs one batch on tensors that have shapes and no bytes, to count its memory and its work."""

import logging
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from offload_core._cli.display import without_logging
from offload_core._cli.finetune.training import next_token_loss
from offload_core._cli.jobs import Recipe
from offload_core._torch_private import FakeTensorMode, TorchDispatchMode, in_backward

logger = logging.getLogger(__name__)


class Kernel(NamedTuple):
    flops: int
    nbytes: int  # read and written


@dataclass
class Batch:
    peak_bytes: int = 0  # activations, and gradients that are not paged yet
    saved_bytes: int = 0  # the part that the layers keep for the backward pass, which can be paged
    working_bytes: int = 0  # the peak of all that comes after the layers' forward pass
    forward: list[Kernel] = field(default_factory=list)
    backward: list[Kernel] = field(default_factory=list)


def count_batch(model: Any, recipe: Recipe, *, has_lazy_logits: bool) -> Batch:
    """`model` is on the meta device. Lazy logits and the gradients of the embeddings and the head are left out."""
    try:
        # torch logs a traceback for an op that fails, before it raises.
        with without_logging(), FakeTensorMode(allow_non_fake_inputs=True):
            _make_fake(model)
            tokens = torch.zeros(recipe.batch_size, recipe.sequence_length, dtype=torch.long)
            with (counter := _Counter(model, has_lazy_logits)):
                next_token_loss(model.train(), tokens, tokens).backward()
    except Exception as error:  # a model's code may need values, and can fail in any way without them
        logger.warning(
            "This model cannot run without its weights (%s), so its activations and time are a rule of thumb.",
            type(error).__name__,
        )
        return _rule_of_thumb(model, recipe)
    return counter.batch


def _rule_of_thumb(model: Any, recipe: Recipe) -> Batch:
    """Each matrix keeps its input and its output for the backward pass, which costs two forward passes."""
    tokens = recipe.batch_size * recipe.sequence_length
    matrices = [weight for weight in model.parameters() if weight.dim() >= 2]
    nbytes = tokens * sum(sum(weight.shape[-2:]) * weight.itemsize for weight in matrices)
    kernel = Kernel(2 * tokens * sum(weight.numel() for weight in matrices), nbytes)
    return Batch(peak_bytes=nbytes, forward=[kernel], backward=[kernel, kernel])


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
    def __init__(self, model: Any, has_lazy_logits: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.batch, self._live_bytes, self._working_bytes = Batch(), 0, 0
        self._known = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
        table = model.get_input_embeddings().weight
        self._table_shape = table.shape if table.requires_grad else None
        self._lazy_width = (len(table),) if has_lazy_logits else None
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(lambda *_: setattr(self.batch, "saved_bytes", self._live_bytes))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_grouped = op.overloadpacket.__name__ == "_grouped_mm"
        result = _grouped_product(*args[:3]) if is_grouped else op(*args, **kwargs or {})
        made = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in self._known]
        kernels = self.batch.backward if in_backward() else self.batch.forward
        nbytes = sum(tensor.nbytes for tensor in [*_tensors(args), *made]) if made else 0
        kernels.append(Kernel(_flops(op, args, kwargs or {}, result), nbytes))
        for tensor in made:
            self._known.add(storage := tensor.untyped_storage())
            is_table_gradient = in_backward() and tensor.shape == self._table_shape
            if not (is_table_gradient or tensor.shape[-1:] == self._lazy_width):
                is_working = self.batch.saved_bytes > 0
                self._add(storage.nbytes(), is_working)
                weakref.finalize(storage, self._add, -storage.nbytes(), is_working)
        return result

    def _add(self, nbytes: int, is_working: bool) -> None:
        self._live_bytes += nbytes
        self._working_bytes += nbytes * is_working
        self.batch.working_bytes = max(self.batch.working_bytes, self._working_bytes)
        self.batch.peak_bytes = max(self.batch.peak_bytes, self._live_bytes)


def _tensors(values: Any) -> list[torch.Tensor]:
    values = values if isinstance(values, tuple | list) else [values]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """torch's own rule for its shape takes only bfloat16."""
    groups = [len(offsets)] if left.dim() == right.dim() == 2 else []
    return left.new_empty(*groups, left.size(-2), right.size(-1))


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    name = op.overloadpacket.__name__
    if name == "_grouped_mm":
        return 2 * int(args[0].numel() * result.size(-1))
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        is_backward = name.endswith("backward")
        query, key = args[1:3] if is_backward else args[:2]
        return (10 if is_backward else 4) * int(query.numel() * key.size(-2))
    formula = flop_registry.get(op.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0
