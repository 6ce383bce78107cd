"""What cuda and xpu share: `torch.cuda` and `torch.xpu` have the same streams, events and memory figures."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from accelerators._contract import Accelerator, Event, Stream
from accelerators._host_memory import MemoryInfo

_logger = logging.getLogger("accelerators")


class TorchEvent(Event):
    def __init__(self, native: Any) -> None:
        self.native = native

    def done(self) -> bool:
        return bool(self.native.query())

    def synchronize(self) -> None:
        self.native.synchronize()


class TorchStream(Stream):
    def __init__(self, module: Any, native: Any) -> None:
        self._module = module
        self.native = native

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        on_device = source if destination.is_cpu else destination
        # torch would run the copy on the other device's current stream, where our events do not see it.
        if on_device.device != self.native.device:
            raise ValueError(
                f"a stream of {self.native.device} cannot copy from {source.device} to {destination.device}"
            )
        self._enqueue(destination, source)

    def _enqueue(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        with self._module.stream(self.native):
            destination.copy_(source, non_blocking=True)

    def record(self) -> Event:
        return TorchEvent(self.native.record_event())

    def wait(self, event: Event) -> None:
        if not isinstance(event, TorchEvent):
            raise TypeError(f"a stream of {self.native.device} cannot wait for {event!r}")
        self.native.wait_event(event.native)

    def synchronize(self) -> None:
        self.native.synchronize()


class TorchDeviceAccelerator(Accelerator):
    """Follows torch's current device, so a rank picks its own with `set_device` before anything else."""

    device_type: ClassVar[str]

    def __init__(self) -> None:
        self._current: tuple[Any, Stream] | None = None
        self._warned: set[str] = set()

    @functools.cached_property
    def _module(self) -> Any:
        return getattr(torch, self.device_type)

    @property
    def device(self) -> torch.device:
        # Asking for the current device would initialise the driver; until then it can only be the first.
        index = self._module.current_device() if self._module.is_initialized() else 0
        return torch.device(self.device_type, index)

    def synchronize(self) -> None:
        self._module.synchronize(self.device)

    def empty_cache(self) -> None:
        self._module.empty_cache()

    def new_stream(self) -> Stream:
        return self._wrap_stream(self._module.Stream(self.device))

    def current_stream(self) -> Stream:
        module, current = self._module, self._current
        native = module.current_stream(module.current_device())
        if not (current is not None and native == current[0]):
            current = self._current = native, self._wrap_stream(native)
        return current[1]

    def is_capturing(self) -> bool:
        # xpu has had graphs only since torch 2.11.
        is_capturing = getattr(self._module, "is_current_stream_capturing", None)
        return is_capturing is not None and bool(is_capturing())

    def _wrap_stream(self, native: Any) -> Stream:
        return TorchStream(self._module, native)

    def memory_info(self) -> MemoryInfo:
        device = self.device
        free, total = self._driver_memory_info(device)
        # The driver counts torch's idle cache as used, but tensors can have it.
        cached = self._module.memory_reserved(device) - self._module.memory_allocated(device)
        return MemoryInfo(free_bytes=min(free + cached, total), total_bytes=total)

    def allocated_bytes(self) -> int:
        return int(self._module.memory_allocated(self.device))

    def peak_bytes(self) -> int:
        return int(self._module.max_memory_allocated(self.device))

    def reset_peak(self) -> None:
        self._module.reset_peak_memory_stats(self.device)

    def _driver_memory_info(self, device: torch.device) -> tuple[int, int]:
        free, total = self._module.mem_get_info(device)
        return free, total

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _logger.warning("%s", message)

    def _free_when_idle(
        self,
        memory: torch.Tensor,
        *,
        before_free: Callable[[], object] = lambda: None,
        after_free: Callable[[], object] = lambda: None,
    ) -> torch.Tensor:
        """Return a tensor over `memory`, which is dropped once the last view is gone and the device idle."""
        owner = (ctypes.c_ubyte * memory.numel()).from_address(memory.data_ptr())
        module, device, process, held = self._module, self.device, os.getpid(), [memory]

        def release() -> None:
            # A forked child inherits this finalizer, but must not call the parent's driver.
            if os.getpid() != process:
                return
            # The last view may go on any thread, and torch tracks no copies of memory that is not its own.
            with module.device(device):
                try:
                    module.synchronize(device)
                finally:
                    before_free()
                held.clear()
                after_free()

        weakref.finalize(owner, release).atexit = False
        return torch.frombuffer(owner, dtype=torch.uint8)
