"""The optional libraries that some options need."""

import importlib.util

from offload_core._errors import OffloadError

_REQUIREMENTS = {"transformers": "'transformers>=5'", "datasets": "'datasets>=4'"}


def require(library: str, purpose: str) -> None:
    # A folder of the user's that is called `datasets` is found too, but has no origin.
    if not getattr(importlib.util.find_spec(library), "origin", None):
        requirement = _REQUIREMENTS.get(library, library.replace("_", "-"))
        raise OffloadError(f"{purpose} needs {library}: pip install {requirement}.")
