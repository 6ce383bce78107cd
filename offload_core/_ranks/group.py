"""The processes that an engine trains with. The engine need not know whether there are any others."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from offload_core._checkpoint.load import Load
from offload_core._checkpoint.save import Save
from offload_core._paging.pager import Pager
from offload_core._paging.stats import Stats
from offload_core._ranks.checkpoint import warn_if_resized
from offload_core._tensor.convert import offload_module


class Group:
    """A process on its own. `DataParallel` is the subclass for several."""

    size = 1
    on_birth: Callable[[nn.Module, object], None] | None = None  # is shown what `engine.init()` pages

    def __init__(self, pager: Pager, check_step: Callable[[], None] | None = None) -> None:
        self.pager = pager
        self.check_step = check_step  # may refuse an optimizer's step

    def offload(self, module: nn.Module) -> None:
        offload_module(self.pager, module)

    def save(self, describe: Callable[[], Save]) -> None:
        describe().run()

    def load(self, folder: Path, model: nn.Module, optimizer: Optimizer | None, strict: bool) -> Any:
        job = self._new_load(folder, model, optimizer, strict)
        job.run()
        warn_if_resized(job, self.size)
        return job.extra

    def on_first_rank(self, activity: str, write: Callable[[], None]) -> None:
        """All ranks return once it is done, and all raise if it fails or if one of them does not come."""
        write()

    def stats(self) -> Stats:
        return self.pager.stats()

    def close(self, error: BaseException | None = None) -> None:
        """Part from the other ranks, before the pager closes."""

    def _new_load(self, folder: Path, model: nn.Module, optimizer: Optimizer | None, strict: bool) -> Load:
        return Load(self.pager, folder, model, optimizer, strict)
