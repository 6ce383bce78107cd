"""Reading and writing a parameter's fp32 value, gradient and optimizer state. All ranks write together."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from offload_core._errors import ConfigError
from offload_core._optim.adamw import AdamW
from offload_core.deepspeed._engine import DeepSpeedEngine, live_engines
from offload_core.deepspeed._placement import contiguous_copy
from offload_core.deepspeed._update import HALF_DTYPES, MASTER, current_master, weights_of, widened

__all__ = [
    "RepeatingLoader",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "set_z3_leaf_modules",
]

_MOMENTS = ("exp_avg", "exp_avg_sq")


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    optimizer = _optimizer_of(param)
    if optimizer is None or MASTER not in optimizer.state.get(param, ()):
        return contiguous_copy(param, torch.float32)
    return current_master(contiguous_copy(param), contiguous_copy(optimizer.state[param][MASTER]))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    _write(param, value)
    if param.dtype in HALF_DTYPES and (optimizer := _optimizer_of(param)) is not None:
        state = optimizer.state[param]
        if MASTER not in state:
            state[MASTER] = widened(param)
        _write(state[MASTER], value)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Between `backward` and `step`. As in DeepSpeed, it includes the fp16 loss scale."""
    _collect_gradients(param)
    return None if param.grad is None else contiguous_copy(param.grad, torch.float32)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    _collect_gradients(param)
    gradient = torch.zeros_like(param) if param.grad is None else param.grad
    _write(gradient, value)
    param.grad = gradient


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """None for a parameter that no optimizer trains."""
    optimizer = _optimizer_of(param)
    return None if optimizer is None else contiguous_copy(_state(optimizer, param, optim_state_key))


def safe_set_full_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    if (optimizer := _optimizer_of(param)) is None:
        raise ConfigError("No engine's optimizer trains this parameter, so it has no state to set.")
    state = _state(optimizer, param, optim_state_key)
    _write(state, value)
    optimizer.state[param][optim_state_key] = state


def set_z3_leaf_modules(model: nn.Module, leaf_module_classes: Iterable[type | str]) -> list[nn.Module]:
    """Only returns the modules of those classes: paging needs no hint about branches."""
    names = {kind if isinstance(kind, str) else kind.__name__ for kind in leaf_module_classes}
    return [
        module for module in model.modules() if any(base.__name__ in names for base in type(module).__mro__)
    ]


class RepeatingLoader:
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = self._repeat()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def _repeat(self) -> Iterator[Any]:
        has_batches = True
        while has_batches:
            has_batches = False
            for batch in self.loader:
                has_batches = True
                yield batch


def _engine_of(param: torch.Tensor) -> DeepSpeedEngine | None:
    for engine in reversed(list(live_engines)):
        if engine.optimizer is not None and any(weight is param for weight in weights_of(engine.optimizer)):
            return engine
    return None


def _optimizer_of(param: torch.Tensor) -> torch.optim.Optimizer | None:
    return None if (engine := _engine_of(param)) is None else engine.optimizer


def _collect_gradients(param: torch.Tensor) -> None:
    if (engine := _engine_of(param)) is not None:
        engine._accumulation.collect()


def _state(optimizer: torch.optim.Optimizer, param: torch.Tensor, key: str) -> torch.Tensor:
    state = optimizer.state.get(param, {})
    if isinstance(value := state.get(key), torch.Tensor):
        return value
    if isinstance(optimizer, AdamW) and key in _MOMENTS:  # before the first step
        return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
    raise ConfigError(f"The optimizer has no {key!r} for this parameter. So far it has {sorted(state)}.")


def _write(target: torch.Tensor, value: torch.Tensor) -> None:
    if value.numel() != target.numel():
        raise ConfigError(f"The value has shape {tuple(value.shape)}, and must have {tuple(target.shape)}.")
    target.detach().copy_(value.detach().reshape(target.shape))
