"""An optimizer's parameters when they do not form one plain list: shards, sparse gradients, several
devices, and tensors that no kernel takes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastclip._arguments import is_dtensor
from fastclip._backends.batch import Batch, Request
from fastclip._backends.choice import kernels_for
from fastclip._backends.memory import densified, overlapping
from fastclip._backends.reference_update import at_once, pieces, update_in_torch
from fastclip._lists.tables import kernels_for_state, step_table, with_dense_slots
from fastclip._native import C
from fastclip._rules import Method, Row
from fastclip._torch import local

# Elements. A copy of this size stays in cache, and the Python around it takes little of the time.
_STAGED = 1 << 18


def on_this_rank(row: Row) -> Row:
    """A row of DTensors as its shards. Any other as it is."""
    if not is_dtensor(row.weight):
        return row
    state = {key: local(each) for key, each in row.state.items() if isinstance(each, Tensor)}
    return row._replace(weight=local(row.weight), grad=local(row.grad), state=state)


def _batches(rows: list[Row], method: Method) -> tuple[list[Batch], list[int]]:
    """The kernels' batches, and the rows that are left. Weights that overlap get a batch each."""
    lists, rest = C.split_updates(rows, method)
    batches: list[Batch] = []
    for tensors in lists:
        kernels = kernels_for(tensors)
        if kernels is None:
            rest += tensors.positions
        elif tensors.overlaps():
            own = [rows[i] for i in tensors.positions]
            shared = overlapping([row.weight for row in own])
            apart = [row for i, row in enumerate(own) if i not in shared]
            for part in [apart, *([own[i]] for i in sorted(shared))]:
                batches += map(kernels, C.split_updates(part, method)[0])
        else:
            batches.append(kernels(tensors))
    return batches, rest


def _staged(rows: list[Row], method: Method) -> Iterator[list[Row]]:
    """The rows in pieces, a few at a time, with copies of their gradients laid out as the weights
    are."""
    ready: list[Row] = []
    filled = 0
    for row in rows:
        limit = max(at_once(row.weight), _STAGED)
        *earlier, last = pieces(row._replace(grad=densified(row.grad)), method, limit)
        for piece in [*earlier, last]:
            if ready and filled + piece.weight.numel() > limit:
                yield ready
                ready.clear()
                filled = 0
            state = piece.state
            if piece is not last and "step" in state:  # Only the last piece moves the count.
                state = state | {"step": state["step"].clone()}
            grad = torch.empty_like(piece.weight, dtype=piece.grad.dtype).copy_(piece.grad)
            ready.append(piece._replace(grad=grad, state=state))
            filled += grad.numel()
    if ready:
        yield ready


class Updates:
    """Rows shared out among the back ends. Calling it is the `Update` that steps them all."""

    def __init__(self, rows: list[Row], method: Method) -> None:
        self.method, self.rows = method, [on_this_rank(row) for row in rows]
        self.sharded = [
            row.weight for row, own in zip(rows, self.rows, strict=True) if own is not row
        ]
        self.batches, self.rest = _batches(self.rows, method)

    @torch.no_grad()
    def __call__(self, request: Request) -> None:
        for batch in self.batches:
            batch.transform(request)
        odd: list[Row] = []
        others: list[Row] = []
        for row in map(self.rows.__getitem__, self.rest):
            if row.grad.is_sparse and step_table(
                row := with_dense_slots(row), self.method, request
            ):
                continue
            (odd if kernels_for_state(row, self.method) else others).append(row)
        for rows in _staged(odd, self.method):
            batches, rest = _batches(rows, self.method)
            for batch in batches:
                batch.transform(request)
            if rest:
                update_in_torch([rows[i] for i in rest], self.method, request)
        if others:
            update_in_torch(others, self.method, request)
        torch.autograd.graph.increment_version(self.sharded)


def check_masters(parts: list[Updates], method: Method) -> None:
    """Raises if weights with master copies overlap. Those of one batch are known not to."""
    if any(part.rest for part in parts) or sum(len(part.batches) for part in parts) > 1:
        weights = [row.weight for part in parts for row in part.rows]
        if overlapping(list(filter(method.has_master, weights))):
            raise ValueError(
                "two 16-bit parameters share memory, so each one's master weight would miss the "
                "other's updates. Tie them as one Parameter, or leave out master_weights=True."
            )
