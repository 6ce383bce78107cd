"""Says who asks for a tensor's memory, which decides for how long that memory must stay where it is."""

import traceback
from typing import Any

# These ask only to find ties and to write a model out. They change none of it, and keep no address.
_SAVERS = (
    "torch.serialization",
    "safetensors.torch",
    "transformers.modeling_utils",
    "transformers.trainer",
    "peft.tuners.tuners_utils",
    "huggingface_hub.serialization",
)
_GO_BETWEENS = ("offload_core._tensor", "torch._dynamo", "torch._tensor")
_CALLS = {
    ("torch.nn.modules.module", "_call_impl"),
    ("torch.autograd.function", "apply"),
    ("torch.autograd.function", "apply_boxed"),
}


def is_asked_by_saver() -> bool:
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return next((name for name in callers if not name.startswith(_GO_BETWEENS)), "").startswith(_SAVERS)


def held_by_call() -> dict[Any, Any] | None:
    """A dictionary that dies when the innermost module or autograd function returns. None outside of any."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _CALLS:
            held: dict[Any, Any] = frame.f_locals.setdefault("held for addresses", {})
            return held
    return None
