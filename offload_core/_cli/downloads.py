"""A download's progress as plain lines, for a log."""

import contextlib
import io
import sys
from typing import Any

from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
from tqdm import tqdm

from offload_core._cli.display import printable
from offload_core._sizes import format_size

_SECONDS_BETWEEN_LINES = 10


class DownloadLines(tqdm):  # type: ignore[type-arg]
    """Takes the place of the Hub's bar. It writes to standard error, because the output may be a model's text."""

    def __init__(self, name: str | None = None, **options: Any) -> None:
        """`name` is the Hub's own argument, which tqdm refuses."""
        quiet = {"file": io.StringIO(), "disable": bool(HF_HUB_DISABLE_PROGRESS_BARS), "leave": True}
        super().__init__(**{**options, **quiet, "mininterval": _SECONDS_BETWEEN_LINES, "miniters": 1})

    def display(self, *_: Any, **__: Any) -> None:
        name = printable(self.desc.rpartition("/")[2].partition(":")[0])  # of a URL, or with a stage after it
        whole = f" of {format_size(self.total)}" if self.total else ""
        with contextlib.suppress(OSError):  # a closed pipe must not cost the download
            sys.stderr.write(f"Downloading {name}: {format_size(self.n)}{whole}\n")

    def update_transfer(self, *_: Any, **__: Any) -> None:
        """Without these two, the Hub makes a second bar, for the bytes on the network."""

    set_transfer_postfix_str = update_transfer
