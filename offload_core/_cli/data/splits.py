"""The files of a data set on the Hub or in a folder, as `datasets` finds them."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from offload_core._cli.libraries import require
from offload_core._errors import ConfigError

_BUILDERS = ("arrow", "csv", "json", "parquet", "text")
_SAVED_TO_DISK = ("dataset_dict.json", "state.json")


class Split(NamedTuple):
    dataset: str
    config: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.dataset} ({self.name})"


def files_of(split: Split) -> list[Path]:
    """Those on the Hub are downloaded to its cache, all from one commit."""
    require("datasets", "--dataset-name")
    import datasets

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        splits = _splits(split.dataset, split.config)
        if split.name not in splits:
            raise ValueError(f"it has no split {split.name!r}. It has {', '.join(splits)}.")
        return [Path(file) for file in datasets.DownloadManager().download(list(splits[split.name]))]
    except ConnectionError as error:
        raise ConfigError(
            f"{split.dataset} is not a folder, and cannot be had from the Hub ({error}). To work offline, give "
            "--dataset-name a folder from `hf download --repo-type dataset --local-dir`."
        ) from error
    except Exception as error:  # those of the Hub's client and of a card's YAML have no other base
        raise ConfigError(f"Cannot read the data set {split.dataset}: {error}") from error


def _splits(name: str, config: str | None) -> Any:
    import datasets

    if os.path.isfile(name):
        raise ValueError("it is a file. Give it to --data.")
    if name in _BUILDERS and not os.path.isdir(name):  # datasets would take every file under this folder
        raise ValueError("that is the name of a format. Give the file to --data, or name its folder.")
    if os.path.isdir(name):
        name = os.path.abspath(name)  # or a folder called json would be taken for that builder
        if config is None and any(Path(name, file).exists() for file in _SAVED_TO_DISK):
            saved = datasets.load_from_disk(name, keep_in_memory=False)
            parts = saved if isinstance(saved, dict) else {"train": saved}
            return {key: [file["filename"] for file in part.cache_files] for key, part in parts.items()}
    builder = datasets.load_dataset_builder(name, config)
    if not getattr(builder.config, "data_files", None):  # offline, it offers what it has converted earlier
        raise ConnectionError("it cannot be reached")
    if builder.name not in _BUILDERS:
        raise ValueError(f"it is in the format {builder.name}, and not in one of {', '.join(_BUILDERS)}.")
    return builder.config.data_files
