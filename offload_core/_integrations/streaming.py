"""The hooks into other libraries that last only while an engine loads a model."""

import contextlib
from collections.abc import Iterator

from offload_core._integrations import diffusers, transformers
from offload_core._integrations._loads import Request, requesting
from offload_core._paging.pager import Pager


@contextlib.contextmanager
def streaming(pager: Pager, *, refuses_quantized: bool = False) -> Iterator[None]:
    """Inside the block, the weights that this thread has a library load from files become paged tensors.

    Some quantized formats cannot be streamed. Unless such a model is refused, its library loads it as usual.
    """
    with requesting(Request(pager, refuses_quantized)), transformers.patch, diffusers.patch:
        yield
