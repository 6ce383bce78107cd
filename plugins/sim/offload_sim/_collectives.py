"""What each collective accepts, by NCCL's rules, and what it computes from every rank's inputs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offload_sim._torch_backend import DEVICE_TYPE

_REDUCTIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)
_MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


@dataclasses.dataclass(frozen=True)
class Call:
    """One rank's arguments. `op` is the name of the function in `torch.distributed`."""

    rank: int
    size: int
    op: str
    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]
    reduction: str
    root: int | None
    output_splits: Sequence[int]
    input_splits: Sequence[int]

    def check(self) -> None:
        operands = [*self.outputs, *self.inputs]
        for tensor in operands:
            self._require(
                tensor.device.type == DEVICE_TYPE and tensor.layout == torch.strided,
                f"tensors must be dense and on sim, not {tensor.layout} on {tensor.device}",
            )
            if tensor.dtype != operands[0].dtype:
                raise TypeError(f"sim: {self.op} got both {operands[0].dtype} and {tensor.dtype}")
            is_moved_float8 = tensor.is_floating_point() and tensor.itemsize == 1 and not self.reduction
            if tensor.dtype not in _DTYPES and not is_moved_float8:
                raise TypeError(f"sim: {self.op} does not take {tensor.dtype}, because NCCL does not")
        # NCCL copies these two lists through a flat buffer.
        for tensor in {"all_gather": self.inputs, "reduce_scatter": self.outputs}.get(self.op, operands):
            self._require(_is_dense(tensor), "tensors must be contiguous")
        if self.reduction:
            self._require(self.reduction in _REDUCTIONS, f"cannot use ReduceOp.{self.reduction}")
            if self.reduction == "AVG" and operands[0].dtype == torch.bool:
                raise TypeError("sim: cannot use ReduceOp.AVG with boolean inputs")
        self._require(self.root is None or 0 <= self.root < self.size, f"there is no rank {self.root}")
        self._check_sizes()

    def _check_sizes(self) -> None:
        outputs, inputs, is_root = self.outputs, self.inputs, self.rank == self.root
        match self.op:
            case "all_gather_into_tensor":
                self._check_parts(outputs, inputs)
            case "reduce_scatter_tensor":
                self._check_parts(inputs, outputs)
            case "all_gather":
                self._check_list(outputs, inputs[0], [self.rank])
            case "reduce_scatter":
                self._check_list(inputs, outputs[0], [self.rank])
            case "gather" if is_root:
                self._check_list(outputs, inputs[0], range(self.size))
            case "scatter" if is_root:
                self._check_list(inputs, outputs[0], range(self.size))
            case "all_to_all":
                self._require(len(outputs) == len(inputs) == self.size, "lists need a tensor for each rank")
            case "all_to_all_single":
                for tensor, splits in (outputs[0], self.output_splits), (inputs[0], self.input_splits):
                    rows = self._rows(tensor, splits)
                    self._require(
                        len(rows) == self.size and sum(rows) == len(tensor),
                        f"{len(tensor)} rows do not split into {rows} for {self.size} ranks",
                    )

    def _check_parts(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            self._require(
                whole.numel() == self.size * part.numel(),
                f"{whole.numel()} elements are not world size ({self.size}) times {part.numel()}",
            )
            offset = part.data_ptr() - whole.data_ptr()
            self._require(
                offset == self.rank * part.nbytes or not -part.nbytes < offset < whole.nbytes,
                "in place, the small tensor must be this rank's own part of the large one",
            )

    def _check_list(self, tensors: Sequence[Tensor], single: Tensor, same_size: Sequence[int]) -> None:
        self._require(len(tensors) == self.size, f"the list has {len(tensors)} tensors for {self.size} ranks")
        for rank in same_size:
            self._require(
                tensors[rank].numel() == single.numel(),
                f"tensor {rank} of the list has {tensors[rank].numel()} elements, not {single.numel()}",
            )

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise ValueError(f"sim: {self.op}: {message}")

    def _rows(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        return list(splits) or [len(tensor) // self.size] * self.size

    def nbytes(self) -> int:
        return max(sum(tensor.nbytes for tensor in side) for side in (self.outputs, self.inputs))

    def written(self) -> Sequence[Tensor]:
        only_reads = {"broadcast": self.rank == self.root, "reduce": self.rank != self.root}
        return () if only_reads.get(self.op) else self.outputs

    def signature(self) -> str:
        """What all ranks must agree on."""
        shared = self.outputs if self.op in ("all_gather", "scatter") else self.inputs
        details = [
            self.reduction,
            "" if self.root is None else f"root {self.root}",
            str(shared[0].dtype) if shared else "",
            "" if self.op.startswith("all_to_all") else " + ".join(str(each.numel()) for each in shared),
        ]
        return f"{self.op}({', '.join(filter(None, details))})"

    def pieces(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The outputs and the inputs, with those of an all-to-all split by rank."""
        if self.op != "all_to_all_single":
            return self.outputs, self.inputs
        output, source = self.outputs[0], self.inputs[0]
        return (
            _flat(output).split(
                [n * math.prod(output.shape[1:]) for n in self._rows(output, self.output_splits)]
            ),
            _flat(source).split(
                [n * math.prod(source.shape[1:]) for n in self._rows(source, self.input_splits)]
            ),
        )

    def contribution(self) -> Contribution:
        outputs, inputs = self.pieces()
        data = [bytearray(_flat(tensor).view(torch.uint8).numpy().data) for tensor in inputs]
        return Contribution(data, [tensor.nbytes for tensor in outputs])

    def complete(self, everyone: Sequence[Contribution]) -> None:
        """Write the outputs. Reductions go in the order of ranks, so that all ranks get the same bits."""
        if self.op.startswith("all_to_all"):
            sent = [[len(piece) for piece in each.inputs] for each in everyone]
            expected = [[each.output_bytes[rank] for each in everyone] for rank in range(self.size)]
            if sent != expected:
                raise RuntimeError(f"the ranks send {sent} bytes to each other, but expect {expected}")
        if not self.written():
            return
        for index, output in enumerate(self.pieces()[0]):
            if output.numel():
                result = self._result(index, everyone, output.dtype)
                target = _flat(output) if _is_dense(output) else output
                target.copy_(result.view(target.shape))

    def _result(self, index: int, everyone: Sequence[Contribution], dtype: torch.dtype) -> Tensor:
        def sent(rank: int, piece: int) -> Tensor:
            return torch.frombuffer(everyone[rank].inputs[piece], dtype=dtype)

        def reduced(piece: int) -> Tensor:
            total = functools.reduce(_REDUCTIONS[self.reduction], (sent(r, piece) for r in range(self.size)))
            if self.reduction != "AVG":
                return total
            return total.div(self.size, rounding_mode=None if dtype.is_floating_point else "trunc")

        match self.op:
            case "all_reduce" | "reduce":
                return reduced(index)
            case "reduce_scatter":
                return reduced(self.rank)
            case "reduce_scatter_tensor":
                return reduced(index).view(self.size, -1)[self.rank]
            case "all_gather_into_tensor":
                return torch.cat([sent(rank, index) for rank in range(self.size)])
            case "all_gather" | "gather":
                return sent(index, 0)
            case "broadcast" | "scatter":
                return sent(self.root or 0, index if self.op == "broadcast" else self.rank)
        return sent(index, self.rank)


@dataclasses.dataclass(frozen=True)
class Contribution:
    inputs: list[bytearray]
    output_bytes: list[int]


def _is_dense(tensor: Tensor) -> bool:
    return any(tensor.is_contiguous(memory_format=layout) for layout in _MEMORY_FORMATS)


def _flat(tensor: Tensor) -> Tensor:
    """A dense tensor in the order of its memory, which is all that NCCL sees."""
    return tensor.as_strided([tensor.numel()], [1]) if _is_dense(tensor) else tensor.contiguous().view(-1)
