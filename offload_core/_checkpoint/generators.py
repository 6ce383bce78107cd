"""The state of the global random number generators."""

import logging
import random
from typing import Any

import numpy as np
import torch

logger = logging.getLogger(__name__)


def capture(device: torch.device) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "devices": {},
    }
    if (module := _generator_module(device)) is not None:
        state["devices"] = {device.type: module.get_rng_state(device)}
    return state


def check(state: dict[str, Any]) -> None:
    """Raise what `restore` would for the host's generators, and change none."""
    random.Random(0).setstate(state["python"])
    torch.Generator().set_state(state["torch"])
    if state["numpy"]["bit_generator"] == "MT19937":
        np.random.RandomState(0).set_state(state["numpy"])


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])
    else:
        logger.warning(
            "NumPy's global generator is of another kind than the saved one, and is left as it is."
        )
    module = _generator_module(device)
    if module is not None and device.type in state["devices"]:
        module.set_rng_state(state["devices"][device.type], device)
    elif module is not None or state["devices"]:
        logger.warning(
            "The checkpoint was saved on another kind of device than %s. Random numbers drawn there, as for "
            "dropout, may differ from those of an unbroken run.",
            device,
        )


def _generator_module(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    return module if device.type != "cpu" and hasattr(module, "get_rng_state") else None


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value
