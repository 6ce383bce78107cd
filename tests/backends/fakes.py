"""Stand-ins for the drivers behind `torch.cuda` and `torch.xpu`.

Calls are checked against the installed torch's signatures. Memory and streams are sim's, so a backend that
forgets a wait or a registration fails here as it would on sim.
"""

import contextlib
import ctypes
import enum
import errno
import inspect
import mmap
import os
import threading
import types
import weakref
from unittest import mock

import torch
from offload_sim import _native

import aio_kernels

TOTAL_BYTES = 16 << 30


class FakeDriver:
    """Patches what cuda and xpu have in common."""

    def __init__(self, monkeypatch, device_type, sim):
        self.monkeypatch, self.sim = monkeypatch, sim
        self.module = getattr(torch, device_type)
        self.initialized = False
        self.index = 0
        self.selected = threading.local()
        self.streams = (self.module.Stream, self.module.Event)
        self.default_stream = self._stream(sim.current_stream())

        self.patch("_is_compiled", lambda: True)
        self.patch("device_count", lambda: 1)
        self.patch("is_initialized", lambda: self.initialized)
        self.patch("init", self.start)
        self.patch("current_device", lambda: self.start() or self.index)
        self.patch("synchronize", lambda device=None: self.start() or sim.synchronize())
        self.patch("current_stream", lambda device=None: self.start() or self.default_stream)
        self.patch("Stream", lambda device=None: self.start() or self._stream(sim.new_stream()))
        self.patch("stream", self._select)
        self.patch("device", lambda device: contextlib.nullcontext())
        self.patch("empty_cache", lambda: None)
        self.patch("mem_get_info", lambda device=None: self.start() or (10 << 30, TOTAL_BYTES))
        self.patch("memory_reserved", lambda device=None: 3 << 30)
        self.patch("memory_allocated", lambda device=None: 1 << 30)

        real_copy = torch.Tensor.copy_

        def copy_(destination, source, non_blocking=False):
            if not non_blocking or destination.device == source.device:
                return real_copy(destination, source)
            getattr(self.selected, "stream", self.default_stream).sim_stream.copy(destination, source)
            return destination

        monkeypatch.setattr(torch.Tensor, "copy_", copy_)
        # torch asks the driver about the start of the storage, and only once the driver has started.
        monkeypatch.setattr(
            torch.Tensor,
            "is_pinned",
            lambda tensor: self.initialized and self.is_registered(tensor.untyped_storage().data_ptr()),
        )

    def start(self):
        self.initialized = True

    def is_registered(self, address):
        return _native.is_pinned(address, address + 1)

    def patch(self, name, behaviour):
        real = getattr(self.module, name)
        self.monkeypatch.setattr(self.module, name, _like(real, behaviour))

    @contextlib.contextmanager
    def _select(self, stream):
        self.selected.stream = stream
        try:
            yield
        finally:
            del self.selected.stream

    def _stream(self, sim_stream):
        real = self.streams[0]
        return types.SimpleNamespace(
            device=self.sim.device,
            sim_stream=sim_stream,
            record_event=_method(real.record_event, lambda: self._event(sim_stream.record())),
            wait_event=_method(real.wait_event, lambda event: sim_stream.wait(event.sim_event)),
            synchronize=_method(real.synchronize, sim_stream.synchronize),
        )

    def _event(self, sim_event):
        real = self.streams[1]
        return types.SimpleNamespace(
            sim_event=sim_event,
            query=_method(real.query, sim_event.done),
            synchronize=_method(real.synchronize, sim_event.synchronize),
        )


def _like(real, behaviour, *bound):
    signature = inspect.signature(real)

    def call(*args, **kwargs):
        signature.bind(*bound, *args, **kwargs)
        return behaviour(*args, **kwargs)

    return call


def _method(real, behaviour):
    return _like(real, behaviour, mock.sentinel.instance)


class CudaStatus(enum.Enum):
    """Like torch's binding: always true, equal to no int, but convertible to one."""

    SUCCESS = 0
    OUT_OF_MEMORY = 2
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713

    def __int__(self):
        return self.value


class FakeCuda(FakeDriver):
    def __init__(self, monkeypatch, sim):
        super().__init__(monkeypatch, "cuda", sim)
        self.registrations = {}
        self.limit_bytes = 1 << 40
        self.pending_error = None
        self.context_is_broken = False
        self.patch("cudart", lambda: self.start() or self)

        real_ones = torch.ones

        def launch_ones(*size, device=None, **options):
            if device == sim.device:
                error, self.pending_error = self.pending_error, None
                if error or self.context_is_broken:
                    raise RuntimeError(f"CUDA error: {error or 'an illegal memory access was encountered'}")
            return real_ones(*size, device=device, **options)

        monkeypatch.setattr(torch, "ones", launch_ones)

    def cudaHostRegister(self, address, nbytes, flags, /):
        assert nbytes > 0 and flags in (0, 1)
        if self.is_registered(address) or self.is_registered(address + nbytes - 1):
            return self._fail(CudaStatus.ALREADY_REGISTERED)
        if sum(self.registrations.values()) + nbytes > self.limit_bytes:
            return self._fail(CudaStatus.OUT_OF_MEMORY)
        self.registrations[address] = nbytes
        _native.add_pinned(address, address + nbytes)
        return CudaStatus.SUCCESS

    def cudaHostUnregister(self, address, /):
        if address not in self.registrations:
            return self._fail(CudaStatus.NOT_REGISTERED)
        first_byte = torch.frombuffer((ctypes.c_ubyte * 1).from_address(address), dtype=torch.uint8)
        assert aio_kernels.is_io_memory(first_byte), "unmapped before it was unregistered"
        _native.remove_pinned(address, address + self.registrations.pop(address))
        return CudaStatus.SUCCESS

    def cudaGetErrorString(self, status, /):
        return status.name.lower().replace("_", " ")

    def _fail(self, status):
        self.pending_error = status
        return status


class FakeXpu(FakeDriver):
    """Its pinned blocks are rounded up to a power of two, and start `skew_bytes` into a page."""

    def __init__(self, monkeypatch, sim, skew_bytes=512):
        super().__init__(monkeypatch, "xpu", sim)
        self.skew_bytes = skew_bytes
        self.blocks = {}
        self.limit_bytes = 1 << 40
        self.patch(
            "get_device_properties", lambda device=None: types.SimpleNamespace(total_memory=TOTAL_BYTES)
        )
        monkeypatch.setattr(torch.accelerator, "empty_host_cache", mock.Mock(), raising=False)

        real_empty = torch.empty

        def empty(*size, pin_memory=False, **options):
            return self._pinned_block(*size) if pin_memory else real_empty(*size, **options)

        monkeypatch.setattr(torch, "empty", empty)

    def refuse_direct_io(self):
        """The kernel cannot pin pages that a driver has mapped, so a direct read into them faults."""
        real_preadv = os.preadv

        def preadv(descriptor, buffers, offset):
            if self.is_registered(ctypes.addressof(ctypes.c_ubyte.from_buffer(buffers[0]))):
                raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
            return real_preadv(descriptor, buffers, offset)

        self.monkeypatch.setattr(os, "preadv", preadv)

    def _pinned_block(self, nbytes):
        rounded = 1 << (nbytes - 1).bit_length()
        if sum(self.blocks.values()) + rounded > self.limit_bytes:
            raise RuntimeError(
                "UR backend failed. UR backend returns:38 (UR_RESULT_ERROR_OUT_OF_HOST_MEMORY)"
            )
        mapping = mmap.mmap(-1, rounded + self.skew_bytes)
        block = torch.frombuffer(mapping, dtype=torch.uint8, offset=self.skew_bytes, count=nbytes)
        address = block.data_ptr()
        self.blocks[address] = rounded
        _native.add_pinned(address, address + rounded)
        weakref.finalize(mapping, lambda: _native.remove_pinned(address, address + self.blocks.pop(address)))
        return block


def on_sim(backend, sim):
    """Return the backend with sim for its device, as a CPU build of torch has no cuda or xpu tensors."""
    return type(backend.__name__, (backend,), {"device": sim.device})()
