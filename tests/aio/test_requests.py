"""Priorities, cancelling, waiting, and what stays alive."""

import errno
import gc
import os
import signal
import threading

import pytest
import torch

from aio_kernels import File, IoQueue, Priority, locked_empty
from tests.aio.faults import Faults, inject, paused
from tests.aio.support import (
    MIB,
    assert_round_trip,
    descriptors,
    eventually,
    in_child,
    mainly_on,
    mapping_at,
    random_bytes,
    raw,
    run_python,
    threads,
)


def test_demand_goes_first_then_the_oldest(engine, file, path):
    """One at a time, each write covers one byte more or less than the others, so the file shows the order."""
    with IoQueue(engine=engine, queue_depth=1) as queue, paused(queue):
        priorities = {2: Priority.BACKGROUND, 1: Priority.BACKGROUND, 3: Priority.BACKGROUND}
        priorities |= {5: Priority.DEMAND, 4: Priority.DEMAND}
        requests = {
            size: queue.write(file, 0, torch.full([size], size, dtype=torch.uint8), priority)
            for size, priority in priorities.items()
        }
        requests[3].expedite()
        requests[5].expedite()
    assert list(path.read_bytes()) == [1, 2, 3, 4, 5]


@mainly_on("threads")
def test_demand_does_not_wait_for_stuck_background_work(queue, file):
    file.allocate(0, 64 * MIB)
    with inject(Faults(only="write", late=1, max_delay_seconds=1), queue):
        background = queue.write(file, 0, locked_empty(60 * MIB), Priority.BACKGROUND)
        queue.read(file, 60 * MIB, locked_empty(4096)).wait()
        assert not background.done()


def test_cancel_before_the_start(queue, file, path):
    with paused(queue):
        request = queue.write(file, 0, torch.ones(MIB))
        assert not request.done()
        assert request.cancel() and request.done() and request.cancel()
        request.expedite()
    with pytest.raises(OSError) as caught:
        request.wait()
    queue.close()
    assert caught.value.errno == errno.ECANCELED and path.read_bytes() == b""


def test_cancel_tells_the_truth_in_a_race(engine, path):
    source = random_bytes(300 * 8192).view(300, -1) | 1
    path.write_bytes(raw(source))
    result = torch.zeros_like(source)
    with IoQueue(engine=engine, queue_depth=2, block_size=4096) as queue, File.open(path) as file:
        requests = [queue.read(file, index * 8192, row) for index, row in enumerate(result)]
        requests[0].wait()
        cancelled = [request.cancel() for request in requests[::-1]][::-1]
    assert not cancelled[0]
    assert torch.equal(result, source * ~torch.tensor(cancelled)[:, None])


@mainly_on("linux_aio")
def test_progress_needs_no_waiter(queue, file, path):
    source = random_bytes(20 * MIB + 1)
    queue.write(file, 0, source, Priority.BACKGROUND)
    eventually(lambda: path.read_bytes() == raw(source))


def test_ctrl_c_interrupts_a_wait_and_the_request_goes_on(queue, file, path):
    """The timer is a Python thread, so it fires only if the wait has let go of the GIL."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with paused(queue):
        request = queue.write(file, 0, torch.ones(5, dtype=torch.uint8))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            request.wait()
        assert not request.done()
    signal.signal(signal.SIGINT, previous)
    request.wait()
    request.wait()
    assert path.read_bytes() == b"\1" * 5


@mainly_on("linux_aio")
def test_an_interval_timer_does_no_harm(engine, file):
    def body():
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        with IoQueue(engine=engine) as queue:
            file.allocate(0, 32 * MIB)
            assert_round_trip(queue, file, 32 * MIB)
        assert ticks

    in_child(body)


def test_a_request_outlives_its_tensor_file_and_queue(engine, path):
    queue, file = IoQueue(engine=engine), File.open(path, writable=True)
    tensor = locked_empty(4 * MIB).copy_(random_bytes(4 * MIB))
    address = tensor.data_ptr()
    queue._native.set_paused(True)
    queue.write(file, 0, tensor)
    kept = queue.write(file, 4 * MIB, tensor)
    tensor.data = torch.empty(0, dtype=torch.uint8)
    file.close()
    del tensor, file
    assert mapping_at(address) is not None
    del queue
    assert kept.done() and not kept.cancel()
    kept.wait()
    assert mapping_at(address) is None
    assert path.read_bytes() == 2 * raw(random_bytes(4 * MIB))


def test_a_dropped_request_lets_go_while_the_queue_stays_open(queue, file):
    tensor = locked_empty(4 * MIB, inherit=False)
    address = tensor.data_ptr()
    with paused(queue):
        queue.write(file, 0, tensor)
    del tensor

    def released():
        queue.write(file, 0, torch.empty(0))
        return "dc" not in (mapping_at(address) or {"VmFlags": []})["VmFlags"]

    eventually(released)


def test_a_request_that_was_seen_to_be_done_lets_go(queue, file):
    tensor = locked_empty(4 * MIB, inherit=False)
    address = tensor.data_ptr()
    request = queue.write(file, 0, tensor)
    del tensor
    eventually(request.done)
    assert "dc" not in (mapping_at(address) or {"VmFlags": []})["VmFlags"]


def test_a_failed_write_that_nobody_waits_for_is_logged(queue, file, caplog):
    with inject(Faults(fail=1, errno=errno.ENOSPC), queue):
        queue.write(file, 0, torch.ones(1))
        queue.close()
    assert len(caplog.messages) == 1 and file.path in caplog.text and "No space" in caplog.text


def test_waiting_for_the_last_request_settles_the_dropped_ones(engine, file, caplog):
    tensor = locked_empty(MIB, inherit=False)
    address = tensor.data_ptr()
    with IoQueue(engine=engine, queue_depth=1) as queue, inject(Faults(fail=1, errno=errno.ENOSPC), queue):
        with paused(queue):
            queue.write(file, 0, tensor)
            last = queue.write(file, MIB, torch.ones(1))
        del tensor
        with pytest.raises(OSError):
            last.wait()
        assert len(caplog.messages) == 1 and "No space" in caplog.text
        assert "dc" not in (mapping_at(address) or {"VmFlags": []})["VmFlags"]


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_threads_and_descriptors_return(engine, tmp_path, close):
    def cycle():
        queue, file = IoQueue(engine=engine), File.temporary(tmp_path)
        assert_round_trip(queue, file)
        file.close()
        if close:
            queue.close()
            queue.close()
            return queue

    cycle()
    gc.collect()
    before = threads(), descriptors()
    kept = [cycle() for _ in range(5)]
    eventually(lambda: threads() <= before[0])
    assert descriptors() == before[1]
    if close:
        with pytest.raises(ValueError, match="closed"):
            kept[0].write(File.temporary(tmp_path), 0, torch.ones(1))


def test_a_forked_child_is_refused_and_harms_nothing(engine, file, path):
    source = locked_empty(8 * MIB).copy_(random_bytes(8 * MIB))
    result = locked_empty(8 * MIB)
    inherited = {"queue": IoQueue(engine=engine, queue_depth=2)}
    inherited["queue"].write(file, 0, source).wait()

    def body():
        submit = lambda: inherited["queue"].read(file, 0, result)  # noqa: E731
        for method in ("wait", "done", "cancel", "expedite"):
            with pytest.raises(RuntimeError, match="forked"):
                getattr(inherited["request"], method)()
        with pytest.raises(RuntimeError, match="forked"):
            submit()
        inherited["queue"].close()
        inherited.clear()
        gc.collect()
        with IoQueue(engine=engine) as own:
            own.read(file, 0, result).wait()
        assert torch.equal(result, source)

    with paused(inherited["queue"]):
        inherited["request"] = inherited["queue"].read(file, 0, result)
        in_child(body)
    inherited["request"].wait()
    assert torch.equal(result, source)

    in_flight = inherited["queue"].read(file, 0, result.zero_())
    in_child(gc.collect)
    in_flight.wait()
    assert torch.equal(result, source)


def test_import_starts_no_thread_and_exit_finishes_writes(tmp_path):
    program = """
        import os, sys, threading, torch
        before = os.listdir("/proc/self/task")
        from aio_kernels import File, IoQueue, _queue
        assert os.listdir("/proc/self/task") == before
        from tests.aio.faults import Faults, inject

        # A daemon thread that is waiting when the interpreter ends. It makes no torch call, because
        # torch itself aborts the process if such a thread is inside one.
        stuck = IoQueue()
        stuck._native.set_paused(True)
        _queue.live_queues.remove(stuck)
        request = stuck.write(File.temporary(sys.argv[1]), 0, torch.ones(9))
        threading.Thread(target=request.wait, daemon=True).start()

        with inject(Faults(late=1, max_delay_seconds=0.02)):
            for engine in _queue.ENGINES:
                try:
                    queue = IoQueue(engine=engine, queue_depth=2)
                except OSError:
                    continue
                file = File.open(f"{sys.argv[1]}/{engine}", writable=True)
                queue.write(file, 0, torch.ones(8 << 20, dtype=torch.uint8))
                queue.write(file, 8 << 20, torch.zeros(1 << 20, dtype=torch.complex64).conj())
    """
    run = run_python(program, tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    expected = b"\1" * (8 * MIB) + raw(torch.zeros(MIB, dtype=torch.complex64).conj())
    assert (tmp_path / "threads").exists() and all(
        path.read_bytes() == expected for path in tmp_path.iterdir()
    )
