"""Statistics of each parameter's gradient, or each module's."""

import math
from array import array
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from math import inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module

from fastclip import _torch
from fastclip._arguments import as_bound, is_dtensor
from fastclip._backends.batch import Usage, to_device, working_dtype
from fastclip._backends.choice import batch_for
from fastclip._clip.stats_names import Grouping, row_names, unzip, without_wrappers
from fastclip._lists import first_of_each, warn_if_gradients
from fastclip._lists.local import make_batch
from fastclip._native import C

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_USAGE = Usage(grads=True, signs=True, once=True)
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

    def to_dict(
        self, prefix: str = "", fields: str | Iterable[str] | None = None
    ) -> dict[str, float]:
        """Floats under ``prefix + "name/field"``, for a logger, with one transfer from the device.

        Args:
            fields: which of norm, min, max, zeros, nonfinite and numel. By default all.
        """
        code = "d" if self._dtype == torch.float64 else "f"
        rows = self._rows.tolist()
        norms = array(code, [math.sqrt(row[0]) for row in rows])
        values = []
        for row, norm, size in zip(rows, norms, self._sizes, strict=True):
            row[0] = norm
            values += row
            values.append(float(size))
        chosen = _FIELDS if fields is None else _checked(fields)
        if fields is not None:
            columns = [_FIELDS.index(field) for field in chosen]
            values = [values[at + i] for at in range(0, len(values), len(_FIELDS)) for i in columns]
        return dict(zip(_keys(prefix, tuple(self.names), chosen), values, strict=True))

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


def _checked(fields: str | Iterable[str]) -> tuple[str, ...]:
    chosen = (fields,) if isinstance(fields, str) else tuple(fields)
    for field in chosen:
        if field not in _FIELDS:
            raise ValueError(f"`fields` must be among {', '.join(_FIELDS)}, but has {field!r}")
    return chosen


@lru_cache(maxsize=8)
def _keys(prefix: str, names: tuple[str, ...], fields: tuple[str, ...]) -> list[str]:
    return [f"{prefix}{name}/{field}" for name in names for field in fields]


def _indices(values: list[int], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.int64, device="cpu"), device)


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


def _unscaled(rows: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # GradScaler's own reciprocal: taken in float64, kept in float32.
    inverse = to_device(scale, rows.device).reshape(1).to(rows.dtype).reciprocal().float()
    rows[:, 0].mul_(inverse).mul_(inverse)
    rows[:, 1:3] = (rows[:, 1:3] * inverse).to(dtype)
    return rows


def _measure(
    names: list[str], parameters: list[Tensor], process_group: "ProcessGroup | None"
) -> tuple[list[str], Tensor, list[int], torch.dtype]:
    """The arguments of `GradStats`, with a row for each parameter that has a gradient."""
    direct = C.direct_list(parameters, _USAGE) if process_group is None else None
    if direct is not None:
        batch, sizes = batch_for(direct), direct.sizes()
    else:
        first_name = dict(zip(map(id, parameters[::-1]), names[::-1], strict=True))
        parameters = first_of_each(parameters)[0]
        names = [first_name[id(parameter)] for parameter in parameters]
        grads, plain = C.collect(parameters, _USAGE)
        if not grads:
            warn_if_gradients(parameters, stacklevel=3)
        if process_group is not None or (not plain and any(map(is_dtensor, parameters + grads))):
            from fastclip._distributed.stats import measure_across_ranks

            return measure_across_ranks(names, parameters, process_group)
        if not grads:
            return [], torch.zeros(0, 5, dtype=torch.float64, device="cpu"), [], torch.float32
        batch = make_batch(grads, _USAGE)
        sizes = [grad.numel() * (2 if grad.is_complex() else 1) for grad in grads]
    if len(sizes) < len(names):
        names = [n for n, p in zip(names, parameters, strict=True) if p.grad is not None]
    return names, batch.stats(), sizes, working_dtype(batch.dtype)


def grad_stats(
    model_or_named_parameters: Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    *,
    depth: int | None = None,
    group: Grouping | None = None,
    scaler: GradScaler | None = None,
    process_group: "ProcessGroup | None" = None,
) -> GradStats:
    """Measures every gradient in one read, without waiting for the device.

    ``DTensor`` gradients give the figures of the whole tensors, and all their ranks must call.

    Args:
        model_or_named_parameters: a module, or its ``named_parameters()``.
        depth: pool the parameters whose dotted names share this many parts; 1 gives a row for
            each child module. By default each parameter with a gradient has its own.
        group: instead of ``depth``, a function or a mapping from a parameter's name to its row's
            name, or to None to leave it out.
        scaler: the ``torch.amp.GradScaler`` of the loss, for the figures of the unscaled gradients.
            Call this before anything has unscaled them.
        process_group: ranks that hold disjoint parts of the gradient, all of which must call.
            Each gets the rows of all, which waits for the device. Rows of one name are pooled.

    Example:
        >>> stats = fastclip.grad_stats(model, depth=1)
        >>> stats.exploding(100.0)
        ['decoder']
    """
    model = model_or_named_parameters if isinstance(model_or_named_parameters, Module) else None
    names, parameters = unzip(
        model_or_named_parameters if model is None else model.named_parameters()
    )
    names = without_wrappers(names, model)
    if depth is not None or group is not None:
        wanted = row_names(names, depth, group)
        names = [name for name in wanted if name is not None]
        parameters = [p for p, name in zip(parameters, wanted, strict=True) if name is not None]
    scale = None if scaler is None else _torch.scale_of_all(scaler)
    if process_group is None and _torch.has_fsdp1_shards(parameters):
        raise ValueError(
            "FSDP has sharded these parameters, so these would be one rank's statistics. Pass "
            "process_group=model.process_group."
        )

    names, rows, sizes, dtype = _measure(names, parameters, process_group)
    if len(set(names)) < len(names):
        names, rows, sizes = _merged(names, rows, sizes)
    return GradStats(names, rows if scale is None else _unscaled(rows, scale, dtype), sizes, dtype)
