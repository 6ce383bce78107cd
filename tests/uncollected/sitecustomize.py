"""Runs first in the processes of a test that uses the `uncollected_processes` fixture."""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)  # Python collects as it exits, even so
