"""The work of `offload plan`."""
