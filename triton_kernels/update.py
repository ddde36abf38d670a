"""The second launch of an optimizer's step: the verdict, then one pass over weights and state.

``SQUARES`` says of each of the rule's slots whether it is never negative.
"""

import triton
import triton.language as tl

from . import rules
from .decide import decide
from .elements import (
    BFLOAT16,
    BYTE,
    FLOAT16,
    FLOAT32,
    item_size,
    narrow,
    pointer,
    rounded,
    widen,
    working_type,
)
from .header import PARAMETERS, number, scalar
from .reduce import counts_of, move_counts
from .storage import (
    BLOCK,
    CODED,
    MASTER,
    REMAINDER,
    decoded,
    encoded,
    joined,
    noise_at,
    noise_of,
    parted,
    roughness_of,
    rounded_at_random,
    stream_of,
)
from .table import (
    CHUNK,
    EDGE,
    GROUP,
    PARAMETER_WORDS,
    PLACE,
    SCALES,
    STEPS,
    THREADS,
    UNSCALES,
    aligned_at,
    own_chunks,
    parameters_of,
    read_entry,
)
from .verdict import clamped, inverse_scale

# A group's words, after `lr` as a scalar: the rest of `Options` in csrc/rules/rule.h.
WEIGHT_DECAY = tl.constexpr(2)
MAXIMIZE = tl.constexpr(3)
USED = tl.constexpr(4)
FIRST_PAIR = tl.constexpr(5)
OWN = tl.constexpr(6)
GROUP_WORDS = tl.constexpr(11)

# What the compiler hoists out of a loop would not fit the registers.
looping = (lambda test, **_: test) if triton.knobs.runtime.interpret else tl.condition


@triton.constexpr_function
def slot_dtype(kind: int) -> int:
    return (kind % 4, FLOAT32.value, BFLOAT16.value, BYTE.value)[kind // 16]


@triton.jit
def tile(
    address: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to ``COUNT`` aligned elements, or if that is negative to an edge of so many, and
    which of them exist. None does in a tensor that is not in use.

    The span of a sparse gradient is instead an edge's worth of places, which of them exist, which
    of them move, and the number of each block or -1.
    """
    at, end = span[0], span[1]
    if len(span) > 2:
        return pointer(address + at * item_size(DTYPE), DTYPE), tl.where(span[1], address, 0) != 0
    elif COUNT > 0:
        # Triton 3.9's interpreter spoils a mask that is broadcast after the comparison.
        exist = address + tl.zeros((COUNT,), tl.int64) != 0
        return aligned_at(address, at, DTYPE) + tl.arange(0, COUNT), exist
    else:
        # Triton gives loads of one shape one layout, and an edge needs another than a whole.
        index = tl.arange(0, -COUNT // BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        count = tl.where(address != 0, tl.minimum(end - at, -COUNT), 0).to(tl.int32)
        return pointer(address + at * item_size(DTYPE), DTYPE) + index, index < count


@triton.jit
def scales_of(
    address: tl.tensor, span: tl.tuple, COUNT: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same for each block's first scale."""
    if len(span) > 2:
        return pointer(address + span[3] * SLOTS, BYTE), span[3] >= 0
    else:
        at, end = span
        blocks = tl.arange(0, COUNT // BLOCK)
        first = pointer(address + at // BLOCK * SLOTS, BYTE)
        return first + blocks * SLOTS, blocks * BLOCK < tl.minimum(end - at, COUNT).to(tl.int32)


@triton.jit
def addresses_of(grad: tl.tensor, weight: tl.tensor, own: tl.tensor) -> tl.tuple:
    """With the master copy or the remainder, three slots, and the parameter's words."""
    return grad, weight, tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), own


@triton.jit
def step(
    tensors: tl.tuple,
    span: tl.tuple,
    pace: tl.tuple,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    SQUARES: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    FORM: tl.constexpr = KIND // 16
    GRAD: tl.constexpr = KIND // 4 % 4
    WEIGHT: tl.constexpr = KIND % 4
    SLOT: tl.constexpr = slot_dtype(KIND)
    HAS_REMAINDER: tl.constexpr = FORM >= REMAINDER and WEIGHT != FLOAT32
    inv_scale, limit, factor, numbers, used, stream = pace
    if FORM == CODED:  # It has no registers to keep these in.
        tensors = addresses_of(tensors[0], tensors[1], tensors[6])

    # Every load comes before the first store, so that they are in flight together.
    grads, present = tile(tensors[0], span, GRAD, COUNT)
    weights, inside = tile(tensors[1], span, BFLOAT16 if HAS_REMAINDER else WEIGHT, COUNT)
    extras, _ = tile(tensors[2], span, FLOAT32 if FORM == MASTER else BYTE, COUNT)
    grad = tl.load(grads, present, 0) if len(span) > 2 else tl.load(grads, inside)
    grad, weight = widen(grad, GRAD), tl.load(weights, inside)
    if HAS_REMAINDER:
        weight = joined(weight, tl.load(extras, inside), WEIGHT == FLOAT16)
    else:
        weight = widen(weight, WEIGHT)
    if FORM == MASTER:
        master = tl.load(extras, inside)
        weight = tl.where(rounded(master, WEIGHT) == weight, master, weight)
    slots = ()  # type: tl.tuple
    for k in tl.static_range(len(SQUARES)):
        values, exist = tile(tensors[3 + k], span, SLOT, COUNT)
        if FORM == CODED:
            first, have = scales_of(tl.load(tensors[6] + SCALES), span, grad.numel, len(SQUARES))
            slots += (decoded(tl.load(values, exist, 0), tl.load(first + k, have, 0), SQUARES[k]),)
        else:
            slots += (widen(tl.load(values, exist, 0), SLOT),)

    # Two products, because a large loss scale times a small factor leaves float32's range.
    grad = clamped(grad * inv_scale, limit) * factor
    roughness = tl.full((), roughness_of(FORM, WEIGHT), grad.dtype)
    before = weight, slots
    weight, slots = rules.advance((grad, weight, slots, numbers, used, roughness), RULE)
    if len(span) > 2 and FORM == CODED:
        weight, moved, slots = tl.where(span[2], weight, before[0]), slots, ()
        for k in tl.static_range(len(SQUARES)):
            slots += (tl.where(span[2], moved[k], before[1][k]),)

    if FORM >= REMAINDER:
        noise = noise_at(stream, span[0]) if len(span) > 2 else noise_of(stream, span[0], COUNT)
        words = tl.zeros((grad.numel // BLOCK,), tl.int32)
    if HAS_REMAINDER:
        bits, remainder = parted(weight, noise, WEIGHT == FLOAT16)
        tl.store(weights, bits, inside)
        tl.store(extras, remainder, inside)
    else:
        tl.store(weights, narrow(weight, WEIGHT), inside)
    if FORM == MASTER:
        tl.store(extras, weight, inside)
    for k in tl.static_range(len(SQUARES)):
        values, exist = tile(tensors[3 + k], span, SLOT, COUNT)
        if FORM == CODED:
            bits = tl.where(inside, rounded_at_random(slots[k], noise), 0)
            codes, exponents = encoded(bits, noise, SQUARES[k])
            tl.store(values, codes, exist)
            words |= exponents << 8 * k
        elif FORM == REMAINDER:
            tl.store(values, rounded_at_random(slots[k], noise).to(tl.uint16), exist)
        else:
            tl.store(values, narrow(slots[k], SLOT), exist)
    if FORM == CODED:  # In one store, since each passes through shared memory.
        first, have = scales_of(tl.load(tensors[6] + SCALES), span, grad.numel, len(SQUARES))
        which = tl.arange(0, 4)[None, :]
        exponents = (words[:, None] >> 8 * which).to(tl.uint8)
        tl.debug_barrier()  # Every thread has read its block's scales.
        tl.store(first[:, None] + which, exponents, have[:, None] & ((used >> which) & 1 != 0))


@triton.jit
def unscale(
    grad: tl.tensor, span: tl.tuple, inv_scale: tl.tensor, GRAD: tl.constexpr, COUNT: tl.constexpr
) -> None:
    tl.debug_barrier()  # Every thread has read its gradients, which are still in cache.
    grads, inside = tile(grad, span, GRAD, COUNT)
    tl.store(grads, narrow(widen(tl.load(grads, inside), GRAD) * inv_scale, GRAD), inside)


@triton.jit
def update_chunks(
    tensors: tl.tuple,
    span: tl.tuple,
    wide_pace: tl.tuple,
    steps: tl.tensor,
    unscales: tl.tensor,
    KIND: tl.constexpr,
    RULE: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    # A thread takes 16 bytes of each slot, or of the weight where a slot has fewer.
    BYTES: tl.constexpr = item_size(slot_dtype(KIND)) if KIND // 16 <= MASTER else 2
    WHOLE: tl.constexpr = THREADS * 16 // BYTES
    PART: tl.constexpr = EDGE if KIND // 16 <= MASTER else EDGE // 2
    WORKING: tl.constexpr = working_type(KIND % 4)
    inv_scale, limit, factor, numbers, used, stream = wide_pace
    numbers = [each.to(WORKING) for each in numbers]
    pace = inv_scale.to(WORKING), limit.to(WORKING), factor.to(WORKING), numbers, used, stream
    at, end = span
    aligned = (
        tensors[0] | tensors[1] | tensors[2] | tensors[3] | tensors[4] | tensors[5]
    ) & 15 == 0
    while looping(aligned & (at + WHOLE <= end), disable_licm=True):
        if steps:
            step(tensors, (at, end), pace, KIND, RULE, SQUARES, WHOLE)
        if unscales:
            unscale(tensors[0], (at, end), inv_scale, KIND // 4 % 4, WHOLE)
        at += WHOLE
    while looping(at < end, disable_licm=True):
        if steps:
            step(tensors, (at, end), pace, KIND, RULE, SQUARES, -PART)
        if unscales:
            unscale(tensors[0], (at, end), inv_scale, KIND // 4 % 4, -PART)
        at += PART


@triton.jit
def pace_of(table: tl.tensor, entry: tl.tensor, scaling: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """What one tensor's elements share in one step."""
    inv_scale, limit, factor = scaling
    own = parameters_of(table) + entry * PARAMETER_WORDS
    groups = parameters_of(table) + tl.load(table + PARAMETERS) * PARAMETER_WORDS
    group = groups + tl.load(own + GROUP) * GROUP_WORDS
    steps = tl.load(counts_of(table) + entry, tl.load(own + STEPS) != 0, -1.0)
    arguments = group + OWN, scalar(group), number(group + WEIGHT_DECAY), steps.to(tl.float64)
    factor = tl.where(tl.load(group + MAXIMIZE) != 0, factor * -1.0, factor)
    stream = stream_of(steps, tl.load(own + PLACE), tl.load(group + FIRST_PAIR))
    used = tl.load(group + USED).to(tl.int32)
    return inv_scale, limit, factor, rules.pace(arguments, RULE), used, stream


@triton.jit
def update_kernel(
    table: tl.tensor, KINDS: tl.constexpr, RULE: tl.constexpr, SQUARES: tl.constexpr
) -> None:
    inv_scale = inverse_scale(table)
    limit, factor, skipped = decide(table)
    steps = skipped == 0
    if steps & (tl.program_id(0) == 0):
        move_counts(table, True)
    entry, chunk, stop = own_chunks(table)
    while chunk < stop:
        grad, weight, numel, kind, first, last = read_entry(table, entry, chunk, stop)
        own = parameters_of(table) + entry * PARAMETER_WORDS
        unscales = (tl.load(own + UNSCALES) != 0) & (inv_scale != 1.0)
        span = first * CHUNK, tl.minimum(last * CHUNK, numel)
        pace = pace_of(table, entry, (inv_scale, limit, factor), RULE)
        for i in tl.static_range(len(KINDS)):
            if (kind == KINDS[i]) & (steps | unscales):
                update_chunks(
                    addresses_of(grad, weight, own),
                    span,
                    pace,
                    steps,
                    unscales,
                    KINDS[i],
                    RULE,
                    SQUARES,
                )
        chunk += last - first
        entry += 1
