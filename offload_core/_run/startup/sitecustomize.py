"""Python imports this as it starts, because `offload run` puts this folder on PYTHONPATH."""

import contextlib
import importlib
import importlib.util
import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
try:
    if importlib.util.find_spec("offload_core"):  # the program may start the Python of another environment
        importlib.import_module("offload_core._run_hooks.install").install()
finally:
    # The environment's own, which this one has hidden.
    _ours = sys.modules.pop(__name__)
    with contextlib.ExitStack() as _stack:
        _stack.callback(sys.modules.setdefault, __name__, _ours)
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
