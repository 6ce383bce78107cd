"""Pages the reference or teacher model that a TRL trainer loads beside a model from an engine."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from offload_core._integrations._owners import Owner, owner_of
from offload_core._integrations._patching import Function, ModulePatch, wrapped

_TRAINERS = ("DPO", "GRPO", "KTO", "RLOO", "Distillation")
_LOADER = "create_model_from_path"
_engine: ContextVar[Owner | None] = ContextVar("engine", default=None)


@contextlib.contextmanager
def _hooks(name: str, module: ModuleType) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if is_understood := hasattr(module, _LOADER):
            stack.enter_context(wrapped(module, _LOADER, _loading_into_pages))
        noting = functools.partial(_noting_the_engine, is_understood)
        stack.enter_context(wrapped(getattr(module, f"{name}Trainer"), "__init__", noting))
        yield


patches = [
    ModulePatch(f"trl.trainer.{name.lower()}_trainer", functools.partial(_hooks, name)) for name in _TRAINERS
]


def _noting_the_engine(is_understood: bool, init: Function) -> Function:
    @functools.wraps(init)
    def hook(trainer: Any, *args: Any, **kwargs: Any) -> None:
        engine = owner_of(args[0] if args else kwargs.get("model"))
        token = _engine.set(engine)
        try:
            init(trainer, *args, **kwargs)
        finally:
            _engine.reset(token)
        reference = getattr(trainer, "ref_model", None)
        if engine and not is_understood and reference is not None:
            engine.offload(reference)  # it has been whole for a moment, which beats being so for the run

    return hook


def _loading_into_pages(create: Function) -> Function:
    @functools.wraps(create)
    def hook(*args: Any, **kwargs: Any) -> Any:
        engine = _engine.get()
        with contextlib.nullcontext() if engine is None else engine.init():
            return create(*args, **kwargs)

    return hook
