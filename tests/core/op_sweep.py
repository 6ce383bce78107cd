"""Runs torch's own sample inputs for each of its ops on paged tensors and on plain ones.

A script, because importing torch's test suite changes global settings. It prints its findings as JSON.
Usage: python -m tests.core.op_sweep SWAP_FOLDER SAMPLES_PER_OP
"""

import faulthandler
import inspect
import itertools
import json
import logging
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map

import offload_core
from offload_core._tensor.paged import paged_copy
from tests.core.support import plain, poison_frames

# Their results are uninitialised memory, or depend on bytes outside the sample's own elements.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "as_strided")


def outcomes(function, sample, convert):
    """The result, the inputs afterwards, and the gradients."""
    leaves = []

    def prepare(value):
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or not value.numel():
            return value
        leaves.append(convert(value.detach().clone()).requires_grad_(value.requires_grad))
        return leaves[-1]

    args, kwargs = tree_map(prepare, ([sample.input, *sample.args], sample.kwargs))
    torch.default_generator.manual_seed(0)
    result = function(*args, **kwargs)
    if isinstance(result, torch.Tensor) and result.requires_grad and result.layout is torch.strided:
        result.backward(torch.ones(result.shape, dtype=result.dtype))
    return [result, leaves, [leaf.grad for leaf in leaves]]


def comparable(value):
    if isinstance(value, torch.Tensor):
        return plain(value if value.layout is torch.strided else value.to_dense())
    return value


def sweep(engine, samples_per_op, stride=1):
    compared, failures = 0, {}
    for op in op_db[::stride]:
        if op.name.startswith(UNDEFINED) or not (dtypes := op.supported_dtypes("cpu")):
            continue
        print(op.name, file=sys.stderr)  # names the culprit of a crash
        dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
        differentiable = op.supports_autograd and dtype.is_floating_point
        for function, requires_grad in ((op.op, differentiable), (op.inplace_variant, False)):
            samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=requires_grad), 40))
            for sample in samples[:: max(len(samples) // samples_per_op, 1)] if function else ():
                try:
                    expected = tree_map(comparable, outcomes(function, sample, lambda tensor: tensor))
                except Exception:
                    continue
                try:
                    actual = outcomes(
                        function, sample, lambda tensor: paged_copy(engine._pager, tensor, tensor.device)
                    )
                    engine.release()
                    torch.testing.assert_close(tree_map(comparable, actual), expected, equal_nan=True)
                    compared += 1
                except Exception as error:
                    failures[f"{op.name}.{op.variant_test_name}"] = f"{type(error).__name__}: {error}"[:300]
    return {"compared": compared, "failures": failures}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    faulthandler.enable()
    torch.set_num_threads(1)
    poison_frames()
    # torch searches the stack for a unittest case at each op, which would be most of the time.
    inspect.stack = lambda *_: []
    with offload_core.Engine(
        sys.argv[1], host_memory="64KiB", min_paged_bytes=0, accelerator="cpu"
    ) as engine:
        print(json.dumps(sweep(engine, *map(int, sys.argv[2:]))))
