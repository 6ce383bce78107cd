"""The attributes by which scripts recognise a ZeRO-3 parameter, and decide to gather it before an edit."""

import itertools
from collections.abc import Iterable

import torch

_ids = itertools.count()


class ZeroParamStatus:
    """Plain numbers, so that a saved parameter loads without this library."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def mark(weights: Iterable[torch.Tensor]) -> None:
    for weight in weights:
        if not torch.nn.parameter.is_lazy(weight):
            vars(weight).update(ds_shape=weight.shape, ds_numel=weight.numel())
            if "ds_id" not in vars(weight):
                vars(weight).update(ds_id=next(_ids), ds_status=ZeroParamStatus.NOT_AVAILABLE)
