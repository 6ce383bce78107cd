"""Keeps the transformers `Trainer` and accelerate within the budgets when they resume an engine's model."""

import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offload_core._errors import UnsupportedError
from offload_core._integrations._owners import owner_of
from offload_core._integrations._patching import Function, hooks_into
from offload_core._integrations._resuming import resuming
from offload_core._loading.weights import open_weights

logger = logging.getLogger(__name__)

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def _resume_trainer(load: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with resuming([trainer.model], [trainer.optimizer]):
        return load(trainer, *args, **kwargs)


def _resume_accelerator(
    load: Function, /, input_dir: Any, models: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    with resuming(models, optimizers):
        return load(input_dir, models, optimizers, *args, **kwargs)


def _load_all_shards_at_once(load: Function, /, model: Any, folder: str, strict: bool = True) -> Any:
    """transformers goes through a set of them, in another order on each rank."""
    index = next((path for name in _INDEXES if (path := Path(folder, name)).is_file()), None)
    if (engine := owner_of(model)) is None or index is None:
        return load(model, folder, strict)
    weights = {}
    for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        weights.update(open_weights(engine._pager, Path(folder, shard)))
    return model.load_state_dict(weights, strict)


def _keep_to_one_device(set_up: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Otherwise `nn.DataParallel` would copy the whole model to every GPU."""
    if trainer.args.n_gpu > 1 and owner_of(trainer.model) is not None:
        logger.warning("An engine computes on one GPU. To use all of them, start this program with torchrun.")
        trainer.args._n_gpu = 1
    return set_up(trainer, *args, **kwargs)


def _refusing_version(library: str, models_of: Callable[[Any], list[object]]) -> Function:
    """A hook that raises for an engine's models, and for no others."""

    def hook(method: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if owner_of(*models_of(self)) is not None:
            raise UnsupportedError(
                f"{library} {sys.modules[library].__version__} loads checkpoints in a way that this version of "
                f"offload-core does not know. Upgrade offload-core, or install an earlier {library}."
            )
        return method(self, *args, **kwargs)

    return hook


patches = (
    hooks_into(
        "transformers.trainer",
        {
            "Trainer._load_from_checkpoint": _resume_trainer,
            "Trainer._load_best_model": _resume_trainer,
            "Trainer._load_optimizer_and_scheduler": _resume_trainer,
            "load_sharded_checkpoint": _load_all_shards_at_once,
            # Under `offload run`, a model that the program has built is paged only between these two.
            "Trainer.create_accelerator_and_postprocess": _keep_to_one_device,
            "Trainer._wrap_model": _keep_to_one_device,
        },
        if_unknown={"Trainer.train": _refusing_version("transformers", lambda self: [self.model])},
    ),
    hooks_into(
        "accelerate.accelerator",
        # Not around all of `load_state`: hooks and registered objects may keep the tensors that they read.
        {"load_accelerator_state": _resume_accelerator},
        if_unknown={"Accelerator.load_state": _refusing_version("accelerate", lambda self: self._models)},
    ),
)
