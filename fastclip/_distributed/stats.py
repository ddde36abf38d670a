"""The statistics of whole gradients, from those of each rank's shards."""

from math import inf, nan
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastclip._backends.batch import Usage, to_device, widest, working_dtype
from fastclip._backends.reference import norm_dtype
from fastclip._distributed.exchange import CONFLICT, check_disjoint, device_of, needs_world
from fastclip._distributed.layouts import sharded_dims
from fastclip._distributed.pending import summed
from fastclip._lists.local import make_batch
from fastclip._torch import local

# The columns of a rank's table, which has a row for each parameter. The first three add up over
# shards. Of the others the largest counts, so the minimum is negated. gloo's maximum drops NaN,
# which therefore has a flag. From `_SHARDED` on is a flag for each collective, set if its ranks
# hold different elements: a rank whose gradient is None learns that from the others.
_SQUARES, _ZEROS, _NONFINITE, _MINUS_MIN, _MAX, _NAN = range(6)
_HELD, _PARTIAL, _NOT_PARTIAL, _SHARDED = range(6, 10)
_SUMS = 3


class Measured(NamedTuple):
    names: list[str]
    rows: Tensor
    """As from `Batch.stats`."""
    sizes: list[int]
    dtype: torch.dtype


class _Route:
    """The collectives that a table goes through: those of each mesh, from small to large."""

    def __init__(self, models: list[Tensor], process_group: dist.ProcessGroup | None) -> None:
        found = dict.fromkeys(each.device_mesh for each in models if isinstance(each, DTensor))
        meshes = sorted(found, key=lambda mesh: mesh.size())
        if process_group is not None:
            check_disjoint(process_group, meshes)
        self.groups: list[dist.ProcessGroup | None] = []
        """None where this rank is outside the mesh."""
        first = {}
        for mesh in meshes:
            first[mesh], inside = len(self.groups), mesh.get_coordinate() is not None
            self.groups += [mesh.get_group(dim) if inside else None for dim in range(mesh.ndim)]
        if process_group is None and needs_world(meshes):
            self.groups.append(dist.group.WORLD)
        self.starts = [first[x.device_mesh] if isinstance(x, DTensor) else 0 for x in models]
        """Each row sets out with its own mesh, and is a replica in those after it."""

    def flags(self, row: int, grad: Tensor | None, is_inside: bool) -> list[bool]:
        """The columns from `_HELD` on."""
        is_partial, sharded = False, [False] * len(self.groups)
        if isinstance(grad, DTensor) and is_inside:
            is_partial = any(each.is_partial() for each in grad.placements)
            start = self.starts[row]
            sharded[start : start + grad.device_mesh.ndim] = sharded_dims(grad)
        return [grad is not None, is_partial, is_inside and not is_partial, *sharded]

    def reduced(self, table: Tensor) -> Tensor:
        starts = _on(table.device, self.starts, torch.int64).unsqueeze(1)
        for step, group in enumerate(self.groups):
            if group is None:
                continue
            largest = to_device(table, device_of(group, table.device)).clone()
            is_sharded = largest[:, _SHARDED + step, None] != 0
            sums = largest[:, :_SUMS].where(is_sharded, 0.0).contiguous()
            largest[:, :_SUMS].masked_fill_(is_sharded, 0.0)
            dist.all_reduce(sums, group=group)
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
            largest[:, :_SUMS] += sums
            table = table.where(starts > step, to_device(largest, table.device))
        return table


def _on(device: torch.device, values: list[Any], dtype: torch.dtype | None = None) -> Tensor:
    return to_device(torch.tensor(values, dtype=dtype or widest(device), device="cpu"), device)


def _local_table(shards: dict[int, Tensor], flags: Tensor) -> Tensor:
    """``shards`` are by row."""
    table = torch.nn.functional.pad(flags, (_HELD, 0))
    table[:, _MINUS_MIN : _MAX + 1].fill_(-inf)
    if shards:
        rows = to_device(make_batch(list(shards.values()), Usage(signs=True)).stats(), table.device)
        squares, low, high, zeros, nonfinite = rows.unbind(1)
        own = torch.stack([squares, zeros, nonfinite, -low, high, low.isnan().to(low.dtype)], 1)
        places = _on(table.device, list(shards), torch.int64)
        table[:, :_HELD].index_copy_(0, places, own.nan_to_num(0.0, inf, -inf))
    return table


def _of_whole_tensors(
    names: list[str], parameters: list[Tensor], process_group: dist.ProcessGroup | None
) -> Measured | None:
    """None if the ranks conflict. Plain tensors count as replicated."""
    grads = [parameter.grad for parameter in parameters]
    models = [p if grad is None else grad for p, grad in zip(parameters, grads, strict=True)]
    route, device = _Route(models, process_group), parameters[0].device
    shards: dict[int, Tensor] = {}
    partial: dict[int, DTensor] = {}
    flags = []
    for i, (grad, model) in enumerate(zip(grads, models, strict=True)):
        inside = not isinstance(model, DTensor) or model.device_mesh.get_coordinate() is not None
        flags.append(route.flags(i, grad, inside))
        if isinstance(grad, DTensor) and flags[i][_PARTIAL - _HELD]:
            partial[i] = grad
        elif grad is not None and inside:
            shards[i] = local(grad)

    # A rank with None cannot know of a pending sum, so none starts before the ranks have compared.
    table = route.reduced(_local_table(shards, _on(device, flags)))
    conflicts = (table[:, _PARTIAL] * table[:, _NOT_PARTIAL]).any()
    held, has_partial = [grad is not None for grad in grads], bool(partial)
    lacks_some = any(p.requires_grad and not has for p, has in zip(parameters, held, strict=True))
    if table.is_cpu or lacks_some or None in route.groups or process_group is not None:
        if conflicts:
            return None
        held, has_partial = (table[:, _HELD] != 0).tolist(), bool(table[:, _PARTIAL].any())
    else:  # This rank knows all that the table could tell it, and need not wait for the device.
        torch._assert_async(~conflicts, CONFLICT)
    if has_partial:
        shards.update(zip(partial, summed(list(partial.values())), strict=True))
        table = route.reduced(_local_table(shards, _on(device, flags)))

    floats = torch.stack([table[:, _SQUARES], -table[:, _MINUS_MIN], table[:, _MAX]], 1)
    floats.masked_fill_(table[:, _NAN, None] != 0, nan)
    kept = [i for i, has in enumerate(held) if has]
    rows = torch.cat([floats, table[:, _ZEROS : _NONFINITE + 1]], 1)[_on(device, kept, torch.int64)]
    sizes = [models[i].numel() * (2 if models[i].is_complex() else 1) for i in kept]
    dtype = working_dtype(norm_dtype([models[i].dtype for i in kept]))
    return Measured([names[i] for i in kept], rows, sizes, dtype)


def _of_all_stages(
    own: Measured | None, group: dist.ProcessGroup, device: torch.device
) -> Measured | None:
    plain = own and (own.names, own.rows.tolist(), own.sizes, own.dtype == torch.float64)
    stages: list[Any] = [None] * group.size()
    # NCCL sends objects from the current GPU, which need not be that of the gradients.
    with torch.accelerator.device_index(device_of(group, device).index):
        dist.all_gather_object(stages, plain, group)
    if None in stages:
        return None
    names, rows, sizes = ([x for stage in stages for x in stage[field]] for field in range(3))
    dtype = torch.float64 if any(stage[3] for stage in stages) else torch.float32
    return Measured(names, _on(device, rows).view(-1, 5), sizes, dtype)


@torch.no_grad()
def measure_across_ranks(
    names: list[str], parameters: list[Tensor], process_group: dist.ProcessGroup | None
) -> Measured:
    """A row for each parameter that has a gradient on any rank, stage after stage."""
    if process_group is not None:
        check_disjoint(process_group, [])
    nothing = Measured([], torch.zeros(0, 5, dtype=torch.float64, device="cpu"), [], torch.float32)
    own = _of_whole_tensors(names, parameters, process_group) if parameters else nothing
    if process_group is not None:
        device = parameters[0].device if parameters else device_of(process_group)
        own = _of_all_stages(own, process_group, device)
    if own is None:
        raise RuntimeError(CONFLICT)
    return own
