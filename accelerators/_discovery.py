"""Collects backend classes from plugins. A broken plugin is skipped, and its reason kept."""

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata

import pluggy

from accelerators._contract import API_VERSION, Accelerator

ENTRY_POINT_GROUP = "offload_core.accelerators"
# Some vendor packages call sys.exit when they dislike the machine. Ctrl-C still gets through.
PLUGIN_FAILURES = (Exception, SystemExit)

hookimpl = pluggy.HookimplMarker("offload_core")
_hookspec = pluggy.HookspecMarker("offload_core")
_logger = logging.getLogger("accelerators")


class _Hooks:
    @_hookspec
    def offload_accelerators(self) -> Sequence[type[Accelerator]]:
        """Return the backends that this plugin provides, whether or not they can run here."""
        raise NotImplementedError


def describe_failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class PluginLoader:
    """The backends on offer, by lower-case name, and what was skipped."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self.backends: dict[str, type[Accelerator]] = {}
        self.skipped: list[tuple[str, str]] = []
        self._unloaded = list(entry_points)

    def load(self) -> None:
        """Load what is left. Importing a plugin may call this again, from inside."""
        postponed = []
        try:
            while self._unloaded:
                postponed.append(self._unloaded.pop(0))
                if self._load(postponed[-1]):
                    postponed.pop()
        finally:
            self._unloaded += postponed

    def _load(self, entry_point: metadata.EntryPoint) -> bool:
        """Return False if it is too early: importing the plugin led here, and has not reached its hook."""
        try:
            plugin = entry_point.load()
        except PLUGIN_FAILURES as error:
            if _is_being_imported(entry_point):
                return False
            self._skip(entry_point.name, f"importing it failed with {describe_failure(error)}")
            return True
        if _is_being_imported(entry_point) and not hasattr(plugin, "offload_accelerators"):
            return False
        self._add_plugin(entry_point.name, plugin)
        return True

    def _add_plugin(self, plugin_name: str, plugin: object) -> None:
        # One manager for each plugin, because one failing hook aborts a call to them all.
        manager = pluggy.PluginManager("offload_core")
        manager.add_hookspecs(_Hooks)
        try:
            manager.register(plugin, plugin_name)
            manager.check_pending()
            results = manager.hook.offload_accelerators()
        except PLUGIN_FAILURES as error:
            self._skip(plugin_name, f"its hook failed with {describe_failure(error)}")
            return
        if not results:
            self._skip(plugin_name, "it has no `@hookimpl def offload_accelerators()` that returns a list")
        for result in results:
            if isinstance(result, (list, tuple)):
                for backend in result:
                    self._add_backend(plugin_name, backend)
            else:
                self._skip(plugin_name, f"its hook must return a list of classes, not {result!r}")

    def _add_backend(self, plugin_name: str, backend: object) -> None:
        if not (isinstance(backend, type) and issubclass(backend, Accelerator)):
            self._skip(plugin_name, f"its hook returned {backend!r}, which is not an Accelerator subclass")
        elif problem := contract_violation(backend):
            name = getattr(backend, "name", None)
            self._skip(name if isinstance(name, str) and name else plugin_name, problem)
        elif (holder := self.backends.setdefault(backend.name.lower(), backend)) is not backend:
            self._skip(
                plugin_name,
                f"the name {backend.name!r} of {backend.__qualname__} is taken by "
                f"{holder.__module__}.{holder.__qualname__}",
            )

    def _skip(self, name: str, reason: str) -> None:
        self.skipped.append((name, reason))
        _logger.warning("skipping accelerator plugin %r: %s", name, reason)


def _is_being_imported(entry_point: metadata.EntryPoint) -> bool:
    parts = entry_point.value.partition(":")[0].strip().split(".")
    modules = (sys.modules.get(".".join(parts[: depth + 1])) for depth in range(len(parts)))
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def contract_violation(backend: type[Accelerator]) -> str | None:
    """Say how this class breaks the contract, or None."""
    label = backend.__qualname__
    if backend.api_version != API_VERSION:
        return (
            f"{label} targets API version {backend.api_version!r}, but this offload-core has version "
            f"{API_VERSION}; upgrade the older of the two"
        )
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name or name != name.strip():
        return f"{label}.name must be a word, not {name!r}"
    if not isinstance(priority := getattr(backend, "priority", None), int):
        return f"{label}.priority must be an int, not {priority!r}"
    if inspect.isabstract(backend):
        return f"{label} does not implement {', '.join(sorted(backend.__abstractmethods__))}"
    return None


def installed_entry_points() -> list[metadata.EntryPoint]:
    """List the built-in plugin, then the installed ones in an order that is the same on every machine."""
    built_in = metadata.EntryPoint("built-in", "accelerators._builtin", ENTRY_POINT_GROUP)
    try:
        installed = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    except Exception as error:
        # One malformed entry_points.txt, in any distribution, fails the whole scan.
        _logger.warning("cannot list accelerator plugins: %s", describe_failure(error))
        installed = []
    return [built_in, *installed]
