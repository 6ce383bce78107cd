"""Any optimizer's state dict, to and from a checkpoint, keyed by parameter name."""

import functools
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from offload_core._checkpoint.manifest import Manifest
from offload_core._checkpoint.model import some_of
from offload_core._checkpoint.reader import Reader
from offload_core._checkpoint.values import Encoder, TensorReference
from offload_core._errors import CheckpointError, ConfigError
from offload_core._optim.adamw import AdamW
from offload_core._paging.block import Kind
from offload_core._tensor.layout import CPU
from offload_core._tensor.paged import PagedTensor, handle_of, meta_like, new_paged
from offload_core._tensor.sharing import split_of

_OUR_ADAMW = "offload_core.AdamW"
_MEMBERSHIP = ("params", "param_names")


def encode_optimizer(optimizer: Optimizer, model: nn.Module, encoder: Encoder) -> dict[str, Any]:
    names = _parameter_names(optimizer, model)
    rest = dict(optimizer.state_dict())
    states = dict(rest.pop("state"))
    groups, by_name = [], {}
    packed_groups = rest.pop("param_groups")
    for number, (group, packed) in enumerate(zip(optimizer.param_groups, packed_groups, strict=True)):
        settings = {key: value for key, value in packed.items() if key not in _MEMBERSHIP}
        groups.append(
            {
                "parameters": [names[parameter] for parameter in group["params"]],
                "settings": encoder.encode(settings, f"optimizer.param_groups[{number}]", f"group.{number}"),
            }
        )
        for parameter, index in zip(group["params"], packed["params"], strict=True):
            if index in states:
                name = names[parameter]
                by_name[name] = {
                    key: encoder.encode(value, f"The optimizer's {key} for {name}", f"{name}.{key}")
                    for key, value in _with_text_keys(states.pop(index), name).items()
                }
    return {
        "class": _class_name(optimizer),
        "defaults": sorted(optimizer.defaults),
        "groups": groups,
        "state": by_name,
        "shared_state": encoder.encode(states, "optimizer.state", "state"),
        "rest": encoder.encode(rest, "optimizer.state_dict()", "rest"),
    }


class OptimizerLoad:
    """Making one checks that the optimizer is like the saved one. Only `apply` changes it."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, manifest: Manifest, reader: Reader) -> None:
        self._optimizer, self._reader, self._was_on_host = optimizer, reader, manifest["device"] == "cpu"
        self._saved = saved = manifest["optimizer"]
        self._names = _parameter_names(optimizer, model)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._class = _class_name(optimizer)
        has_same_name = saved["class"].rpartition(".")[2] == self._class.rpartition(".")[2]
        if not has_same_name and saved["defaults"] != sorted(optimizer.defaults):
            raise self._mismatch(f"it was saved from {saved['class']}, and this is {self._class}")
        self._groups = self._match_groups()
        # Each group gets its own settings, but a scheduler restores its base rates by position.
        if _base_rates(reader, self._groups) != _base_rates(reader, saved["groups"]):
            raise self._mismatch(
                "its groups are in another order, so a scheduler would give them each other's rates"
            )
        # torch's AdamW would take Adam's state, and then decay the weights its own way.
        if isinstance(innermost(optimizer), torch.optim.AdamW) and any(
            settings.get("weight_decay") and settings.get("decoupled_weight_decay") is False
            for settings in (reader.outline(group["settings"]) for group in self._groups)
        ):
            raise self._mismatch(f"it was saved with Adam's weight decay, which {self._class} does not apply")
        self._owners = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._state_dict: dict[str, Any] | None = None

    def prepare(self) -> None:
        """New state is read once, and checked as it comes. That would hold two copies if there is old state."""
        if any(self._optimizer.state.values()):
            self._reader.verify()
        else:
            self._state_dict = self._read()

    def apply(self) -> None:
        inner = innermost(self._optimizer)
        if self._state_dict is None:
            self._optimizer.state.clear()
            self._state_dict = self._read()
        if (self._saved["class"] == _OUR_ADAMW) != (self._class == _OUR_ADAMW):
            self._optimizer.load_state_dict(self._state_dict)  # which converts to the dtypes that it needs
            return
        # Otherwise the state goes around `load_state_dict`, which would cast it to its parameters' dtypes.
        state: dict[Any, Any] = {}

        def take_state(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            owners: dict[Any, torch.Tensor] = dict(enumerate(self._owners))
            state.update({owners.get(key, key): value for key, value in state_dict["state"].items()})
            return {**state_dict, "state": {}}

        with (
            inner.register_load_state_dict_pre_hook(take_state),
            inner.register_load_state_dict_post_hook(lambda _: inner.state.update(state), prepend=True),
        ):
            self._optimizer.load_state_dict(self._state_dict)

    def _match_groups(self) -> list[dict[str, Any]]:
        """The saved group for each of the optimizer's."""
        saved_names = {name for group in self._saved["groups"] for name in group["parameters"]}
        held = {parameter for group in self._optimizer.param_groups for parameter in group["params"]}
        if unheld := [name for name in saved_names if self._parameters.get(name) not in held]:
            raise self._mismatch(f"it has {some_of(unheld)}, which the optimizer lacks")
        if unsaved := held - {self._parameters[name] for name in saved_names}:
            raise self._mismatch(f"it lacks {some_of([self._names[parameter] for parameter in unsaved])}")
        if len(saved_names) != len(held):
            raise self._mismatch("the model ties parameters that had separate state")
        unmatched, matched = list(self._saved["groups"]), []
        for number, group in enumerate(self._optimizer.param_groups):
            members = set(group["params"])
            alike = [
                each for each in unmatched if set(map(self._parameters.get, each["parameters"])) == members
            ]
            if not alike:
                names = some_of([self._names[parameter] for parameter in members])
                raise self._mismatch(f"it has no group like the optimizer's group {number}, of {names}")
            unmatched.remove(alike[0])
            matched.append(alike[0])
        return matched

    def _read(self) -> dict[str, Any]:
        saved, indices = self._saved, {parameter: index for index, parameter in enumerate(self._owners)}
        settings, state, rest = self._reader.value(
            [[group["settings"] for group in self._groups], saved["shared_state"], saved["rest"]]
        )
        for group, own in zip(self._groups, settings, strict=True):
            counts_on_device = self._class != _OUR_ADAMW and (own.get("fused") or own.get("capturable"))
            for name in group["parameters"]:
                for key, encoded in saved["state"].get(name, {}).items():
                    stays_on_host = key == "step" and not counts_on_device
                    beside = functools.partial(self._new_state, self._parameters[name], key, stays_on_host)
                    self._reader.allocate(encoded, beside)
        for name, items in saved["state"].items():
            state[indices[self._parameters[name]]] = {key: self._reader.value(items[key]) for key in items}
        groups = [
            {**ours, "params": [indices[parameter] for parameter in group["params"]]}
            for ours, group in zip(settings, self._optimizer.param_groups, strict=True)
        ]
        return {**rest, "state": state, "param_groups": groups}

    def _new_state(
        self,
        parameter: torch.Tensor,
        key: str,
        stays_on_host: bool,
        reference: TensorReference,
        layout: torch.Tensor,
    ) -> torch.Tensor:
        is_weight_sized = layout.shape == parameter.shape and layout.numel() > 1
        if is_weight_sized and (split := split_of(parameter)) is not None:
            return split.new_state(key, layout.dtype)
        if is_weight_sized:  # fused kernels need the weight's strides
            like = meta_like(parameter) if isinstance(parameter, PagedTensor) else parameter
            layout = torch.empty_like(like, dtype=layout.dtype, device="meta")
        if isinstance(parameter, PagedTensor) and layout.numel() and (is_weight_sized or reference.paged):
            handle = handle_of(parameter)
            stable_key = (key, handle.block.key)
            return new_paged(
                handle.pager, layout, parameter.device, kind=Kind.OPTIMIZER, stable_key=stable_key
            )
        # A run on the host leaves no trace of what the optimizer would keep there beside a device.
        on_host = stays_on_host if self._was_on_host else reference.on_host
        return torch.empty_like(layout, device=CPU if on_host and not is_weight_sized else parameter.device)

    def _mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._reader.folder} does not suit this optimizer: {reason}. "
            "Build the optimizer as it was when it was saved, or leave it out to load only the model."
        )


def _base_rates(reader: Reader, groups: list[dict[str, Any]]) -> list[object]:
    """An outline lacks a tensor's value, so its group stands for it."""
    rates = (reader.outline(group["settings"]).get("initial_lr") for group in groups)
    return [group if torch.is_tensor(rate) else rate for group, rate in zip(groups, rates, strict=True)]


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> dict[torch.Tensor, str]:
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer= takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter not in names:
                raise CheckpointError(
                    f"The optimizer's group {number} has a parameter of shape {tuple(parameter.shape)} that is "
                    "not the model's, and so has no name. Pass a torch.nn.ModuleDict of all that it trains."
                )
    return names


def _with_text_keys(state: Any, name: str) -> dict[str, Any]:
    if not isinstance(state, dict) or not all(type(key) is str for key in state):
        raise CheckpointError(
            f"The optimizer's state for {name} cannot be saved: it must be a dict with str keys."
        )
    return state


def innermost(optimizer: Optimizer) -> Optimizer:
    """Wrappers such as accelerate's have no hooks or state of their own."""
    inner = getattr(optimizer, "optimizer", None)
    is_other = isinstance(inner, Optimizer) and vars(inner) is not vars(optimizer)
    return innermost(cast(Optimizer, inner)) if is_other else optimizer


def _class_name(optimizer: Optimizer) -> str:
    kind = type(innermost(optimizer))
    return _OUR_ADAMW if issubclass(kind, AdamW) else f"{kind.__module__}.{kind.__name__}"
