"""The factor on an fp16 loss that keeps small gradients from vanishing."""

from offload_core._errors import OffloadError
from offload_core.deepspeed._config import Config


class LossScale:
    def __init__(self, config: Config) -> None:
        self._config = config
        fixed = config["fp16.loss_scale"] if config["fp16.enabled"] else 1.0
        self.is_dynamic = fixed == 0
        self.scale: float = fixed or 2.0 ** config["fp16.initial_scale_power"]
        self.overflows = self.clean_steps = 0

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale, "overflows": self.overflows, "clean_steps": self.clean_steps}

    def update(self, *, overflowed: bool) -> None:
        if not self.is_dynamic:
            return
        config = self._config
        if overflowed:
            self.overflows, self.clean_steps = self.overflows + 1, 0
            if self.overflows >= config["fp16.hysteresis"]:
                self._halve()
            return
        # As in DeepSpeed, the scale doubles on the step after a full window.
        has_full_window = self.clean_steps > 0 and self.clean_steps % config["fp16.loss_scale_window"] == 0
        if has_full_window:
            self.scale *= 2
        if has_full_window or config["fp16.consecutive_hysteresis"]:
            self.overflows = 0
        self.clean_steps += 1

    def _halve(self) -> None:
        least = self._config["fp16.min_loss_scale"]
        if self.scale <= least:
            raise OffloadError(
                f"The fp16 gradients overflow even at the least loss scale, {least:g}. The weights are "
                "unchanged. Use bf16, or lower the learning rate or fp16.min_loss_scale."
            )
        self.scale = max(self.scale / 2, least)
