"""The right bytes, for any tensor, on every engine."""

import errno
import math
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aio_kernels import File, IoQueue, Priority, locked_empty
from tests.aio.faults import Faults, inject
from tests.aio.support import MIB, assert_round_trip, mainly_on, random_bytes, raw, resident_bytes

GUARD = 0xA5
DTYPES = [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
quick = settings(
    max_examples=35,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
near_blocks = st.builds(
    lambda blocks, skew: max(blocks * 4096 + skew, 0), st.integers(0, 70), st.integers(-2, 2)
)


PLACES = [(0, 0), (3, 0), (0, 1001), (1001, 1001)]
# Larger than the bounce ring. The one that is not slow goes through it both ways, and wraps it.
LARGE = [
    pytest.param(28_824_000, shift, offset, marks=[] if shift > offset else pytest.mark.slow)
    for shift, offset in PLACES
]


@mainly_on("threads")
@pytest.mark.parametrize(
    ("nbytes", "shift", "offset"),
    [(nbytes, *place) for nbytes in (0, 1, 4095, 4096, 4097) for place in PLACES] + LARGE,
)
def test_exact_bytes_and_file_length(queue, file, path, nbytes, shift, offset):
    source = locked_empty(shift + nbytes)[shift:].copy_(random_bytes(nbytes))
    queue.write(file, offset, source).wait()
    assert path.read_bytes() == (bytes(offset) + raw(source) if nbytes else b"")

    padded = locked_empty(shift + nbytes + 4096).fill_(GUARD)
    queue.read(file, offset, padded[shift : shift + nbytes]).wait()
    assert torch.equal(padded[shift : shift + nbytes], source)
    assert (padded[:shift] == GUARD).all() and (padded[shift + nbytes :] == GUARD).all()


@mainly_on("io_uring")
@quick
@given(
    steps=st.lists(
        st.tuples(near_blocks, near_blocks, st.sampled_from([0, 1, 4095])), min_size=1, max_size=4
    ),
    block_size=st.sampled_from([4096, 12288, MIB]),
    seed=st.integers(0, 2**32),
)
def test_a_file_follows_a_bytearray_on_a_bad_disk(engine, path, steps, block_size, seed):
    path.write_bytes(b"")
    model = bytearray()
    faults = Faults(seed=seed, short=0.3, late=0.1, max_delay_seconds=2e-4, reorder=0.5, interrupt=0.1)
    queue = IoQueue(engine=engine, block_size=block_size, queue_depth=1 + seed % 16)
    with queue, inject(faults, queue), File.open(path, writable=True) as file:
        for offset, nbytes, shift in steps:
            source = locked_empty(shift + nbytes)[shift:].copy_(random_bytes(nbytes, seed + offset))
            queue.write(file, offset, source, Priority(seed % 2)).wait()
            if nbytes:
                model = model.ljust(offset, b"\0")
                model[offset : offset + nbytes] = raw(source)
            start = min(shift, len(model))
            result = locked_empty(len(model))[start:]
            queue.read(file, start, result).wait()
            assert raw(result) == model[start:]
    assert path.read_bytes() == model


@mainly_on("linux_aio")
@quick
@given(
    offset=st.integers(1, 3 * 4096),
    nbytes=near_blocks.map(lambda nbytes: nbytes * 3 + (126 << 10)),
    bytes_after=st.sampled_from([0, 1, 5000]),
    block_size=st.sampled_from([128 << 10, MIB]),
    refusal=st.sampled_from([errno.EFAULT, errno.EINVAL]),
    refused=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 2**32),
)
def test_unaligned_file_bytes_into_aligned_memory(
    engine, path, offset, nbytes, bytes_after, block_size, refusal, refused, seed
):
    stored = random_bytes(offset + nbytes + bytes_after, seed)
    path.write_bytes(raw(stored))
    padded = locked_empty(4096 + nbytes + 4096).fill_(GUARD)
    faults = Faults(seed=seed, short=0.6, reorder=0.5, interrupt=0.1, fail=refused, errno=refusal)
    with (
        IoQueue(engine=engine, block_size=block_size) as queue,
        inject(faults, queue),
        File.open(path) as file,
    ):
        queue.read(file, offset, padded[4096:-4096]).wait()
    assert torch.equal(padded[4096:-4096], stored[offset : offset + nbytes])
    assert (padded[:4096] == GUARD).all() and (padded[-4096:] == GUARD).all()


@mainly_on("threads")
@quick
@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=st.lists(st.integers(0, 14), max_size=4))
def test_any_dtype_and_strides(queue, file, path, data, dtype, shape):
    order = data.draw(st.permutations(range(len(shape))))
    slices = tuple(slice(data.draw(st.integers(0, 2)), None, data.draw(st.integers(1, 3))) for _ in shape)
    offset = data.draw(near_blocks)

    def whole_and_view(seed):
        values = random_bytes(math.prod(shape) * dtype.itemsize + 16, seed)
        whole = (values & 1 if dtype is torch.bool else values).view(dtype)[: math.prod(shape)].view(shape)
        return whole, whole[slices].permute(order)

    source = whole_and_view(1)[1]
    queue.write(file, offset, source).wait()
    assert path.read_bytes()[offset : offset + source.nbytes] == raw(source)

    (whole, view), (expected_whole, expected_view) = whole_and_view(2), whole_and_view(2)
    queue.read(file, offset, view).wait()
    expected_view.copy_(source)
    assert raw(whole) == raw(expected_whole)


@mainly_on("threads")
def test_large_strided_expanded_and_parameter_tensors(queue, file, path):
    weight = torch.nn.Parameter(torch.randn(1500, 1001))
    for source in (weight.t(), weight[:, 3:-2], weight[0].expand(1200, -1)):
        queue.write(file, 9, source).wait()
        assert path.read_bytes()[9 : 9 + source.nbytes] == raw(source)
        result = torch.nn.Parameter(torch.zeros(source.shape[::-1]))
        queue.read(file, 9, result.t()).wait()
        assert torch.equal(result.t(), source) and result._version == 0


def test_strided_tensors_of_a_dtype_that_torch_cannot_copy(queue, file):
    source, result = random_bytes(60).view(6, 10), torch.zeros(10, 6, dtype=torch.uint8)
    queue.write(file, 0, source.view(torch.uint4).t()).wait()
    queue.read(file, 0, result).wait()
    assert torch.equal(result, source.t())


@mainly_on("linux_aio")
def test_concurrent_writes_that_share_blocks(engine, path):
    """Neighbours go through different queues and opens, as they would from different processes."""
    dice = random.Random(0)
    edges = [0]
    for _ in range(300):
        edges.append(edges[-1] + dice.choice([1, 7, 500, 4096, 5000, 70_001]))
    source = random_bytes(edges[-1])
    spans = list(pairwise(edges))
    dice.shuffle(spans)

    def write_share(index):
        with IoQueue(engine=engine) as queue, File.open(path, writable=True) as file:
            for request in [queue.write(file, begin, source[begin:end]) for begin, end in spans[index::3]]:
                request.wait()

    with inject(Faults(late=0.3)), ThreadPoolExecutor(3) as pool:
        list(pool.map(write_share, range(3)))
    assert path.read_bytes() == raw(source)


@mainly_on("linux_aio")
def test_many_small_rows_from_many_threads(queue, path):
    table = torch.randn(2000, 768)
    path.write_bytes(b"header" + raw(table))
    rows = torch.randint(2000, (4, 300), generator=torch.Generator().manual_seed(0))
    result = torch.zeros(4, 300, 768)

    def read_rows(wanted, into):
        places = zip(wanted.tolist(), into, strict=True)
        for request in [queue.read(file, 6 + row * table[0].nbytes, place) for row, place in places]:
            request.wait()

    with File.open(path) as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(read_rows, rows, result))
    assert torch.equal(result, table[rows])


def test_offsets_past_4_gib(queue, file):
    assert_round_trip(queue, file, offset=2**32 + 11)
    assert os.fstat(file.fileno()).st_size == 2**32 + 11 + 3 * MIB + 17


@pytest.mark.slow
def test_a_tensor_over_2_gib(file):
    """Only the marks are ever in memory; the rest of the source is the kernel's zero page."""
    nbytes = 2**31 + 2 * MIB + 5
    source = locked_empty(nbytes)
    marks = {place: 1 + index for index, place in enumerate([0, 2**31 - 4097, 2**31 - 1, 2**31, nbytes - 1])}
    for place, value in marks.items():
        source[place] = value
    with IoQueue() as queue:
        file.allocate(0, nbytes)
        queue.write(file, 0, source).wait()
        assert {place: os.pread(file.fileno(), 1, place)[0] for place in marks} == marks
        for place in marks:
            source[place] = 0
        queue.read(file, 0, source).wait()
    assert {place: int(source[place]) for place in marks} == marks
    assert os.fstat(file.fileno()).st_size == nbytes
    os.truncate(file.path, 0)


@mainly_on("threads")
def test_only_unaligned_transfers_touch_the_small_bounce_ring(engine, file):
    tensor = locked_empty(64 * MIB + 1).fill_(1)
    with IoQueue(engine=engine) as queue:
        before = resident_bytes()
        queue.write(file, 0, tensor[:-1]).wait()
        queue.read(file, 0, tensor[:-1]).wait()
        assert resident_bytes() - before < MIB
        queue.read(file, 1, tensor[:-2]).wait()
        assert resident_bytes() - before < 3 * MIB  # one huge page
        queue.read(file, 0, tensor[1:]).wait()
        assert resident_bytes() - before < 25 * MIB
    assert resident_bytes() - before < MIB


def shrunk(step=1):
    tensor = torch.ones(100)[::step]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("offset", "make", "error", "message"),
    [
        (-1, lambda: torch.ones(1), ValueError, "offset must be at least 0"),
        (2**63, lambda: torch.ones(1), ValueError, "offset must be at most"),
        (1.0, lambda: torch.ones(1), TypeError, "offset must be an integer"),
        (0, lambda: bytearray(4), TypeError, "torch.Tensor"),
        (0, lambda: torch.ones(1, device="meta"), ValueError, "meta"),
        (0, lambda: torch.eye(2).to_sparse(), ValueError, "sparse"),
        (0, lambda: torch.ones(1).expand(4), ValueError, "share memory"),
        (0, lambda: torch.ones(9).unfold(0, 3, 1), ValueError, "share memory"),
        (0, shrunk, ValueError, "freed or shrunk"),
        (0, lambda: shrunk(step=2), ValueError, "freed or shrunk"),
    ],
)
def test_bad_arguments(file, offset, make, error, message):
    with IoQueue() as queue, pytest.raises(error, match=message):
        queue.read(file, offset, make())
