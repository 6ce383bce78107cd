"""The machines that the step model knows. docs/step-model.md says where each figure comes from."""

import dataclasses

GIB = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """Rates are bytes or floating-point operations a second."""

    device_bytes: int
    host_bytes: int
    product_rate: float
    fp32_product_rate: float
    attention_rate: float
    device_memory_rate: float  # read plus written
    one_way_rate: float
    both_ways_rate: float  # of each, while the other direction is busy too
    unpinned_rate: float = 7.8e9
    pinning_rate: float = 5.6e9
    host_memory_rate: float = 77e9  # read plus written
    start_seconds: float = 2e-6  # on the device, of each kernel and copy
    queue_length: int = 1024  # kernels and copies of one stream, beyond which a launch blocks

    # With several GPUs. A rate between GPUs is that of the whole ring, which NCCL's tests call bus bandwidth.
    gpus: int = 1
    gpus_per_host: int = 8
    nvlink_rate: float = 360e9
    network_rate: float = 200e9  # of a host, each way
    hop_seconds: float = 5e-6
    # If given, all that the engine copies comes from a drive or goes to it, and the two directions take turns.
    drive_rates: tuple[float, float] | None = None  # read, write

    # What the launching thread spends.
    call_seconds: float = 0.75e-6  # a Python function or builtin
    op_seconds: float = 3e-6  # an op that launches nothing: an allocation, a view, or one on the host
    launch_seconds: float = 10e-6
    product_launch_seconds: float = 15e-6
    stream_copy_seconds: float = 21e-6
    record_seconds: float = 5e-6
    wait_seconds: float = 1e-6
    current_stream_seconds: float = 5e-6
    round_trip_seconds: float = 0.5e-3  # before each collective, for every doubling of the GPUs


MACHINES = {
    "h200": Machine(
        device_bytes=139 * GIB,
        host_bytes=125 * GIB,
        product_rate=796e12,
        fp32_product_rate=50e12,
        attention_rate=400e12,
        device_memory_rate=2.5e12,
        one_way_rate=54e9,
        both_ways_rate=46e9,
    ),
    # An RTX 4090 on PCIe 4 x16, beside the H200's host.
    "24GiB": Machine(
        device_bytes=23 * GIB,
        host_bytes=62 * GIB,
        product_rate=150e12,
        fp32_product_rate=50e12,
        attention_rate=120e12,
        device_memory_rate=0.8e12,
        one_way_rate=25e9,
        both_ways_rate=21e9,
    ),
}
