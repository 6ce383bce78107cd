"""sim as a judge: a pipeline that lacks any one wait must fail on it."""

import contextlib
import ctypes

import pytest
import torch

NBYTES = 4096


def slab(sim):
    return sim.pin_memory(torch.empty(NBYTES, dtype=torch.uint8, device="meta"))


def device_buffer(sim):
    return torch.empty(NBYTES, dtype=torch.uint8, device=sim.device)


def pipeline(sim, without):
    """Stream two weights through one host slab and one device buffer, and bring their doubles home."""
    upload, download, compute = sim.new_stream(), sim.new_stream(), sim.current_stream()
    inbound, outbound, buffer = slab(sim), slab(sim), device_buffer(sim)
    results, uploaded = [], None
    for value in (1.0, 2.0):
        if uploaded and without != "host reuses its slab":
            uploaded.synchronize()
        inbound.view(torch.float32).fill_(value)
        if without != ("upload over compute's reads" if uploaded else "upload into a fresh buffer"):
            upload.wait(compute.record())
        upload.copy(buffer, inbound)
        uploaded = upload.record()
        if without != "compute reads the upload":
            compute.wait(uploaded)
        results.append(buffer.view(torch.float32).as_strided((8, 8), (1, 8)) * 2)

    doubles = []
    while results:
        result = results.pop(0).contiguous().view(-1).view(torch.uint8)
        if without != "download of compute's result":
            download.wait(compute.record())
        download.copy(outbound[:256], result)
        downloaded = download.record()
        if without != "free of a buffer being read":
            compute.wait(downloaded)
        del result
        if without != "host reads the download":
            downloaded.synchronize()
        doubles.append(outbound[:256].view(torch.float32).mean().item())
    sim.synchronize()
    return doubles


def test_the_whole_pipeline_passes(sim):
    assert pipeline(sim, without=None) == [2, 4]


@pytest.mark.parametrize(
    ("without", "message"),
    [
        ("upload into a fresh buffer", "copy to the device .* races with the earlier allocation"),
        ("upload over compute's reads", "copy to the device .* races with the earlier aten::mul"),
        ("compute reads the upload", "aten::mul .* races with the earlier copy to the device"),
        ("host reuses its slab", "host memory was written during the copy to the device"),
        ("download of compute's result", "copy to the host .* races with the earlier"),
        ("free of a buffer being read", "free .* races with the earlier copy to the host"),
    ],
)
def test_a_missing_wait_is_named(sim, without, message):
    with pytest.raises(RuntimeError, match=message):
        pipeline(sim, without)
    # Unwinding dropped buffers whose copies were still running.
    with contextlib.suppress(RuntimeError):
        sim.synchronize()


def test_reading_a_download_early_gives_nan(sim):
    assert torch.tensor(pipeline(sim, without="host reads the download")).isnan().all()


def test_only_the_host_waiting_makes_an_event_done(sim):
    stream, host, buffer = sim.new_stream(), slab(sim).zero_(), device_buffer(sim).fill_(7)
    stream.wait(sim.current_stream().record())
    stream.copy(host, buffer)
    event = stream.record()
    sim.current_stream().wait(event)
    assert buffer.max().item() == 7
    assert not event.done() and (host == 255).all()
    sim.current_stream().synchronize()
    assert event.done() and (host == 7).all()


def test_an_event_does_not_cover_later_copies(sim):
    stream, host, buffer = sim.new_stream(), slab(sim), device_buffer(sim).zero_()
    stream.wait(sim.current_stream().record())
    too_early = stream.record()
    stream.copy(host, buffer)
    too_early.synchronize()
    assert (host == 255).all()
    with pytest.raises(RuntimeError, match="races"):
        buffer.add_(1)
    stream.synchronize()


def test_reads_and_disjoint_ranges_do_not_race(sim):
    stream, host, buffer = sim.new_stream(), slab(sim).fill_(3), device_buffer(sim).fill_(1)
    stream.wait(sim.current_stream().record())
    stream.copy(buffer[:100], host[:100])
    stream.copy(host[100:200], buffer[100:200])
    buffer[200:].add_(1)
    assert buffer[100:].sum().item() == 100 + 2 * (NBYTES - 200)
    stream.synchronize()


def test_two_streams_race_on_host_memory(sim):
    upload, download, host = sim.new_stream(), sim.new_stream(), slab(sim)
    first, second = device_buffer(sim), device_buffer(sim)
    sim.synchronize()
    download.copy(host, first)
    with pytest.raises(RuntimeError, match="races with the earlier copy to the host"):
        upload.copy(second, host)
    sim.synchronize()


@pytest.mark.parametrize("fault", ["freed", "written"])
def test_host_memory_must_be_left_alone_during_a_download(sim, fault):
    stream, host, buffer = sim.current_stream(), slab(sim), device_buffer(sim)
    stream.copy(host, buffer)
    if fault == "freed":
        del host
    else:
        host[5] = 0
    with pytest.raises(RuntimeError, match=f"was {fault} during the copy to the host"):
        sim.synchronize()


def test_fresh_and_freed_memory_is_poisoned(sim):
    assert torch.empty(100, device=sim.device).isnan().all()
    tensor = torch.zeros(100, device=sim.device)
    # malloc keeps a block this small mapped, and writes only to its ends.
    middle = ctypes.c_uint32.from_address(tensor.data_ptr() + 200)
    del tensor
    assert middle.value == 0xFFFFFFFF


def test_a_tensor_without_memory_is_an_error_not_a_crash(sim):
    tensor = torch.ones(4, device=sim.device)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no device memory"):
        tensor.sum()
