"""Follows the program's imports. It imports no library itself: a program may first set their variables."""

import atexit
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._integrations.deepspeed import as_deepspeed
from offload_core._run.job import Job
from offload_core._run.report import Report

if TYPE_CHECKING:
    from offload_core._run.placement import Placement

# Never closed: exit handlers and threads use models after the main module has ended.
_hooks = contextlib.ExitStack()
_placements: dict[int, "Placement"] = {}  # by process, since a forked one cannot use its parent's engines
_reports: list[Report] = []


def install() -> None:
    if (job := Job.inherited()) is None:
        return
    _reports.append(Report(job))
    atexit.register(_reports[0].at_exit)  # the first to be registered runs last
    _hooks.enter_context(ModulePatch("torch", _torch_hooks))
    _hooks.enter_context(ModulePatch("peft.tuners.tuners_utils", _peft_hooks))
    for library, name in ("transformers", "modeling_utils"), ("diffusers", "models.modeling_utils"):
        _hooks.enter_context(ModulePatch(f"{library}.{name}", functools.partial(_loading_hooks, library)))
    _hooks.enter_context(
        as_deepspeed(lambda **k: _placement().shared_engine(**k), lambda *a: _placement().count(*a))
    )


def _placement() -> "Placement":
    from offload_core._run.placement import Placement

    return _placements.get(pid := os.getpid()) or _placements.setdefault(pid, Placement(_reports[0]))


def _through(method: str, *first: object) -> Function:
    """Wraps a function so that a method of `Placement` is called with it, and then with its arguments."""

    def wrap(function: Function) -> Function:
        @functools.wraps(function)
        def hook(*args: Any, **kwargs: Any) -> Any:
            return getattr(_placement(), method)(function, *first, *args, **kwargs)

        return hook

    return wrap


@contextlib.contextmanager
def _torch_hooks(torch: ModuleType) -> Iterator[None]:
    with (
        wrapped(torch.nn.Module, "to", _through("move")),
        wrapped(torch.nn.Module, "cpu", _through("move_to_type", "cpu")),
        wrapped(torch.nn.Module, "cuda", _through("move_to_type", "cuda")),
        wrapped(torch.nn.Module, "xpu", _through("move_to_type", "xpu")),
        wrapped(torch.nn.parallel.DistributedDataParallel, "__init__", _through("replicate")),
        wrapped(torch.optim.Adam, "step", _streamed),
        wrapped(torch.distributed, "all_reduce", _through_a_copy),
        wrapped(torch.distributed, "broadcast", _through_a_copy),
    ):
        yield


def _through_a_copy(collective: Function) -> Function:
    """For a program that averages its gradients by hand."""

    @functools.wraps(collective)
    def hook(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        paged = sys.modules.get("offload_core._tensor.paged")
        if paged is None or not isinstance(tensor, paged.PagedTensor):
            return collective(tensor, *args, **kwargs)
        if (work := collective(plain := paged.plain_copy(tensor), *args, **kwargs)) is not None:
            work.wait()
        tensor.data.copy_(plain)
        return work

    return hook


def _streamed(step: Function) -> Function:
    @functools.wraps(step)
    def hook(optimizer: Any, closure: Any = None) -> Any:
        if "offload_core._engine" not in sys.modules:
            return step(optimizer, closure)
        from offload_core._optim.torch_adam import streamed_step

        return streamed_step(step, optimizer, closure)

    return hook


def _peft_hooks(tuners: ModuleType) -> contextlib.AbstractContextManager[None]:
    return wrapped(tuners.BaseTuner, "inject_adapter", _through("adapt"))


@contextlib.contextmanager
def _loading_hooks(library: str, _: ModuleType) -> Iterator[None]:
    from offload_core._integrations import _loads

    _loads.otherwise = lambda *args: _placement().load(*args)
    with importlib.import_module(f"offload_core._integrations.{library}").patch:
        yield
