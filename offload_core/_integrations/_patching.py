"""Wraps functions of another library for as long as any thread asks, without importing that library."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
# By the name of a function or `Class.method`. A hook is given that function, and then its arguments.
Hooks = Mapping[str, Function]


def hooks_into(
    name: str,
    hooks: Hooks,
    *,
    if_unknown: Hooks | None = None,
    is_known: Callable[[ModuleType], bool] = lambda _: True,
) -> "ModulePatch":
    """Another version of the library must still import, so a function that it lacks is passed over.

    Where that would be wrong, give `if_unknown`, which such a version gets in the place of all the `hooks`.
    """

    @contextlib.contextmanager
    def patch(module: ModuleType) -> Iterator[None]:
        is_whole = all(_place(module, path) for path in hooks) and is_known(module)
        with contextlib.ExitStack() as stack:
            for path, hook in (hooks if is_whole or if_unknown is None else if_unknown).items():
                if place := _place(module, path):
                    stack.enter_context(wrapped(*place, functools.partial(_through, hook)))
            yield

    return ModulePatch(name, patch)


def _place(module: ModuleType, path: str) -> tuple[object, str] | None:
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    return (owner, name) if owner is not None and hasattr(owner, name) else None


def _through(hook: Function, function: Function) -> Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(function, *args, **kwargs)

    return wrapper


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Replace a function, static method or class method with `wrap(function)`."""
    original = inspect.getattr_static(owner, name)
    if isinstance(original, staticmethod | classmethod):
        setattr(owner, name, type(original)(wrap(original.__func__)))
    else:
        setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


class ModulePatch(importlib.abc.MetaPathFinder):
    """A context manager that any number of threads may be in. A module imported meanwhile is patched then."""

    def __init__(
        self, name: str, patch: Callable[[ModuleType], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._name, self._patch = name, patch
        self._lock = threading.RLock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        # Through the import system, which waits if another thread is still running the module.
        module = importlib.import_module(self._name) if sys.modules.get(self._name) else None
        with self._lock:
            if not self._users:
                if module is None:
                    sys.meta_path.insert(0, self)
                    self._undo.callback(sys.meta_path.remove, self)
                else:
                    self._undo.enter_context(self._patch(module))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # another patch may wait for the same module
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenCall(spec.loader, self._patch_if_wanted)
        return spec

    def _patch_if_wanted(self, module: ModuleType) -> None:
        with self._lock:
            if self._users:
                self._undo.enter_context(self._patch(module))


class _ThenCall(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)  # for a program that only looks at the spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
