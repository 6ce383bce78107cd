"""intel-extension-for-pytorch, which xpu tries only when torch alone sees no device.

Under any torch but its own, importing it fails halfway or exits, so its metadata is read first.
"""

from __future__ import annotations

import functools
import importlib
from importlib import metadata

import torch
from packaging.version import InvalidVersion, Version

from accelerators._discovery import PLUGIN_FAILURES, describe_failure

_DISTRIBUTION = "intel-extension-for-pytorch"


@functools.cache
def load_ipex() -> str | None:
    """Import the extension if it could help. Return why it was not imported, or None if it was."""
    try:
        distribution = metadata.distribution(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return f"{_DISTRIBUTION} is not installed"
    label = f"{_DISTRIBUTION} {distribution.version}"
    try:
        version = Version(distribution.version)
    except (InvalidVersion, TypeError):
        return f"{label} has a version that cannot be compared with torch's"
    if version.release[:2] != Version(torch.__version__).release[:2]:
        return f"{label} needs torch {version.major}.{version.minor}, not {torch.__version__}"
    # The wheel on PyPI has no mark in its version. It would patch torch and still bring no device.
    libraries = {file.name for file in distribution.files or ()}
    has_gpu_library = any(name.startswith("libintel-ext-pt-gpu") for name in libraries)
    if version.local == "cpu" or ("libintel-ext-pt-cpu.so" in libraries and not has_gpu_library):
        return f"{label} is the CPU build, which drives no GPU"
    try:
        importlib.import_module("intel_extension_for_pytorch")
    except PLUGIN_FAILURES as error:
        return f"importing {label} failed with {describe_failure(error)}"
    return None
