"""An optimizer's step in torch's operations, for any tensor on any device."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastclip._backends.batch import Request, widest, working_dtype
from fastclip._backends.memory import densified, overlapping, real_pairs, writing
from fastclip._backends.reference import Scaling, beside
from fastclip._rules import MASTER, Method, Row

# A step works on this many elements at a time, which bounds its temporaries. On a CPU they then
# stay in cache, and on a device the launches stay few.
_AT_ONCE = {"cpu": 1 << 16, "device": 1 << 22}


def at_once(weight: Tensor) -> int:
    return _AT_ONCE["cpu" if weight.is_cpu else "device"]


def _real(tensor: Tensor) -> Tensor:
    return real_pairs(tensor.resolve_conj())


def _pace(row: Row, method: Method, sizes: list[int] | None) -> dict[str, Any]:
    """``sizes`` has the elements that each count is for, if the row is several joined."""
    device, dtype = row.weight.device, working_dtype(row.weight.dtype.to_real())

    def option(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return [option(each) for each in value]
        if isinstance(value, Tensor):
            return beside(value.reshape(()), row.weight).to(widest(device))
        return value

    def narrowed(number: Any) -> Any:
        if not isinstance(number, Tensor):
            return number
        number = number.to(dtype)
        if sizes is None or number.dim() == 0:
            return number
        return torch.cat([x.expand(n) for x, n in zip(number.unbind(), sizes, strict=True)])

    options = {key: option(row.group[key]) for key in method.rule.options}
    options["roughness"] = torch.finfo(dtype).eps / 2
    steps = row.state["step"].to(widest(device)) if "step" in row.state else None
    return {key: narrowed(x) for key, x in (options | method.rule.pace(options, steps)).items()}


def _stepped(
    row: Row, method: Method, scaling: Scaling, pace: dict[str, Any]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The new weight and the state of its shape, as real numbers."""
    stored = _real(row.weight)
    dtype = working_dtype(stored.dtype)
    old = {key: _real(row.state[key]) for key in method.shaped(row)}
    new = {key: each.to(dtype) for key, each in old.items()}
    weight = stored.to(dtype)
    if (master := new.pop(MASTER, None)) is not None:
        weight = torch.where(master.to(stored.dtype) == stored, master, weight)
    grad = scaling(_real(row.grad), dtype).to(dtype)
    weight = method.rule.advance(weight, -grad if pace["maximize"] else grad, new, pace)
    if master is not None:
        new[MASTER] = weight

    if scaling.found_inf is None:
        return weight, new
    skips = beside(scaling.found_inf, stored)
    return torch.where(skips, stored, weight), {k: torch.where(skips, old[k], new[k]) for k in new}


def _memory_order(weight: Tensor) -> list[int]:
    return sorted(range(weight.dim()), key=weight.stride, reverse=True)


def _cuts(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover ``shape`` in order, with up to ``limit`` elements each."""
    inner = torch.Size(shape[1:]).numel()
    if inner <= limit:
        rows = limit // inner
        yield from ((slice(at, at + rows),) for at in range(0, shape[0], rows))
    else:
        for at in range(shape[0]):
            yield from ((slice(at, at + 1), *rest) for rest in _cuts(shape[1:], limit))


def pieces(row: Row, method: Method, limit: int) -> Iterator[Row]:
    """Views of a dense row, in the order of the weight's memory. They share its count."""
    if row.weight.numel() <= limit or type(row.weight) not in (Tensor, torch.nn.Parameter):
        yield row
        return
    order = _memory_order(row.weight)
    weight, grad = row.weight.permute(order), row.grad.permute(order)
    shaped = {key: row.state[key].permute(order) for key in method.shaped(row)}
    offset = row.offset
    for cut in _cuts(weight.shape, limit):
        state = row.state | {key: each[cut] for key, each in shaped.items()}
        piece = row._replace(weight=weight[cut], grad=grad[cut], state=state, offset=offset)
        offset += piece.weight.numel()
        yield piece


def _step_alone(row: Row, method: Method, scaling: Scaling) -> None:
    pace = _pace(row, method, None)
    for piece in pieces(row._replace(grad=densified(row.grad)), method, at_once(row.weight)):
        weight, state = _stepped(piece, method, scaling, pace)
        for old, new in [(piece.weight, weight), *((piece.state[k], state[k]) for k in state)]:
            with writing(old), torch.no_grad():
                old.copy_(torch.complex(*new.unbind(-1)) if old.is_complex() else new)


def _step_joined(rows: list[Row], method: Method, scaling: Scaling) -> None:
    """Steps rows of one kind as one vector, so that the launches do not grow with their number."""
    first, sizes = rows[0], [row.weight.numel() for row in rows]
    orders = [_memory_order(row.weight) for row in rows]

    def in_order(tensors: list[Tensor]) -> list[Tensor]:
        """As the weights lie in memory, so that flattening copies nothing."""
        return [each.permute(order) for each, order in zip(tensors, orders, strict=True)]

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat([each.reshape(-1) for each in tensors])

    def write(olds: list[Tensor], new: Tensor) -> None:
        parts = new.to(olds[0].dtype).split(sizes)
        torch._foreach_copy_(olds, [x.view(old.shape) for x, old in zip(parts, olds, strict=True)])

    weights, grads = in_order([r.weight for r in rows]), in_order([r.grad for r in rows])
    olds = {key: in_order([r.state[key] for r in rows]) for key in method.shaped(first)}
    if "step" in first.state:
        olds["step"] = [row.state["step"] for row in rows]
    joined = Row(first.group, join(weights), join(grads), {key: join(olds[key]) for key in olds})
    weight, state = _stepped(joined, method, scaling, _pace(joined, method, sizes))
    write(weights, weight)
    for key in state:
        write(olds[key], state[key])


def _step_sparsely(row: Row, method: Method, scaling: Scaling) -> None:
    """Takes a dense step on the rows that the gradient or a sparse slot has."""
    state, indices, grad = dict(row.state), row.grad.indices(), row.grad.values()
    keys = method.shaped(row)
    sparse = next((key for key in keys if state[key].is_sparse), None)

    def coo(indices: Tensor, values: Tensor, *, coalesced: bool) -> Tensor:
        shape = *row.grad.shape[: len(indices)], *values.shape[1:]
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=False
        )

    if sparse is not None:
        keys.remove(sparse)
        old = state[sparse].coalesce()
        # Side by side in a last dimension, so that one coalescing lines the two up.
        sides = [
            torch.stack([grad, torch.zeros_like(grad)], -1),
            torch.stack([torch.zeros_like(old.values()), old.values()], -1),
        ]
        indices = torch.cat([indices, old.indices()], 1)
        both = coo(indices, torch.cat(sides), coalesced=False).coalesce()
        indices, grad = both.indices(), both.values()[..., 0]
        # A copy that kept the view's strides would be misread by torch's sparse operations.
        state[sparse] = old.values().new_empty(grad.shape).copy_(both.values()[..., 1])
    where = tuple(indices)
    state |= {key: state[key][where] for key in keys}
    weight = row.weight[where]
    _step_alone(row._replace(weight=weight, grad=grad, state=state), method, scaling)
    for whole, part in [(row.weight, weight), *((row.state[key], state[key]) for key in keys)]:
        with writing(whole), torch.no_grad():
            whole[where] = part
    if sparse is not None:
        row.state[sparse] = coo(indices, state[sparse], coalesced=True)


def moves_by_rows(row: Row, method: Method) -> bool:
    """False too once a dense gradient has filled a slot that would be sparse."""
    keys = method.rule.moments(row.group)
    slots = [slot for slot in method.rule.slots if slot.sparse and slot.key in keys]
    return method.stays_sparse(row) and all(row.state[slot.key].is_sparse for slot in slots)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and not (tensor.is_neg() or tensor.is_inference())
    )


def _count(steps: list[Tensor], found_inf: Tensor | None) -> None:
    if found_inf is None:
        torch._foreach_add_(steps, 1)
    else:
        taken = (~beside(found_inf, steps[0])).float()
        torch._foreach_add_(steps, [taken] * len(steps))


@torch.no_grad()
def update_in_torch(rows: list[Row], method: Method, request: Request) -> None:
    if not rows:
        return
    scaling = Scaling.of(request)
    shared = overlapping([row.weight for row in rows])
    joined: dict[object, list[list[Row]]] = {}
    room: dict[object, int] = {}
    counts: dict[torch.device, list[Tensor]] = {}
    for i, row in enumerate(rows):
        tensors = [row.weight, row.grad, *(row.state[key] for key in method.shaped(row))]
        kind = id(row.group), row.weight.device, "step" in row.state, *(x.dtype for x in tensors)
        numel, limit = row.weight.numel(), at_once(row.weight)
        if "step" in row.state:
            counts.setdefault(row.weight.device, []).append(row.state["step"])
        if moves_by_rows(row, method):
            _step_sparsely(row, method, scaling)
        elif i in shared or numel > limit // 4 or not all(map(_is_plain, tensors)):
            _step_alone(row, method, scaling)
        else:
            if room.get(kind, -1) < numel:
                joined.setdefault(kind, []).append([])
                room[kind] = limit
            joined[kind][-1].append(row)
            room[kind] -= numel
    for alike in chain.from_iterable(joined.values()):
        _step_joined(alike, method, scaling)
    for steps in counts.values():
        _count(steps, scaling.found_inf)
