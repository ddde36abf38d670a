"""Sorts `DTensor` and plain gradients by how they are spread over the ranks."""

from collections.abc import Sequence
from math import cos

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fastclip import _torch
from fastclip._backends.batch import Batch


def fingerprint(key: int) -> float:
    """A positive whole number, so that sums are exact. Different sets have different sums."""
    return float(int((2 + cos(key)) * 2**32))


def sharded_dims(tensor: DTensor) -> list[bool]:
    """For each dimension of its mesh, whether the ranks along it hold different elements."""
    return [not (each.is_replicate() or each.is_partial()) for each in tensor.placements]


def _shard_key(position: int, tensor: Tensor) -> int:
    """A number for this rank's shard of item ``position``, which its replicas share."""
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for dim, each in enumerate(tensor.placements):
            index = 0 if each.is_replicate() else mesh.get_local_rank(dim)
            position = position * mesh.size(dim) + index
    return position


def _placements(tensor: Tensor) -> tuple[Placement, ...]:
    return tensor.placements if isinstance(tensor, DTensor) else ()


class Layout:
    """The gradients behind one row of a rank's table, which `_backends.ranks` describes."""

    def __init__(self) -> None:
        self.shards: list[Tensor] = []
        self.outs: list[Tensor] = []
        self.batch: Batch | None = None
        self.missing = 0.0
        self.partial: dict[int, DTensor] = {}
        """By position in the list. They join the row once their sums are done."""


def _runs(tensors: list[Tensor]) -> list[slice]:
    """Cuts the list wherever the mesh or the placements change."""
    cuts: list[int] = []
    mesh: object = ()
    placements = None
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, DTensor):
            if mesh is not None:
                mesh = None
                cuts.append(i)
        elif tensor.device_mesh is not mesh or tensor.placements != placements:
            mesh, placements = tensor.device_mesh, tensor.placements
            cuts.append(i)
    return [slice(*pair) for pair in zip(cuts, [*cuts[1:], len(tensors)], strict=False)]


class Layouts:
    """The rows of a list. They follow from its parameters, whichever gradients a rank has."""

    def __init__(
        self,
        items: list[Tensor],
        tensors: Sequence[Tensor | None],
        outs: list[Tensor] | None,
        one_row_each: bool,
    ) -> None:
        """Call it without autograd.

        Args:
            tensors: each item's gradient, or the item itself.
            outs: a destination for each of ``tensors`` that is not None.
            one_row_each: give each DTensor a row of its own, for a norm that counts tensors.
        """
        self.one_row_each = one_row_each
        self.plain = Layout()
        self.meshes: dict[DeviceMesh, list[Layout]] = {}
        self.terms = Layout()
        """The local shards of Partial gradients, which are written but not measured."""
        self.written: list[Tensor] = []
        """The DTensors whose local shards are destinations."""
        self.missing: list[Tensor] = []
        """The trainable parameters that have no gradient on this rank."""

        present = [tensor for tensor in tensors if tensor is not None]
        has_gaps = len(present) < len(items)
        models = present  # What shows each item's layout.
        if has_gaps:
            pairs = list(zip(items, tensors, strict=True))
            self.missing = [item for item, tensor in pairs if tensor is None and item.requires_grad]
            models = [item if tensor is None else tensor for item, tensor in pairs]

        taken = 0
        for run in [slice(i, i + 1) for i in range(len(items))] if one_row_each else _runs(models):
            model, positions = models[run.start], range(run.start, run.stop)
            row = self._row_for(model)
            count = len(positions)
            if has_gaps:
                count = len([i for i in positions if tensors[i] is not None])
            own, taken = slice(taken, taken + count), taken + count
            if row is None:
                continue
            is_partial = any(each.is_partial() for each in _placements(model))
            for i in positions if self.missing else ():
                # A rank that lacks a gradient laid out unlike its parameter marks the wrong row,
                # so a rank that has it, and lacks any other, cannot pass for complete.
                moved = not is_partial and _placements(model) != _placements(items[i])
                if items[i].requires_grad and (tensors[i] is None or moved):
                    row.missing += fingerprint(_shard_key(i, model))
            if is_partial:
                row.partial.update(
                    {i: x for i in positions if isinstance(x := tensors[i], DTensor)}
                )
                row = self.terms
            self._add(row, present[own], None if outs is None else outs[own])

    def _add(self, row: Layout, tensors: list[Tensor], outs: list[Tensor] | None) -> None:
        if row is self.plain:
            row.shards += tensors
            row.outs += outs or []
            return
        self.written += tensors if outs is None else outs
        shards = _torch.all_local(tensors)
        row.shards += shards
        if outs is not None:  # A tensor that is its own destination must still be that.
            pairs = zip(tensors, shards, outs, _torch.all_local(outs), strict=True)
            row.outs += [shard if out is tensor else local for tensor, shard, out, local in pairs]

    def sharded_rows(self, mesh: DeviceMesh) -> int:
        """As in `Grid`. The mesh's replicated tensors have the row after these."""
        return 0 if self.one_row_each else (1 << mesh.ndim) - 1

    def _row_for(self, tensor: Tensor) -> Layout | None:
        """None on a rank outside the tensor's mesh."""
        if not isinstance(tensor, DTensor):
            return self.plain
        mesh = tensor.device_mesh
        rows = self.meshes.get(mesh)
        if rows is None:
            rows = [] if self.one_row_each else [Layout() for _ in range(1 << mesh.ndim)]
            self.meshes[mesh] = rows
        if self.one_row_each:
            rows.append(Layout())
        bits = sum([1 << dim for dim, is_split in enumerate(sharded_dims(tensor)) if is_split])
        row = rows[-1] if self.one_row_each or not bits else rows[bits - 1]
        return None if mesh.get_coordinate() is None else row

    def rows(self) -> list[Layout]:
        return [self.plain, self.terms, *(row for rows in self.meshes.values() for row in rows)]
