"""Reading and writing a parameter's fp32 value, gradient and optimizer state. All ranks write together."""

import math

import torch
import torch.distributed as dist
from torch import nn

from offload_core._errors import ConfigError
from offload_core._optim.adamw import AdamW
from offload_core.deepspeed import comm
from offload_core.deepspeed._accumulation import accumulation_of
from offload_core.deepspeed._placement import contiguous_copy
from offload_core.deepspeed._update import HALF_DTYPES, MASTER, current_master, widened

_MOMENTS = ("exp_avg", "exp_avg_sq")


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """None for a frozen weight, which has no master in DeepSpeed."""
    if not param.requires_grad:
        return None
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


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return _own_share(safe_get_full_fp32_param(param))


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    return _own_share(safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return _own_share(safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_fp32_param(param, _all_shares(param, value))


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    safe_set_full_grad(param, _all_shares(param, value))


def safe_set_local_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _all_shares(param, value), optim_state_key)


def _share_numel(whole: torch.Tensor) -> int:
    """DeepSpeed's shares are equal and padded, even those of a weight that is too small for us to partition."""
    return math.ceil(whole.numel() / comm.get_world_size())


def _own_share(whole: torch.Tensor | None) -> torch.Tensor | None:
    if whole is None:
        return None
    numel = _share_numel(whole)
    share = whole.flatten()[comm.get_rank() * numel :][:numel]
    return nn.functional.pad(share, (0, numel - len(share)))


def _all_shares(param: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    if share.numel() != (numel := _share_numel(param)):
        raise ConfigError(f"The value has {share.numel()} elements, and this rank's share has {numel}.")
    shares = [own := contiguous_copy(share).flatten().to(param.device)]
    if comm.get_world_size() > 1:
        shares = [torch.empty_like(own) for _ in range(comm.get_world_size())]
        dist.all_gather(shares, own)
    return torch.cat(shares)[: param.numel()]


def _optimizer_of(param: torch.Tensor) -> torch.optim.Optimizer | None:
    return None if (accumulation := accumulation_of(param)) is None else accumulation.optimizer


def _collect_gradients(param: torch.Tensor) -> None:
    if (accumulation := accumulation_of(param)) is not None:
        accumulation.collect()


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
