"""Statistics of each parameter's gradient, or each module's."""

import math
from array import array
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from fastclip._arguments import as_bound, as_count, is_dtensor
from fastclip._backends.batch import Usage, to_device, working_dtype
from fastclip._backends.choice import batch_for
from fastclip._lists.local import make_batch
from fastclip._native import C

_USAGE = Usage(grads=True, signs=True)
_FIELDS = ("norm", "min", "max", "zeros", "nonfinite", "numel")


class GradStats:
    """What :func:`grad_stats` returns. Each field is a 1-d tensor in the order of ``names``.

    ``min`` and ``max`` are signed, and NaN if an element is. A complex element counts as two real
    ones, and a sparse gradient as its dense form.
    """

    names: list[str]

    def __init__(
        self, names: list[str], rows: Tensor, sizes: list[int], dtype: torch.dtype
    ) -> None:
        self.names, self._rows, self._sizes, self._dtype = names, rows, sizes, dtype

    @cached_property
    def norm(self) -> Tensor:
        return self._rows[:, 0].sqrt().to(self._dtype)

    @cached_property
    def min(self) -> Tensor:
        return self._rows[:, 1].to(self._dtype, copy=True)

    @cached_property
    def max(self) -> Tensor:
        return self._rows[:, 2].to(self._dtype, copy=True)

    @cached_property
    def zeros(self) -> Tensor:
        return self._rows[:, 3].long()

    @cached_property
    def nonfinite(self) -> Tensor:
        return self._rows[:, 4].long()

    @cached_property
    def numel(self) -> Tensor:
        return _indices(self._sizes, self._rows.device)

    @cached_property
    def total_norm(self) -> Tensor:
        """The 0-d norm of all the gradients."""
        return self._rows[:, 0].sum().sqrt().to(self._dtype)

    def exploding(self, limit: float) -> list[str]:
        """The names whose norm is above ``limit`` or is not finite."""
        limit = as_bound(limit, "limit")
        norms = zip(self.names, self.norm.tolist(), strict=True)
        return [name for name, norm in norms if norm > limit or not norm < inf]

    def to_dict(self) -> dict[str, float]:
        """Floats under ``name/field`` keys, for a logger, with one transfer from the device."""
        code = "d" if self._dtype == torch.float64 else "f"
        rows = self._rows.tolist()
        norms = array(code, [math.sqrt(row[0]) for row in rows])
        values = []
        for row, norm, size in zip(rows, norms, self._sizes, strict=True):
            row[0] = norm
            values += row
            values.append(float(size))
        return dict(zip(_keys(tuple(self.names)), values, strict=True))

    def __repr__(self) -> str:
        values = self.to_dict()
        table = [["name", *_FIELDS]]
        for name in self.names:
            row = [values[f"{name}/{field}"] for field in _FIELDS]
            table.append([name, *(f"{x:.4g}" for x in row[:3]), *(f"{x:.0f}" for x in row[3:])])
        table.append(["total", f"{self.total_norm.item():.4g}"] + [""] * (len(_FIELDS) - 1))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in table
        )


@lru_cache(maxsize=8)
def _keys(names: tuple[str, ...]) -> list[str]:
    return [f"{name}/{field}" for name in names for field in _FIELDS]


def _indices(values: list[int], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.int64, device="cpu"), device)


def _unzip(pairs: Any) -> tuple[list[str], list[Tensor]]:
    if type(pairs) is not list:
        lone = isinstance(pairs, Tensor) or not isinstance(pairs, Iterable)
        pairs = [pairs] if lone else pairs.items() if isinstance(pairs, Mapping) else pairs
    names, parameters = [], []
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(
                "grad_stats takes a module or (name, parameter) pairs, as from "
                f"model.named_parameters(), but got a {type(pair).__name__}"
            )
        names.append(pair[0])
        parameters.append(pair[1])
    return names, parameters


def _without_wrappers(names: list[str], model: Module | None) -> list[str]:
    """Drops what `torch.compile` and DDP add. A child that is merely called ``module`` stays."""
    joined = " ".join(names)
    if "module." in joined and model is not None:
        wrappers = (DataParallel, DistributedDataParallel)
        paths = [path for path, module in model.named_modules() if isinstance(module, wrappers)]
        for path in reversed(paths):  # Inner ones first, while their paths still hold.
            prefix = path + "." if path else ""
            wrapped = prefix + "module."
            names = [prefix + n[len(wrapped) :] if n.startswith(wrapped) else n for n in names]
    if "_orig_mod." in joined:
        names = [".".join(part for part in n.split(".") if part != "_orig_mod") for n in names]
    if model is None and "module." in joined and all(n.startswith("module.") for n in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def _merged(
    names: list[str], rows: Tensor, sizes: list[int]
) -> tuple[list[str], Tensor, list[int]]:
    """One row for each distinct name."""
    totals: dict[str, int] = {}
    for name, size in zip(names, sizes, strict=True):
        totals[name] = totals.get(name, 0) + size
    places = {name: place for place, name in enumerate(totals)}
    index = _indices([places[name] for name in names], rows.device)
    merged = rows.new_zeros(len(totals), rows.size(1)).index_add_(0, index, rows)
    for column, reduction in ((1, "amin"), (2, "amax")):
        merged[:, column].scatter_reduce_(0, index, rows[:, column], reduction, include_self=False)
    return list(totals), merged, list(totals.values())


def grad_stats(
    model_or_named_parameters: Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    *,
    depth: int | None = None,
) -> GradStats:
    """Measures every gradient in one read, without waiting for the device.

    Args:
        model_or_named_parameters: a module, or its ``named_parameters()``.
        depth: pool the parameters whose dotted names share this many parts; 1 gives a row for
            each child module. By default each parameter with a gradient has its own.

    Example:
        >>> stats = fastclip.grad_stats(model, depth=1)
        >>> stats.exploding(100.0)
        ['decoder']
    """
    model = model_or_named_parameters if isinstance(model_or_named_parameters, Module) else None
    names, parameters = _unzip(
        model_or_named_parameters if model is None else model.named_parameters()
    )
    if depth is not None:
        depth = as_count(depth, "depth")

    if (direct := C.direct_list(parameters, _USAGE)) is not None:
        batch, sizes = batch_for(direct), direct.sizes()
    else:
        grads, plain = C.collect(parameters, _USAGE)
        if not plain and any(map(is_dtensor, (*parameters, *grads))):
            raise NotImplementedError(
                "grad_stats does not take DTensor gradients. For a module's global norm, give its "
                "gradients to fastclip.get_total_norm."
            )
        if not grads:
            return GradStats(
                [], torch.zeros(0, 5, dtype=torch.float64, device="cpu"), [], torch.float32
            )
        batch = make_batch(grads, _USAGE)
        sizes = [grad.numel() * (2 if grad.is_complex() else 1) for grad in grads]
    rows = batch.stats()

    if len(sizes) < len(names):
        names = [n for n, p in zip(names, parameters, strict=True) if p.grad is not None]
    names = _without_wrappers(names, model)
    if depth is not None:
        names = [".".join(name.split(".")[:depth]) for name in names]
    if len(set(names)) < len(names):
        names, rows, sizes = _merged(names, rows, sizes)
    return GradStats(names, rows, sizes, working_dtype(batch.dtype))
