"""A whole accelerator plugin. Its "device" is the CPU: each comment says what a real one does there.

Check your version with `OFFLOAD_ACCELERATOR=example pytest --pyargs accelerators.conformance`.
"""

import torch

import aio_kernels
from accelerators import Accelerator, CpuAccelerator, Event, MemoryInfo, Stream, hookimpl


class ExampleEvent(Event):
    def done(self) -> bool:
        return True  # Query the driver's event.

    def synchronize(self) -> None:
        """Block on the driver's event."""


class ExampleStream(Stream):
    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        destination.copy_(source, non_blocking=True)  # With this stream made current.

    def record(self) -> Event:
        return ExampleEvent()  # Record a driver event on this stream.

    def wait(self, event: Event) -> None:
        event.synchronize()  # Always right, but a driver can hold the stream without blocking the host.

    def synchronize(self) -> None:
        self.record().synchronize()


class ExampleAccelerator(Accelerator):
    name = "example"
    priority = -1  # Only when asked for by name. Above 0 it beats cpu; cuda has 100.
    api_version = 1  # The contract that this was written against.
    collective_backend = "gloo"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        return None  # Look for the hardware, but start no driver: the process may still fork.

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")  # Your device type, with the current index.

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        # Register this with the driver, and unregister it when its last view goes.
        alignment = max(align_bytes, aio_kernels.ALIGNMENT)
        return aio_kernels.locked_empty(nbytes, align_bytes=alignment, inherit=not scratch)

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return aio_kernels.is_locked(tensor)  # Ask the driver.

    def synchronize(self) -> None:
        """Wait for every stream of the device."""

    def new_stream(self) -> Stream:
        return ExampleStream()

    def current_stream(self) -> Stream:
        return ExampleStream()  # Wrap the stream on which torch runs this thread's kernels.

    def memory_info(self) -> MemoryInfo:
        return CpuAccelerator().memory_info()  # The device's own figures.


@hookimpl
def offload_accelerators() -> list[type[Accelerator]]:
    return [ExampleAccelerator]
