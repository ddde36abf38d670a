"""Limits that follow the recent norms: csrc/threshold.h in Triton, for a launch of one program."""

import triton
import triton.language as tl

from .elements import FLOAT64, INF, pointer
from .header import number
from .table import THREADS

SEEDS = tl.constexpr(4)
OUTLIER = tl.constexpr(2.5)
BURST = tl.constexpr(10.0)
TO_DEVIATION = tl.constexpr(1.4826)


@triton.jit
def ranked(history: tl.tensor, length: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The ``rank``-th smallest. Each round halves the range of bit patterns, and moves one of its
    ends to a number in the history."""
    low, high = tl.full((), 0.0, tl.float64), tl.full((), INF, tl.float64)
    while low < high:
        bits = low.to(tl.int64, bitcast=True)
        bits += (high.to(tl.int64, bitcast=True) - bits) >> 1
        middle = bits.to(tl.float64, bitcast=True)
        count = tl.zeros((THREADS,), tl.int32)
        below, above = count.to(tl.float64) + low, count.to(tl.float64) + high
        at = tl.full((), 0, tl.int64)
        while at < length:
            index = at + tl.arange(0, THREADS)
            x = tl.load(history + index, index < length, INF)
            count += (x <= middle).to(tl.int32)
            below = tl.where((x <= middle) & (x > below), x, below)
            above = tl.where((x > middle) & (x < above), x, above)
            at += THREADS
        if tl.sum(count, 0) > rank:
            high = tl.max(below, 0)
        else:
            low = tl.min(above, 0)
    return low


@triton.jit
def percentile_of(history: tl.tensor, length: tl.tensor, q: tl.tensor) -> tl.tensor:
    position = q / 100.0 * (length - 1).to(tl.float64)
    rank = position.to(tl.int64)
    share = position - rank.to(tl.float64)
    below = ranked(history, length, rank)
    above = below
    if share > 0:
        above = ranked(history, length, rank + 1)
    return below + (above - below) * share


@triton.jit
def follow_percentile(
    history: tl.tensor, length: tl.tensor, settings: tl.tuple, norm: tl.tensor, records: tl.tensor
) -> tl.tensor:
    q, limit, low, high = settings
    if tl.load(history) >= 0:
        limit = tl.minimum(tl.maximum(percentile_of(history, length, q), low), high)
    at = tl.full((), 0, tl.int64)
    while records & (at < length):
        index = at + tl.arange(0, THREADS)
        later = tl.load(history + index + 1, index + 1 < length, 0.0)
        tl.debug_barrier()  # Every thread has read what is about to be written.
        tl.store(history + index, tl.where(index + 1 < length, later, norm), index < length)
        at += THREADS
    return limit


@triton.jit
def take_median(seeds: tl.tensor, length: tl.tensor, keeps: tl.constexpr) -> tl.tensor:
    """Leaves each number's distance from the median if it ``keeps``, and otherwise zeros."""
    tl.debug_barrier()  # Every thread has written.
    median = percentile_of(seeds, length, tl.full((), 50.0, tl.float64))
    at = tl.full((), 0, tl.int64)
    while at < length:
        index = at + tl.arange(0, THREADS)
        distance = tl.abs(tl.load(seeds + index, index < length, 0.0) - median)
        tl.debug_barrier()  # Every thread has read what is about to be written.
        tl.store(seeds + index, distance if keeps else tl.zeros_like(distance), index < length)
        at += THREADS
    return median


@triton.jit
def follow_zscore(
    history: tl.tensor, length: tl.tensor, settings: tl.tuple, norm: tl.tensor, records: tl.tensor
) -> tl.tensor:
    alpha, z, warmup, high = settings
    count, mean, variance = tl.load(history), tl.load(history + 1), tl.load(history + 2)
    outliers, deviation = tl.load(history + 3), tl.sqrt(variance)
    padded = deviation + tl.full((), 1e-6, tl.float64)
    score = (norm - mean) / padded
    is_spike = (count >= warmup) & (score > z)
    limit = tl.where(is_spike, tl.minimum(mean + deviation * (z * z) / score, high), high)

    tl.debug_barrier()  # Every thread has read the history.
    if records:
        count += 1.0
        if count > warmup:
            cap = tl.where(z < OUTLIER, z, OUTLIER)
            outliers = tl.where(norm > mean + padded * cap, outliers + 1.0, 0.0)
            capped = tl.minimum(norm, mean + padded * tl.where(outliers > BURST, outliers, cap))
            mean = mean * alpha + capped * (1.0 - alpha)
            variance = variance * alpha + (capped - mean) * (capped - mean) * (1.0 - alpha)
        else:
            seeds = history + SEEDS
            tl.store(seeds + count.to(tl.int64) - 1, norm)
            if count == warmup:
                mean = take_median(seeds, length - SEEDS, keeps=True)
                deviation = take_median(seeds, length - SEEDS, keeps=False)
                deviation *= tl.full((), TO_DEVIATION, tl.float64)
                variance = deviation * deviation
        tl.store(history, count)
        tl.store(history + 1, mean)
        tl.store(history + 2, variance)
        tl.store(history + 3, outliers)
    return limit


@triton.jit
def follow(threshold: tl.tensor, norm: tl.tensor, found_inf: tl.tensor) -> tl.tensor:
    """Gives the limit, then adds the norm to the history."""
    history, length = pointer(tl.load(threshold), FLOAT64), tl.load(threshold + 1)
    at = threshold + 3
    settings = number(at), number(at + 1), number(at + 2), number(at + 3)
    records = (norm > 0) & (found_inf == 0)  # A norm of zero says nothing about scale.
    if tl.load(threshold + 2) != 0:
        limit = follow_zscore(history, length, settings, norm, records)
    else:
        limit = follow_percentile(history, length, settings, norm, records)
    return limit
