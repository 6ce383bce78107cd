"""The contract, checked on the backend that `get_accelerator` returns. Needs only pytest."""

from __future__ import annotations

import gc
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import aio_kernels
from accelerators import API_VERSION, Accelerator, Stream, get_accelerator

MIB = 1 << 20

# Only Python's threads count. NVML keeps a native one, and a child can use the device all the same.
_DETECTION_PROGRAM = """
import os, sys, threading, torch, accelerators

before = threading.active_count()
accelerators.backend_statuses()
assert threading.active_count() == before, "detection started a Python thread"
assert not torch.cuda.is_initialized() and not torch.xpu.is_initialized(), "detection created a context"
if os.fork() == 0:
    device = accelerators.resolve_accelerator(sys.argv[1]).device
    os._exit(0 if torch.ones(3, device=device).sum().item() == 3 else 1)
assert os.wait()[1] == 0, "a child forked after detection cannot use the device"
"""


def _random_bytes(nbytes: int, seed: int = 0) -> torch.Tensor:
    return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def _scratch(accelerator: Accelerator, nbytes: int) -> torch.Tensor:
    return accelerator.pin_memory(torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def _device_buffer(accelerator: Accelerator, nbytes: int, filler: Stream) -> torch.Tensor:
    buffer = torch.empty(nbytes, dtype=torch.uint8, device=accelerator.device)
    filler.wait(accelerator.current_stream().record())
    return buffer


def _keep_busy(accelerator: Accelerator) -> None:
    """Queue enough compute on a real device that a stream which did not wait would overtake it."""
    size = 4096 if accelerator.device.type in ("cuda", "xpu") else 8
    matrix = torch.ones(size, size, device=accelerator.device)
    for _ in range(8):
        torch.mm(matrix, matrix)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class TestBackend:
    @pytest.fixture
    def accelerator(self) -> Iterator[Accelerator]:
        accelerator = get_accelerator()
        yield accelerator
        accelerator.synchronize()

    def test_describes_itself(self, accelerator: Accelerator) -> None:
        assert accelerator.api_version == API_VERSION
        assert accelerator.unavailable_reason() is None
        assert isinstance(accelerator.collective_backend, str) and accelerator.collective_backend
        # Devices are compared with those of tensors, which always have an index off the CPU.
        assert torch.empty(1, device=accelerator.device).device == accelerator.device

    def test_detection_leaves_the_process_safe_to_fork(self, accelerator: Accelerator) -> None:
        command = [sys.executable, "-c", _DETECTION_PROGRAM, accelerator.name]
        child = subprocess.run(command, capture_output=True, text=True, timeout=240)
        assert child.returncode == 0, child.stderr

    def test_reports_memory(self, accelerator: Accelerator) -> None:
        info = accelerator.memory_info()
        assert 0 < info.free_bytes <= info.total_bytes

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.cdouble])
    def test_pinning_keeps_shape_dtype_and_values(self, accelerator: Accelerator, dtype: torch.dtype) -> None:
        whole = (torch.arange(60) % 7).to(dtype).view(3, 4, 5)
        for tensor in (whole, whole.permute(2, 0, 1), whole[1:, ::2], whole[1, 2, 3], whole[:0]):
            pinned = accelerator.pin_memory(tensor, align_bytes=1)
            assert pinned.is_cpu and pinned.is_contiguous() and pinned.dtype == dtype
            assert torch.equal(pinned, tensor)
            assert accelerator.is_pinned(pinned) and not accelerator.is_pinned(tensor)

    def test_pins_a_device_tensor(self, accelerator: Accelerator) -> None:
        pinned = accelerator.pin_memory(torch.arange(5.0, device=accelerator.device, requires_grad=True))
        assert pinned.is_cpu and not pinned.requires_grad and pinned.tolist() == [0, 1, 2, 3, 4]

    @pytest.mark.parametrize("align_bytes", [0, 1, 2, 512, 4096, 2 * MIB])
    def test_pinned_memory_is_aligned(self, accelerator: Accelerator, align_bytes: int) -> None:
        # Several at once, because one may be aligned by luck.
        pinned = [accelerator.pin_memory(_random_bytes(n), align_bytes) for n in (1, 100, 4095, 4097)]
        assert [p.data_ptr() % (align_bytes or aio_kernels.ALIGNMENT) for p in pinned] == [0] * 4

    @pytest.mark.parametrize("align_bytes", [-1, 3, 4097])
    def test_refuses_a_bad_alignment(self, accelerator: Accelerator, align_bytes: int) -> None:
        with pytest.raises(ValueError, match="power of two"):
            accelerator.pin_memory(torch.ones(1), align_bytes)

    def test_is_pinned_answers_for_views(self, accelerator: Accelerator) -> None:
        pinned = accelerator.pin_memory(torch.ones(64, 64))
        for view in (pinned[3:], pinned.t(), pinned[-1, -1], pinned[5:5], pinned.view(torch.uint8)):
            assert accelerator.is_pinned(view)
        for other in (pinned.clone(), torch.ones(1, device=accelerator.device), pinned.to("meta")):
            assert not accelerator.is_pinned(other)

    def test_a_view_keeps_pinned_memory_alive(self, accelerator: Accelerator) -> None:
        values = _random_bytes(20_000)
        view = accelerator.pin_memory(values)[5000:].detach()
        gc.collect()
        assert accelerator.is_pinned(view) and torch.equal(view, values[5000:])

    def test_scratch_memory_is_writable_whatever_mode_made_it(self, accelerator: Accelerator) -> None:
        with torch.inference_mode():
            scratch = accelerator.pin_memory(torch.empty(3, 5, dtype=torch.bfloat16, device="meta"))
        assert scratch.is_cpu and scratch.shape == (3, 5) and scratch.dtype == torch.bfloat16
        assert scratch.fill_(2).sum().item() == 30

    def test_pinned_memory_costs_its_size_and_is_given_back(self, accelerator: Accelerator) -> None:
        nbytes, noise = 65 * MIB, 16 * MIB
        _scratch(accelerator, MIB).zero_()  # The driver's own start-up is not the cost of a tensor.
        before = _resident_bytes()
        for _ in range(2):
            scratch = _scratch(accelerator, nbytes).zero_()
            assert _resident_bytes() - before < nbytes + noise
            del scratch
            assert _resident_bytes() - before < noise

    @pytest.mark.parametrize("nbytes", [0, 1, 4097, 21 * MIB + 3])
    def test_copies_through_compute_and_back(self, accelerator: Accelerator, nbytes: int) -> None:
        upload, download, compute = (
            accelerator.new_stream(),
            accelerator.new_stream(),
            accelerator.current_stream(),
        )
        values = _random_bytes(nbytes)
        source, result = accelerator.pin_memory(values), _scratch(accelerator, nbytes)
        buffer = _device_buffer(accelerator, nbytes, upload)
        upload.copy(buffer, source)
        compute.wait(upload.record())
        _keep_busy(accelerator)
        buffer.bitwise_not_()
        download.wait(compute.record())
        download.copy(result, buffer)
        event = download.record()
        event.synchronize()
        assert event.done()
        assert torch.equal(result, ~values)

    def test_copies_touch_only_their_range(self, accelerator: Accelerator) -> None:
        stream, values = accelerator.new_stream(), _random_bytes(10_000)
        source, result = accelerator.pin_memory(values), _scratch(accelerator, 10_000).zero_()
        buffer = _device_buffer(accelerator, 10_000, stream)
        stream.copy(buffer[7:5007], source[13:5013])
        stream.copy(result[101:5101], buffer[7:5007])
        stream.synchronize()
        assert torch.equal(result[101:5101], values[13:5013])
        assert not result[:101].any() and not result[5101:].any()

    def test_copies_unpinned_memory(self, accelerator: Accelerator) -> None:
        stream, source, result = (
            accelerator.new_stream(),
            _random_bytes(70_000),
            _random_bytes(70_000, seed=1),
        )
        buffer = _device_buffer(accelerator, 70_000, stream)
        stream.copy(buffer, source)
        stream.copy(result, buffer)
        stream.synchronize()
        assert torch.equal(result, source)

    def test_an_upload_waits_for_compute_that_reads_its_buffer(self, accelerator: Accelerator) -> None:
        upload, compute = accelerator.new_stream(), accelerator.current_stream()
        sources = [accelerator.pin_memory(_random_bytes(MIB, seed)) for seed in range(4)]
        buffer = torch.empty(MIB, dtype=torch.uint8, device=accelerator.device)
        seen = []
        for source in sources:
            upload.wait(compute.record())
            upload.copy(buffer, source)
            compute.wait(upload.record())
            _keep_busy(accelerator)
            seen.append(buffer.clone())
        accelerator.synchronize()
        assert all(torch.equal(copy.cpu(), source) for copy, source in zip(seen, sources, strict=True))

    def test_an_event_orders_two_copies_of_the_same_host_bytes(self, accelerator: Accelerator) -> None:
        upload, download = accelerator.new_stream(), accelerator.new_stream()
        values, relay = _random_bytes(3 * MIB), _scratch(accelerator, 3 * MIB)
        first = values.to(accelerator.device)
        _keep_busy(accelerator)
        second = _device_buffer(accelerator, 3 * MIB, download)
        download.copy(relay, first)
        upload.wait(download.record())
        upload.copy(second, relay)
        upload.synchronize()
        assert torch.equal(second.cpu(), values)

    @pytest.mark.parametrize("way", ["event", "stream", "device", "later event", "event on another thread"])
    def test_every_way_to_wait_completes_a_download(self, accelerator: Accelerator, way: str) -> None:
        download, other = accelerator.new_stream(), accelerator.new_stream()
        values, result = _random_bytes(3 * MIB), _scratch(accelerator, 3 * MIB)
        buffer = values.to(accelerator.device)
        _keep_busy(accelerator)
        download.wait(accelerator.current_stream().record())
        download.copy(result, buffer)
        event = download.record()
        other.wait(event)
        if way == "event on another thread":
            waiter = threading.Thread(target=event.synchronize)
            waiter.start()
            waiter.join()
        else:
            {
                "event": event.synchronize,
                "stream": download.synchronize,
                "device": accelerator.synchronize,
                "later event": other.record().synchronize,
            }[way]()
        assert torch.equal(result, values)
        assert event.done()

    def test_streams_work_during_backward(self, accelerator: Accelerator) -> None:
        download, result = accelerator.new_stream(), _scratch(accelerator, 4096)

        def download_grad(weight: torch.Tensor) -> None:
            assert weight.grad is not None
            download.wait(accelerator.current_stream().record())
            download.copy(result, weight.grad.view(torch.uint8))

        weight = torch.arange(1024.0, device=accelerator.device, requires_grad=True)
        weight.register_post_accumulate_grad_hook(download_grad)
        weight.square().sum().backward()
        download.synchronize()
        assert torch.equal(result.view(torch.float32), 2 * torch.arange(1024.0))

    def test_refuses_a_malformed_copy(self, accelerator: Accelerator) -> None:
        stream, host = accelerator.new_stream(), _scratch(accelerator, 16)
        buffer = _device_buffer(accelerator, 8, stream)
        for source in (host, host[::2], host[:8].view(2, 4), host.view(torch.int16)):
            with pytest.raises(ValueError, match=r"bytes|uint8"):
                stream.copy(buffer, source)

    def test_pinned_memory_goes_from_device_to_disk_and_back(
        self, accelerator: Accelerator, tmp_path: Path
    ) -> None:
        stream, values = accelerator.new_stream(), _random_bytes(2 * MIB)
        outbound, inbound = _scratch(accelerator, 2 * MIB), _scratch(accelerator, 2 * MIB)
        original = values.to(accelerator.device)
        restored = _device_buffer(accelerator, 2 * MIB, stream)
        stream.copy(outbound, original)
        stream.synchronize()
        handle = accelerator.aio_handle()
        with aio_kernels.File.temporary(tmp_path) as file:
            handle.queue.write(file, 4096, outbound).wait()
            handle.queue.read(file, 4096, inbound).wait()
        stream.copy(restored, inbound)
        stream.synchronize()
        assert torch.equal(restored.cpu(), values)
