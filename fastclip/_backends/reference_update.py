"""An optimizer's step in torch's operations, for any tensor on any device."""

from collections.abc import Iterator
from itertools import accumulate, chain
from math import gcd
from typing import Any

import torch
from torch import Tensor

from fastclip._backends.batch import Request, widest, working_dtype
from fastclip._backends.memory import densified, in_memory_order, overlapping, real_pairs, writing
from fastclip._backends.reference import Scaling, beside
from fastclip._rules import MASTER, REMAINDER, SCALES, Form, Method, Row, compact

# A step works on this many elements at a time, which bounds its temporaries. On a CPU they then
# stay in cache, and on a device the launches stay few.
_AT_ONCE = {"cpu": 1 << 16, "device": 1 << 22}


def at_once(weight: Tensor) -> int:
    return _AT_ONCE["cpu" if weight.is_cpu else "device"]


def _real(tensor: Tensor) -> Tensor:
    return real_pairs(tensor.resolve_conj())


def pace_of(row: Row, method: Method, sizes: list[int] | None) -> dict[str, Any]:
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
        return number if sizes is None or number.dim() == 0 else _spread(number, sizes)

    options = {key: option(row.group[key]) for key in method.rule.options}
    options["roughness"] = method.form_of(row).roughness(row.weight.dtype)
    steps = row.state["step"].to(widest(device)) if "step" in row.state else None
    return {key: narrowed(x) for key, x in (options | method.rule.pace(options, steps)).items()}


def stepped(
    row: Row,
    method: Method,
    scaling: Scaling,
    pace: dict[str, Any],
    noise: Tensor | None,
    moves: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The new weight and state, as real numbers. The row is in the order of its memory.

    Where ``moves`` is false, the values stay and are only stored again.
    """
    stored, coded = _real(row.weight), method.form_of(row) == Form.CODED
    dtype = working_dtype(stored.dtype)
    old = {key: _real(row.state[key]) for key in method.shaped(row) + [SCALES] * coded}
    used = [(k, slot) for k, slot in enumerate(method.rule.slots) if slot.key in old]
    slots = {slot.key: old[slot.key] for _, slot in used}
    scales = list(old[SCALES].view(-1, len(method.rule.slots)).unbind(1)) if coded else []
    for k, slot in used if coded else ():
        slots[slot.key] = compact.decoded(old[slot.key], scales[k], squares=slot.squares)
    new = {key: each.to(dtype) for key, each in slots.items()}
    weight = compact.joined(stored, old[REMAINDER]) if REMAINDER in old else stored.to(dtype)
    if MASTER in old:
        weight = torch.where(old[MASTER].to(stored.dtype) == stored, old[MASTER], weight)

    grad = scaling(_real(row.grad), dtype).to(dtype)
    before = weight, dict(new)
    weight = method.rule.advance(weight, -grad if pace["maximize"] else grad, new, pace)
    if moves is not None:
        weight = torch.where(moves, weight, before[0])
        new = {key: torch.where(moves, new[key], each) for key, each in before[1].items()}

    if noise is not None:
        noise = noise.view(stored.shape)
        new = {key: compact.rounded_at_random(each, noise) for key, each in new.items()}
        if REMAINDER in old:
            weight, new[REMAINDER] = compact.parted(weight, noise, stored.dtype)
    if coded:
        for k, slot in used:
            new[slot.key], scales[k] = compact.encoded(new[slot.key], noise, squares=slot.squares)
        new[SCALES] = torch.stack(scales, 1).view(-1)
    if MASTER in old:
        new[MASTER] = weight
    if scaling.found_inf is None:
        return weight, new
    skips = beside(scaling.found_inf, stored)
    return torch.where(skips, stored, weight), {k: torch.where(skips, old[k], new[k]) for k in new}


def _cuts(shape: tuple[int, ...], limit: int, unit: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover ``shape`` in order. Each starts at a multiple of ``unit`` elements, and
    has up to ``limit`` if that allows."""
    inner = torch.Size(shape[1:]).numel()
    fewest = unit // gcd(inner, unit)
    if inner <= limit or (fewest > 1 and shape[0] > 1):
        rows = max(limit // inner // fewest, 1) * fewest
        yield from ((slice(at, at + rows),) for at in range(0, shape[0], rows))
    else:
        for at in range(shape[0]):
            yield from ((slice(at, at + 1), *rest) for rest in _cuts(shape[1:], limit, unit))


def pieces(row: Row, method: Method, limit: int) -> Iterator[Row]:
    """Views of a dense row, in the order of the weight's memory. They share its count."""
    weight, grad = (in_memory_order(each, row.weight) for each in (row.weight, row.grad))
    shaped = {key: in_memory_order(row.state[key], row.weight) for key in method.shaped(row)}
    if weight.numel() <= limit:
        yield row._replace(weight=weight, grad=grad, state=row.state | shaped)
        return
    form, done, slots = method.form_of(row), 0, len(method.rule.slots)
    # A pair of elements shares its random bits, and a block its scales.
    unit = {Form.REMAINDER: 2, Form.CODED: compact.BLOCK}.get(form, 1)
    for cut in _cuts(weight.shape, limit, unit):
        state = row.state | {key: each[cut] for key, each in shaped.items()}
        piece = Row(row.group, weight[cut], grad[cut], state, row.place, row.offset + done)
        first, done = done, done + piece.weight.numel()
        if form == Form.CODED:
            state[SCALES] = state[SCALES][first // unit * slots : -(-done // unit) * slots]
        yield piece


def _index(weight: Tensor) -> Tensor:
    return torch.arange(weight.numel(), dtype=torch.int32, device=weight.device)


def _step_alone(row: Row, method: Method, scaling: Scaling) -> None:
    row = row._replace(grad=densified(row.grad))
    pace, noise = pace_of(row, method, None), None
    for piece in pieces(row, method, at_once(row.weight)):
        if method.form_of(row) >= Form.REMAINDER:
            stream = compact.stream_of(row.state["step"], row.place, piece.offset)
            noise = compact.noise_of(stream, _index(piece.weight))
        weight, state = stepped(piece, method, scaling, pace, noise)
        for old, new in [(piece.weight, weight), *((piece.state[k], state[k]) for k in state)]:
            with writing(old), torch.no_grad():
                old.copy_(torch.complex(*new.unbind(-1)) if old.is_complex() else new)


def _spread(numbers: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat([x.expand(n) for x, n in zip(numbers.unbind(), sizes, strict=True)])


def _joined_noise(rows: list[Row], joined: Row, sizes: list[int]) -> Tensor:
    def on_device(numbers: list[int]) -> Tensor:
        """As a kernel's arguments, since a copy could not be captured in a CUDA graph."""
        zeros = torch._foreach_mul([row.state["step"] for row in rows], 0)
        return torch.stack(torch._foreach_add(zeros, numbers)).int()

    places = on_device([row.place & 0xFFFF for row in rows])
    streams = _spread(compact.stream_of(joined.state["step"], places, 0), sizes)
    starts = _spread(on_device([0, *accumulate(sizes[:-1])]), sizes)
    return compact.noise_of(streams, _index(joined.weight) - starts)


def _step_joined(rows: list[Row], method: Method, scaling: Scaling) -> None:
    """Steps rows of one kind as one vector, so that the launches do not grow with their number."""
    first, sizes = rows[0], [row.weight.numel() for row in rows]

    def in_order(tensors: list[Tensor]) -> list[Tensor]:
        """As the weights lie in memory, so that flattening copies nothing."""
        return [in_memory_order(each, row.weight) for each, row in zip(tensors, rows, strict=True)]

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
    noise = _joined_noise(rows, joined, sizes) if REMAINDER in olds else None
    weight, state = stepped(joined, method, scaling, pace_of(joined, method, sizes), noise)
    write(weights, weight)
    for key in state:
        write(olds[key], state[key])


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_complex()
        and not (tensor.is_neg() or tensor.is_inference())
    )


def count_steps(steps: list[Tensor], found_inf: Tensor | None) -> None:
    if found_inf is None:
        torch._foreach_add_(steps, 1)
    else:
        taken = (~beside(found_inf, steps[0])).float()
        torch._foreach_add_(steps, [taken] * len(steps))


@torch.no_grad()
def update_in_torch(rows: list[Row], method: Method, request: Request) -> None:
    scaling = Scaling.of(request)
    # Rows that are joined may be long enough for codes, and have none.
    uncoded = method._replace(storage=method.storage._replace(state_bits=None))
    shared = overlapping([row.weight for row in rows])
    joined: dict[object, list[list[Row]]] = {}
    room: dict[object, int] = {}
    counts: dict[torch.device, list[Tensor]] = {}
    for i, row in enumerate(rows):
        tensors = [row.weight, row.grad, *(row.state[key] for key in method.shaped(row))]
        coded, is_plain = method.form_of(row) == Form.CODED, all(map(_is_plain, tensors))
        kind = id(row.group), row.weight.device, "step" in row.state, *(x.dtype for x in tensors)
        numel, limit = row.weight.numel(), at_once(row.weight)
        if "step" in row.state:
            counts.setdefault(row.weight.device, []).append(row.state["step"])
        if coded or row.offset or i in shared or numel > limit // 4 or not is_plain:
            _step_alone(row, method if coded else uncoded, scaling)
        else:
            if room.get(kind, -1) < numel:
                joined.setdefault(kind, []).append([])
                room[kind] = limit
            joined[kind][-1].append(row)
            room[kind] -= numel
    for alike in chain.from_iterable(joined.values()):
        _step_joined(alike, uncoded, scaling)
    for steps in counts.values():
        count_steps(steps, scaling.found_inf)
