"""An optimizer's step on the rows that a sparse gradient holds, in torch's operations."""

import torch
from torch import Tensor

from fastclip._backends.batch import Request
from fastclip._backends.memory import writing
from fastclip._backends.reference import Scaling
from fastclip._backends.reference_update import count_steps, pace_of, stepped
from fastclip._backends.runs import OUT_OF_RANGE
from fastclip._rules import SCALES, Form, Method, Row, compact
from fastclip._rules.compact import BLOCK


def _coordinates(at: Tensor, layout: Tensor) -> tuple[Tensor, ...]:
    return tuple(at // step % n for n, step in zip(layout.shape, layout.stride(), strict=True))


def _places(coordinates: tuple[Tensor, ...], layout: Tensor) -> Tensor:
    return torch.stack([x * n for x, n in zip(coordinates, layout.stride(), strict=True)]).sum(0)


def _step(row: Row, keys: Tensor, method: Method, scaling: Scaling) -> None:
    """Steps copies of the rows' elements, or of the blocks that they reach into. An element that is
    copied twice, as under padding, gets the same new value in both."""
    values, form = row.grad._values().reshape(len(keys), -1), method.form_of(row)
    wholes = {key: torch.atleast_1d(row.state[key]) for key in method.shaped(row)}
    weight, width = torch.atleast_1d(row.weight), values.shape[1]
    # Blocks and random bits go by an element's place in memory, and keys by its place in the table.
    memory = torch.empty_like(weight, device="meta")
    table = torch.empty(weight.shape, device="meta")
    columns = torch.arange(width, device=keys.device)
    if form == Form.CODED and memory.is_contiguous():
        columns = torch.cat([columns[::BLOCK], columns[-1:]])
    at = _places(_coordinates((keys[:, None] * width + columns).view(-1), table), memory)
    state = dict(row.state)
    if form == Form.CODED:
        blocks, scales = at // BLOCK, row.state[SCALES].view(-1, len(method.rule.slots))
        if len(blocks) > len(scales):  # As a transposed table's elements may have a block each.
            blocks = torch.arange(len(scales), device=keys.device)
        at = blocks[:, None] * BLOCK + torch.arange(BLOCK, device=keys.device)
        at, state[SCALES] = at.view(-1).clamp(max=weight.numel() - 1), scales[blocks].view(-1)
    else:  # The copies may be long enough for codes.
        method = method._replace(storage=method.storage._replace(state_bits=None))

    where = _coordinates(at, memory)
    place = _places(where, table)
    stored = torch.searchsorted(keys, place // width).clamp(max=len(keys) - 1)
    state |= {key: whole[where] for key, whole in wholes.items()}
    part = Row(row.group, weight[where], values[stored, place % width], state, offset=1)
    noise = None
    if form >= Form.REMAINDER:
        stream = compact.stream_of(state["step"], row.place, 0) + (at >> 1).int()
        noise = compact.noise_of(stream, (at & 1).int())
    moves = keys[stored] == place // width if form == Form.CODED else None
    new, state = stepped(part, method, scaling, pace_of(part, method, None), noise, moves)

    if form == Form.CODED:
        scales[blocks] = state.pop(SCALES).view(len(blocks), -1)
    for whole, own in [(weight, new), *((wholes[key], state[key]) for key in state)]:
        own = torch.complex(*own.unbind(-1)) if whole.is_complex() else own
        with writing(whole), torch.no_grad():
            whole[where] = own.to(whole.dtype)


@torch.no_grad()
def update_rows_in_torch(row: Row, keys: Tensor, method: Method, request: Request) -> None:
    """``keys`` are as `SparseRows` has them."""
    scaling = Scaling.of(request)
    if row.grad._values().numel():
        in_range = (keys >= 0) & (keys < row.weight.shape[: row.grad.sparse_dim()].numel())
        torch._assert_async(in_range.all(), OUT_OF_RANGE)
        _step(row, keys, method, scaling)
    if "step" in row.state:
        count_steps([row.state["step"]], scaling.found_inf)
