"""Each parameter's state: making it, fitting it to the parameter, saving it and loading it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastclip._arguments import is_dtensor
from fastclip._backends.gpu import is_capturing
from fastclip._backends.memory import check_readable, check_writable, densified, in_memory_order
from fastclip._backends.reference import check_dtype
from fastclip._backends.reference_update import at_once
from fastclip._lists.sparse import has_every_row, with_every_row
from fastclip._rules import MASTER, REMAINDER, SCALES, Form, Method, Row, Slot, compact
from fastclip._rules.compact import BLOCK
from fastclip._rules.storage import CODED_FROM, HALVES
from fastclip._torch import is_fsdp1_parameter, local

APPLIED = "applied_gradient"
"""RAT's memory."""

State = dict[str, Any]


def _count(steps: float | Tensor, weight: Tensor) -> Tensor:
    """On the weight's device, where a skip that the host never sees can hold it back."""
    if isinstance(steps, Tensor):
        return local(steps).reshape(()).to(weight.device, torch.float32, copy=True)
    return torch.full((), steps, dtype=torch.float32, device=weight.device)


def _outline(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"type {type(value).__name__}"
    shape = f"shape {tuple(value.shape)}"
    return f"{shape} and placements {value.placements}" if is_dtensor(value) else shape  # type: ignore[attr-defined]


def _fits(value: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    check_readable(local(value))
    return (value.layout, value.device, value.dtype) == (torch.strided, weight.device, dtype) and (
        value.stride() == weight.stride()
        or value.stride() == torch.empty_like(local(weight), device="meta").stride()
    )


def _laid_out(value: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if _fits(value, weight, dtype):
        return value
    return torch.empty_like(weight, dtype=dtype).copy_(densified(value))


def _runs(*tensors: Tensor) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    """Short flat views of dense tensors of one layout, with the blocks that they cover."""
    flats = [in_memory_order(local(each)).view(-1) for each in tensors]
    length = at_once(flats[0])
    for at in range(0, len(flats[0]), length):
        yield slice(at // BLOCK, (at + length) // BLOCK), tuple(x[at:][:length] for x in flats)


def _blocks(tensor: Tensor) -> int:
    return -(-local(tensor).numel() // BLOCK)


def _decoded(codes: Tensor, scales: Tensor, slot: Slot) -> Tensor:
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    codes = _laid_out(codes, values, compact.code_dtype(squares=slot.squares))
    scales = torch.nn.functional.pad(scales.to(codes.device), (0, _blocks(codes) - len(scales)))
    for blocks, (own, into) in _runs(codes, values):
        into.copy_(compact.decoded(own, scales[blocks], squares=slot.squares))
    return values


def _check_codes(codes: Tensor, scales: Tensor, slot: Slot) -> None:
    """They have been replaced by hand, and their scales have not."""
    blocks = int(scales.nonzero().max()) + 1 if scales.any() else 0
    own = in_memory_order(local(codes)).reshape(-1)
    in_step = compact.is_in_step(own, squares=slot.squares)
    in_use = compact.in_blocks(own).any(1)
    has_moved = len(in_use) < blocks or own[blocks * BLOCK :].any() or not in_step.all()
    if has_moved or (own.any() and (scales[:blocks] != 0)[~in_use[:blocks]].any()):
        raise ValueError(
            f"under state_bits=8, {slot.key!r} holds codes whose blocks share a scale, and its "
            "elements have been removed or moved. Only zeros may be appended to it: make other "
            "changes in state_dict(), and load that."
        )


def _widened(state: State, method: Method) -> State:
    """The slots that hold codes, as the bfloat16 values that those stand for."""
    if (scales := state.get(SCALES)) is None:
        return {}
    count, wide = len(method.rule.slots), {}
    scales = scales[: len(scales) // count * count].view(-1, count)
    for k, slot in enumerate(method.rule.slots):
        if (codes := state.get(slot.key)) is None:
            continue
        if codes.is_floating_point() and local(codes).frac().any():
            continue  # The user's own values. Appending zeros to codes leaves whole numbers.
        if codes.is_floating_point() or len(scales) != _blocks(codes):
            _check_codes(codes, scales[:, k], slot)
        wide[slot.key] = _decoded(codes, scales[:, k], slot)
    return wide


def _encoded(values: State, weight: Tensor, method: Method) -> State:
    """The slots in ``values``, tensors or numbers, as the nearest codes, and their scales."""
    slots = method.rule.slots
    scales = torch.zeros(_blocks(weight) * len(slots), dtype=torch.uint8, device=weight.device)
    coded = {SCALES: scales}
    for k, slot in enumerate(slots):
        if slot.key not in values:
            continue
        dtype = compact.code_dtype(squares=slot.squares)
        codes = coded[slot.key] = torch.zeros_like(weight, dtype=dtype)
        if not isinstance(value := values[slot.key], Tensor):
            if value == 0:
                continue
            value = torch.full_like(weight, value, dtype=torch.bfloat16)
        for blocks, (into, own) in _runs(codes, _laid_out(value, weight, value.dtype)):
            into[:], scales[k :: len(slots)][blocks] = compact.encoded(
                own.bfloat16(), None, squares=slot.squares
            )
    return coded


def _slots(row: Row, method: Method, form: Form) -> State:
    """Those that the group uses or the state has, in ``form``."""
    weight, state, used = row.weight, row.state, method.rule.moments(row.group)
    slots = [s for s in method.rule.slots if s.key in used or state.get(s.key) is not None]
    for slot in slots:
        value = state.get(slot.key)
        if value is not None and _outline(value) != _outline(weight):
            raise ValueError(
                f"the optimizer's {slot.key!r} for a parameter of {_outline(weight)} has "
                f"{_outline(value)}. Was the state saved for another model?"
            )
    scales = state.get(SCALES)
    if form == Form.CODED and scales is not None:
        wanted = (_blocks(weight) * len(method.rule.slots),), torch.uint8, weight.device
        if (scales.shape, scales.dtype, scales.device) == wanted and all(
            state.get(slot.key) is not None
            and _fits(state[slot.key], weight, compact.code_dtype(squares=slot.squares))
            for slot in slots
        ):
            return {}

    state, values = state | _widened(state, method), {}
    for slot in slots:
        value = state.get(slot.key)
        values[slot.key] = (slot.starts_at and row.group[slot.starts_at]) or 0
        if value is not None:
            if not (value.is_floating_point() or value.is_complex()):
                raise ValueError(f"the optimizer's {slot.key!r} holds codes, and has no {SCALES!r}")
            values[slot.key] = value
    if form == Form.CODED:
        return _encoded(values, weight, method)
    for slot in slots:
        value, dtype = values[slot.key], _slot_dtype(weight, form)
        # As torch's own class has it. With every row, its values are dense for the kernels.
        sparse = slot.sparse and method.storage.as_torch and row.grad.is_sparse
        sparse = sparse and getattr(value, "is_sparse", True)
        if not isinstance(value, Tensor):
            start = value * (1 + 1j if weight.is_complex() else 1)
            value = torch.full_like(weight, start, dtype=dtype)
        elif sparse and has_every_row(value) and value.device == weight.device:
            continue
        else:
            value = _laid_out(value, weight, value.dtype if method.storage.as_torch else dtype)
        values[slot.key] = with_every_row(value, row.grad.sparse_dim()) if sparse else value
    return values | {SCALES: None}


def _slot_dtype(weight: Tensor, form: Form) -> torch.dtype:
    return {Form.PLAIN: weight.dtype, Form.MASTER: torch.float32}.get(form, torch.bfloat16)


def _extra(state: State, weight: Tensor, key: str | None) -> State:
    """The master copy or the remainder, from whichever the state has. The weight is the truth, so
    one that no longer has its shape is only dropped."""
    master, remainder = (
        each if each is not None and _outline(each) == _outline(weight) else None
        for each in (state.get(MASTER), state.get(REMAINDER))
    )
    extra: State = {MASTER: None, REMAINDER: None}
    if key == MASTER and master is not None:
        extra[key] = _laid_out(master, weight, torch.float32)
    elif key == MASTER:
        extra[key] = torch.empty_like(weight, dtype=torch.float32).copy_(weight)
        if remainder is not None:
            for _, (into, own) in _runs(extra[key], _laid_out(remainder, weight, torch.int8)):
                into.copy_(compact.master_of(into.to(weight.dtype), own))
    elif key == REMAINDER and remainder is not None:
        extra[key] = _laid_out(remainder, weight, torch.int8)
    elif key == REMAINDER:
        extra[key] = torch.zeros_like(weight, dtype=torch.int8)
        if master is not None:
            for _, (into, own) in _runs(extra[key], _laid_out(master, weight, torch.float32)):
                into.copy_(compact.remainder_of(own, weight.dtype))
    return extra


@torch.no_grad()
def mended(row: Row, method: Method) -> State:
    """Checks a row that no kernel took, and gives the state that it lacks or that must change.
    None stands for what must go."""
    weight, state, rule, group = row.weight, row.state, method.rule, row.group
    check_dtype(row.grad, clamps=False)
    check_writable(local(weight))
    check_readable(local(row.grad))
    form = method.form_of(row._replace(weight=local(weight)))
    with torch.inference_mode(False), torch.no_grad():
        new: State = {}
        fresh = [state.get(key) is None for key in rule.moments(group)]
        marks_first = any(fresh) and rule.first_step_needs and group[rule.first_step_needs]
        if rule.counts(group) or marks_first or form >= Form.REMAINDER or "step" in state:
            steps: Any = 0 if marks_first else state.get("step", int(not all(fresh)))
            here = type(steps) is Tensor and (steps.device, steps.shape) == (weight.device, ())
            new["step"] = steps if here and steps.dtype == torch.float32 else _count(steps, weight)
        new |= _slots(row, method, form) | _extra(state, weight, method.storage.extra(weight))
    changed = {key: value for key, value in new.items() if value is not state.get(key)}
    if changed and is_capturing(weight.device):
        raise RuntimeError(
            "the optimizer must make its state, which each replay of a CUDA graph would reset: "
            "take one step before the capture"
        )
    return changed


@torch.no_grad()
def exported(state: State, weight: Tensor, method: Method) -> State:
    """For a checkpoint, in which every tensor has the weight's shape, so that any can be sharded
    anew. Codes become their values, from which `loaded` makes them again."""
    wide = _widened(state, method)
    if weight.dtype not in HALVES and (is_dtensor(weight) or is_fsdp1_parameter(weight)):
        # Another rank's shard may be too small for codes, and all must save one dtype.
        wide = {key: each.to(weight.dtype) for key, each in wide.items()}
    if REMAINDER in state and is_fsdp1_parameter(weight):  # It gathers all state in one dtype.
        wide[REMAINDER] = state[REMAINDER].bfloat16()
    return {key: each for key, each in (state | wide).items() if key != SCALES} if wide else state


@torch.no_grad()
def loaded(saved: State, weight: Tensor, method: Method) -> State:
    """Copies of the state that we know. torch would alias it, and cast it as the weight is."""
    saved = saved | _widened(saved, method)
    storage = method.storage
    values = {
        slot.key: saved[slot.key].detach()
        for slot in method.rule.slots
        if isinstance(saved.get(slot.key), Tensor)
    }
    state: State = {"step": _count(saved["step"], weight)} if "step" in saved else {}
    if not (coded := _coded_again(values, weight, method)):
        dtype = _slot_dtype(weight, storage.form_of(weight, may_code=False))
        coded = {key: each.to(weight.device, dtype, copy=True) for key, each in values.items()}
    state |= coded

    # The model may be loaded after this, so a master copy is not yet made from a remainder.
    kept = storage.extra(weight)
    for key, dtype in ((MASTER, torch.float32), (REMAINDER, torch.int8)):
        if kept is not None and isinstance(saved.get(key), Tensor):
            if key == MASTER and kept == REMAINDER:
                state[kept] = _extra({key: saved[key].detach()}, weight, kept)[kept]
            else:
                state[key] = saved[key].detach().to(weight.device, dtype, copy=True)
    if isinstance(saved.get(APPLIED), Tensor):
        dtype = torch.float32 if kept == MASTER else weight.dtype
        state[APPLIED] = saved[APPLIED].detach().to(weight.device, dtype, copy=True)
    return state


def _coded_again(values: State, weight: Tensor, method: Method) -> State:
    """Nothing if that would round them. A step then does."""
    may_code = local(weight).numel() >= CODED_FROM and not weight.is_meta
    if method.storage.form_of(weight, may_code=may_code) != Form.CODED or not values:
        return {}
    if any(each.is_sparse or _outline(each) != _outline(weight) for each in values.values()):
        return {}
    coded = _encoded(values, weight, method)
    for key, each in _widened(coded, method).items():
        if not torch.equal(local(each).to(local(values[key])), local(values[key])):
            return {}
    return coded
