"""The engine: the public face of paging."""

import contextlib
import enum
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from accelerators import Accelerator, AcceleratorError, CpuAccelerator, resolve_accelerator
from aio_kernels import ALIGNMENT
from offload_core._checkpoint.save import Save
from offload_core._construction import paging_at_birth
from offload_core._errors import ConfigError
from offload_core._folders import Folder, checkpoint_folder, swap_folders
from offload_core._integrations import pipelines
from offload_core._integrations._owners import note_owner
from offload_core._integrations.kv_cache import page_kv_caches
from offload_core._integrations.streaming import streaming
from offload_core._integrations.trainers import watch_trainers
from offload_core._loading import has_native_kernels, require_transformers
from offload_core._optim.hooks import watch_optimizers
from offload_core._paging.block import Kind
from offload_core._paging.settings import Settings
from offload_core._paging.stats import Stats
from offload_core._ranks.data_parallel import join
from offload_core._ranks.launcher import local_ranks
from offload_core._ranks.process_group import start_if_launched
from offload_core._settings import MIN_BUDGET_BYTES, MIN_PAGED_BYTES, check_io, parse_budget
from offload_core._sizes import parse_size
from offload_core._tensor.convert import with_plain_buffers

M = TypeVar("M")  # a module, or a pipeline of diffusers
Size = int | float | str

_KINDS = {kind.value: kind for kind in Kind} | {
    # DeepSpeed's names.
    "lp_params": Kind.PARAMETERS,
    "lp_grads": Kind.GRADIENTS,
    "contiguous_grad_buffer": Kind.GRADIENTS,
    "optim_states": Kind.OPTIMIZER,
    "hp_params": Kind.OPTIMIZER,
}


class Engine:
    """Keeps parameters, gradients and optimizer state on disk, behind caches of a fixed size.

    Args:
        nvme_path: The folder for the swap file, or several folders on different drives.
            The default is `offload-core` in the user's cache folder.
        host_memory: The size of the host cache. By default it takes up to three quarters of the available
            memory, shared between the ranks of a machine, and shrinks if the program needs that.
        device_memory: The size of the device cache. By default it takes what a step leaves free.
        min_paged_bytes: Smaller parameters stay plain tensors.
        accelerator: A backend's name, or an instance. The default is `accelerators.get_accelerator()`.
        partition_weights: With several ranks, whether each keeps only its share of the weights, as it does of
            gradients and optimizer state.
        activation_memory: What autograd saves beyond this size is paged. By default, only what would not fit is.
        distributed: Whether to train together with the other ranks. Under torchrun, the engine selects
            the rank's device and starts the process group, unless the program has started it.
        checksums: Whether to check all that comes back from the swap space, and raise if it is damaged.
        io: Arguments for the backend's `aio_handle`, as `offload tune` prints them.
    """

    def __init__(
        self,
        nvme_path: Folder | Sequence[Folder] | None = None,
        host_memory: Size | None = None,
        device_memory: Size | None = None,
        min_paged_bytes: Size = MIN_PAGED_BYTES,
        accelerator: str | Accelerator | None = None,
        partition_weights: bool = True,
        *,
        activation_memory: Size | None = None,
        distributed: bool = True,
        checksums: bool = True,
        io: Mapping[str, int] | None = None,
    ) -> None:
        try:
            self._accelerator = resolve_accelerator(accelerator)
        except AcceleratorError as error:
            raise ConfigError(str(error)) from error
        if distributed:  # first, since the default budget is that of the rank's own device
            start_if_launched(self._accelerator)
        host_bytes, spare_host_bytes = host_budget(host_memory, "host_memory", local_ranks())
        settings = Settings(
            host_bytes=host_bytes,
            spare_host_bytes=spare_host_bytes,
            host_sharers=local_ranks(),
            device_bytes=cache_budget(device_memory, "device_memory", self._accelerator),
            borrows_device_memory=device_memory is None,
            activation_bytes=None
            if activation_memory is None
            else parse_size(activation_memory, "activation_memory"),
            min_paged_bytes=parse_size(min_paged_bytes, "min_paged_bytes"),
            checksums=checksums,
            io={} if io is None else check_io(io, "io"),
        )
        folders = swap_folders(nvme_path)
        try:
            self._group = join(
                self._accelerator,
                folders,
                settings,
                alone=not distributed,
                shards_weights=bool(partition_weights),
            )
        except OSError as error:  # such as an I/O engine that the kernel refuses
            raise ConfigError(f"Cannot start an engine. {error.strerror or error}.") from error
        self._pager = self._group.pager
        self._stop_watching = watch_optimizers(self._pager, self._group.check_step)
        self._remove_hooks = watch_trainers(self._pager, has_ranks=self._group.size > 1)

    @property
    def device(self) -> torch.device:
        """Where offloaded models compute, and so where their inputs belong."""
        return self._pager.device

    def offload(self, module: M) -> M:
        """Page a module or a diffusers pipeline in place, and return it. Call it again after adding parameters."""
        if not (isinstance(module, nn.Module) or pipelines.is_pipeline(module)):
            raise ConfigError(
                f"offload() takes a torch.nn.Module or a pipeline, not {type(module).__name__}."
            )
        self._pager.check_usable()
        for model in [module] if isinstance(module, nn.Module) else pipelines.models_to_page(module):
            for part in filter(has_native_kernels, model.modules()):
                with_plain_buffers.update(part.modules())
            self._group.offload(model)
            page_kv_caches(self._pager, model)
            pipelines.watch_autoencoders(self._pager, model)
            note_owner(self, model)
        return module

    def from_pretrained(self, name_or_folder: Folder, model_class: Any = None, **kwargs: Any) -> Any:
        """Load a model of transformers or diffusers, or a pipeline, without ever holding it in memory.

        `kwargs` go to the `from_pretrained` of `model_class`. Causal language models, vision-language models
        and whatever diffusers has saved need no class.
        """
        require_transformers()
        from offload_core._loading.pretrained import load_pretrained

        self._pager.check_usable()
        with paging_at_birth(self._pager), streaming(self._pager, refuses_quantized=True):
            model = load_pretrained(os.fspath(name_or_folder), model_class, self.device, kwargs)
        self.offload(model[0] if isinstance(model, tuple) else model)
        return model

    @contextlib.contextmanager
    def init(self) -> Iterator[None]:
        """Page the parameters of the modules that this thread builds inside the block, as each is made.

        What transformers or diffusers load inside the block is streamed from its files.
        """
        self._pager.check_usable()
        with paging_at_birth(self._pager, self._group.on_birth) as roots, streaming(self._pager):
            yield
        for module in roots():
            if not any(parameter.is_meta for parameter in module.parameters()):
                self.offload(module)

    def release(self) -> None:
        """Finish or cancel all I/O, write back what has changed, and give the caches' memory back."""
        if self._pager.is_usable:
            self._pager.offload(set(Kind), from_host=True)

    def offload_states(
        self,
        include: Iterable[str | enum.Enum] | str | None = None,
        device: str | torch.device = "nvme",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move state off the device ("cpu") or out of memory altogether ("nvme"). It stays usable.

        `include` names kinds of state: "parameters", "gradients", "optimizer", "other"; the default is all.
        `pin_memory` and `non_blocking` change nothing: the host cache is always pinned, a move to the
        host never waits, and memory can go back to the system only after its writes have finished.
        """
        target = _name_of(getattr(device, "type", device))
        if target not in ("cpu", "nvme"):
            raise ConfigError(f"device={device!r} is not a place for state. Use 'cpu' or 'nvme'.")
        self._pager.offload(_kinds(include), from_host=target == "nvme")

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back into each cache what was there before `offload_states`, ahead of its use."""
        self._pager.reload(wait=not non_blocking)

    def save_checkpoint(
        self,
        path: Folder,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        extra: Any = None,
        *,
        exclude_frozen: bool = False,
    ) -> None:
        """Save weights, optimizer state, random generators and `extra` to a folder, between two steps.

        A checkpoint that is already there stays whole until the new one is, whatever happens.
        `extra` is plain data and tensors, such as a step count and a scheduler's state dict.
        With `exclude_frozen`, parameters that need no gradient are left out, and loading needs `strict=False`.
        """
        self._pager.check_usable()
        folder = checkpoint_folder(path)
        self._group.save(lambda: Save(self._pager, folder, model, optimizer, extra, exclude_frozen))

    def load_checkpoint(
        self,
        path: Folder,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        strict: bool = True,
    ) -> Any:
        """Restore in place what `save_checkpoint` saved, drop the model's gradients, and return `extra`.

        A damaged or unsuitable checkpoint raises `CheckpointError` before anything changes.
        Without `strict`, the model keeps what the checkpoint lacks, and what only that has is passed over.
        """
        self._pager.check_usable()
        return self._group.load(checkpoint_folder(path), model, optimizer, strict)

    def stats(self) -> Stats:
        """A snapshot of the engine's traffic and memory."""
        return self._group.stats()

    def timeline(self, path: Folder) -> contextlib.AbstractContextManager[None]:
        """Record the block's reads, writes, stalls and compute in a file that Perfetto opens."""
        return self._pager.timeline.recording(Path(os.path.expanduser(path)))

    def close(self) -> None:
        """Return memory, threads, descriptors and disk space. Paged tensors cannot be used afterwards."""
        self._close(None)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    def _close(self, error: BaseException | None) -> None:
        try:
            self._group.close(error)
        finally:
            self._pager.close()
            self._stop_watching()
            self._remove_hooks()


def host_budget(size: Size | None, setting: str, ranks: int) -> tuple[int, int]:
    """What the host cache can count on, and what it may borrow beyond that."""
    nbytes = cache_budget(size, setting, CpuAccelerator(), ranks)
    return nbytes, 2 * nbytes if size is None else 0


def cache_budget(size: Size | None, setting: str, place: Accelerator, sharers: int = 1) -> int:
    if size is None:
        size = max(place.memory_info().free_bytes // (4 * sharers), MIN_BUDGET_BYTES)
    nbytes = parse_budget(size, setting)
    return nbytes - nbytes % ALIGNMENT


def _name_of(choice: object) -> str:
    return str(choice.name if isinstance(choice, enum.Enum) else choice).lower()


def _kinds(include: Iterable[str | enum.Enum] | str | None) -> set[Kind]:
    if include is None:
        return set(Kind)
    names = [_name_of(choice) for choice in ([include] if isinstance(include, str | enum.Enum) else include)]
    if unknown := [name for name in names if name not in _KINDS]:
        raise ConfigError(
            f"include names {unknown[0]!r}, which is no kind of state. Use {', '.join(_KINDS)}."
        )
    return {_KINDS[name] for name in names}
