"""torch's recurrent layers and cells, spelled with ``F.linear`` so that their weights factor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_State = tuple[Tensor, ...]  # the hidden state, and for an LSTM the cell
# From the input's and the hidden state's linear maps, and the old state, to the new state.
_Step = Callable[[Tensor, Tensor, _State], _State]


def _tanh(given: Tensor, carried: Tensor, state: _State) -> _State:
    return ((given + carried).tanh(),)


def _relu(given: Tensor, carried: Tensor, state: _State) -> _State:
    return ((given + carried).relu(),)


def _gru(given: Tensor, carried: Tensor, state: _State) -> _State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (given_gates, given_new), (gates, new) = given.split(sizes, -1), carried.split(sizes, -1)
    reset, update = (given_gates + gates).sigmoid().chunk(2, -1)
    candidate = (given_new + reset * new).tanh()
    return (candidate + update * (state[0] - candidate),)


def _lstm(given: Tensor, carried: Tensor, state: _State) -> _State:
    enter, forget, candidate, leave = (given + carried).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _cell(
    step: _Step,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | _State:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    if any(part.shape != (len(input), w_hh.shape[1]) for part in state):  # it would broadcast
        raise RuntimeError("the hidden state of a recurrent cell has the wrong shape")
    state = step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _direction(
    step: _Step, input: Tensor, state: _State, weights: Sequence[Tensor], *, reverse: bool
) -> tuple[Tensor, _State]:
    """One layer in one direction, over ``input`` of shape (time, batch, features)."""
    w_ih, w_hh, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    b_ih, b_hh = rest or (None, None)
    given, outputs = F.linear(input, w_ih, b_ih).unbind(), []
    for each in reversed(given) if reverse else given:
        state = step(each, F.linear(state[0], w_hh, b_hh), state)
        if projection is not None:
            state = (F.linear(state[0], projection), state[1])
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs), state


def _layers(step: _Step, input: Tensor, hx: Any, *others: Any, **options: Any) -> _State | None:
    if options or len(others) != 7 or not isinstance(others[1], bool):
        raise NotImplementedError("it has no rule for a PackedSequence")
    weights, _, layers, dropout, training, bidirectional, batch_first = others
    directions = 2 if bidirectional else 1
    starts = list(zip(*(s.unbind() for s in ([hx] if isinstance(hx, Tensor) else hx)), strict=True))
    each = len(weights) // (layers * directions)
    x, ends = input.transpose(0, 1) if batch_first else input, []
    for layer in range(layers):
        if layer and training and dropout:
            x = F.dropout(x, dropout)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * each : (index + 1) * each]
            output, end = _direction(step, x, starts[index], own, reverse=bool(index % directions))
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


REWRITES: dict[Any, Callable[..., Any]] = {
    getattr(torch, name + suffix): functools.partial(run, step)
    for name, step in {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}.items()
    for suffix, run in (("", _layers), ("_cell", _cell))
}
