"""Partitioning across the ranks of a process group. docs/distributed.md explains the protocol."""
