"""The names of the rows of `grad_stats`."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from fastclip._arguments import as_count

Grouping = Callable[[str], str | None] | Mapping[str, str | None]

# Where torch.compile, FSDP, activation checkpointing and Fabric keep the module that they wrap.
_WRAPPED = {
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
}


def unzip(pairs: Any) -> tuple[list[str], list[Tensor]]:
    if type(pairs) is not list:
        lone = isinstance(pairs, Tensor) or not isinstance(pairs, Iterable)
        pairs = [pairs] if lone else list(pairs.items() if isinstance(pairs, Mapping) else pairs)
    try:  # Checking pair by pair takes as long as a small network's statistics.
        by_name = dict(pairs)
        if "".join(by_name) and len(by_name) == len(pairs):
            return list(by_name), list(by_name.values())
    except (TypeError, ValueError):
        pass
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(
                "grad_stats takes a module or (name, parameter) pairs, as from "
                f"model.named_parameters(), but got a {type(pair).__name__}"
            )
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


@lru_cache(maxsize=1 << 14)
def _bare(name: str) -> str:
    return ".".join([part for part in name.split(".") if part not in _WRAPPED])


def without_wrappers(names: list[str], model: Module | None) -> list[str]:
    """DDP adds ``module``, but a child that is merely called that keeps its name."""
    joined = " ".join(names)
    if "module." not in joined and "_orig_mod." not in joined:
        return names
    names = list(map(_bare, names))
    if model is None:
        wrapped = all(name.startswith("module.") for name in names)
        return [name.removeprefix("module.") for name in names] if wrapped else names
    if "module." not in " ".join(names):
        return names
    wrappers = (DataParallel, DistributedDataParallel)
    paths = [_bare(path) for path, each in model.named_modules() if isinstance(each, wrappers)]
    for path in reversed(paths):  # Inner ones first, while their paths still hold.
        outer = path + "." if path else ""
        inner = outer + "module."
        names = [outer + name[len(inner) :] if name.startswith(inner) else name for name in names]
    return names


@lru_cache(maxsize=8)
def _prefixes(names: tuple[str, ...], depth: int) -> list[str | None]:
    return [".".join(name.split(".")[:depth]) for name in names]


def row_names(names: list[str], depth: int | None, group: Grouping | None) -> list[str | None]:
    """Each parameter's row, or None to leave it out."""
    if depth is not None:
        if group is not None:
            raise ValueError("pass `depth` or `group`, not both: each decides the rows")
        return _prefixes(tuple(names), as_count(depth, "depth"))
    rule = group.get if isinstance(group, Mapping) else group
    if not callable(rule):
        raise TypeError(
            "`group` must be a function or a mapping from a parameter's name to its row's, not a "
            f"{type(group).__name__}. Ranks are given as `process_group`."
        )
    rows = [rule(name) for name in names]
    for name, row in zip(names, rows, strict=True):
        if row is not None and not isinstance(row, str):
            raise TypeError(f"`group` must give a string or None, but gave {row!r} for {name!r}")
    return rows
