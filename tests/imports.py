import contextlib
import gc
import importlib


def preload(*modules):
    """For a process that forks others. A collection would walk, and in a child copy, all that it imported."""
    gc.disable()
    for module in modules:
        with contextlib.suppress(ImportError):  # left to the tests that need it
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
