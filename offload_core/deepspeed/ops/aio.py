"""Another name for the builder of `aio_kernels`."""

from offload_core.deepspeed.ops.op_builder import AsyncIOBuilder

__all__ = ["AsyncIOBuilder"]
