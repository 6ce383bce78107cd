"""The optional libraries that some options need."""

import importlib.util

from offload_core._errors import OffloadError


def require(library: str, purpose: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise OffloadError(f"{purpose} needs {library}: pip install {library}.")
