"""The optimizer and the scheduler: those that the script gives, or else those that its config names."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from offload_core._errors import ConfigError, OffloadError, StorageError
from offload_core.deepspeed._config import Config, nearest
from offload_core.deepspeed._config_file import shown
from offload_core.deepspeed.ops.adam import FusedAdam
from offload_core.deepspeed.runtime import lr_schedules

# What transformers' Trainer gives no weight decay, beside any LayerNorm.
_UNDECAYED_NAME = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def choose_optimizer(
    config: Config,
    given: Optimizer | Callable[[Any], Optimizer] | None,
    model: nn.Module,
    parameters: Iterable[Any],
) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    if given is None:
        return _optimizer_from(config, model, list(parameters))
    if not callable(given) or not isinstance(made := given(list(parameters)), Optimizer):
        raise ConfigError("optimizer= takes a torch optimizer, or a function from parameters to one.")
    return made


def choose_scheduler(config: Config, given: Any, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        return None
    if given is not None:
        return given if hasattr(given, "step") and not isinstance(given, type) else given(optimizer)
    return _scheduler_from(config, optimizer) if config.has("scheduler") else None


def add_wrapper_attributes(optimizer: Optimizer | None) -> None:
    """What scripts reach for in DeepSpeed's wrapper around the optimizer."""
    if optimizer is None or hasattr(optimizer, "optimizer"):
        return

    def has_none(_: Optimizer) -> None:
        raise AttributeError("optimizer")

    # The same optimizer in all but that attribute, so that a loop that unwraps it ends.
    kind = type(optimizer)
    members = {"optimizer": property(has_none), "__module__": kind.__module__}
    inner: Any = object.__new__(type(kind.__name__, (kind,), members))
    inner.__dict__ = vars(optimizer)
    # TRL takes DeepSpeed's module hooks off while it generates, and there are none.
    no_module = SimpleNamespace(named_parameters=lambda recurse: (), ds_external_parameters=tuple)
    hooks = SimpleNamespace(
        module=no_module, forward_hooks=[], backward_hooks=[], _register_deepspeed_module=lambda _: None
    )
    vars(optimizer).update(optimizer=inner, parameter_offload=hooks)


@contextlib.contextmanager
def same_groups(optimizer: Optimizer | None) -> Iterator[None]:
    """A load replaces the groups' dicts, and accelerate leaves the scheduler on another optimizer that shares them."""
    groups = [] if optimizer is None else optimizer.param_groups
    yield
    if optimizer is not None and optimizer.param_groups is not groups:
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups


def _by_decay(model: nn.Module, parameters: list[Any]) -> list[Any]:
    """The Trainer's two groups, unless the script has made its own."""
    if any(isinstance(each, dict) for each in parameters):
        return parameters
    spared = {weight for name, weight in model.named_parameters() if _UNDECAYED_NAME.search(name)}
    spared.update(*(module.parameters() for module in model.modules() if isinstance(module, nn.LayerNorm)))
    return [
        {"params": [weight for weight in parameters if weight not in spared]},
        {"params": [weight for weight in parameters if weight in spared], "weight_decay": 0.0},
    ]


def _optimizer_from(config: Config, model: nn.Module, parameters: list[Any]) -> Optimizer:
    if not config["optimizer.decay_biases_and_norms"]:
        parameters = _by_decay(model, parameters)
    classes = _classes_in(torch.optim, Optimizer) | {"Adam": FusedAdam, "AdamW": FusedAdam}
    classes.pop("Muon", None)  # DeepSpeed's has other arithmetic, and updates some weights with Adam
    kind, arguments = _named(config, "optimizer", classes), config.arguments("optimizer.params")
    if kind is FusedAdam:
        arguments["adam_w_mode"] = arguments.get("adam_w_mode", True) or config["optimizer.type"] == "adamw"
        if arguments.pop("torch_adam", False):
            arguments.pop("foreach", None)
            arguments.pop("fused", None)
            arguments.setdefault("weight_decay", 0.01 if arguments["adam_w_mode"] else 0)
    optimizer: Optimizer = _construct(config, "optimizer", kind, parameters, arguments)
    return optimizer


def _scheduler_from(config: Config, optimizer: Optimizer) -> Any:
    classes = _classes_in(lr_scheduler, lr_scheduler.LRScheduler)
    classes |= {name: getattr(lr_schedules, name) for name in lr_schedules.__all__}
    classes.pop("ReduceLROnPlateau")  # its step needs a metric
    kind = _named(config, "scheduler", classes)
    return _construct(config, "scheduler", kind, optimizer, config.arguments("scheduler.params"))


def _classes_in(module: object, base: type) -> dict[str, Callable[..., Any]]:
    members = inspect.getmembers(module, lambda member: inspect.isclass(member) and issubclass(member, base))
    return {name: member for name, member in members if member is not base and not name.startswith("_")}


def _named(config: Config, section: str, classes: dict[str, Callable[..., Any]]) -> Callable[..., Any]:
    name = config[f"{section}.type"]
    if name is None:
        raise config.error(f"{section}.type", f"is missing. Name the {section}, or remove its section.")
    if (match := nearest(name, classes)).lower() != name:
        raise config.error(
            f"{section}.type",
            f"is {shown(name)}, which is not built here. Use one of {', '.join(sorted(classes))}, or pass your "
            f"own {section} to initialize().",
        )
    return classes[match]


def _construct(
    config: Config, section: str, kind: Callable[..., Any], first: Any, arguments: dict[str, Any]
) -> Any:
    accepted = list(inspect.signature(kind).parameters)[1:]
    for name in arguments:
        if name not in accepted:
            raise config.error(
                f"{section}.params.{name}",
                f"is not an argument of this {section}. The nearest is {nearest(name, accepted)!r}.",
            )
    try:
        return kind(first, **arguments)
    except StorageError:
        raise
    except (TypeError, ValueError, KeyError, OffloadError) as error:
        raise config.error(f"{section}.params", f"cannot be used: {error}") from error
