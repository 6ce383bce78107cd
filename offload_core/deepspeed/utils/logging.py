"""The logger that scripts borrow."""

import logging
from collections.abc import Sequence

from offload_core.deepspeed import comm

# Not the parent of our own loggers: the Trainer lowers its level, which must not hide their warnings.
logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given ranks, where -1 stands for all."""
    if {comm.get_rank(), -1} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", comm.get_rank(), message)
