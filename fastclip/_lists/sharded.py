"""Norms across ranks: kernels on the local shards, then one small collective a mesh dimension."""

from collections.abc import Callable, Sequence
from math import cos, inf, nan

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from fastclip._backends.batch import Batch, Request, Usage, empty_norm
from fastclip._backends.reference import norm_dtype
from fastclip._lists import pending as _pending
from fastclip._lists import ranks as _ranks


def _mark(key: int) -> float:
    """A positive number. Different sets of keys have different sums of these."""
    return 2 + cos(key)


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


class _Row:
    """Local shards whose norms cross ranks in the same way."""

    def __init__(self) -> None:
        self.shards: list[Tensor] = []
        self.outs: list[Tensor] = []
        self.batch: Batch | None = None
        self.partial: list[int] = []
        """Positions in `ShardedBatch.partial`."""
        self.pending = 0.0
        """The sum of the marks of those gradients."""
        self.gaps = 0.0
        """The sum of the marks of the gradients that this rank lacks."""


class ShardedBatch(Batch):
    """`DTensor` and plain (so replicated) tensors, on ranks that may hold disjoint parts.

    Each mesh has a table of norms with a row for every set of dimensions that a tensor could be
    sharded along. Its shape therefore follows from the parameters, whichever gradients a rank has.
    """

    def __init__(
        self,
        items: list[Tensor],
        tensors: Sequence[Tensor | None],
        outs: list[Tensor] | None,
        make: Callable[..., Batch],
        usage: Usage,
        process_group: dist.ProcessGroup | None,
    ) -> None:
        """``tensors`` has an entry for each item, and ``outs`` one for each that is not None."""
        self.make, self.process_group = make, process_group
        # Order 0 counts tensors, however many shards each has, so it needs a row for each.
        self.row_a_tensor = usage.order == 0
        self.plain = _Row()
        self.meshes: dict[DeviceMesh, list[_Row]] = {}
        self.partial: list[DTensor] = []
        self.terms = _Row()  # The local shards of `partial`, which are written but not measured.
        self.sums: dict[int, Tensor] = {}
        self.written: list[Tensor] = []
        missing = [
            item
            for item, tensor in zip(items, tensors, strict=True)
            if tensor is None and item.requires_grad
        ]
        with torch.no_grad():
            self._sort(items, tensors, outs, len(missing) > 0)
        if process_group is not None:
            _ranks.check_disjoint(process_group, list(self.meshes))
        for tensor in self.partial if usage.writes else ():
            _pending.check_scalable(tensor)

        self.parts: list[Batch] = []
        for row in (self.plain, self.terms, *(r for rows in self.meshes.values() for r in rows)):
            if row.shards:
                destinations = None if outs is None else row.outs
                row.batch = make(row.shards, usage, destinations)
                self.parts.append(row.batch)

        # A gradient that is missing here may exist on another rank, which must round alike.
        dtypes = [batch.dtype for batch in self.parts] + [item.dtype for item in missing]
        if process_group is not None or outs is not None:
            dtypes.append(torch.float32)
        self.dtype = norm_dtype(dtypes)
        if items:
            self.device = items[0].device
        else:
            assert process_group is not None
            self.device = _ranks.device_of(process_group)

    def _sort(
        self,
        items: list[Tensor],
        tensors: Sequence[Tensor | None],
        outs: list[Tensor] | None,
        has_gaps: bool,
    ) -> None:
        mesh, placements, row, partial = None, None, self.plain, False
        member, taken = True, 0
        for position, (item, tensor) in enumerate(zip(items, tensors, strict=True)):
            laid_out = item if tensor is None else tensor
            if not isinstance(laid_out, DTensor):
                mesh, row, partial, member = None, self.plain, False, True
            elif (
                self.row_a_tensor
                or laid_out.device_mesh is not mesh
                or laid_out.placements != placements
            ):
                mesh, placements = laid_out.device_mesh, laid_out.placements
                row = self._row_for(laid_out)
                partial = any(each.is_partial() for each in placements)
                member = mesh.get_coordinate() is not None
            if has_gaps and member and item.requires_grad:
                # A rank that lacks a gradient laid out unlike its parameter marks the wrong row.
                moved = not partial and _placements(laid_out) != _placements(item)
                if tensor is None or moved:
                    row.gaps += _mark(_shard_key(position, laid_out))
            if tensor is None:
                continue
            out = tensor if outs is None else outs[taken]
            taken += 1
            if not member:
                continue
            if isinstance(tensor, DTensor) and isinstance(out, DTensor):
                if partial:
                    row.partial.append(len(self.partial))
                    row.pending += _mark(position)
                    self.partial.append(tensor)
                self.written.append(out)
                shard = tensor.to_local()
                tensor, out = shard, shard if out is tensor else out.to_local()
            into = self.terms if partial else row
            into.shards.append(tensor)
            into.outs.append(out)

    def _row_for(self, tensor: DTensor) -> _Row:
        mesh = tensor.device_mesh
        rows = self.meshes.get(mesh)
        if rows is None:
            rows = [] if self.row_a_tensor else [_Row() for _ in range(1 << mesh.ndim)]
            self.meshes[mesh] = rows
        if self.row_a_tensor:
            rows.append(_Row())
            return rows[-1]
        split = [not (each.is_replicate() or each.is_partial()) for each in tensor.placements]
        return rows[sum(1 << dim for dim, is_split in enumerate(split) if is_split)]

    def _sums(self, positions: Sequence[int]) -> list[Tensor]:
        new = [i for i in positions if i not in self.sums]
        with torch.no_grad():
            self.sums.update(zip(new, _pending.summed([self.partial[i] for i in new]), strict=True))
        return [self.sums[i] for i in positions]

    def reduce(self, request: Request) -> Tensor:
        order = request.order
        spans_world = self.process_group is None and _ranks.needs_world(list(self.meshes))
        empty = empty_norm(order)

        def constant(*values: float) -> Tensor:
            return _ranks.constant(values, self.device)

        nothing = constant(empty, empty, 0.0)

        def measure(batch: Batch | None, gaps: float = 0.0) -> Tensor:
            if batch is None:
                return constant(empty, empty, gaps) if gaps else nothing
            norms = batch.reduce(request).to(self.device, nothing.dtype)
            return torch.constant_pad_nd(norms, (0, 1), gaps)

        def with_sums(row: _Row, entry: Tensor) -> Tensor:
            if not row.partial:
                return entry
            sums = measure(self.make([self.sums[i] for i in row.partial], Usage(order)))
            return _ranks.join(torch.stack([entry, sums]), order)

        # The first entry tells a zero norm from no gradients anywhere. The others are finished
        # norms, of the plain tensors and then of each mesh, which later collectives only agree on.
        present = constant(1.0, 1.0, 0.0) if self.parts else nothing
        done = [present, measure(self.plain.batch, self.plain.gaps)]
        # The largest mesh goes last, so that it hands the others' norms to ranks outside them.
        for mesh in sorted(self.meshes, key=lambda mesh: mesh.size()):
            if mesh.get_coordinate() is None:
                done.append(constant(empty, empty, 1.0))
                continue
            rows = self.meshes[mesh]
            own = [measure(row.batch, row.gaps) for row in rows]
            # A rank with None cannot know of a pending sum, so the ranks compare before any starts.
            pending = sum([row.pending for row in rows])
            done.append(constant(pending, -pending, 0.0) if pending else torch.zeros_like(nothing))
            table = self._across(mesh, torch.stack(own + done), len(rows), order)
            alike = table[-1, 0] == -table[-1, 1]
            if not _ranks.holds(alike):
                table[0, 2] = nan
            elif pending:
                self._sums([i for row in rows for i in row.partial])
                own = [with_sums(*each) for each in zip(rows, own, strict=True)]
                table = self._across(mesh, torch.stack(own + done), len(rows), order)
            done = [*table[len(rows) : -1].unbind(), _ranks.join(table[: len(rows)], order)]
        table = torch.stack(done)
        if spans_world:
            table = _ranks.agree(_ranks.gather(table, dist.group.WORLD), order)
        present, total = table[0], _ranks.join(table[1:], order)
        if self.process_group is not None:
            parts = _ranks.gather(torch.stack([present, total]), self.process_group)
            present, total = _ranks.agree(parts[:, 0], order), _ranks.join(parts[:, 1], order)
        norms = _ranks.norms_of(total)
        return torch.where(present[0] != 1, 0.0, norms) if order < 0 else norms

    def _across(self, mesh: DeviceMesh, table: Tensor, rows: int, order: float) -> Tensor:
        """Joins the first ``rows`` along the dimensions that shard them, and agrees on the rest."""
        for dim in range(mesh.ndim):
            if mesh.size(dim) == 1:
                continue
            tables = _ranks.gather(table, mesh.get_group(dim))
            table = _ranks.agree(tables, order)
            for row in range(0 if self.row_a_tensor else rows):
                if row >> dim & 1:
                    table[row] = _ranks.join(tables[:, row], order)
        return table

    def transform(self, request: Request) -> None:
        if self.partial and request.clip_value != inf:
            sums = self._sums(range(len(self.partial)))
            for tensor, value in zip(self.partial, sums, strict=True):
                _pending.settle(tensor, value)
        self.sums = {}
        for batch in self.parts:
            batch.transform(request)
        if not is_compiling():
            torch.autograd.graph.increment_version(self.written)

    def publish(self, norm: Tensor) -> Tensor:
        if not self.meshes:
            return norm
        meshes = [mesh for mesh in self.meshes if mesh.get_coordinate() is not None]
        mesh = (meshes or list(self.meshes))[0]
        return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim, run_check=False)
