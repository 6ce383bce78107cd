"""Data parallelism with sharded state. docs/distributed.md says how the parts fit."""
