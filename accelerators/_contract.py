"""What a backend provides. Public methods validate; a backend implements the abstract ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

import aio_kernels
from accelerators._errors import AcceleratorError
from accelerators._host_memory import MemoryInfo, host_memory_info

API_VERSION = 1


class Event(ABC):
    """A point in a stream. It is done when all that was queued before it is."""

    @abstractmethod
    def done(self) -> bool:
        """Ask without blocking. Polling alone need not make progress: `synchronize` does."""

    @abstractmethod
    def synchronize(self) -> None:
        """Block the calling thread until the event is done."""


class Stream(ABC):
    """A queue of device work, which runs in order. Only events order two streams."""

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy between host and device, of flat contiguous uint8 tensors.

        The stream keeps neither tensor alive. Until a later event of this stream is done, the host must
        not read the destination, nor write or drop either side. Other streams wait for that event.
        """
        for role, tensor in (("destination", destination), ("source", source)):
            if tensor.dtype != torch.uint8 or tensor.dim() != 1 or not tensor.is_contiguous():
                raise ValueError(
                    f"the {role} of a copy must be a flat contiguous uint8 tensor, not {tensor.dtype} of "
                    f"shape {tuple(tensor.shape)} and strides {tensor.stride()}; "
                    "pass tensor.view(-1).view(torch.uint8)"
                )
        if destination.numel() != source.numel():
            raise ValueError(f"cannot copy {source.numel()} bytes into {destination.numel()} bytes")
        if destination.is_meta or source.is_meta or not (destination.is_cpu or source.is_cpu):
            raise ValueError(
                f"a stream copies between host and device, not from {source.device} to {destination.device}"
            )
        if source.numel():
            self._copy(destination, source)

    @abstractmethod
    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a validated copy of at least one byte. The host side may be unpinned."""

    @abstractmethod
    def record(self) -> Event:
        """Return an event for all that is queued so far."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Hold later work of this stream until `event` is done. The caller is not blocked."""

    @abstractmethod
    def synchronize(self) -> None:
        """Block the calling thread until all that is queued is done."""


class _CompletedEvent(Event):
    def done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class _BlockingStream(Stream):
    """Right on any device, because nothing is left in flight. It overlaps nothing."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        destination.copy_(source)

    def record(self) -> Event:
        self.synchronize()
        return _CompletedEvent()

    def wait(self, event: Event) -> None:
        event.synchronize()

    def synchronize(self) -> None:
        self._accelerator.synchronize()


class Accelerator(ABC):
    """One kind of device. The constructor takes no arguments and, like detection, creates no context.

    A backend must give `name`, `priority`, `device` and `synchronize`. The rest has defaults that are right
    but slow on a device: locked host memory and blocking copies.
    """

    name: ClassVar[str]
    #: The highest available backend wins. cpu is 0, so a negative one runs only when asked for by name.
    priority: ClassVar[int]
    api_version: ClassVar[int] = API_VERSION
    #: The backend to pass to `torch.distributed.init_process_group`.
    collective_backend: str = "gloo"

    @classmethod
    def unavailable_reason(cls) -> str | None:
        """Say why this backend cannot run here, or None. Creates no device context and no Python thread."""
        return None

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """Where compute runs, with an index unless it is the CPU. Asking creates no context."""

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 0) -> torch.Tensor:
        """Return a contiguous copy of `tensor` in pinned host memory, which is freed with its last view.

        `align_bytes` is 0 (fit for direct I/O), 1 (any address) or a power of two. A meta tensor asks for
        scratch memory of its shape and dtype: uninitialised and, where the backend allows, neither
        touched nor inherited by forks. If pinning is refused the memory still works, and `is_pinned`
        says False.
        """
        _require_dense(tensor)
        if isinstance(align_bytes, bool) or not isinstance(align_bytes, int):
            raise TypeError(f"align_bytes must be an int, not {align_bytes!r}")
        if align_bytes < 0 or align_bytes & (align_bytes - 1):
            raise ValueError(
                f"align_bytes must be 0 (fit for direct I/O), 1 or a power of two, not {align_bytes}"
            )
        itemsize = tensor.element_size()
        nbytes = tensor.numel() * itemsize
        alignment = max(align_bytes or aio_kernels.ALIGNMENT, itemsize)
        # An empty tensor gets memory too, so that its storage has an address to be recognised by.
        allocated_bytes = max(nbytes, itemsize)
        # The memory outlives the caller's mode, and an inference tensor could not be written later.
        with torch.inference_mode(False), torch.no_grad():
            memory = self._allocate_pinned(allocated_bytes, alignment, scratch=tensor.is_meta)
            self._check_allocation(memory, allocated_bytes, alignment)
            pinned = memory.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
            if not tensor.is_meta:
                pinned.copy_(tensor)
        return pinned

    def pinned_empty(self, nbytes: int) -> torch.Tensor:
        """Return uninitialised, flat uint8 memory from `pin_memory`, checked to be fit for direct I/O."""
        # An override may read the bytes of what it is given, and a meta tensor has none.
        takes_meta = getattr(self.pin_memory, "__func__", None) is Accelerator.pin_memory
        with torch.inference_mode(False):
            template = torch.empty(nbytes, dtype=torch.uint8, device="meta" if takes_meta else "cpu")
            memory = self.pin_memory(template, align_bytes=0)
        self._check_allocation(memory, nbytes, aio_kernels.ALIGNMENT)
        return memory

    def _check_allocation(self, memory: torch.Tensor, nbytes: int, align_bytes: int) -> None:
        if not (
            isinstance(memory, torch.Tensor)
            and memory.is_cpu
            and memory.dtype == torch.uint8
            and memory.shape == (nbytes,)
            and memory.is_contiguous()
        ):
            problem = f"something other than a flat uint8 host tensor of {nbytes} bytes"
        elif memory.data_ptr() % align_bytes:
            problem = f"memory at {memory.data_ptr():#x}, which is not aligned to {align_bytes} bytes"
        else:
            return
        raise AcceleratorError(
            f"accelerator {self.name!r} was asked for pinned memory and returned {problem}; "
            "report this to its authors, or choose another with OFFLOAD_ACCELERATOR"
        )

    def _allocate_pinned(self, nbytes: int, align_bytes: int, *, scratch: bool) -> torch.Tensor:
        """Return `nbytes` > 0 of flat uint8 host memory at a multiple of `align_bytes`, a power of two."""
        return aio_kernels.locked_empty(nbytes, align_bytes=align_bytes, inherit=not scratch)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Say whether the memory under `tensor`, which may be a view, is pinned for this backend."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return False
        if tensor.numel() == 0:
            # torch gives an empty view no address, so ask about its storage.
            tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        return tensor.data_ptr() != 0 and self._is_pinned(tensor)

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        """Answer for a dense host tensor that is not empty."""
        return aio_kernels.is_locked(tensor)

    @abstractmethod
    def synchronize(self) -> None:
        """Block the calling thread until every stream of the device is idle."""

    def new_stream(self) -> Stream:
        """Return a stream whose copies can overlap compute."""
        return _BlockingStream(self)

    def current_stream(self) -> Stream:
        """Return the stream on which this thread's compute runs: ideally the same object while that lasts."""
        return _BlockingStream(self)

    def memory_info(self) -> MemoryInfo:
        """Return how much device memory this process could still get, and how much there is."""
        if self.device.type != "cpu":
            raise AcceleratorError(
                f"accelerator {self.name!r} does not report its memory; give the engine a device_memory"
            )
        return host_memory_info()

    def allocated_bytes(self) -> int | None:
        """Return the device memory under this process's tensors, or None if the backend cannot tell."""
        return None

    def peak_bytes(self) -> int | None:
        """Return the most that `allocated_bytes` has been since `reset_peak`, or None."""
        return None

    def reset_peak(self) -> None:  # noqa: B027
        """Restart `peak_bytes` from what is allocated now."""

    def is_capturing(self) -> bool:
        """Say whether this thread's compute is being captured in a graph, instead of run."""
        return False

    def empty_cache(self) -> None:  # noqa: B027
        """Hand freed device memory that an allocator has kept back to the driver. Most need not override it."""

    def aio_handle(self, *args: Any, **kwargs: Any) -> aio_kernels.aio_handle:
        """Return a handle for disk I/O, given the arguments of `aio_kernels.aio_handle`.

        All of the engine's disk traffic goes through its `queue`, so a backend can bring its own.
        """
        return aio_kernels.aio_handle(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'name', None)!r}>"


def _require_dense(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(
            "only dense tensors can be pinned; pin the parts of a sparse, quantized or nested one"
        )
