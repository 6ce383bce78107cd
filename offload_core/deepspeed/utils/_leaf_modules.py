"""DeepSpeed's hint to gather a module as a whole. It is only recorded: paging needs no hint about branches."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from offload_core._errors import ConfigError

_FLAG = "_z3_leaf"
_Found = tuple[list[nn.Module], list[Any]]  # the modules, and what matched none


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(_FLAG))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _flag(model, [tuple(leaf_module_classes)], _is_of_any, raise_if_not_found)[0]


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _flag(model, [tuple(leaf_module_classes)], _is_of_any, raise_if_not_found, is_leaf=False)[0]


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Iterable[str], raise_if_not_found: bool = True
) -> _Found:
    return _flag(model, module_names, lambda name, _, wanted: name == wanted, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Iterable[str], raise_if_not_found: bool = True
) -> _Found:
    return _flag(model, module_name_suffixes, lambda name, _, end: name.endswith(end), raise_if_not_found)


def _is_of_any(_: str, module: nn.Module, kinds: tuple[type | str, ...]) -> bool:
    bases = type(module).__mro__
    return any(each in kinds for b in bases for each in (b, b.__name__, f"{b.__module__}.{b.__qualname__}"))


def _flag(
    model: nn.Module,
    patterns: Iterable[Any],
    matches: Callable[[str, nn.Module, Any], bool],
    must_match: bool,
    is_leaf: bool = True,
) -> _Found:
    found = {
        p: [module for name, module in model.named_modules() if matches(name, module, p)] for p in patterns
    }
    missing = [pattern for pattern, modules in found.items() if not modules]
    if missing and must_match:
        raise ConfigError(
            f"No module of this {type(model).__name__} matches {missing[0]!r}. Correct it, or pass "
            "raise_if_not_found=False."
        )
    modules = list(dict.fromkeys(module for each in found.values() for module in each))
    for module in modules:
        vars(module)[_FLAG] = is_leaf
    return modules, missing
