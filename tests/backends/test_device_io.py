"""aio_kernels on tensors of a real non-CPU device type."""

import torch

from aio_kernels import aio_handle


def test_a_strided_device_tensor_goes_to_disk_and_back(sim, tmp_path):
    values, handle, path = torch.randn(1500, 1000), aio_handle(), tmp_path / "data.bin"
    result = torch.zeros(1000, 1500, device=sim.device).t()
    handle.async_pwrite(values.to(sim.device), path)
    assert handle.sync_pread(result, path) == 2
    assert torch.equal(result.cpu(), values) and path.read_bytes() == values.numpy().tobytes()
