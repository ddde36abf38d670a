"""Norms across ranks: kernels on the local shards, then one small collective a mesh dimension."""

from collections.abc import Callable, Sequence
from math import inf

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.tensor import DTensor, Replicate

from fastclip import _torch
from fastclip._backends.batch import (
    Batch,
    Request,
    Scalar,
    Usage,
    empty_norm,
    is_limit,
    join_norms,
    to_device,
    widest,
)
from fastclip._backends.ranks import MISSING
from fastclip._backends.reference import norm_dtype
from fastclip._distributed.exchange import (
    CONFLICT,
    Axis,
    Joined,
    check_disjoint,
    constants_on,
    device_of,
    exchange,
    groups_of,
    needs_world,
)
from fastclip._distributed.layouts import Layout, Layouts, fingerprint
from fastclip._distributed.pending import check_scalable, settle, summed

Measure = Callable[[Layout], Tensor | None]
"""The two norms of this rank's part of a row, or None if it has nothing."""


class ShardedBatch(Batch):
    """`DTensor` and plain (so replicated) tensors, on ranks that may hold disjoint parts."""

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
        with torch.no_grad():
            self.layouts = layouts = Layouts(items, tensors, outs, one_row_each=usage.order == 0)
        rows = layouts.rows()
        self.partial = {i: tensor for row in rows for i, tensor in row.partial.items()}
        self.sums: dict[int, Tensor] = {}
        """The local shards of those of `partial` whose sums are done."""
        if process_group is not None:
            check_disjoint(process_group, list(layouts.meshes))
        for tensor in self.partial.values() if usage.writes else ():
            check_scalable(tensor)

        self.parts: list[Batch] = []
        for row in rows:
            if row.shards:
                row.batch = make(row.shards, usage, None if outs is None else row.outs)
                self.parts.append(row.batch)

        # A gradient that is missing here may exist on another rank, which must round alike.
        dtypes = [batch.dtype for batch in self.parts] + [item.dtype for item in layouts.missing]
        if process_group is not None or outs is not None:
            dtypes.append(torch.float32)
        self.dtype = norm_dtype(dtypes)
        if items:
            self.device = items[0].device
        else:
            assert process_group is not None
            self.device = device_of(process_group)

    def _sum_partial(self, positions: list[int]) -> None:
        new = [i for i in positions if i not in self.sums]
        with torch.no_grad():
            self.sums.update(zip(new, summed([self.partial[i] for i in new]), strict=True))

    def _join(self, order: float, measure: Measure, measure_sums: Measure | None) -> Joined:
        """The total of all rows on all ranks. It raises on every rank or on none."""
        layouts, group = self.layouts, self.process_group
        # Where a list begins with an offloaded gradient, the others still know the rank's GPU.
        devices = [self.device, *(batch.device for batch in self.parts)]
        device = ([each for each in devices if each.type != "cpu"] or devices)[0]
        constant, empty = constants_on(device), empty_norm(order)

        def table_row(row: Layout, *parts: Tensor | None) -> list[Tensor]:
            fingerprints = row.missing, sum([fingerprint(i) for i in row.partial], 0.0)
            norms = [to_device(x, device).to(widest(device)) for x in parts if x is not None]
            if not norms:
                return [constant(empty, empty, *fingerprints)]
            both = norms[0] if len(norms) == 1 else join_norms(torch.stack(norms), order)
            return [both, constant(*fingerprints)]

        def across(own: list[Tensor], groups: list[Axis], sharded: int, asserts: bool) -> Joined:
            return exchange(own, groups, sharded, order, self.parts, asserts)

        # Rows that have been joined travel on as replicated ones, which reach ranks outside their
        # mesh that way. So the largest mesh goes last.
        meshes = sorted(layouts.meshes, key=lambda mesh: mesh.size())
        spans_world = group is None and needs_world(meshes)
        finished = table_row(layouts.plain, measure(layouts.plain))
        joined = None
        for mesh in meshes:
            rows = layouts.meshes[mesh]
            if mesh.get_coordinate() is None:
                joined, finished = None, [constant(empty, empty, 1.0, 0.0)] * len(rows) + finished
                continue
            grid = groups_of(mesh), layouts.sharded_rows(mesh)
            is_last = mesh is meshes[-1] and group is None and not spans_world
            partial = [i for row in rows for i in row.partial]
            norms = [(row, measure(row)) for row in rows]
            own = [x for row, norm in norms for x in table_row(row, norm)]
            joined = across(own + finished, *grid, asserts=is_last or len(partial) > 0)
            # A rank with None cannot know of a pending sum, so none starts before that comparison.
            if partial and measure_sums is not None and not joined.conflicts():
                self._sum_partial(partial)
                own = [x for row, norm in norms for x in table_row(row, norm, measure_sums(row))]
                joined = across(own + finished, *grid, asserts=is_last)
            finished = [joined.table[:-1].view(-1)]

        if spans_world or (joined is None and (meshes or group is None)):
            groups = [dist.group.WORLD] if spans_world else []
            joined = across(finished, groups, 0, asserts=group is None)
        if group is not None:
            own = finished if joined is None else [joined.table[-1]]
            if self.groups:
                own = [torch.cat(own) + constant(0.0, 0.0, 0.0, float(self.groups))]
            joined = across(own, [group], 1, asserts=True)
        assert joined is not None
        if joined.conflicts():
            raise RuntimeError(CONFLICT)
        return joined

    def _measure(self, request: Request) -> Joined:
        def shards(row: Layout) -> Tensor | None:
            return None if row.batch is None else row.batch.reduce(request)

        def sums(row: Layout) -> Tensor | None:
            values = [self.sums[i] for i in row.partial]
            return self.make(values, Usage(request.order)).reduce(request) if values else None

        return self._join(request.order, shards, sums)

    def reduce(self, request: Request) -> Tensor:
        norms = self._measure(request).table[-1, :MISSING]
        if request.order < 0:  # No elements have a norm of inf there, but no gradients have zero.
            ones = norms.new_ones(2)
            found = self._join(inf, lambda row: ones if self.parts else None, None)
            norms = torch.where(found.norm == 0, 0.0, norms)
        return to_device(norms, self.device)

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        if order < 0 or self.dtype == torch.float64:
            return Batch.clip(self, order, max_norm)
        norm = to_device(self._measure(Request(order)).norm, self.device)
        if is_limit(max_norm):
            self.transform(Request(max_norm=max_norm, total_norm=norm))
        return norm.to(self.dtype)

    def transform(self, request: Request) -> None:
        if self.partial and is_limit(request.clip_value):
            self._sum_partial(list(self.partial))
            for i, tensor in self.partial.items():
                settle(tensor, self.sums[i])
        self.sums = {}
        for batch in self.parts:
            batch.transform(request)
        if not is_compiling():
            _torch.increment_version(self.layouts.written)

    def publish(self, norm: Tensor) -> Tensor:
        if not self.layouts.meshes:
            return norm
        meshes = [mesh for mesh in self.layouts.meshes if mesh.get_coordinate() is not None]
        mesh = (meshes or list(self.layouts.meshes))[0]
        return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim, run_check=False)
