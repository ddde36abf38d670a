"""An optimizer's parameters when they do not form one plain list: shards, sparse gradients, several
devices, and tensors that no kernel takes."""

import torch
from torch import Tensor

from fastclip._arguments import is_dtensor
from fastclip._backends.batch import Batch, Request
from fastclip._backends.choice import kernels_for
from fastclip._backends.reference_update import update_in_torch
from fastclip._native import C
from fastclip._rules import Method, Row
from fastclip._torch import local


def on_this_rank(row: Row) -> Row:
    """A row of DTensors as its shards. Any other as it is."""
    if not is_dtensor(row.weight):
        return row
    state = {key: local(each) for key, each in row.state.items() if isinstance(each, Tensor)}
    return row._replace(weight=local(row.weight), grad=local(row.grad), state=state)


class Updates:
    """Rows shared out among the back ends. Calling it is the `Update` that steps them all."""

    def __init__(self, rows: list[Row], method: Method) -> None:
        self.method, self.rows = method, [on_this_rank(row) for row in rows]
        self.sharded = [
            row.weight for row, own in zip(rows, self.rows, strict=True) if own is not row
        ]
        lists, self.rest = C.split_updates(self.rows, method)
        self.batches: list[Batch] = []
        for tensors in lists:
            kernels = None if tensors.overlaps() else kernels_for(tensors)
            if kernels is None:
                self.rest += tensors.positions
            else:
                self.batches.append(kernels(tensors))

    def __call__(self, request: Request) -> None:
        for batch in self.batches:
            batch.transform(request)
        if self.rest:
            update_in_torch([self.rows[i] for i in self.rest], self.method, request)
        torch.autograd.graph.increment_version(self.sharded)
