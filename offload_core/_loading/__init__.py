"""Reads pretrained models into paged tensors."""

import importlib.util

from offload_core._errors import OffloadError


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise OffloadError("Loading a pretrained model needs transformers: pip install 'transformers>=5'.")
