"""What optimizers and checkpoints need to know of a weight that several ranks train together."""

from abc import ABC, abstractmethod
from typing import Any

import torch


class Sharing(ABC):
    @property
    @abstractmethod
    def is_split(self) -> bool:
        """Whether each rank has a share of the gradient and the state, and updates only that."""

    @property
    @abstractmethod
    def own_numel(self) -> int: ...

    @abstractmethod
    def new_state(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Partitioned zeros, laid out like the weight."""

    @abstractmethod
    def split_state(self, state: dict[str, Any]) -> None:
        """Partition whatever in an optimizer's state is as large as the weight, and still whole."""

    @abstractmethod
    def own_part(self, tensor: torch.Tensor, *, changes: bool = False) -> torch.Tensor:
        """This rank's share, flat, of a tensor that is laid out like the weight."""


def split_of(weight: torch.Tensor) -> Sharing | None:
    sharing: Sharing | None = getattr(weight, "_sharing", None)
    return sharing if sharing is not None and sharing.is_split else None
