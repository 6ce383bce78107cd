"""Data parallelism with sharded state. docs/distributed.md says how the parts fit."""

from offload_core._ranks.param import is_data_parallel, set_requires_gradient_sync

__all__ = ["is_data_parallel", "set_requires_gradient_sync"]
