"""What `initialize` returns: DeepSpeed's training loop over an `Engine`."""

import contextlib
import enum
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from offload_core._errors import ConfigError, OffloadError, UnsupportedError
from offload_core._folders import Folder
from offload_core._ranks.param import set_requires_gradient_sync
from offload_core.deepspeed import _checkpoints, comm
from offload_core.deepspeed._accumulation import Accumulation
from offload_core.deepspeed._config import Config
from offload_core.deepspeed._keys import ZERO
from offload_core.deepspeed._loss_scale import LossScale
from offload_core.deepspeed._placement import engine_options, place
from offload_core.deepspeed._update import gradient_norm, update
from offload_core.deepspeed.runtime._optimizers import (
    add_wrapper_attributes,
    choose_optimizer,
    choose_scheduler,
    same_groups,
)

logger = logging.getLogger(__name__)

_CLIPPING_EPSILON = 1e-6
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class DeepSpeedEngine(nn.Module):
    """Made by `initialize`. Attributes that it lacks are the model's, and `offload_engine` does the paging."""

    module: nn.Module

    def __init__(
        self,
        config: Config,
        model: nn.Module,
        optimizer: Optimizer | Callable[[Any], Optimizer] | None,
        model_parameters: Iterable[Any] | None,
        lr_scheduler: Any,
    ) -> None:
        super().__init__()
        is_training = optimizer is not None or config.has("optimizer")
        self._config, self.config = config, config.content
        self.world_size, self.global_rank = comm.get_world_size(), comm.get_rank()
        self.local_rank = comm.get_local_rank()
        self._micro_size, steps = config.batch(self.world_size, is_training=is_training)
        self._clipping: float = config["gradient_clipping"] if is_training else 0.0
        self._loss_scale = LossScale(config)
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self._first_micro_step = 0  # with the present number of accumulation steps
        self._syncs, self._owes_sync = True, False
        self._forced_boundary: bool | None = None
        self._gradient_norm: torch.Tensor | None = None
        self._was_step_applied = self._has_warned_of_skip = False
        self.training_dataloader: DataLoader[Any] | None = None
        self.collate_fn: Callable[[Any], Any] | None = None

        self.module = model
        self.offload_engine = place(model, config)
        self.device = self.offload_engine.device
        parameters = model.parameters() if model_parameters is None else model_parameters
        self.optimizer = choose_optimizer(config, optimizer, model, parameters) if is_training else None
        self.lr_scheduler = choose_scheduler(config, lr_scheduler, self.optimizer)
        self._accumulation = Accumulation(model, self.optimizer, steps, config)
        add_wrapper_attributes(self.optimizer)
        self._publish_scale(overflowed=False)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        raise AttributeError(f"Neither offload_core's DeepSpeedEngine nor its model has {name!r}.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and self._config["fp16.auto_cast"]:
            args, kwargs = _in_fp16((args, kwargs))
        if torch.is_grad_enabled():
            self._accumulation.note_forward()
        return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Add the gradients of the loss divided by the accumulation steps, and return that quotient."""
        self._require_optimizer("backward")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ConfigError("backward() takes the loss, a tensor of one element.")
        loss = loss / self._accumulation.steps if scale_wrt_gas else loss
        syncing = contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else self.no_sync()
        with self._accumulation.managed_backward(), syncing:
            self._scaled(loss).backward(retain_graph=retain_graph)
            self._owes_sync &= not self._syncs
        if self.is_gradient_accumulation_boundary():
            self._accumulation.collect()  # the script may look at the gradients before the step
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, for a script that calls its `backward()` itself."""
        self._accumulation.note_scaled_loss()
        return self._scaled(loss)

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """End a micro-step. At a boundary: clip, update, drop the gradients and step the scheduler."""
        optimizer = self._require_optimizer("step")
        self._was_step_applied = False
        if self.is_gradient_accumulation_boundary():
            if not self._syncs and self._owes_sync:
                raise OffloadError("An update needs averaged gradients. Call step() outside no_sync().")
            self.allreduce_gradients()
            self._accumulation.begin_update(optimizer)
            self._update(optimizer, lr_kwargs or {})
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
        else:
            self._accumulation.carry_over()
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` updates the weights."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        return (self.micro_steps - self._first_micro_step + 1) % self._accumulation.steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._forced_boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Put off averaging until the next backward pass outside it. From stage 2 on, every pass averages."""
        if not (self._accumulation.may_skip_sync and self._syncs):
            yield
            return
        self._syncs, self._owes_sync = False, self.world_size > 1
        set_requires_gradient_sync(self.module, False)
        try:
            yield
        finally:
            self._syncs = True
            set_requires_gradient_sync(self.module, True)

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Average what `no_sync` or accumulation has left on each rank. `step` does so itself."""
        if self._owes_sync and self._syncs:
            trained = [
                weight for weight in self.module.parameters() if weight.requires_grad and weight.numel()
            ]
            self._owes_sync, smallest = False, min(trained, key=torch.Tensor.numel)
            with self._accumulation.managed_backward():  # a pass that adds nothing ends by averaging all
                smallest.backward(torch.zeros(smallest.shape, dtype=smallest.dtype, device=smallest.device))
        self._accumulation.collect()

    def was_step_applied(self) -> bool:
        return self._was_step_applied

    def get_lr(self) -> list[float]:
        return [] if self.optimizer is None else [group["lr"] for group in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> torch.Tensor | None:
        """Of the last update, unscaled and before clipping."""
        return self._gradient_norm

    def train_batch_size(self) -> int:
        return self._micro_size * self._accumulation.steps * self.world_size

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """By changing the number of accumulation steps. Call it between updates."""
        steps, rest = divmod(train_batch_size, per_step := self._micro_size * self.world_size)
        if rest or steps < 1:
            raise ConfigError(
                f"train_batch_size={train_batch_size} must be a multiple of {per_step}, the micro-batch size times "
                "the number of ranks."
            )
        self._accumulation.steps, self._first_micro_step = int(steps), self.micro_steps

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_size

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation.steps

    def gradient_clipping(self) -> float:
        return self._clipping

    def zero_optimization_stage(self) -> int:
        return int(self._config[f"{ZERO}.stage"])

    def fp16_enabled(self) -> bool:
        return bool(self._config["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._config["bf16.enabled"])

    def deepspeed_io(
        self,
        dataset: Dataset[Any],
        batch_size: int | None = None,
        *,
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """This rank's share of the data, in DeepSpeed's order. An iterable dataset must divide itself."""
        if batch_size is None:
            self._config.require_batch_size()
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            data_sampler = DistributedSampler(dataset, self.world_size, self.global_rank)
        loader = DataLoader(
            dataset,
            batch_size or self._micro_size,
            sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers or 0,
            pin_memory=pin_memory and self.device.type in ("cuda", "xpu"),
            drop_last=self._config["dataloader_drop_last"],
        )
        vars(loader)["data_sampler"] = data_sampler  # where scripts call `set_epoch`
        return loader

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save to `save_dir/tag`, on all ranks together."""
        root = _checkpoints.root_folder(save_dir)
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        extra = {
            "counters": {counter: getattr(self, counter) for counter in _COUNTERS},
            "loss_scale": self._loss_scale.state_dict() if self._loss_scale.is_dynamic else None,
            "lr_scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "client_state": dict(client_state or {}),
        }
        self.offload_engine.save_checkpoint(
            _checkpoints.tag_folder(root, name),
            self.module,
            self.optimizer,
            extra,
            exclude_frozen=exclude_frozen_parameters,
        )
        if save_latest:
            _checkpoints.write_latest(self.offload_engine, root, name)
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Return the checkpoint's folder and `client_state`, or two Nones if there is no `latest` file."""
        if custom_load_fn is not None:
            raise UnsupportedError("custom_load_fn is not supported. Use the model's load_state_dict hooks.")
        if (folder := _checkpoints.find(load_dir, tag)) is None:
            return None, None
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        with same_groups(optimizer):
            extra = self.offload_engine.load_checkpoint(
                folder, self.module, optimizer, strict=load_module_strict
            )
        self._accumulation.clear()
        if not isinstance(extra, dict) or "client_state" not in extra:  # `Engine.save_checkpoint` wrote it
            return str(folder), {}
        if not load_module_only:
            for counter in _COUNTERS:
                setattr(self, counter, extra["counters"][counter])
            if load_lr_scheduler_states and None not in (self.lr_scheduler, extra["lr_scheduler"]):
                self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
            if self._loss_scale.is_dynamic and extra["loss_scale"] is not None:
                vars(self._loss_scale).update(extra["loss_scale"])
                self._publish_scale(overflowed=False)
        self.micro_steps = self._first_micro_step = self.global_steps * self._accumulation.steps
        return str(folder), extra["client_state"]

    def module_state_dict(self, *, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        weights = self.module.named_parameters(remove_duplicate=False)
        left_out = {
            name for name, weight in weights if exclude_frozen_parameters and not weight.requires_grad
        }
        return {name: value for name, value in self.module.state_dict().items() if name not in left_out}

    # What accelerate and the Trainer ask before they save a ZeRO-3 model.
    _zero3_consolidated_16bit_state_dict = module_state_dict

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the state dict, in the dtypes that it has, for `torch.load`. Call it on all ranks."""

        def save() -> None:
            path = _checkpoints.root_folder(save_dir) / save_filename
            with _checkpoints.replacing(path) as file:
                torch.save(self.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters), file)
            if not exclude_frozen_parameters:  # or the file is no whole model
                _checkpoints.set_aside_preferred_weights(path)

        self.offload_engine._group.on_first_rank("save the 16-bit model", save)
        return True

    def empty_partition_cache(self) -> None:
        """Empty the device's cache, and the host's too if the config offloads to NVMe."""
        if engine_options(self._config)["host_memory"] is not None:
            self.offload_engine.release()
        else:
            self.offload_engine.offload_states(device="cpu")

    def offload_states(
        self,
        include: Iterable[str | enum.Enum] | None = None,
        device: str | torch.device = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        self.offload_engine.offload_states(include, device, pin_memory, non_blocking)

    def reload_states(self, non_blocking: bool = False) -> None:
        self.offload_engine.reload_states(non_blocking)

    def destroy(self) -> None:
        """Drop the gradients and the optimizer's state, and empty the caches. The model stays usable."""
        self._accumulation.close()
        if self.optimizer is not None:
            self.optimizer.state.clear()
        self.optimizer = self.lr_scheduler = None
        self.empty_partition_cache()

    def _require_optimizer(self, method: str) -> Optimizer:
        if self.optimizer is None:
            raise OffloadError(
                f"{method}() needs an optimizer, and this engine has none or was destroyed. Pass optimizer= to "
                'initialize(), or give the config an "optimizer" section.'
            )
        return self.optimizer

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self._loss_scale.scale if self.fp16_enabled() else loss

    def _update(self, optimizer: Optimizer, lr_kwargs: Mapping[str, Any]) -> None:
        factor, overflowed = 1 / self._loss_scale.scale, False
        if self._clipping or self.fp16_enabled() or self._config[f"{ZERO}.compute_grad_norm"]:
            norm = gradient_norm(optimizer) * factor
            overflowed = not norm.isfinite()
            if not overflowed:
                self._gradient_norm = norm.float()
                if self._clipping:
                    factor *= min(self._clipping / (norm.item() + _CLIPPING_EPSILON), 1)
        if overflowed:
            self._note_skipped_step()
        else:
            update(optimizer, factor)
            self._was_step_applied = True
        self._accumulation.clear()
        optimizer.zero_grad()  # which also reaches a group that was added after the backward pass
        self._loss_scale.update(overflowed=overflowed)
        self._publish_scale(overflowed=overflowed)
        if not overflowed and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)

    def _note_skipped_step(self) -> None:
        self.skipped_steps += 1
        if not (self._loss_scale.is_dynamic or self._has_warned_of_skip):
            self._has_warned_of_skip = True
            logger.warning(
                "Step %d was skipped, because its gradients are not finite. engine.skipped_steps counts such steps.",
                self.global_steps + 1,
            )

    def _publish_scale(self, *, overflowed: bool) -> None:
        """Scripts read these from DeepSpeed's wrapper around the optimizer."""
        if self.optimizer is not None:
            scale = self._loss_scale.scale
            vars(self.optimizer).update(loss_scale=scale, cur_scale=scale, overflow=overflowed)


def _in_fp16(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.half() if value.is_floating_point() else value
    if isinstance(value, dict):
        return {key: _in_fp16(item) for key, item in value.items()}
    return type(value)(map(_in_fp16, value)) if type(value) in (list, tuple) else value
