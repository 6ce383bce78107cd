"""Building a model straight into pages, and editing weights that several ranks share."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from offload_core._engine import Engine
from offload_core._errors import ConfigError, UnsupportedError
from offload_core._folders import Folder
from offload_core.deepspeed import _placement, comm
from offload_core.deepspeed._attributes import ZeroParamStatus, mark
from offload_core.deepspeed._config import Config, ConfigSource
from offload_core.deepspeed._keys import ZERO
from offload_core.deepspeed._placement import cast, contiguous_copy

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]

_FACTORIES = (
    torch.empty,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.eye,
    torch.arange,
    torch.randn,
    torch.tensor,
)

_open_blocks: list["Init"] = []


class _NewTensorsIn(TorchFunctionMode):
    """Casts what DeepSpeed casts. A default dtype would also spoil arithmetic on integers, such as positions."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _FACTORIES or kwargs.get("dtype") is not None or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        if func is torch.empty:  # which may be huge, and takes no memory until it is touched
            kwargs = {**kwargs, "dtype": self._dtype}
        cast([tensor := func(*args, **kwargs)], self._dtype)
        return tensor


class Init:
    """Parameters made inside the block are paged from birth, in the config's dtype.

    Give it the config that `initialize` will get; otherwise that call copies the weights to their final place.
    The config alone says where they live, so `remote_device` and `pin_memory` change nothing.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: None = None,
    ) -> None:
        self._exits: list[contextlib.ExitStack] = []
        self._is_enabled = enabled
        if not enabled:
            return
        source = config if config_dict_or_path is None else config_dict_or_path
        checked = Config({ZERO: {"stage": 3}} if source is None else source)
        comm.init_distributed()
        if mpu is not None or comm.get_world_size(data_parallel_group) != comm.get_world_size():
            raise UnsupportedError("All ranks are data-parallel. Leave out mpu and data_parallel_group.")
        self._dtype = dtype or checked.half_dtype
        options = _placement.engine_options(checked)
        if source is None:  # so that `initialize` can still move the weights
            options["distributed"] = False
        self._home: tuple[_placement.Options, Engine]
        if _open_blocks:  # a model's own constructor may open a block inside the script's
            self._home = _open_blocks[-1]._home
        else:
            engine = _placement.engine_of_run(None if source is None else checked)
            self._home = options, engine or _placement.new_engine(options)
        if module is not None:
            cast(list(module.parameters()), self._dtype)
            _placement.homes[self._home[1].offload(module)] = self._home
            mark(module.parameters())

    def __enter__(self) -> "Init":
        with contextlib.ExitStack() as stack:
            if self._is_enabled:
                if self._dtype is not None:
                    stack.enter_context(_NewTensorsIn(self._dtype))
                stack.enter_context(register_module_parameter_registration_hook(self._note_parameter))
                stack.enter_context(self._home[1].init())
                _open_blocks.append(self)
                stack.callback(_open_blocks.pop)
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.pop().__exit__(*exception)

    def from_pretrained(self, name_or_folder: Folder, model_class: Any = None, **kwargs: Any) -> Any:
        """`Engine.from_pretrained` under this config. It replaces transformers' `HfDeepSpeedConfig`."""
        if not self._is_enabled:
            raise ConfigError("from_pretrained() needs enabled=True. Otherwise call the model class's own.")
        if self._dtype is not None and "torch_dtype" not in kwargs:
            kwargs.setdefault("dtype", self._dtype)
        loaded = self._home[1].from_pretrained(name_or_folder, model_class, **kwargs)
        _placement.homes[model := loaded[0] if isinstance(loaded, tuple) else loaded] = self._home
        mark(model.parameters())
        return loaded

    def _note_parameter(self, module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        cast([parameter], self._dtype)
        mark([parameter])
        _placement.homes[module] = self._home


class GatheredParameters:
    """Reading needs no gathering here. With `modifier_rank`, all ranks end up with that rank's edits."""

    def __init__(
        self,
        params: Iterable[torch.Tensor | None] | torch.Tensor | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._modifier_rank, size = modifier_rank, comm.get_world_size()
        listed = [params] if params is None or isinstance(params, torch.Tensor) else params
        self._gathered = [weight for weight in dict.fromkeys(listed) if weight is not None] if enabled else []
        if enabled and modifier_rank is not None and not 0 <= modifier_rank < size:
            raise ConfigError(f"modifier_rank={modifier_rank} is not one of the {size} ranks.")
        is_edit = modifier_rank is not None and size > 1
        self._weights = [weight for weight in self._gathered if is_edit and not weight.is_meta]

    def __enter__(self) -> None:
        # A partitioned tensor is written by all ranks together, so the edits go to a private copy.
        self._originals = [weight.data for weight in self._weights]
        for weight, copy in zip(self._weights, [each.clone() for each in self._originals], strict=True):
            weight.data = copy
        self._statuses = {w: vars(w)["ds_status"] for w in self._gathered if "ds_status" in vars(w)}
        for weight in self._statuses:
            vars(weight)["ds_status"] = ZeroParamStatus.AVAILABLE

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for weight, status in self._statuses.items():
            vars(weight)["ds_status"] = status
        edits = [weight.data for weight in self._weights]
        for weight, original in zip(self._weights, self._originals, strict=True):
            weight.data = original
        if error_type is not None:
            return
        for original, edited in zip(self._originals, edits, strict=True):
            if edited.shape != original.shape:
                raise UnsupportedError(
                    "A gathered parameter cannot change its shape. Replace it on all ranks."
                )
            values = contiguous_copy(edited, original.dtype)
            dist.broadcast(values, self._modifier_rank)
            original.copy_(values)


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Needs to do nothing, because any code may use any parameter."""
