"""Keeps the transformers `Trainer` within the budgets when it loads a checkpoint into an engine's model."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from offload_core._integrations._owners import owner_of, refusing_version
from offload_core._integrations._patching import Function, ModulePatch, wrapped
from offload_core._integrations._resuming import resuming
from offload_core._loading.weights import open_weights

logger = logging.getLogger(__name__)

_LOADERS = ("_load_from_checkpoint", "_load_best_model", "_load_optimizer_and_scheduler")
# Under `offload run`, a model that the program has built is paged only between these two.
_SET_UPS = ("create_accelerator_and_postprocess", "_wrap_model")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


@contextlib.contextmanager
def _hooks(module: ModuleType) -> Iterator[None]:
    trainer = module.Trainer
    with contextlib.ExitStack() as stack:
        if all(hasattr(trainer, name) for name in (*_LOADERS, *_SET_UPS)) and hasattr(
            module, "load_sharded_checkpoint"
        ):
            for name in _LOADERS:
                stack.enter_context(wrapped(trainer, name, _within_budget))
            for name in _SET_UPS:
                stack.enter_context(wrapped(trainer, name, _on_one_device))
            stack.enter_context(wrapped(module, "load_sharded_checkpoint", _all_shards_at_once))
        else:
            refusal = refusing_version("transformers", lambda self: [self.model])
            stack.enter_context(wrapped(trainer, "train", refusal))
        yield


patch = ModulePatch("transformers.trainer", _hooks)


def _within_budget(load: Function) -> Function:
    @functools.wraps(load)
    def hook(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with resuming([trainer.model], [trainer.optimizer]):
            return load(trainer, *args, **kwargs)

    return hook


def _all_shards_at_once(load: Function) -> Function:
    """transformers goes through a set of them, in another order on each rank."""

    @functools.wraps(load)
    def hook(model: Any, folder: str, strict: bool = True) -> Any:
        index = next((path for name in _INDEXES if (path := Path(folder, name)).is_file()), None)
        if (engine := owner_of(model)) is None or index is None:
            return load(model, folder, strict)
        weights = {}
        for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            weights.update(open_weights(engine._pager, Path(folder, shard)))
        return model.load_state_dict(weights, strict)

    return hook


def _on_one_device(set_up: Function) -> Function:
    """Otherwise `nn.DataParallel` would copy the whole model to every GPU."""

    @functools.wraps(set_up)
    def hook(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.n_gpu > 1 and owner_of(trainer.model) is not None:
            logger.warning(
                "An engine computes on one GPU. To use all of them, start this program with torchrun."
            )
            trainer.args._n_gpu = 1
        return set_up(trainer, *args, **kwargs)

    return hook
