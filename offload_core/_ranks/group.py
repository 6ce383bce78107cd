"""The processes that an engine trains with. The engine need not know whether there are any others."""

from collections.abc import Callable

from torch import nn

from offload_core._checkpoint.coordinator import Coordinator
from offload_core._paging.pager import Pager
from offload_core._paging.stats import Stats
from offload_core._tensor.convert import offload_module


class Group(Coordinator):
    """A process on its own. `DataParallel` is the subclass for several."""

    on_birth: Callable[[nn.Module, object], None] | None = None  # is shown what `engine.init()` pages

    def __init__(self, pager: Pager, check_step: Callable[[], None] | None = None) -> None:
        self.pager = pager
        self.check_step = check_step  # may refuse an optimizer's step

    def offload(self, module: nn.Module) -> None:
        offload_module(self.pager, module)

    def stats(self) -> Stats:
        return self.pager.stats()

    def close(self, error: BaseException | None = None) -> None:
        """Part from the other ranks, before the pager closes."""
