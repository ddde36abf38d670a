"""Which ranks must talk, the one collective that they use, and the entries that it carries.

An entry is three numbers: a norm before and after the clamp, and its gaps. Those are zero if no
gradient was missing from the norm, NaN if the ranks conflict, and otherwise name the missing set.
"""

from collections.abc import Sequence
from math import inf, nan

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fastclip._backends.batch import empty_norm, join_norms, widest

_CONFLICT = (
    "the ranks disagree on which gradients are None: a Partial gradient is missing on some ranks, "
    "or replicas lack different gradients and none has them all. Set those gradients to zeros on "
    "the ranks that lack them, or to None on every rank."
)


def device_of(group: dist.ProcessGroup | None) -> torch.device:
    """Where the group's collectives run. It depends on the group alone, so all ranks agree."""
    for entry in dist.get_backend_config(group).split(","):
        kind, _, backend = entry.partition(":")
        on_host = kind == "cpu" or backend in ("gloo", "mpi", "fake")
        if not on_host and torch.accelerator.is_available():
            return torch.device(kind)
    return torch.device("cpu")


def gather(table: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's ``table``, stacked. Ranks reduce it themselves: gloo's maximum drops NaN."""
    own = table.to(device_of(group))
    tables = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(tables.unbind()), own, group=group)
    return tables.to(table.device)


def constant(values: Sequence[float], device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.tensor(values, dtype=torch.float64, device=device)
    # A copy from the host would wait for the device.
    return torch.stack([torch.full((), x, dtype=widest(device), device=device) for x in values])


def _may_look(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def join(parts: Tensor, order: float) -> Tensor:
    """The entry of a whole, from those of its parts along dimension 0."""
    entry = parts.sum(0)
    entry[:2] = join_norms(parts[:, :2], order)
    return entry


def agree(replicas: Tensor, order: float) -> Tensor:
    """Entries from their replicas along dimension 0, past ranks that had no gradient.

    The extreme norm is right if a replica has no gaps, or if all that count have the same ones.
    """
    entries, gaps = replicas.amin(0) if order < 0 else replicas.amax(0), replicas[..., 2]
    if _may_look(gaps) and not gaps.any():
        return entries
    counts, least = replicas[..., 0] != empty_norm(order), gaps.amin(0)
    low, high = gaps.where(counts, inf).amin(0), gaps.where(counts, least).amax(0)
    entries[..., 2] = torch.where(least > 0, torch.where(low < high, nan, high), least)
    return entries


def holds(agreement: Tensor) -> bool:
    """Its value. Where reading that would cost a sync or a graph, it is asserted instead."""
    if _may_look(agreement):
        return bool(agreement)
    torch._assert_async(agreement, _CONFLICT)
    return True


def norms_of(entry: Tensor) -> Tensor:
    """The two norms of an entry that all the ranks have, so that they all raise or none does."""
    if not holds(entry[2] >= 0):
        raise RuntimeError(_CONFLICT)
    return entry[:2]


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
