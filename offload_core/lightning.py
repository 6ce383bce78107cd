"""A strategy for Lightning's `Trainer` and for `Fabric`."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch
from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO
from lightning.fabric.strategies.ddp import DDPStrategy as FabricDDP
from lightning.fabric.strategies.strategy import Strategy as FabricStrategy
from lightning.pytorch import strategies as trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from accelerators import resolve_accelerator
from offload_core._atomic.files import replacing_file
from offload_core._engine import Engine
from offload_core._errors import ConfigError
from offload_core._loading.optimizer import restoring
from offload_core._loading.pickled import open_pickled

__all__ = ["OffloadStrategy"]


def _as_the_caller_expects(name: str) -> Callable[..., Any]:
    """For a method that the Trainer and Fabric call with different arguments."""

    def method(self: "OffloadStrategy", *args: Any, **kwargs: Any) -> Any:
        return getattr(FabricStrategy if self._is_fabric else trainer.Strategy, name)(self, *args, **kwargs)

    return method


class OffloadStrategy(FabricDDP, trainer.ParallelStrategy):  # type: ignore[misc]
    """Pages the model, its gradients and its optimizer's state, and partitions them if there are several devices.

    The arguments are those of `offload_core.Engine`. The default `accelerator` is Lightning's.
    """

    backward = _as_the_caller_expects("backward")
    batch_to_device = _as_the_caller_expects("batch_to_device")
    optimizer_step = _as_the_caller_expects("optimizer_step")
    save_checkpoint = _as_the_caller_expects("save_checkpoint")
    reduce = trainer.DDPStrategy.reduce
    set_world_ranks = trainer.DDPStrategy.set_world_ranks

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._options = inspect.signature(Engine).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ConfigError(
                f"OffloadStrategy takes the arguments of offload_core.Engine: {error}."
            ) from error
        trainer.ParallelStrategy.__init__(self)
        FabricDDP.__init__(self)
        self._backward_sync_control = self  # type: ignore[assignment]
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        """It is made when it is first needed, and stays open after `fit`, so that the model can be used."""
        if self._engine is None:
            if self.accelerator is None:
                raise ConfigError("The strategy has no engine yet. Give it to a Trainer or a Fabric first.")
            if self.launcher is None:
                self.setup_environment()
            else:  # as for `trainer.init_module()`, which comes before `fit`
                self.launcher.launch(self.setup_environment)
        assert self._engine is not None
        return self._engine

    @property
    def root_device(self) -> torch.device:
        return super().root_device if self._engine is None else self._engine.device

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return super().distributed_sampler_kwargs if self.is_distributed else None

    @property
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = _StreamingCheckpointIO(self)
        return trainer.Strategy.checkpoint_io.fget(self)  # type: ignore[attr-defined, no-any-return]

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @property
    def _is_fabric(self) -> bool:
        return self._precision is not None

    @property
    def _any_precision(self) -> Any:
        return self.precision if self._is_fabric else self.precision_plugin

    def _configure_launcher(self) -> None:
        if self.num_nodes * self.num_processes > 1:
            (FabricDDP if self._is_fabric else trainer.DDPStrategy)._configure_launcher(self)  # type: ignore[arg-type]

    def setup_environment(self) -> None:
        if self._engine is not None:
            return
        FabricStrategy.setup_environment(self)
        named = self._options.get("accelerator") or os.environ.get("OFFLOAD_ACCELERATOR")
        accelerator = resolve_accelerator(named or self.root_device.type)
        if self.is_distributed:
            self._process_group_backend = accelerator.collective_backend
            self._setup_distributed()
        self._engine = Engine(
            **{"distributed": self.is_distributed, **self._options, "accelerator": accelerator}
        )
        if self.root_device.type != super().root_device.type:  # a backend that Lightning does not know
            vars(self.accelerator)["setup_device"] = lambda _: None
            vars(self._any_precision)["device"] = self.root_device.type  # for autocast

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """The Trainer puts this around `configure_model` and `init_module`."""
        if self._is_fabric:
            with super().tensor_init_context():
                yield
        else:
            with self.engine.init(), trainer.Strategy.tensor_init_context(self, empty_init):
                yield

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self.engine.init(), super().module_init_context(empty_init):
            yield

    def module_to_device(self, module: nn.Module) -> None:
        self.engine.offload(module).to(self.root_device)  # `to` tells a LightningModule where it is

    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        if self._layer_sync is not None:
            self._layer_sync.apply(self.lightning_module)
        self.module_to_device(self.lightning_module)

    def setup_module(self, module: nn.Module) -> Any:
        self.engine.offload(module)
        is_trained = any(weight.requires_grad for weight in module.parameters())
        return DistributedDataParallel(module) if self.is_distributed and is_trained else module

    def _setup_model(self, model: nn.Module) -> nn.Module:
        wrapper: nn.Module = self.setup_module(model)
        return _Caller(model) if wrapper is model else wrapper

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        is_wrapped = isinstance(module, DistributedDataParallel)
        return module.no_sync() if enabled and is_wrapped else contextlib.nullcontext()  # type: ignore[operator]

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        if not self._is_fabric:
            return trainer.Strategy.load_checkpoint(self, path, *args, **kwargs)
        state = args[0] if args else kwargs.get("state")
        targets = state.values() if isinstance(state, dict) else [state]
        with restoring(target for target in targets if isinstance(target, Optimizer)):
            return super().load_checkpoint(path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with restoring(self.optimizers):
            super().load_optimizer_state_dict(checkpoint)

    def teardown(self) -> None:
        """Unlike Lightning's, this leaves the model and the optimizers where they are."""
        assert self.accelerator is not None and self.cluster_environment is not None
        if (module := self.lightning_module) is not None:
            self.model = module if self._layer_sync is None else self._layer_sync.revert(module)
        for part in (self.cluster_environment, self._any_precision, self.accelerator, self.checkpoint_io):
            part.teardown()


class _Caller(nn.Module):
    """Lightning runs its steps as calls of a module only if that is wrapped, and the engine's hooks need calls."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _StreamingCheckpointIO(TorchCheckpointIO):
    """Lightning's own holds the whole file in memory, both to write it and to read it."""

    def __init__(self, strategy: OffloadStrategy) -> None:
        self._strategy = strategy

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or (local := _local_path(path)) is None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing_file(local) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if args or (local := _local_path(path)) is None or not local.is_file():
            return super().load_checkpoint(path, *args, **kwargs)
        checkpoint: dict[str, Any] = open_pickled(self._strategy.engine._pager, local, **kwargs)
        return checkpoint


def _local_path(path: Any) -> Path | None:
    protocol, rest = fsspec.core.split_protocol(os.fspath(path))
    return Path(rest).expanduser().absolute() if protocol in (None, "file", "local") else None
