"""Chooses a backend: an explicit one, else the environment's, else the available one of highest priority.

Plugins load at the first question, never during `import accelerators`, which they import themselves.
"""

from __future__ import annotations

import logging
import os
import threading
from typing import NamedTuple

import torch

import aio_kernels
from accelerators._contract import Accelerator
from accelerators._cpu import CpuAccelerator
from accelerators._discovery import (
    PLUGIN_FAILURES,
    PluginLoader,
    contract_violation,
    describe_failure,
    installed_entry_points,
)
from accelerators._errors import AcceleratorError

_OVERRIDE_VARIABLES = ("OFFLOAD_ACCELERATOR", "DS_ACCELERATOR")
_logger = logging.getLogger("accelerators")


class BackendStatus(NamedTuple):
    """A backend or a skipped plugin (which has no priority), and why it cannot be used, if so."""

    name: str
    priority: int | None
    unavailable_reason: str | None


class Registry:
    def __init__(self) -> None:
        self.chosen: Accelerator | None = None
        self.lock = threading.RLock()
        self._plugins: PluginLoader | None = None
        self._instances: dict[type[Accelerator], Accelerator] = {}
        self._unavailable_reasons: dict[type[Accelerator], str] = {}

    def resolve(self, choice: str | Accelerator | None) -> Accelerator:
        if isinstance(choice, Accelerator):
            if problem := contract_violation(type(choice)):
                raise AcceleratorError(problem)
            _check_host_backend(choice)
            return choice
        if choice is not None and not isinstance(choice, str):
            raise TypeError(f"an accelerator is a name or an Accelerator instance, not {choice!r}")
        with self.lock:
            if choice is not None:
                return self._named(choice, f"accelerator {choice!r}")
            if self.chosen is not None:
                return self.chosen
            for variable in _OVERRIDE_VARIABLES:
                if name := os.environ.get(variable, "").strip():
                    return self._named(name, f"{variable}={name}")
            return self._detect()

    def statuses(self) -> list[BackendStatus]:
        with self.lock:
            backends = [BackendStatus(b.name, b.priority, self._status(b)) for b in self._by_priority()]
            return backends + [BackendStatus(name, None, why) for name, why in self._loaded().skipped]

    def _loaded(self) -> PluginLoader:
        if self._plugins is None:
            self._plugins = PluginLoader(installed_entry_points())
        self._plugins.load()
        return self._plugins

    def _by_priority(self) -> list[type[Accelerator]]:
        return sorted(self._loaded().backends.values(), key=lambda backend: -backend.priority)

    def _detect(self) -> Accelerator:
        for backend in self._by_priority():
            if backend not in self._unavailable_reasons and (
                accelerator := self._instantiate(backend, warn=True)
            ):
                return accelerator
        raise AcceleratorError(f"no accelerator can run here. {self._choices()}")

    def _named(self, name: str, request: str) -> Accelerator:
        plugins = self._loaded()
        key = name.strip().lower()
        if backend := plugins.backends.get(key):
            if accelerator := self._instantiate(backend, warn=False):
                return accelerator
            problem = f"cannot be used: {self._unavailable_reasons[backend]}"
        elif reasons := [reason for skipped, reason in plugins.skipped if skipped.lower() == key]:
            problem = f"cannot be used: {reasons[0]}"
        else:
            problem = "is unknown: no installed plugin provides it"
        raise AcceleratorError(f"{request} {problem}. {self._choices()}")

    def _instantiate(self, backend: type[Accelerator], *, warn: bool) -> Accelerator | None:
        """Return the backend's one instance, or None after noting why there is none."""
        if backend in self._instances:
            return self._instances[backend]
        try:
            reason = backend.unavailable_reason()
            if reason is None:
                accelerator = backend()
                _check_host_backend(accelerator)
                self._unavailable_reasons.pop(backend, None)
                self._instances[backend] = accelerator
                return accelerator
        except PLUGIN_FAILURES as error:
            reason = f"setting it up failed with {describe_failure(error)}"
            # Absent hardware is ordinary, but a crash may be hiding a device that the user counts on.
            if warn:
                _logger.warning("skipping accelerator %r: %s", backend.name, reason)
        self._unavailable_reasons[backend] = str(reason)
        return None

    def _status(self, backend: type[Accelerator]) -> str | None:
        """Ask without constructing: a backend that nobody chose is never set up."""
        if backend in self._instances or backend in self._unavailable_reasons:
            return self._unavailable_reasons.get(backend)
        try:
            return backend.unavailable_reason()
        except PLUGIN_FAILURES as error:
            return f"detecting it failed with {describe_failure(error)}"

    def _choices(self) -> str:
        lines = (f"\n  {name}: {reason or 'available'}" for name, _, reason in self.statuses())
        return "The choices are:" + "".join(lines)


def _check_host_backend(accelerator: Accelerator) -> None:
    """Try out a plugin's pinning. On a device that would create a context, so it is checked when used."""
    if type(accelerator) is CpuAccelerator or accelerator.device.type != "cpu":
        return
    # Several at once, because one may be aligned by luck.
    samples = [torch.full((nbytes,), 7, dtype=torch.uint8, device="cpu") for nbytes in (1, 100, 4096, 4097)]
    copies = [accelerator.pin_memory(sample, align_bytes=0) for sample in samples]
    if any(copy.data_ptr() % aio_kernels.ALIGNMENT for copy in copies):
        raise AcceleratorError(
            f"accelerator {accelerator.name!r} cannot be used: its pinned memory is not aligned to "
            f"{aio_kernels.ALIGNMENT} bytes; report this to its authors, or choose another"
        )


_registry = Registry()
# The thread that held the lock during a fork does not exist in the child.
os.register_at_fork(after_in_child=lambda: setattr(_registry, "lock", threading.RLock()))


def get_accelerator() -> Accelerator:
    """Return the backend of this process.

    That is the one given to `set_accelerator`, else the one named by OFFLOAD_ACCELERATOR, else by
    DS_ACCELERATOR, else the available one of highest priority. A named backend that cannot be used raises
    `AcceleratorError`.
    """
    return _registry.resolve(None)


def set_accelerator(name_or_instance: str | Accelerator | None) -> None:
    """Choose the backend of this process, or go back to detection with None. Open engines keep theirs."""
    _registry.chosen = None if name_or_instance is None else _registry.resolve(name_or_instance)


def resolve_accelerator(name_or_instance: str | Accelerator | None = None) -> Accelerator:
    """Return the given backend, or that of the process for None, and leave the process's choice alone."""
    return _registry.resolve(name_or_instance)


def backend_statuses() -> list[BackendStatus]:
    """List every backend by falling priority, then every skipped plugin, each with its reason."""
    return _registry.statuses()
