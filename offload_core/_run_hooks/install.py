"""Follows the program's imports. It imports no library itself: a program may first set their variables."""

import atexit
import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from offload_core._integrations._patching import Function, Hooks, ModulePatch, hooks_into
from offload_core._run import current
from offload_core._run.job import Job
from offload_core._run.report import Report
from offload_core._run_hooks import deepspeed

# Never closed: exit handlers and threads use models after the main module has ended.
_hooks = contextlib.ExitStack()


def install() -> None:
    if (job := Job.inherited()) is None:
        return
    current.run = current.Run(Report(job), deepspeed.config_options)
    atexit.register(current.run.report.at_exit)  # the first to be registered runs last
    sys.meta_path.insert(0, deepspeed.Finder())
    for library, name in ("transformers", "modeling_utils"), ("diffusers", "models.modeling_utils"):
        _hooks.enter_context(ModulePatch(f"{library}.{name}", functools.partial(_loading_hooks, library)))
    for name, hooks in (_HOOKS | deepspeed.HOOKS).items():
        _hooks.enter_context(hooks_into(name, hooks))


def _method(name: str, *first: object) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        assert current.run is not None
        return getattr(current.run.placement(), name)(*first, *args, **kwargs)

    return hook


def _through_a_copy(collective: Function, /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """For a program that averages its gradients by hand."""
    paged = sys.modules.get("offload_core._tensor.paged")
    if paged is None or not isinstance(tensor, paged.PagedTensor):
        return collective(tensor, *args, **kwargs)
    if (work := collective(plain := paged.plain_copy(tensor), *args, **kwargs)) is not None:
        work.wait()
    tensor.data.copy_(plain)
    return work


def _streamed(step: Function, optimizer: Any, closure: Any = None) -> Any:
    if "offload_core._engine" not in sys.modules:
        return step(optimizer, closure)
    from offload_core._optim.torch_adam import streamed_step

    return streamed_step(step, optimizer, closure)


@contextlib.contextmanager
def _loading_hooks(library: str, _: ModuleType) -> Iterator[None]:
    from offload_core._integrations import _loads

    _loads.otherwise = _method("load")
    with importlib.import_module(f"offload_core._integrations.{library}").patch:
        yield


_HOOKS: dict[str, Hooks] = {
    "torch.nn": {f"Module.{name}": _method("move", name) for name in ("to", "cpu", "cuda", "xpu")},
    "torch.nn.parallel": {"DistributedDataParallel.__init__": _method("replicate")},
    "torch.optim": {"Adam.step": _streamed},
    "torch": {"distributed.all_reduce": _through_a_copy, "distributed.broadcast": _through_a_copy},
    "peft.tuners.tuners_utils": {"BaseTuner.inject_adapter": _method("adapt")},
}
