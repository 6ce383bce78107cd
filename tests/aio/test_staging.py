"""Tensors whose bytes only torch can reach. A wrapper subclass stands in for a device."""

import errno
import threading

import pytest
import torch
from torch.utils._pytree import tree_map_only

from aio_kernels import Priority
from tests.aio.faults import Faults, inject, paused
from tests.aio.support import eventually, in_child, mainly_on, raw


class Remote(torch.Tensor):
    """Has no address, and records the size of every copy."""

    @staticmethod
    def __new__(cls, inner, copies):
        tensor = cls._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)
        tensor.inner, tensor.copies = inner, copies
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        copies = next(argument.copies for argument in args if isinstance(argument, cls))
        result = func(*tree_map_only(cls, lambda tensor: tensor.inner, args), **(kwargs or {}))
        if func is torch.ops.aten.copy_.default:
            copies.append(result.nbytes)
            return args[0]
        return tree_map_only(torch.Tensor, lambda inner: cls(inner, copies), result)


def staging_threads():
    return [thread for thread in threading.enumerate() if thread.name == "aio-staging"]


@mainly_on("threads")
@pytest.mark.parametrize(
    "arrange",
    [lambda x: x, lambda x: x.permute(2, 1, 0), lambda x: x[:, :, ::2], lambda x: x[0, 0, 0]],
    ids=["contiguous", "permuted", "huge rows", "scalar"],
)
def test_round_trip_in_small_chunks(queue, file, path, arrange):
    source, result, copies = arrange(torch.randn(2, 1201, 1000)), arrange(torch.zeros(2, 1201, 1000)), []
    with inject(Faults(late=0.5, short=0.3), queue):
        queue.write(file, 3, Remote(source, copies)).wait()
        request = queue.read(file, 3, Remote(result, copies))
        eventually(request.done)
    assert torch.equal(result, source) and path.read_bytes() == bytes(3) + raw(source)
    assert sum(copies) == 2 * source.nbytes and max(copies) <= 2 << 20
    eventually(lambda: not staging_threads())


def test_lazy_conjugates_and_negations_move_their_values(queue, file, path):
    for lazy in (lambda x: x.conj(), lambda x: x.conj().imag):
        source = lazy(torch.randn(100, dtype=torch.complex64))
        with torch.inference_mode():
            result = lazy(torch.zeros(100, dtype=torch.complex64))
        queue.write(file, 0, source).wait()
        queue.read(file, 0, result).wait()
        assert path.read_bytes()[: source.nbytes] == raw(source) == raw(result)


def test_errors_of_the_disk_and_of_torch_reach_the_waiter(queue, file):
    with pytest.raises(OSError) as caught:
        queue.read(file, 0, Remote(torch.zeros(3_000_000), [])).wait()
    assert (caught.value.errno, caught.value.filename) == (errno.ENODATA, file.path)
    with pytest.raises(AttributeError, match="append"):
        queue.write(file, 0, Remote(torch.zeros(4), None)).wait()


def test_a_transfer_runs_where_python_starts_no_thread(queue, file, path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    source = torch.randn(300, 200).T
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        queue.write(file, 0, source).wait()
    assert path.read_bytes()[: source.nbytes] == raw(source)


def test_priority_cancel_fork_and_close(queue, file, path):
    copies = []

    def write(nbytes, priority):
        return queue.write(file, 0, Remote(torch.ones(nbytes, dtype=torch.uint8), copies), priority)

    with paused(queue):
        running = write(1, Priority.BACKGROUND)
        eventually(lambda: copies)
        waiting, cancelled, expedited = (write(nbytes, Priority.BACKGROUND) for nbytes in (2, 9, 3))
        write(4, Priority.DEMAND)
        expedited.expedite()
        assert not running.cancel() and cancelled.cancel() and cancelled.done()

        def body():
            with pytest.raises(RuntimeError, match="forked"):
                waiting.wait()
            queue.close()

        in_child(body)
    queue.close()
    assert copies == [1, 3, 4, 2] and path.read_bytes() == b"\1" * 4 and not staging_threads()


def test_the_handle_orders_and_validates_staged_tensors(handle, path):
    source, result = torch.randn(700, 1000), torch.zeros(700, 1000)
    with inject(Faults(late=1), handle.queue):
        handle.async_pwrite(Remote(source, []), path)
        handle.read(Remote(result, []), path, True)
    assert handle.wait() == 1 and torch.equal(result, source)
