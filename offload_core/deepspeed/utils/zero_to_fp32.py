"""A checkpoint's weights in fp32, with no engine and however many ranks saved it.

python -m offload_core.deepspeed.utils.zero_to_fp32 CHECKPOINTS OUTPUT
"""

import argparse
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offload_core._checkpoint import manifest
from offload_core._checkpoint.header import lay_out
from offload_core._checkpoint.model import some_of
from offload_core._checkpoint.plain import PlainReader
from offload_core._checkpoint.values import reference_in
from offload_core._errors import CheckpointError, OffloadError
from offload_core._folders import Folder
from offload_core._sizes import parse_size
from offload_core.deepspeed import _checkpoints
from offload_core.deepspeed._update import HALF_DTYPES, MASTER, current_master

logger = logging.getLogger(__name__)


class _Weights(Mapping[str, torch.Tensor]):
    """Each is read when it is asked for."""

    def __init__(self, checkpoint_dir: Folder, tag: str | None, exclude_frozen: bool) -> None:
        folder = _checkpoints.find(checkpoint_dir, tag)
        if folder is None or not (folder / manifest.NAME).exists():
            raise CheckpointError(
                f"There is no checkpoint in {folder or checkpoint_dir}. Give the folder that "
                "save_checkpoint() was given."
            )
        saved = manifest.read(folder)
        frozen = set(saved.get("frozen", ()))
        if not exclude_frozen and (lacking := frozen - saved["model"].keys()):
            logger.warning(
                "%s was saved without its frozen parameters: it lacks %s.", folder, some_of(lacking)
            )
        self._reader = PlainReader(folder, saved)
        self._states = (saved["optimizer"] or {}).get("state", {})
        #: By state-dict name. Tied weights share the name under which they are stored.
        self.sources = {
            name: reference.name
            for name, value in saved["model"].items()
            if (reference := reference_in(value)) and not (exclude_frozen and name in frozen)
        }

    def __getitem__(self, name: str) -> torch.Tensor:
        weight = self._reader.read("model", source := self.sources[name])
        if (master := reference_in(self._states.get(source, {}).get(MASTER))) is not None:
            return current_master(weight, self._reader.read("optimizer", master.name))
        return weight.float() if weight.dtype in HALF_DTYPES else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def of(self, names: list[str]) -> dict[str, torch.Tensor]:
        """With ties kept."""
        values = {source: self[name] for source, name in {self.sources[n]: n for n in names}.items()}
        return {name: values[self.sources[name]] for name in names}

    def shards(self, most_bytes: int) -> list[list[str]]:
        shards: list[list[str]] = []
        room = 0
        for name, source in self.sources.items():
            nbytes = torch.float32.itemsize * self._reader.layout("model", source).numel()
            if nbytes > room or not shards:
                shards.append([])
                room = most_bytes
            shards[-1].append(name)
            room -= nbytes
        return shards


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> Mapping[str, torch.Tensor]:
    """All in memory, or with `lazy_mode` each as it is looked up."""
    weights = _Weights(checkpoint_dir, tag, exclude_frozen_parameters)
    return weights if lazy_mode else weights.of(list(weights))


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """One weight at a time."""
    weights, state = _Weights(checkpoint_dir, tag, False), model.state_dict()
    if state.keys() != weights.keys():
        logger.warning(
            "Only one of the model and %s has %s.", checkpoint_dir, some_of(state.keys() ^ weights.keys())
        )
    for name in state:
        if name in weights.sources:
            model.load_state_dict({name: weights[name]}, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write the files that transformers loads. It holds one shard in memory."""
    weights = _Weights(checkpoint_dir, tag, exclude_frozen_parameters)
    output = _checkpoints.root_folder(output_dir)
    stem, suffix = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    patterns = "model*.safetensors*", "pytorch_model*.bin*"
    if old := [path.name for pattern in patterns for path in output.glob(pattern)]:
        raise CheckpointError(
            f"{output} already has {min(old)}, which could be loaded in place of the new weights. Give another folder."
        )
    shards = weights.shards(parse_size(max_shard_size or 2**62, "max_shard_size"))
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
    for number, names in enumerate(shards, start=1):
        file_name = f"{stem}{f'-{number:05}-of-{len(shards):05}' * (len(shards) > 1)}.{suffix}"
        index["metadata"]["total_size"] += _write(output / file_name, weights.of(names))
        index["weight_map"] |= dict.fromkeys(names, file_name)
    if len(shards) > 1:
        with _checkpoints.replacing(output / f"{stem}.{suffix}.index.json") as file:
            file.write(json.dumps(index, indent=2).encode())


def _write(path: Path, tensors: dict[str, torch.Tensor]) -> int:
    with _checkpoints.replacing(path) as file:
        if path.suffix == ".bin":
            torch.save(tensors, file)
        else:
            header, entries = lay_out(tensors)
            file.write(header)
            file.writelines(
                entry.tensor.reshape(-1).view(torch.uint8).numpy().data for entry in entries.values()
            )
    return sum(tensor.nbytes for tensor in tensors.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Write a checkpoint's weights in fp32, as transformers loads them."
    )
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except OffloadError as error:
        parser.exit(1, f"{error}\n")
