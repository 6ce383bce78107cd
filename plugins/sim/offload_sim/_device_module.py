"""`torch.sim`: what torch asks of a device's module. Random numbers come from the CPU's generator."""

from __future__ import annotations

import contextlib

import torch

from offload_sim import _native

_initialized = True
Stream = torch.Stream
Event = torch.Event


def is_available() -> bool:
    """No, or libraries such as accelerate would move a later CPU run of this process to sim."""
    return False


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(device: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def set_device(device: object) -> None:
    """There is only one."""


def current_stream(device: object = None) -> torch.Stream:
    return torch.accelerator.current_stream()


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else stream


def synchronize(device: object = None) -> None:
    _native.synchronize()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    torch.set_rng_state(new_state)
