"""A model's state dict, to and from a checkpoint."""

import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from offload_core._checkpoint.manifest import Manifest
from offload_core._checkpoint.reader import Reader
from offload_core._checkpoint.values import Encoder, check_storable, reference_in
from offload_core._errors import CheckpointError, ConfigError
from offload_core._tensor.paged import PagedTensor
from offload_core._tensor.weights import is_wrapper, named_buffers, named_weights, with_parts

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 3


def unwrapped(model: nn.Module) -> nn.Module:
    """Without `torch.compile`'s wrapper, which puts a prefix on every name."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model= takes a torch.nn.Module, not {type(model).__name__}.")
    return dict(model.named_children()).get("_orig_mod", model)


def encode_model(model: nn.Module, encoder: Encoder, exclude_frozen: bool) -> dict[str, Any]:
    """The manifest's `model` and `frozen`."""
    state, frozen = _state_of(model)
    kept = {name: value for name, value in state.items() if not (exclude_frozen and name in frozen)}
    encoded = {name: encoder.encode(value, f"The model's {name}", name) for name, value in kept.items()}
    return {"model": encoded, "frozen": list(frozen)} if frozen else {"model": encoded}


def _state_of(model: nn.Module) -> tuple[dict[str, Any], dict[str, str]]:
    """The state dict with inner tensors in the place of wrappers, and the frozen parameter that each entry is of."""
    state = model.state_dict(keep_vars=True)
    weights = {
        name for name, value in state.items() if isinstance(value, nn.Parameter) and not value.requires_grad
    }
    for name, value in list(state.items()):
        if isinstance(value, torch.Tensor) and is_wrapper(value):
            del state[name]
            state.update(each for each in with_parts([(name, value)]) if not is_wrapper(each[1]))
    owners = (
        (name, owner) for name in state for owner in itertools.accumulate(name.split("."), "{}.{}".format)
    )
    return state, {name: owner for name, owner in owners if owner in weights}


def some_of(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:_NAMES_SHOWN]))
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


class ModelLoad:
    """Making one checks names, shapes and dtypes. Only `apply` changes the model."""

    def __init__(self, model: nn.Module, manifest: Manifest, reader: Reader, strict: bool) -> None:
        self._model, self._saved, self._reader = model, manifest["model"], reader
        self._state, self._frozen = _state_of(model)
        self._match_names(set(manifest.get("frozen", ())), strict)
        own = {*named_weights(model).values(), *named_buffers(model).values()}
        # Parameters and buffers are filled in place. The rest is extra state, or was made by a hook.
        self._sources: dict[torch.Tensor, str] = {}
        self._others: list[str] = []
        for name, value in self._state.items():
            is_strided = isinstance(value, torch.Tensor) and not value.is_sparse
            if is_strided and (value in own or not name.endswith("_extra_state")):
                source = self._source_of(name, value)
            if not (is_strided and value in own):
                self._others.append(name)
            elif reader.checksums[self._sources.setdefault(value, source)] != reader.checksums[source]:
                raise self._mismatch(f"{name!r} and {self._sources[value]!r} differ, but the model ties them")

    @property
    def paged_targets(self) -> list[PagedTensor]:
        return [tensor for tensor in self._sources if isinstance(tensor, PagedTensor)]

    def prepare(self) -> None:
        self._reader.verify(self._sources.values())
        values = self._reader.value([self._saved[name] for name in self._others])
        for name, value in zip(self._others, values, strict=True):
            # A quantized weight's settings, which loading a state dict would pass over.
            is_setting = self._frozen.get(name, name) != name and isinstance(value, torch.Tensor)
            if is_setting and not torch.equal(value.cpu(), self._state[name].cpu()):
                raise self._mismatch(f"its {self._frozen[name]!r} was quantized from other values")
            self._state[name] = value
        self._sources = {
            tensor: source
            for tensor, source in self._sources.items()
            if tensor.requires_grad
            or not self._reader.is_unchanged_original(tensor, self._reader.checksums[source])
        }

    def apply(self) -> None:
        for parameter in self._model.parameters():
            parameter.grad = None  # it belongs to other weights, and would be added to the next one
        targets: dict[str, torch.Tensor] = {}
        for tensor, source in self._sources.items():
            targets.setdefault(source, tensor)
        self._reader.read(targets)
        for tensor, source in self._sources.items():
            if tensor is not targets[source]:  # tied when saved, and not now
                tensor.copy_(targets[source])
        with _SkipCopiesToSelf():
            self._model.load_state_dict(self._state, strict=False)  # for hooks and extra state

    def _match_names(self, frozen: set[str], strict: bool) -> None:
        """Keep in the state only what the checkpoint has. Of the rest, only what it meant to leave out goes unsaid."""
        state, saved = self._state, self._saved
        missing, unexpected = state.keys() - saved.keys(), saved.keys() - state.keys()
        if strict and missing and missing <= frozen:
            raise CheckpointError(
                f"The checkpoint in {self._reader.folder} was saved without its frozen parameters, such as "
                f"{min(missing)!r}. To keep those that the model has now, pass strict=False, or "
                "load_module_strict=False to a DeepSpeed engine."
            )
        lacking = {name for name in missing if strict or not (name in frozen and name in self._frozen)}
        problems = [f"it lacks {some_of(lacking)}"] if lacking else []
        problems += [f"it has {some_of(unexpected)}, which the model lacks"] if unexpected else []
        if problems and (strict or len(missing) == len(state)):
            raise self._mismatch(problems[0])
        if problems:
            logger.warning(
                "The checkpoint in %s is loaded in part: %s.", self._reader.folder, "; ".join(problems)
            )
        for name in missing:
            del state[name]

    def _source_of(self, name: str, tensor: torch.Tensor) -> str:
        check_storable(tensor, f"The model's {name}")
        if (reference := reference_in(self._saved[name])) is None:
            raise self._mismatch(f"its {name!r} is not a dense tensor")
        layout = self._reader.layout(reference.name)
        if (layout.shape, layout.dtype) != (tensor.shape, tensor.dtype):
            raise self._mismatch(
                f"its {name!r} is {layout.dtype} of shape {tuple(layout.shape)}, "
                f"and the model's is {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        return reference.name

    def _mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._reader.folder} does not suit this model: {reason}. "
            "Build the model as it was when it was saved."
        )


class _SkipCopiesToSelf(TorchFunctionMode):
    """Each would take a paged weight from the disk and back."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and args[0] is args[1]:
            return args[0]
        return func(*args, **(kwargs or {}))
