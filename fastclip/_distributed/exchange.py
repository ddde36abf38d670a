"""Which ranks must talk, and how their tables travel. `_backends.ranks` says what a table holds."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import isnan
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh

from fastclip._backends.batch import Batch, Grid, KernelBatch, Usage, to_device, widest
from fastclip._backends.choice import cpu_kernels_allowed, kernels_allowed
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.gpu import is_capturing
from fastclip._backends.ranks import COLUMNS, KERNEL_DIMS, MISSING, join_in_torch
from fastclip._backends.self_check import join_failure
from fastclip._native import C

CONFLICT = (
    "the ranks disagree on which gradients are None: a Partial gradient is missing on some ranks, "
    "or replicas lack different gradients and none has them all. Set those gradients to zeros on "
    "the ranks that lack them, or to None on every rank. If groups have limits of their own, "
    "every rank of `process_group` also needs the same number of groups."
)

Axis = dist.ProcessGroup | None
"""One dimension of a grid of ranks. None is a dimension that has only this rank."""

# torch 2.13 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def groups_of(mesh: DeviceMesh) -> list[Axis]:
    return [mesh.get_group(dim) if mesh.size(dim) > 1 else None for dim in range(mesh.ndim)]


def device_of(group: dist.ProcessGroup, near: torch.device | None = None) -> torch.device:
    """Where the group's collectives run: ``near``, if that is of the right kind.

    The kind depends on the group alone, so all ranks agree on it.
    """
    for entry in dist.get_backend_config(group).split(","):
        kind, _, backend = entry.partition(":")
        on_host = kind == "cpu" or backend in ("gloo", "mpi", "fake")
        if not on_host and torch.accelerator.is_available():
            if near is not None and near.type == kind:
                return near
            bound = getattr(group, "bound_device_id", None)
            return bound or torch.device(kind, torch.accelerator.current_device_index())
    return torch.device("cpu")


def gather(table: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's ``table``, end to end. Ranks reduce it themselves: gloo's maximum drops NaN."""
    own = to_device(table, device_of(group, table.device))
    tables = own.new_empty(group.size() * len(own), *own.shape[1:])
    _all_gather(tables, own, group=group)
    return to_device(tables, table.device)


def _filled(device: torch.device, *values: float) -> Tensor:
    if device.type == "cpu":
        return torch.tensor(values, dtype=torch.float64, device=device)
    # A copy from the host could not be captured in a CUDA graph.
    return torch.stack([torch.full((), x, dtype=widest(device), device=device) for x in values])


@lru_cache(maxsize=256)
def _kept(device: torch.device, stream: int, *values: float) -> Tensor:
    """Each stream has its own, since another could read it before it was filled."""
    return _filled(device, *values)


def constants_on(device: torch.device) -> Callable[..., Tensor]:
    """A function from numbers to a vector of them, which must not be written."""
    if not is_compiling() and kernels_allowed():
        if device.type == "cpu":
            return partial(_kept, device, 0)
        if device.type == "cuda" and not is_capturing(device):
            return partial(_kept, device, torch.cuda.current_stream(device).cuda_stream)
    return lambda *values: _filled(device, *values)


def _may_look(tensor: Tensor) -> bool:
    """False where reading it would cost a sync or break a graph."""
    return tensor.is_cpu and not is_compiling()


class Joined(NamedTuple):
    table: Tensor
    """Each row over all the ranks, and then their total."""
    norm: Tensor
    """The total's raw norm, in float32."""

    def conflicts(self) -> bool:
        """Every rank gets the same answer. Where it cannot be read, `exchange` asserts instead."""
        return _may_look(self.table) and isnan(self.table[-1, MISSING].item())


_passed: dict[tuple[type[KernelBatch], torch.device, float], bool] = {}


def _is_proven(kernels: type[KernelBatch], device: torch.device, order: float) -> bool:
    key = kernels, device, order
    if key not in _passed and not is_capturing(device):  # The check waits for the GPU.
        failure = join_failure(kernels, device, order)
        _passed[key] = failure is None
        if failure is not None:
            warnings.warn(
                f"fastclip joins the ranks' norms with torch's operations: its kernel {failure}",
                RuntimeWarning,
                stacklevel=2,
            )
    return _passed.get(key, False)


def _kernels_of(batches: Sequence[Batch], device: torch.device) -> type[KernelBatch] | None:
    """The back end that has measured the shards on ``device``."""
    for batch in batches:
        if isinstance(batch, KernelBatch) and batch.device == device:
            return type(batch)
        if (kernels := _kernels_of(batch.parts, device)) is not None:
            return kernels
    return CpuBatch if device.type == "cpu" and cpu_kernels_allowed() else None


def _join(tables: Tensor, grid: Grid, batches: Sequence[Batch], asserts: bool) -> Joined:
    if not is_compiling() and len(grid.sizes) <= KERNEL_DIMS:
        kernels = _kernels_of(batches, tables.device)
        listed = C.direct_list([tables], Usage(grid.order))
        if kernels and listed and _is_proven(kernels, tables.device, grid.order):
            return Joined(*kernels(listed).join_ranks(grid, asserts))
    table, norm = join_in_torch(tables, grid)
    if asserts:
        torch._assert_async(table[-1, MISSING] >= 0, CONFLICT)
    return Joined(table, norm)


def exchange(
    own: Sequence[Tensor],
    groups: list[Axis],
    sharded_rows: int,
    order: float,
    batches: Sequence[Batch],
    asserts: bool,
) -> Joined:
    """One collective for each of ``groups``, and then one kernel.

    Args:
        own: vectors that, end to end, make this rank's table.
        batches: those of this rank's shards, whose back end is used.
        asserts: whether a conflict that `Joined.conflicts` cannot read ends the process.
    """
    tables = torch.cat(list(own))
    sizes = tuple([1 if group is None else group.size() for group in groups])
    grid = Grid(sizes, len(tables) // COLUMNS, sharded_rows, order)
    for group in groups:
        if group is not None:
            tables = gather(tables, group)
    return _join(tables, grid, batches, asserts and not _may_look(tables))


@torch.compiler.assume_constant_result
def _ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(mesh.mesh.flatten().tolist())


def check_disjoint(group: dist.ProcessGroup, meshes: list[DeviceMesh]) -> None:
    """Raises unless ``group`` is a group that shares at most one rank with each mesh."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"`process_group` must be a ProcessGroup that this rank is in, not {group!r}"
        )
    for mesh in meshes:
        if len(set(_ranks_of(mesh)) & set(dist.get_process_group_ranks(group))) > 1:
            raise ValueError(
                "`process_group` has several ranks of a DTensor's mesh, which would count it "
                "more than once. Pass only the group across pipeline stages, or none."
            )


def needs_world(meshes: list[DeviceMesh]) -> bool:
    """Whether the meshes' own groups cannot bring every mesh's norm to this rank."""
    if all(mesh.get_coordinate() is not None for mesh in meshes):
        return False
    ranks = [set(_ranks_of(mesh)) for mesh in meshes]
    everyone = set.union(*ranks)
    if everyone in ranks:
        return False
    # Only then does every rank of the world get this far, and join the collective.
    if len(everyone) == dist.get_world_size() and not set.intersection(*ranks):
        return True
    raise ValueError(
        f"no process group links the meshes of these DTensors, on ranks {ranks}. "
        "Pass a `process_group` with one rank of each."
    )
