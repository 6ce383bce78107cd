"""An engine's two process groups: the device's for the thread that computes, and gloo for the rendezvous."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from accelerators import Accelerator
from offload_core._errors import DistributedError
from offload_core._paging.stats import Stats
from offload_core._ranks.process_group import reminding_of_other_ranks
from offload_core._tensor.layout import CPU
from offload_core._torch_private import process_group_timeout

T = TypeVar("T")
# Makes the current stream wait for a collective, whose operands it keeps alive until then. Returns the result.
Wait = Callable[[], torch.Tensor]

# The rendezvous threads answer each other at once, so silence this long is a lost machine.
_SILENCE = datetime.timedelta(seconds=120)
# torch 2.13 renamed them.
_all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter: Callable[..., Any] = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Collectives:
    def __init__(self, accelerator: Accelerator) -> None:
        self.rank, self.size, backend = dist.get_rank(), dist.get_world_size(), accelerator.collective_backend
        self.is_gloo = backend == "gloo"
        self.device = CPU if self.is_gloo else accelerator.device
        self.timeout_seconds = process_group_timeout()
        self.failure: str | None = None
        self.stats = Stats()  # what the ranks add to the pager's
        self._accelerator, self._stream = accelerator, accelerator.current_stream()
        self._has_side_streams = False
        try:
            with reminding_of_other_ranks(self.rank):  # slow ranks are waited for here
                timeout = datetime.timedelta(seconds=self.timeout_seconds)
                bound = self.device if backend == "nccl" else None
                self._group = dist.new_group(backend=backend, timeout=timeout, device_id=bound)
                self.all_reduce(self.empty(1, torch.float32).zero_()).item()
            self._host_group = dist.new_group(backend="gloo", timeout=_SILENCE)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise DistributedError(f"The ranks could not connect over gloo and {backend}: {error}") from error

    def empty(self, count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def use(self, *tensors: torch.Tensor) -> None:
        """Before this thread's stream reads tensors that another stream may have made."""
        if not self.is_gloo and (stream := self._accelerator.current_stream()) is not self._stream:
            stream.wait(self._stream.record())
            self._stream, self._has_side_streams = stream, True
        for tensor in tensors if self._has_side_streams else ():
            tensor.record_stream(torch.accelerator.current_stream())

    def all_gather(self, rows: torch.Tensor) -> Wait:
        """Fill in the other ranks' rows."""
        self._count(rows.nbytes)
        return self._launch(rows, _all_gather, rows.view(-1), rows[self.rank])

    def reduce_scatter(self, rows: torch.Tensor) -> Wait:
        """The sum of this rank's row over all ranks."""
        self._count(rows.nbytes)
        if self.is_gloo:  # its own is an all-reduce, which sends twice the bytes
            received = torch.empty_like(rows)
            wait = self._launch(received, dist.all_to_all_single, received, rows)
            return lambda: functools.reduce(torch.Tensor.add_, wait().to(sum_dtype(rows.dtype)))
        total = self.empty(rows.size(1), rows.dtype)
        return self._launch(total, _reduce_scatter, total, rows.view(-1))

    def all_reduce(self, values: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        self._count(2 * values.nbytes)
        return self._launch(values, dist.all_reduce, values, op)()

    def broadcast(self, memory: torch.Tensor, source: int = 0) -> Wait:
        self.stats.bytes_sent += memory.nbytes * (self.size - 1) * (source == self.rank)
        self.stats.bytes_received += memory.nbytes * (source != self.rank)
        return self._launch(memory, dist.broadcast, memory, group_src=source)

    def host_all_gather(self, numbers: Sequence[int]) -> list[list[int]]:
        rows = torch.tensor([numbers] * self.size, device=CPU)
        _all_gather(rows.view(-1), rows[self.rank], group=self._host_group)
        return rows.tolist()

    def host_all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self._host_group)
        return values

    def host_all_to_all(self, outgoing: list[torch.Tensor], sizes: list[int]) -> Sequence[torch.Tensor]:
        """Send bytes to each rank, and receive so many from each."""
        incoming, sent = torch.empty(sum(sizes), dtype=torch.uint8, device=CPU), list(map(len, outgoing))
        dist.all_to_all_single(incoming, torch.cat(outgoing), sizes, sent, self._host_group)
        self.stats.bytes_sent += sum(sent) - sent[self.rank]
        self.stats.bytes_received += sum(sizes) - sizes[self.rank]
        return list(incoming.split(sizes))

    def close(self, *, on_device: bool) -> None:
        """Closing a gloo group wakes, with an error, any rank that is still waiting for this one."""
        for name in ("_host_group", "_group") if on_device or self.is_gloo else ("_host_group",):
            if (group := vars(self).pop(name, None)) is not None:
                # The program may have destroyed all groups.
                with contextlib.suppress(ValueError, AssertionError, RuntimeError):
                    dist.destroy_process_group(group)

    def lost_contact(self, error: Exception) -> str:
        cause = str(error).strip().partition("\n")[0] or repr(error)
        return self.failure or f"Rank {self.rank} has lost contact with another, which may have died: {cause}"

    def _launch(self, result: torch.Tensor, launch: Callable[..., Any], *args: Any, **options: Any) -> Wait:
        operands = [value for value in args if isinstance(value, torch.Tensor)]
        self.use()
        work = self._checked(lambda: launch(*args, **options, group=self._group, async_op=True))

        def wait() -> torch.Tensor:
            self._checked(work.wait)
            self.use(*operands)
            return result

        return wait

    def _checked(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except (RuntimeError, AttributeError) as error:
            reason = self.lost_contact(error)
        raise DistributedError(reason)  # with no traceback of torch's, which would keep the connections open

    def _count(self, nbytes: int) -> None:
        self.stats.bytes_sent += nbytes - nbytes // self.size
        self.stats.bytes_received += nbytes - nbytes // self.size


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
