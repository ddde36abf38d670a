"""The second launch of an optimizer's step: the verdict, then csrc/update.h in Triton."""

import triton
import triton.language as tl

from .decide import decide
from .elements import (
    FLOAT32,
    item_size,
    narrow,
    rounded,
    widen,
    working_type,
)
from .header import SLOTS, number, scalar
from .reduce import counts_of, move_counts
from .table import (
    CHUNK,
    EDGE,
    MASTER,
    SLOT_WORDS,
    STEPS,
    THREADS,
    aligned_at,
    edge,
    own_chunks,
    read_entry,
    slots_of,
)
from .verdict import clamped, inverse_scale

# `lr` as a scalar, the two betas, eps, the weight decay, maximize, decoupled and nesterov.
GROUP_WORDS = tl.constexpr(9)


@triton.constexpr_function
def dtypes_of(kind: int) -> tuple[int, int, int]:
    """The gradient's, the weight's and the state's."""
    return kind // 4 % 4, kind % 4, FLOAT32.value if kind >= MASTER.value else kind % 4


@triton.jit
def biases(beta1: tl.tensor, beta2: tl.tensor, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``1 - beta**steps``, by squaring."""
    bits = tl.minimum(tl.maximum(steps, 0.0), 1e18).to(tl.int64)
    power1 = tl.full((), 1.0, tl.float64)
    power2 = power1
    while bits != 0:
        odd = bits & 1 != 0
        power1, power2 = (
            tl.where(odd, power1 * beta1, power1),
            tl.where(odd, power2 * beta2, power2),
        )
        beta1, beta2, bits = beta1 * beta1, beta2 * beta2, bits >> 1
    return 1.0 - power1, 1.0 - power2


@triton.jit
def pace_of(
    table: tl.tensor, entry: tl.tensor, scaling: tl.tuple, ADAM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """What one tensor's elements share in one step, in float64."""
    inv_scale, limit, factor = scaling
    slots = slots_of(table)
    slot = slots + entry * SLOT_WORDS
    group = slots + tl.load(table + SLOTS) * SLOT_WORDS + tl.load(slot + STEPS + 1) * GROUP_WORDS
    steps = tl.load(counts_of(table) + entry, tl.load(slot + STEPS) != 0, -1.0).to(tl.float64)
    lr, beta1, beta2 = scalar(group), number(group + 2), number(group + 3)
    eps, weight_decay, decoupled = number(group + 4), number(group + 5), tl.load(group + 7) != 0
    factor = tl.where(tl.load(group + 6) != 0, factor * -1.0, factor)
    decay = tl.where(decoupled, 0.0, weight_decay)
    if ADAM:
        bias1, bias2 = biases(beta1, beta2, steps + 1.0)
        shrink = tl.where(decoupled, 1.0 - lr * weight_decay, 1.0)
        return (
            inv_scale, limit, factor, decay, beta1, lr / bias1, 1.0 - beta1,
            beta2, 1.0 - beta2, 1.0 / tl.sqrt(bias2), eps, shrink,
        )  # fmt: skip
    else:
        take1 = tl.where(steps == 0, 1.0, 1.0 - beta2)  # The first gradient is not dampened.
        return inv_scale, limit, factor, decay, beta1, lr, take1, tl.load(group + 8)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def tile(
    address: tl.tensor, at: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to ``WHOLE`` aligned elements, or if that is 0 to an edge, and which of them exist.
    None does in a tensor that the rule does not use."""
    if WHOLE > 0:
        # Triton 3.9's interpreter spoils a mask that is broadcast after the comparison.
        exist = address + tl.zeros((WHOLE,), tl.int64) != 0
        return aligned_at(address, at, DTYPE) + tl.arange(0, WHOLE), exist
    else:
        return edge(address, at, tl.where(address != 0, end, at), DTYPE)


@triton.jit
def advance(
    addresses: tl.tuple,
    at: tl.tensor,
    end: tl.tensor,
    pace: tl.tuple,
    KIND: tl.constexpr,
    ADAM: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    GRAD: tl.constexpr = dtypes_of(KIND)[0]
    WEIGHT: tl.constexpr = dtypes_of(KIND)[1]
    STATE: tl.constexpr = dtypes_of(KIND)[2]
    # Every load comes before the first store, so that they are in flight together.
    grads, inside = tile(addresses[0], at, end, GRAD, WHOLE)
    weights, inside = tile(addresses[1], at, end, WEIGHT, WHOLE)
    firsts, has_first = tile(addresses[2], at, end, STATE, WHOLE)
    grad = widen(tl.load(grads, inside), GRAD)
    weight = widen(tl.load(weights, inside), WEIGHT)
    first = widen(tl.load(firsts, has_first, 0), STATE)
    if ADAM:
        seconds, inside = tile(addresses[3], at, end, STATE, WHOLE)
        largests, has_largest = tile(addresses[4], at, end, STATE, WHOLE)
        second = widen(tl.load(seconds, inside), STATE)
        largest = widen(tl.load(largests, has_largest, 0), STATE)
    if KIND >= MASTER:
        masters, inside = tile(addresses[5], at, end, STATE, WHOLE)
        master = tl.load(masters, inside)
        weight = tl.where(rounded(master, WEIGHT) == weight, master, weight)

    inv_scale, limit, factor, decay, keep1, rate, take1 = pace[:7]
    # Two products, because a large loss scale times a small factor leaves float32's range.
    grad = clamped(grad * inv_scale, limit) * factor
    grad = tl.where(decay != 0, grad + weight * decay, grad)
    first = first * keep1 + grad * take1
    if ADAM:
        keep2, take2, inv_root_bias, eps, shrink = pace[7:]
        second = second * keep2 + grad * take2 * grad
        is_larger = (largest > second) | (largest != largest)
        largest = tl.where(is_larger, largest, second)
        weight = weight * shrink - divide(first, sqrt(largest) * inv_root_bias + eps) * rate
        tl.store(seconds, narrow(second, STATE), inside)
        tl.store(largests, narrow(largest, STATE), has_largest)
    else:
        direction = tl.where(pace[7] != 0, grad + first * keep1, first)
        weight -= tl.where(addresses[2] != 0, direction, grad) * rate
    tl.store(firsts, narrow(first, STATE), has_first)
    tl.store(weights, narrow(weight, WEIGHT), inside)
    if KIND >= MASTER:
        tl.store(masters, weight, inside)


@triton.jit
def update_chunks(
    addresses: tl.tuple,
    at: tl.tensor,
    end: tl.tensor,
    wide_pace: tl.tuple,
    KIND: tl.constexpr,
    ADAM: tl.constexpr,
) -> None:
    STATE: tl.constexpr = dtypes_of(KIND)[2]
    WHOLE: tl.constexpr = THREADS * 16 // item_size(STATE)  # 16 bytes of each state a thread.
    pace = [each.to(working_type(STATE)) for each in wide_pace]
    grad, weight, first, second, largest, master = addresses
    aligned = (grad | weight | first | second | largest | master) & 15 == 0
    while aligned & (at + WHOLE <= end):
        advance(addresses, at, end, pace, KIND, ADAM, WHOLE)
        at += WHOLE
    while at < end:
        advance(addresses, at, end, pace, KIND, ADAM, 0)
        at += EDGE


@triton.jit
def update_kernel(table: tl.tensor, KINDS: tl.constexpr, ADAM: tl.constexpr) -> None:
    inv_scale = inverse_scale(table)
    limit, factor, skipped = decide(table)
    if skipped == 0:
        if tl.program_id(0) == 0:
            move_counts(table, True)
        entry, chunk, stop = own_chunks(table)
        while chunk < stop:
            grad, weight, numel, kind, first, last = read_entry(table, entry, chunk, stop)
            at, end = first * CHUNK, tl.minimum(last * CHUNK, numel)
            pace = pace_of(table, entry, (inv_scale, limit, factor), ADAM)
            slot = slots_of(table) + entry * SLOT_WORDS
            addresses = (
                grad, weight, tl.load(slot), tl.load(slot + 1), tl.load(slot + 2), tl.load(slot + 3)
            )  # fmt: skip
            for i in tl.static_range(len(KINDS)):
                if kind == KINDS[i]:
                    update_chunks(addresses, at, end, pace, KINDS[i], ADAM)
            chunk += last - first
            entry += 1
