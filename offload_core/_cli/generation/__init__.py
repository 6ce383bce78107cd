"""The work of `offload generate`."""
