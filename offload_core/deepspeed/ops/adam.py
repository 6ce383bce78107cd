"""`offload_core.AdamW` with the arguments and defaults of DeepSpeed's two Adams."""

from torch.optim.optimizer import ParamsT

from offload_core._errors import ConfigError
from offload_core._optim.adamw import AdamW

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class FusedAdam(AdamW):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise ConfigError(
                "DeepSpeed's Adams do not apply amsgrad. Leave it out, or use offload_core.AdamW."
            )
        super().__init__(params, lr, betas, eps, weight_decay)
        if not all(group.get("bias_correction", bias_correction) for group in self.param_groups):
            raise ConfigError("Adam without bias correction is not built. Leave bias_correction true.")
        for settings in (self.defaults, *self.param_groups):
            settings["decoupled_weight_decay"] = bool(adam_w_mode)


class DeepSpeedCPUAdam(FusedAdam):
    """The moments are fp32, whatever `fp32_optimizer_states` says."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
