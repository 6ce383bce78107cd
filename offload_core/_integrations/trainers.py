"""The hooks into other libraries that last as long as an engine and act only on its models."""

import contextlib
import weakref
from collections.abc import Callable

from offload_core._integrations import (
    compressed_tensors,
    ddp,
    low_bit_optimizers,
    pipelines,
    quantizers,
    real_deepspeed,
    trainer,
    trl,
)
from offload_core._paging.pager import Pager


def watch_trainers(pager: Pager, *, has_ranks: bool) -> Callable[[], None]:
    """Watch until the result is called, or the pager is collected."""
    with contextlib.ExitStack() as stack:
        for patch in (
            *compressed_tensors.patches,
            *quantizers.patches,
            *trainer.patches,
            *low_bit_optimizers.patches,
            *pipelines.patches,
            *trl.patches,
            *real_deepspeed.patches,
            *[ddp.patch] * has_ranks,
        ):
            stack.enter_context(patch)
        return weakref.finalize(pager, stack.pop_all().close)
