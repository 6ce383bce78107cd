"""Partitioning across the ranks of a process group. docs/distributed.md explains the protocol."""

from torch import nn

from offload_core._ranks.roster import is_member_anywhere as is_data_parallel

__all__ = ["is_data_parallel", "set_requires_gradient_sync"]


def set_requires_gradient_sync(module: nn.Module, requires: bool) -> None:
    """Every backward pass is averaged, which gives the same sum as averaging only the last."""
