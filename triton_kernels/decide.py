"""From the partials to the verdict and the results.

Every program of the second launch adds up the same partials in the same order, so all of them reach
the same verdict without talking to each other.
"""

import triton
import triton.language as tl

from .elements import BFLOAT16, FLOAT32, FLOAT64, INF, narrow, pointer
from .header import (
    CLIP_VALUE,
    FOUND_INF,
    JUDGED,
    MAX_NORM,
    NORM,
    NORMS,
    ORDER,
    PARTIALS,
    REPORT,
    SKIP_ABOVE,
    SKIPS,
    THRESHOLD_WORDS,
    THRESHOLDS,
    TOTAL_NORM,
    WIDE,
    number,
    scalar,
    workspace_of,
)
from .reduce import L2, join_all
from .table import MAX_PROGRAMS
from .threshold import follow
from .verdict import UNSQUARABLE, clip_factor, is_finite, kept


@triton.jit
def norm_of(partials: tl.tensor, count: tl.tensor, order: tl.tensor) -> tl.tensor:
    index = tl.arange(0, MAX_PROGRAMS)
    total = join_all(tl.load(partials + index, index < count, 0.0), order)
    return tl.where(order == L2, tl.sqrt(total), total)


@triton.jit
def norms_of(table: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Before and after the clamp."""
    partials, count, order = workspace_of(table), tl.load(table + PARTIALS), tl.load(table + ORDER)
    if count > 0:
        raw = norm_of(partials, count, order)
        clamped = raw
        if number(table + CLIP_VALUE) != INF:
            clamped = norm_of(partials + count, count, order)
    elif tl.load(table + REPORT) != 0:
        given = pointer(tl.load(table + TOTAL_NORM + 1), FLOAT64)
        raw, clamped = tl.load(given), tl.load(given + 1)
    else:
        raw = scalar(table + TOTAL_NORM)
        clamped = raw
    return raw, clamped


@triton.jit
def findings_of(table: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two norms, the one to clip by, and ``found_inf``."""
    wide = tl.load(table + WIDE) != 0
    raw, clamped = norms_of(table)
    # The clamp must not hide an overflow.
    total = kept(tl.where(is_finite(kept(raw, wide)), clamped, raw), wide)
    guards = tl.load(table + REPORT) != 0
    found_inf = (scalar(table + FOUND_INF) != 0) | (guards & (is_finite(total) == 0))
    return raw, clamped, total, found_inf


@triton.jit
def put(address: tl.tensor, value: tl.tensor, dtype: tl.tensor) -> None:
    tl.store(pointer(address, FLOAT64), value, dtype == FLOAT64)
    tl.store(pointer(address, FLOAT32), value.to(tl.float32), dtype == FLOAT32)


@triton.jit
def publish(
    table: tl.tensor,
    findings: tl.tuple,
    max_norm: tl.tensor,
    factor: tl.tensor,
    skipped: tl.tensor,
) -> None:
    raw, clamped, total, found_inf = findings
    norms, norm = tl.load(table + NORMS), tl.load(table + NORM)
    if norms != 0:
        tl.store(pointer(norms, FLOAT64), raw)
        tl.store(pointer(norms, FLOAT64) + 1, clamped)
    if norm != 0:
        dtype = tl.load(table + NORM + 1)
        put(norm, total, dtype)
        tl.store(pointer(norm, BFLOAT16), narrow(total, BFLOAT16), dtype == BFLOAT16)
    report = table + REPORT
    if tl.load(report) != 0:
        working = FLOAT32 + tl.load(table + WIDE)
        put(tl.load(report), raw, working)
        put(tl.load(report + 1), total, working)
        put(tl.load(report + 2), max_norm, working)
        put(tl.load(report + 3), total * factor, working)
        tl.store(tl.load(report + 4).to(tl.pointer_type(tl.int8)), found_inf.to(tl.int8))
        tl.store(tl.load(report + 5).to(tl.pointer_type(tl.int8)), skipped.to(tl.int8))
        tl.store(pointer(tl.load(report + 6), FLOAT32), tl.where(found_inf, 1.0, 0.0))
        if tl.load(table + SKIPS) != 0:
            count_skip(tl.load(table + SKIPS).to(tl.pointer_type(tl.int64)), skipped)


@triton.jit
def count_skip(skips: tl.tensor, skipped: tl.tensor) -> None:
    total = tl.load(skips) + skipped.to(tl.int64)
    in_a_row = tl.where(skipped, tl.load(skips + 1) + 1, 0)
    alarms = tl.load(skips + 3) + (in_a_row > tl.load(skips + 2)).to(tl.int64)
    tl.debug_barrier()  # Every thread has read them.
    tl.store(skips, total)
    tl.store(skips + 1, in_a_row)
    tl.store(skips + 3, alarms)


@triton.jit
def conclude(table: tl.tensor, findings: tl.tuple, publishes: tl.tensor) -> tuple[tl.tensor, ...]:
    _raw, _clamped, total, found_inf = findings
    wide = tl.load(table + WIDE) != 0
    max_norm, guards = kept(scalar(table + MAX_NORM), wide), tl.load(table + REPORT) != 0
    bad_limit = guards & ((max_norm >= 0) == 0)
    max_norm = tl.where(bad_limit, 0.0, max_norm)
    factor = tl.where(found_inf, 1.0, clip_factor(max_norm, total, wide))
    is_within = (total <= kept(scalar(table + SKIP_ABOVE), wide)) & (total * factor < UNSQUARABLE)
    skipped = found_inf | bad_limit | (guards & (is_within == 0))
    if publishes:
        publish(table, findings, max_norm, factor, skipped)
    return tl.where(found_inf, INF, number(table + CLIP_VALUE)), factor, skipped


@triton.jit
def decide(table: tl.tensor) -> tuple[tl.tensor, ...]:
    """The clamp, the factor, and whether the step is skipped."""
    publishes = (tl.program_id(0) == 0) & (tl.load(table + JUDGED) == 0)
    return conclude(table, findings_of(table), publishes)


@triton.jit
def judge_kernel(table: tl.tensor) -> None:
    """The verdict as a launch of one program: when nothing is written, and under a threshold.

    A threshold's limit is left in the table, where the launch that writes finds it as a number.
    """
    findings = findings_of(table)
    which = tl.full((), 0, tl.int32)
    while which < 2:
        threshold = table + THRESHOLDS + which * THRESHOLD_WORDS
        if tl.load(threshold) != 0:
            limit = follow(threshold, findings[2], findings[3])
            tl.store(table + MAX_NORM + 2 * which, limit.to(tl.int64, bitcast=True))
            tl.debug_barrier()
        which += 1
    conclude(table, findings, tl.full((), 1, tl.int1))
