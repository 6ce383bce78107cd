"""Makes `import deepspeed` give `offload_core.deepspeed`, and fits the libraries that use DeepSpeed to it.

It imports no library early: a program may first set their variables.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import itertools
import operator
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._errors import ConfigError, UnsupportedError
from offload_core._integrations._patching import Function, Hooks
from offload_core._ranks.launcher import local_rank
from offload_core._run.deepspeed import VERSION, configs, zero3_config

_options: dict[str, Any] = {}


def config_options() -> dict[str, Any]:
    """The arguments of `Engine` that the program's config asks for, once one is known."""
    if not _options and (config := configs[0] if configs else _config_on_the_command_line()) is not None:
        from offload_core.deepspeed._placement import run_options

        # A file that the program has not used yet may be one that it will correct, or never read.
        with contextlib.nullcontext() if configs else contextlib.suppress(ConfigError):
            _options.update(run_options(config))
    return _options


def _config_on_the_command_line() -> str | None:
    """Scripts often load their model before they hand over the config."""
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    options = ("--deepspeed", "--deepspeed_config", "--deepspeed-config")
    paths = [path for option, path in itertools.pairwise(words) if option in options]
    return next((path for path in paths if path.endswith("json") and os.path.isfile(path)), None)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Both names of a module give the same object."""

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        spec = importlib.util.find_spec(f"offload_core.{name}")
        return spec and importlib.machinery.ModuleSpec(name, self, origin=spec.origin)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"offload_core.{module.__name__}")

    def find_distributions(self, context: Any = None) -> Iterable[importlib.metadata.Distribution]:
        return [_Distribution()] if (getattr(context, "name", None) or "").lower() == "deepspeed" else []


def _give_local_rank(add_argument: Function, parser: object, /, *names: Any, **kwargs: Any) -> Any:
    """DeepSpeed's launcher passes `--local_rank`, and torchrun does not."""
    if "--local_rank" in names and (
        "deepspeed" in sys.modules or any(word.startswith("--deepspeed") for word in sys.argv[1:])
    ):
        kwargs.update(default=int(os.environ.get("LOCAL_RANK") or 0), required=False)
    return add_argument(parser, *names, **kwargs)


def _note_the_config(init: Function, self: Any, config_file_or_dict: Any) -> None:
    try:
        init(self, config_file_or_dict)
    except ValueError:  # accelerate reads only strict JSON, and names no file in its errors
        from offload_core.deepspeed._config_file import read_config_file

        init(self, read_config_file(os.fspath(config_file_or_dict)))
    if not configs:
        configs.append(self.config)  # whose "auto" values are filled in place


def _start_a_process_group(select: Function, /, *args: Any, **kwargs: Any) -> Any:
    """accelerate counts on DeepSpeed's launcher, and calls collectives even in a lone process."""
    try:  # only a program that uses DeepSpeed has to know of a hook that found no function
        for name in HOOKS.keys() & sys.modules.keys():
            operator.attrgetter(*HOOKS[name])(sys.modules[name])
    except AttributeError as error:
        raise UnsupportedError(
            f"offload run cannot stand in for DeepSpeed with this version of {name}: {error}. Upgrade "
            "offload-core, or pip install 'transformers>=5,<5.28' 'accelerate<1.17'."
        ) from error
    from offload_core.deepspeed import init_distributed

    init_distributed()
    return select(*args, **kwargs)


def _see_ranks_on_the_cpu(prepare_backend: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Otherwise each rank would take itself for the only one, and all would train on the same data."""
    backend, kind = prepare_backend(*args, **kwargs)
    uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    if backend is None and uses_deepspeed and local_rank() is not None:
        return "gloo", type(kind).MULTI_CPU
    return backend, kind


def _keep_other_optimizers(to_deepspeed: Function, optimizer: Any) -> Any:
    """accelerate replaces any optimizer with DeepSpeed's Adam, since DeepSpeed can offload no other."""
    import torch

    group = optimizer.param_groups[0]
    is_plain = type(optimizer) is torch.optim.AdamW and not (group["amsgrad"] or group["maximize"])
    return to_deepspeed(optimizer) if is_plain else optimizer


def _make_a_zero3_model(is_new: bool, make: Function, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' own way for ZeRO-3 reads the whole checkpoint into rank 0, so it takes its usual way."""
    import torch

    if (config := zero3_config()) is None or torch.get_default_device().type == "meta":
        return make(*args, **kwargs)
    from offload_core.deepspeed import _attributes, _config, _placement, init_distributed

    init_distributed()
    if (dtype := _config.Config(config).known_half_dtype) is not None:
        kwargs.pop("torch_dtype", None)
        kwargs["dtype"] = dtype
    engine = _placement.engine_of_run(None) if is_new else None
    with engine.init() if engine else contextlib.nullcontext():
        made = make(*args, **kwargs)
        _attributes.mark((made[0] if isinstance(made, tuple) else made).parameters())
    return made


def _mark_resized_weights(resize: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = resize(model, *args, **kwargs)
    if zero3_config() is not None:
        from offload_core.deepspeed._attributes import mark

        mark(model.parameters())
    return result


HOOKS: dict[str, Hooks] = {
    "argparse": {"_ActionsContainer.add_argument": _give_local_rank},
    "accelerate.state": {"PartialState._prepare_backend": _see_ranks_on_the_cpu},
    "accelerate.utils.dataclasses": {"DeepSpeedPlugin.select": _start_a_process_group},
    "accelerate.utils.deepspeed": {"HfDeepSpeedConfig.__init__": _note_the_config},
    "accelerate.accelerator": {"map_pytorch_optim_to_deepspeed": _keep_other_optimizers},
    "transformers.modeling_utils": {
        "is_deepspeed_zero3_enabled": lambda _: False,
        "PreTrainedModel.from_pretrained": functools.partial(_make_a_zero3_model, False),
        "PreTrainedModel._from_config": functools.partial(_make_a_zero3_model, True),
        "PreTrainedModel.resize_token_embeddings": _mark_resized_weights,
    },
}
