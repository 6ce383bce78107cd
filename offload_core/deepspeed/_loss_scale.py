"""The factor on an fp16 loss that keeps small gradients from vanishing."""

import dataclasses

from offload_core._errors import OffloadError
from offload_core.deepspeed._config import Config


@dataclasses.dataclass(kw_only=True)
class LossScaleState:
    scale: float
    overflows: int = 0
    clean_steps: int = 0


class LossScale:
    def __init__(self, config: Config) -> None:
        self._config = config
        fixed = config["fp16.loss_scale"] if config["fp16.enabled"] else 1.0
        self.is_dynamic = fixed == 0
        self.state = LossScaleState(scale=fixed or 2.0 ** config["fp16.initial_scale_power"])

    def update(self, *, overflowed: bool) -> None:
        if not self.is_dynamic:
            return
        state, config = self.state, self._config
        if overflowed:
            state.overflows, state.clean_steps = state.overflows + 1, 0
            if state.overflows >= config["fp16.hysteresis"]:
                self._halve()
            return
        # As in DeepSpeed, the scale doubles on the step after a full window.
        has_full_window = state.clean_steps > 0 and state.clean_steps % config["fp16.loss_scale_window"] == 0
        if has_full_window:
            state.scale *= 2
        if has_full_window or config["fp16.consecutive_hysteresis"]:
            state.overflows = 0
        state.clean_steps += 1

    def _halve(self) -> None:
        least = self._config["fp16.min_loss_scale"]
        if self.state.scale <= least:
            raise OffloadError(
                f"The fp16 gradients overflow even at the least loss scale, {least:g}. The weights are "
                "unchanged. Use bf16, or lower the learning rate or fp16.min_loss_scale."
            )
        self.state.scale = max(self.state.scale / 2, least)
