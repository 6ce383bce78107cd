"""Hooks into other libraries, a file for each. `offload run` imports this package before it may import torch."""
