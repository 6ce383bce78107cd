"""Pages the reference or teacher model that a TRL trainer loads beside a model from an engine."""

import contextlib
from contextvars import ContextVar
from typing import Any

from offload_core._integrations._owners import Owner, owner_of
from offload_core._integrations._patching import Function, hooks_into

_engine: ContextVar[Owner | None] = ContextVar("engine", default=None)


def _note_the_engine(init: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    token = _engine.set(owner_of(args[0] if args else kwargs.get("model")))
    try:
        init(trainer, *args, **kwargs)
    finally:
        _engine.reset(token)


def _load_into_pages(create: Function, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if (engine := _engine.get()) is None else engine.init():
        return create(*args, **kwargs)


def _page_afterwards(init: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """The reference model is then whole for a moment, which beats being so for the run."""
    init(trainer, *args, **kwargs)
    if (engine := owner_of(trainer.model)) and (reference := getattr(trainer, "ref_model", None)) is not None:
        engine.offload(reference)


patches = [
    hooks_into(
        f"trl.trainer.{name.lower()}_trainer",
        {f"{name}Trainer.__init__": _note_the_engine, "create_model_from_path": _load_into_pages},
        if_unknown={f"{name}Trainer.__init__": _page_afterwards},
    )
    for name in ("DPO", "GRPO", "KTO", "RLOO", "Distillation")
]
