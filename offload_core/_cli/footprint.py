"""The bytes that training keeps for a model's weights."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from offload_core._optim.update import state_dtype, state_names


class Footprint(NamedTuple):
    frozen: int
    trained: int  # and as much again for the gradients
    optimizer: int

    @classmethod
    def of(cls, weights: Iterable[torch.Tensor]) -> "Footprint":
        frozen = trained = optimizer = 0
        for weight in weights:
            if weight.requires_grad:
                trained += weight.nbytes
                optimizer += len(state_names(weight, False)) * weight.numel() * state_dtype(weight).itemsize
            else:
                frozen += weight.nbytes
        return cls(frozen, trained, optimizer)

    @property
    def weights(self) -> int:
        return self.frozen + self.trained

    @property
    def checkpoint(self) -> int:
        return self.trained + self.optimizer

    @property
    def training_state(self) -> int:
        return self.weights + self.trained + self.optimizer
