"""Hands each tensor of one rank's list to the back end that can take it."""

import torch
from torch import Tensor

from fastclip._backends.batch import Batch, Request, Usage
from fastclip._backends.choice import batch_for
from fastclip._backends.memory import check_readable, check_writable, overlapping, writing
from fastclip._backends.reference import TorchBatch, check_dtype
from fastclip._lists.mixed import MixedBatch
from fastclip._lists.sparse import SPARSE_LAYOUTS, SparseBatch
from fastclip._native import C


class SharedBatch(Batch):
    """Tensors of which some share memory. Those are transformed as copies, and then copied back, so
    each byte is scaled once."""

    def __init__(
        self, tensors: list[Tensor], usage: Usage, outs: list[Tensor] | None, shared: set[int]
    ) -> None:
        sources, destinations = list(tensors), list(outs or tensors)
        self.staged = []
        for i in sorted(shared):
            check_writable(destinations[i])
            copy = destinations[i].detach().clone()
            self.staged.append((destinations[i], copy))
            if sources[i] is destinations[i]:
                sources[i] = copy
            destinations[i] = copy
        self.parts = [make_batch(sources, usage, outs and destinations)]
        self.device, self.dtype = self.parts[0].device, self.parts[0].dtype

    def reduce(self, request: Request) -> Tensor:
        return self.parts[0].reduce(request)

    def transform(self, request: Request) -> None:
        self.parts[0].transform(request)
        for destination, copy in self.staged:
            with writing(destination), torch.no_grad():
                destination.copy_(copy)


def make_batch(tensors: list[Tensor], usage: Usage, outs: list[Tensor] | None = None) -> Batch:
    """Checks every tensor, so that nothing raises once writing has begun, and batches them.

    Args:
        tensors: local tensors, dense or sparse.
        outs: each tensor's destination: itself, or a dense tensor of its shape.
    """
    lists, rest = C.split(tensors, outs, usage)
    destinations = tensors if outs is None else outs
    dense = []
    for i in rest:
        check_dtype(tensors[i], usage.clamps)
        if tensors[i].layout in SPARSE_LAYOUTS:
            continue
        dense.append(i)
        check_readable(tensors[i])
        if usage.writes:
            check_writable(destinations[i])
    if len(dense) < len(rest):
        return SparseBatch(tensors, usage, outs, make_batch)
    may_share = usage.writes and (dense or any(each.overlaps() for each in lists))
    if may_share and (shared := overlapping(destinations)):
        return SharedBatch(tensors, usage, outs, shared)

    parts = [(batch_for(each, usage.widens), each.positions) for each in lists]
    if dense or not tensors:
        into = None if outs is None else [outs[i] for i in dense]
        parts.append((TorchBatch([tensors[i] for i in dense], into, usage.widens), dense))
    return parts[0][0] if len(parts) == 1 else MixedBatch(parts, tensors[0].device)
