"""Makes `import deepspeed` give `offload_core.deepspeed`, and fits the libraries that use DeepSpeed to it.

The caller of `as_deepspeed` makes the engines, with `engine_options`. Like it, this file imports no library early.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._errors import ConfigError, UnsupportedError
from offload_core._integrations._patching import Function, ModulePatch, wrapped

#: The release whose interface the layer follows. Libraries choose their code paths by it.
VERSION = "0.20.4"
_LAYER = "offload_core.deepspeed"


@dataclasses.dataclass
class Run:
    get_engine: Callable[..., Any]  # with `for_now=True`, one that gives its weights up to a later engine
    on_offload: Callable[[Any, Any], None]  # is given the model and the engine
    #: The first config that the program has shown. Later ones, such as a reference model's, do not place anything.
    config: Any = None
    options: dict[str, Any] | None = None  # what that asks of an engine
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # on the command line


runs: list[Run] = []  # at most one
_missing: set[str] = set()


@contextlib.contextmanager
def as_deepspeed(
    get_engine: Callable[..., Any], on_offload: Callable[[Any, Any], None] = lambda *_: None
) -> Iterator[None]:
    """Enter it before transformers is imported, which looks for DeepSpeed only once."""
    with contextlib.ExitStack() as stack:
        runs.append(Run(get_engine, on_offload))
        stack.callback(runs.pop)
        sys.meta_path.insert(0, finder := _Finder())
        stack.callback(finder.uninstall)
        stack.enter_context(wrapped(argparse._ActionsContainer, "add_argument", _giving_local_rank))
        for patch in _PATCHES:
            stack.enter_context(patch)
        yield


def engine_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the run's engines: those given, and for the rest what the program's config asks for."""
    if not runs:
        return dict(given)
    run = runs[-1]
    run.given = given
    if run.options is None and (config := run.config or _config_on_the_command_line()) is not None:
        # A file that the program has not used yet may be one that it will correct, or never read.
        with contextlib.nullcontext() if run.config else contextlib.suppress(ConfigError):
            run.options = _layer("._placement").run_options(config)
    return {**(run.options or {}), **given}


def zero3_config() -> Any:
    """The config under which transformers would have the ranks share a model from its birth, if any."""
    integration = sys.modules.get("transformers.integrations.deepspeed")
    return (
        integration.deepspeed_config() if integration and integration.is_deepspeed_zero3_enabled() else None
    )


def _layer(submodule: str = "") -> Any:
    """It lies above this package, and is imported only for a program that asks for DeepSpeed."""
    return importlib.import_module(_LAYER + submodule)


def _config_on_the_command_line() -> str | None:
    """Scripts often load their model before they hand over the config."""
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    options = ("--deepspeed", "--deepspeed_config", "--deepspeed-config")
    paths = [path for option, path in itertools.pairwise(words) if option in options]
    return next((path for path in paths if path.endswith("json") and os.path.isfile(path)), None)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return (
            f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
            if filename == "METADATA"
            else None
        )

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Both names of a module give the same object."""

    def uninstall(self) -> None:
        sys.meta_path.remove(self)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "deepspeed" and getattr(module, "__name__", "").startswith(_LAYER):
                del sys.modules[name]

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        spec = importlib.util.find_spec(f"offload_core.{name}")
        return spec and importlib.machinery.ModuleSpec(name, self, origin=spec.origin)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"offload_core.{module.__name__}")

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        return [_Distribution()] if (getattr(context, "name", None) or "").lower() == "deepspeed" else []


def _giving_local_rank(add_argument: Function) -> Function:
    """DeepSpeed's launcher passes `--local_rank`, and torchrun does not."""

    @functools.wraps(add_argument)
    def hook(parser: object, *names: Any, **kwargs: Any) -> Any:
        if "--local_rank" in names and (
            "deepspeed" in sys.modules or any(word.startswith("--deepspeed") for word in sys.argv[1:])
        ):
            kwargs.update(default=int(os.environ.get("LOCAL_RANK") or 0), required=False)
        return add_argument(parser, *names, **kwargs)

    return hook


def hooks_into(library_module: str, hooks: Mapping[str, Callable[[Function], Function]]) -> ModulePatch:
    """Each hook goes around the function with that dotted name."""

    @contextlib.contextmanager
    def patch(module: ModuleType) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, hook in hooks.items():
                *classes, name = path.split(".")
                owner = getattr(module, classes[0], None) if classes else module
                if hasattr(owner, name):
                    stack.enter_context(wrapped(owner, name, hook))
                else:  # only a program that uses DeepSpeed has to know
                    _missing.add(f"{library_module}.{path}")
            yield

    return ModulePatch(library_module, patch)


def _noting_the_config(init: Function) -> Function:
    @functools.wraps(init)
    def hook(self: Any, config_file_or_dict: Any) -> None:
        try:
            init(self, config_file_or_dict)
        except ValueError:  # accelerate reads only strict JSON, and names no file in its errors
            init(self, _layer("._config_file").read_config_file(os.fspath(config_file_or_dict)))
        runs[-1].config = runs[-1].config or self.config  # whose "auto" values are filled in place

    return hook


def _with_a_process_group(select: Function) -> Function:
    """accelerate counts on DeepSpeed's launcher, and calls collectives even in a lone process."""

    @functools.wraps(select)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if _missing:
            raise UnsupportedError(
                f"offload run needs {min(_missing)} to stand in for DeepSpeed, and this version lacks it. Upgrade "
                "offload-core, or pip install 'transformers>=5,<5.28' 'accelerate<1.17'."
            )
        _layer().init_distributed()
        return select(*args, **kwargs)

    return hook


def _seeing_ranks_on_the_cpu(prepare_backend: Function) -> Function:
    """Otherwise each rank would take itself for the only one, and all would train on the same data."""

    @functools.wraps(prepare_backend)
    def hook(*args: Any, **kwargs: Any) -> Any:
        backend, kind = prepare_backend(*args, **kwargs)
        uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        if backend is None and uses_deepspeed and os.environ.get("LOCAL_RANK", "-1") != "-1":
            return "gloo", type(kind).MULTI_CPU
        return backend, kind

    return hook


def _keeping_other_optimizers(to_deepspeed: Function) -> Function:
    """accelerate replaces any optimizer with DeepSpeed's Adam, since DeepSpeed can offload no other."""

    def hook(optimizer: Any) -> Any:
        import torch

        group = optimizer.param_groups[0]
        is_plain = type(optimizer) is torch.optim.AdamW and not (group["amsgrad"] or group["maximize"])
        return to_deepspeed(optimizer) if is_plain else optimizer

    return hook


def _making_a_zero3_model(make: Function, *, from_scratch: bool = False) -> Function:
    """transformers' own way for ZeRO-3 reads the whole checkpoint into rank 0, so it takes its usual way."""

    @functools.wraps(make)
    def hook(*args: Any, **kwargs: Any) -> Any:
        import torch

        if (config := zero3_config()) is None or torch.get_default_device().type == "meta":
            return make(*args, **kwargs)
        _layer().init_distributed()
        if (dtype := _layer("._config").Config(config).known_half_dtype) is not None:
            kwargs.pop("torch_dtype", None)
            kwargs["dtype"] = dtype
        with runs[-1].get_engine().init() if from_scratch else contextlib.nullcontext():
            return _marking(make)(*args, **kwargs)

    return hook


def _marking(change: Function) -> Function:
    @functools.wraps(change)
    def hook(owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = change(owner, *args, **kwargs)
        if zero3_config() is not None:
            model = next(
                each
                for each in (owner, *(result if isinstance(result, tuple) else [result]))
                if hasattr(each, "parameters") and not isinstance(each, type)
            )
            _layer("._attributes").mark(model.parameters())
        return result

    return hook


_PATCHES = (
    hooks_into("accelerate.state", {"PartialState._prepare_backend": _seeing_ranks_on_the_cpu}),
    hooks_into("accelerate.utils.dataclasses", {"DeepSpeedPlugin.select": _with_a_process_group}),
    hooks_into("accelerate.utils.deepspeed", {"HfDeepSpeedConfig.__init__": _noting_the_config}),
    hooks_into("accelerate.accelerator", {"map_pytorch_optim_to_deepspeed": _keeping_other_optimizers}),
    hooks_into(
        "transformers.modeling_utils",
        {
            "is_deepspeed_zero3_enabled": lambda _: lambda: False,
            "PreTrainedModel.from_pretrained": _making_a_zero3_model,
            "PreTrainedModel._from_config": functools.partial(_making_a_zero3_model, from_scratch=True),
            "PreTrainedModel.resize_token_embeddings": _marking,
        },
    ),
)
