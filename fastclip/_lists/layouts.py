"""Sorts `DTensor` and plain gradients by how they are spread over the ranks."""

from collections.abc import Sequence
from math import cos
from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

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


def _placements(tensor: Tensor) -> object:
    return tensor.placements if isinstance(tensor, DTensor) else None


class Row:
    """The gradients behind one row of a rank's table, which `_backends.ranks` describes."""

    def __init__(self) -> None:
        self.shards: list[Tensor] = []
        self.outs: list[Tensor] = []
        self.batch: Batch | None = None
        self.missing = 0.0
        self.partial: dict[int, DTensor] = {}
        """By position in the list. They join the row once their sums are done."""


class _Place(NamedTuple):
    row: Row | None
    """None on a rank outside the tensor's mesh."""
    is_partial: bool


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
        self.plain = Row()
        self.meshes: dict[DeviceMesh, list[Row]] = {}
        self.terms = Row()
        """The local shards of Partial gradients, which are written but not measured."""
        self.written: list[Tensor] = []
        """The DTensors whose local shards are destinations."""
        self.missing = [
            item
            for item, tensor in zip(items, tensors, strict=True)
            if tensor is None and item.requires_grad
        ]

        mesh, placements, taken = None, None, 0
        place = plain = _Place(self.plain, False)
        for position, (item, tensor) in enumerate(zip(items, tensors, strict=True)):
            model = item if tensor is None else tensor
            if not isinstance(model, DTensor):
                mesh, place = None, plain
            elif one_row_each or model.device_mesh is not mesh or model.placements != placements:
                mesh, placements, place = model.device_mesh, model.placements, self._place(model)
            row, is_partial = place
            if self.missing and row is not None and item.requires_grad:
                # A rank that lacks a gradient laid out unlike its parameter marks the wrong row,
                # so a rank that has it, and lacks any other, cannot pass for complete.
                moved = not is_partial and _placements(model) != _placements(item)
                if tensor is None or moved:
                    row.missing += fingerprint(_shard_key(position, model))
            if tensor is None:
                continue
            out = tensor if outs is None else outs[taken]
            taken += 1
            if row is None:
                continue
            if isinstance(tensor, DTensor) and isinstance(out, DTensor):
                if is_partial:
                    row.partial[position], row = tensor, self.terms
                self.written.append(out)
                shard = tensor.to_local()
                tensor, out = shard, shard if out is tensor else out.to_local()
            row.shards.append(tensor)
            row.outs.append(out)

    def sharded_rows(self, mesh: DeviceMesh) -> int:
        """As in `Grid`. The mesh's replicated tensors have the row after these."""
        return 0 if self.one_row_each else (1 << mesh.ndim) - 1

    def _place(self, tensor: DTensor) -> _Place:
        mesh = tensor.device_mesh
        rows = self.meshes.get(mesh)
        if rows is None:
            rows = [] if self.one_row_each else [Row() for _ in range(1 << mesh.ndim)]
            self.meshes[mesh] = rows
        if self.one_row_each:
            rows.append(Row())
        bits = sum([1 << dim for dim, is_split in enumerate(sharded_dims(tensor)) if is_split])
        row = rows[-1] if self.one_row_each or not bits else rows[bits - 1]
        is_partial = any(each.is_partial() for each in tensor.placements)
        return _Place(None if mesh.get_coordinate() is None else row, is_partial)

    def rows(self) -> list[Row]:
        return [self.plain, self.terms, *(row for rows in self.meshes.values() for row in rows)]
