"""The optional libraries that some options need."""

import importlib.util

from offload_core._errors import OffloadError


def require(library: str, purpose: str) -> None:
    # A folder of the user's that is called `datasets` is found too, but has no origin.
    if not getattr(importlib.util.find_spec(library), "origin", None):
        raise OffloadError(f"{purpose} needs {library}: pip install {library.replace('_', '-')}.")
