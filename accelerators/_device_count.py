"""Counts devices without starting their driver in this process, which would break every later fork."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import warnings

import torch

from accelerators._errors import AcceleratorError

# Without any of these there is no driver to start. /dev/dxg is WSL's; nvmap is Jetson's.
_DRIVER_NODES = {
    "cuda": ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap"),
    "xpu": ("/dev/dri", "/dev/dxg"),
}
_CHILD_TIMEOUT_SECONDS = 120


def count_devices(device_type: str) -> int:
    module = getattr(torch, device_type)
    with warnings.catch_warnings():
        # torch warns of absent hardware, which here is an ordinary answer.
        warnings.simplefilter("ignore")
        if (
            not is_built(device_type)
            or module.is_initialized()
            or not any(os.path.exists(node) for node in _DRIVER_NODES[device_type])
        ):
            return int(module.device_count())
        count = _count_by_management_library(device_type)
    return count if count >= 0 else _count_in_child(device_type)


def is_built(device_type: str) -> bool:
    """Say whether this torch was compiled for the device. `torch.xpu` has no public way to ask."""
    return bool(getattr(torch, device_type)._is_compiled())


def _count_by_management_library(device_type: str) -> int:
    """Ask NVML, AMD SMI or Level Zero Sysman; negative if that fails, as with MIG or xpu before torch 2.13.

    The public `device_count` asks the same way, but starts the driver when it gets no answer.
    """
    if device_type == "xpu":
        name = "_device_count_zes"
    else:
        name = "_device_count_amdsmi" if torch.version.hip else "_device_count_nvml"
    count = getattr(getattr(torch, device_type), name, None)
    return -1 if count is None else int(count())


@functools.cache
def _count_in_child(device_type: str) -> int:
    program = (
        f"import sys; sys.path[:] = sys.argv[1:]; import torch; print(torch.{device_type}.device_count())"
    )
    child = subprocess.run(
        [sys.executable, "-c", program, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_CHILD_TIMEOUT_SECONDS,
    )
    # Drivers print their own notices, before the answer or after it.
    answers = [line for line in child.stdout.splitlines() if line.isdigit()]
    if child.returncode or not answers:
        raise AcceleratorError(
            f"counting {device_type} devices in a child process ended with status {child.returncode}: "
            f"{child.stderr.strip()[-300:]}"
        )
    return int(answers[-1])
