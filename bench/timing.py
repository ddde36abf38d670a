"""Times contenders in turn, so that they share whatever the machine is doing."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class Timing(NamedTuple):
    """Seconds a call: the quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        return cls(*statistics.quantiles(samples, n=4))

    def __str__(self) -> str:
        units = ("s", 1.0), ("ms", 1e3), ("µs", 1e6)
        unit, scale = next((u for u in units if self.median * u[1] >= 0.9995), units[-1])
        spread = (self.high - self.low) / 2 / self.median
        return f"{self.median * scale:.3g} {unit} ±{spread:.0%}"


def beside(theirs: Timing, ours: Timing) -> str:
    return f"{theirs}, **{theirs.median / ours.median:.3g}x**"


def print_table(title: str | None, rows: Iterable[dict[str, str]]) -> None:
    for i, row in enumerate(rows):
        if i == 0:
            print(f"\n{title}\n\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)


def race(
    contenders: Mapping[str, Callable[[], object]],
    restore: Callable[[], object],
    seconds: float,
    min_rounds: int = 5,
) -> dict[str, Timing]:
    """Alternates single calls, each after an untimed ``restore``, for about ``seconds``."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        restore()
        call()
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < min_rounds or time.perf_counter() < deadline:
        rounds += 1
        # Shuffled, since a call inherits the caches and the heap of the one before it.
        for name, call in random.Random(rounds).sample(list(contenders.items()), len(contenders)):
            restore()
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: Timing.of(times) for name, times in samples.items()}
