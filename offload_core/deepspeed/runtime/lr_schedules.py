"""DeepSpeed's learning-rate schedules.

Each starts at iteration -1, and the engine steps it after an update. So the first two updates of a
warm-up both run at its lowest rate.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch.optim import Optimizer

from offload_core._errors import ConfigError

__all__ = VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]

_PerGroup = float | Sequence[float]

_CYCLE_BETA2 = 0.99


class _Schedule(ABC):
    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.step(last_batch_iteration)

    @abstractmethod
    def get_lr(self) -> list[float]: ...

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.step(state["last_batch_iteration"])

    def _apply(self) -> None:
        # A group that was added later keeps its own rate.
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = rate


class _Warmup:
    def __init__(self, steps: int, kind: str) -> None:
        if kind not in ("log", "linear"):
            raise ConfigError(f"warmup_type={kind!r} must be 'log' or 'linear'.")
        self.steps, self._is_linear = max(steps, 2), kind == "linear"

    def progress(self, iteration: int) -> float:
        iteration = max(iteration, 0)
        return min(iteration / self.steps if self._is_linear else math.log(iteration + 1, self.steps), 1.0)


class WarmupLR(_Schedule):
    """Rises to `warmup_max_lr`, by default the optimizer's rate, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: _PerGroup = 0.0,
        warmup_max_lr: _PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._lows = _for_each_group(optimizer, warmup_min_lr)
        self._highs = (
            _rates(optimizer) if warmup_max_lr is None else _for_each_group(optimizer, warmup_max_lr)
        )
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        return _between(self._lows, self._highs, self._height())

    def _height(self) -> float:
        return self._warmup.progress(self.last_batch_iteration)


class WarmupDecayLR(WarmupLR):
    """Rises, and then falls in a straight line to `warmup_min_lr`. It ignores the optimizer's rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: _PerGroup = 0.0,
        warmup_max_lr: _PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total_steps = total_num_steps
        super().__init__(
            optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration
        )

    def _height(self) -> float:
        if self.last_batch_iteration < self._warmup.steps:
            return super()._height()
        steps_left = max(self._total_steps - self.last_batch_iteration, 0)
        return steps_left / max(self._total_steps - self._warmup.steps, 1)


class WarmupCosineLR(_Schedule):
    """Rises to the optimizer's rate, and then falls along half a cosine. The first update has a rate of 0."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._peaks = _rates(optimizer)
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        self._falling_steps = max(total_num_steps - self._warmup.steps, 1)
        self._first_ratio, self._last_ratio = float(warmup_min_ratio), float(cos_min_ratio)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        iteration = self.last_batch_iteration
        if iteration < 0:
            floor, height = 0.0, 0.0
        elif iteration < self._warmup.steps:
            floor, height = self._first_ratio, self._warmup.progress(iteration)
        else:
            angle = math.pi * min((iteration + 1 - self._warmup.steps) / self._falling_steps, 1)
            floor, height = self._last_ratio, math.cos(angle / 2) ** 2
        return _between([peak * floor for peak in self._peaks], self._peaks, height)


class LRRangeTest(_Schedule):
    """Rises without end, smoothly or in stairs."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: _PerGroup = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self._lows = _for_each_group(optimizer, lr_range_test_min_lr)
        self._interval = _positive("lr_range_test_step_size", lr_range_test_step_size)
        self._growth, self._has_stairs = float(lr_range_test_step_rate), lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self._interval
        factor = 1 + self._growth * (math.floor(intervals) if self._has_stairs else intervals)
        return [low * factor for low in self._lows]


class OneCycle(_Schedule):
    """The rate rises and falls once, and then decays. Adam's first beta does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: _PerGroup,
        cycle_max_lr: _PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: _PerGroup = 0.8,
        cycle_max_mom: _PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self._lows, self._highs = (_for_each_group(optimizer, rate) for rate in (cycle_min_lr, cycle_max_lr))
        self._low_betas = _for_each_group(optimizer, cycle_min_mom)
        self._high_betas = _for_each_group(optimizer, cycle_max_mom)
        self._rising_steps = _positive("cycle_first_step_size", cycle_first_step_size)
        self._falling_steps = self._rising_steps if cycle_second_step_size is None else cycle_second_step_size
        self._cycle_steps = self._rising_steps + self._falling_steps
        self._rising_stairs = cycle_first_stair_count
        self._falling_stairs = (
            cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
        )
        self._rate_decay = decay_lr_rate / decay_step_size if decay_step_size else 0.0
        self._beta_growth = decay_mom_rate / decay_step_size if decay_step_size else 0.0
        self._cycles_beta = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        divisor = 1 + self._rate_decay * self._steps_past_cycle()
        return [rate / divisor for rate in _between(self._lows, self._highs, self._height())]

    def _apply(self) -> None:
        super()._apply()
        if self._cycles_beta:
            height = 1.0 if self.last_batch_iteration < 0 else self._height()  # DeepSpeed starts it low
            betas = _between(self._high_betas, self._low_betas, height)
            for group, beta in zip(self.optimizer.param_groups, betas, strict=False):
                group["betas"] = beta * (1 + self._beta_growth * self._steps_past_cycle()), _CYCLE_BETA2

    def _steps_past_cycle(self) -> float:
        return max(self.last_batch_iteration + 1 - self._cycle_steps, 0)

    def _height(self) -> float:
        done = self.last_batch_iteration + 1
        if done >= self._cycle_steps:
            return 0.0
        if done <= self._rising_steps:
            climbed, length, stairs = float(done), self._rising_steps, self._rising_stairs
        else:
            climbed, length, stairs = self._cycle_steps - done, self._falling_steps, self._falling_stairs
        return climbed * stairs // length / stairs if stairs > 0 else climbed / length


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _for_each_group(optimizer: Optimizer, setting: _PerGroup) -> list[float]:
    count = len(optimizer.param_groups)
    values = list(setting) if isinstance(setting, Sequence) else [setting] * count
    if len(values) != count:
        raise ConfigError(f"{values} must be one number, or one for each of the optimizer's {count} groups.")
    return [float(value) for value in values]


def _between(starts: list[float], ends: list[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


def _positive(name: str, steps: float) -> float:
    if not steps > 0:
        raise ConfigError(f"{name}={steps} must be at least 1.")
    return steps
