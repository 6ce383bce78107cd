"""Prints what a program can see of its process, and ends as it is told to."""

import atexit
import os
import signal
import sys

print(__name__, __file__, sys.argv, sys.path, __spec__ and __spec__.name, sorted(globals()))
print(sys.flags, sys.stdout.errors, sys.stdout.write_through, "torch" in sys.modules)
print([str(signal.getsignal(number)) for number in signal.valid_signals()], os.listdir("/proc/self/fd"))
print(getattr(sys.modules.get("sitecustomize"), "MARK", None), sys.stdin.read(), flush=True)
atexit.register(print, "at exit", file=sys.stderr)
exec(sys.argv[1])
