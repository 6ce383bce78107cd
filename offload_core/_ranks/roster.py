"""Which parameters the ranks train together, and how a module's come to be among them."""

import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from offload_core import _torch_private
from offload_core._errors import ConfigError
from offload_core._ranks.member import Member
from offload_core._ranks.partition import Site, partition_of
from offload_core._ranks.spreading import Spreader
from offload_core._sizes import MIB
from offload_core._tensor.convert import offload_module
from offload_core._tensor.paged import PagedTensor, is_ordinary
from offload_core._tensor.passes import ModuleHook, untraced

logger = logging.getLogger(__name__)

_rosters: "weakref.WeakSet[Roster]" = weakref.WeakSet()


def is_member_anywhere(weight: torch.Tensor) -> bool:
    return any(roster.find(weight) is not None for roster in _rosters)


class Roster:
    def __init__(self, site: Site, *, partitions_weights: bool) -> None:
        self.by_number: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self.on_gradient: Callable[[Member], None] = lambda member: None
        self._site, self._partitions_weights = site, partitions_weights
        self._spreader = Spreader(site)
        self._members = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._newborn: list[tuple[int, weakref.ref[torch.Tensor]]] = []
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._hooks = [
            module_hooks.register_module_parameter_registration_hook(lambda *_: self._checked.clear()),
            module_hooks.register_module_module_registration_hook(self._on_new_submodule),
        ]
        _rosters.add(self)

    def close(self) -> None:
        _rosters.discard(self)
        self._members.clear()
        self._partitions_weights = False
        for hook in self._hooks:
            hook.remove()

    def find(self, weight: torch.Tensor) -> Member | None:
        member: Member | None = self._members.get(weight)
        return member

    def offload(self, module: nn.Module) -> None:
        self._check_alike(module)
        offload_module(self._site.pager, module, self._spreader.page if self._partitions_weights else None)
        self._enrol(module)

    def on_birth(self, module: nn.Module, newborn: object) -> None:
        """Inside `engine.init()`: a weight is partitioned once its constructor has moved on."""
        waiting, self._newborn = self._newborn, []
        for owner, reference in waiting:
            if isinstance(weight := reference(), PagedTensor):
                if owner == id(module) or self._site.pager.is_lent(weight._handle.block):
                    self._newborn.append((owner, reference))
                else:
                    with torch.inference_mode(False), torch.no_grad():
                        self._spreader.partition(weight, "a weight")
        if (
            self._partitions_weights
            and isinstance(newborn, PagedTensor)
            and isinstance(newborn, nn.Parameter)
        ):
            self._newborn.append((id(module), weakref.ref(newborn)))

    def partition_if_wanted(self, member: Member) -> None:
        if self._partitions_weights and isinstance(weight := member.weight, PagedTensor):
            self._spreader.partition(weight, member.title)

    def copy_from_rank_0(self, members: Sequence[Member]) -> None:
        self._spreader.copy_from_rank_0([(member.title, member.weight) for member in members])

    def enrol_additions(self, module: nn.Module) -> None:
        """Parameters that were added since, such as LoRA's, must start alike and be averaged too."""
        if module not in self._checked and self in _rosters:
            if any(
                weight.requires_grad and _has_values(weight) and not is_member_anywhere(weight)
                for weight in module.parameters()
            ):
                self._check_alike(module)
                self._enrol(module)
            self._checked.add(module)

    def _on_new_submodule(self, parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        self._checked.clear()

    def _check_alike(self, module: nn.Module) -> None:
        own = [
            f"{name!r} as {tensor.dtype} of shape {tuple(tensor.shape)}"
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
            if _has_values(tensor)
        ]
        first, *others = self._site.lockstep.meet("offload", f"offload a {type(module).__name__}", own)
        for rank, other in enumerate(others, start=1):
            for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing"):
                if ours != theirs:
                    raise ConfigError(
                        f"The ranks have different models: where rank 0 has {ours}, rank {rank} has {theirs}. "
                        "Build the same on all, or give each an engine of its own with Engine(distributed=False)."
                    )

    def _enrol(self, module: nn.Module) -> None:
        self._newborn = []
        whole = [(name, buffer) for name, buffer in module.named_buffers() if _has_values(buffer)]
        with torch.inference_mode(False), torch.no_grad():
            for name, weight in module.named_parameters():
                if not _has_values(weight):
                    continue
                member = self.find(weight)
                if member is None and is_member_anywhere(weight):
                    raise ConfigError(
                        f"Parameter {name!r} is already shared by another engine. Use that one."
                    )
                if member is None:
                    member = self._new_member(weight, repr(name))
                    whole.append((name, weight))
                if isinstance(weight, PagedTensor):
                    weight._sharing = member
                self.partition_if_wanted(member)
                if (partition := partition_of(weight)) is not None:
                    partition.title = member.title
                elif isinstance(weight, PagedTensor) and not member.is_split and weight.nbytes > MIB:
                    _warn_of_shared_storage()
            self._spreader.copy_from_rank_0([(repr(n), t) for n, t in whole if partition_of(t) is None])
        # Wrappers such as PEFT's call a model's `forward` directly, past its own hooks.
        for hooked in (module, *module.children()):
            if hooked not in self._watched:
                self._watched.add(hooked)
                hooked.register_forward_pre_hook(_AdditionsHook(self, module), prepend=True)

    def _new_member(self, weight: torch.Tensor, title: str) -> Member:
        member = Member(self._site, self._spreader, next(self._numbers), weight, title)
        self._members[weight] = self.by_number[member.number] = member
        if weight.is_floating_point() or weight.is_complex():
            required, weight.requires_grad = weight.requires_grad, True  # it may be unfrozen later
            _torch_private.prepend_post_accumulate_hook(weight, untraced(self._on_gradient))
            weight.register_hook(unserializable_hook(functools.partial(_on_addend, weakref.ref(member))))
            weight.requires_grad = required
        return member

    def _on_gradient(self, weight: torch.Tensor) -> None:
        if (member := self.find(weight)) is not None:
            member.is_accumulating = False
            self.on_gradient(member)


class _AdditionsHook(ModuleHook):
    def __init__(self, roster: Roster, root: nn.Module) -> None:
        self._roster, self._root = weakref.ref(roster), weakref.ref(root)

    @untraced
    def __call__(self, module: nn.Module, *_: Any) -> None:
        roster, root = self._roster(), self._root()
        if roster is None or not torch.is_grad_enabled() or _torch_private.is_transform_active():
            return
        # A deep copy of the model has these hooks too, and is left alone until it is offloaded itself.
        if root is not None and module in roster._watched and not _torch_private.in_backward():
            roster.enrol_additions(root)


@untraced
def _on_addend(reference: "weakref.ref[Member]", _: torch.Tensor) -> None:
    if (member := reference()) is not None:
        member.is_accumulating = True


def _has_values(tensor: torch.Tensor) -> bool:
    return (isinstance(tensor, PagedTensor) or is_ordinary(tensor)) and tensor.numel() > 0


@functools.cache
def _warn_of_shared_storage() -> None:
    logger.warning(
        "Some parameters are views of one larger tensor. Every rank keeps those whole, with their gradients and "
        "optimizer state. Give each its own memory to have it partitioned."
    )
