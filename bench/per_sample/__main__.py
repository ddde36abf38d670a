"""Times per-sample gradients beside their references: ``python -m bench.per_sample``.

Opacus is optional: ``pip install opacus``.
"""

from __future__ import annotations

import argparse
import sys
import time
import warnings

import torch

from bench.memory import peak_bytes
from bench.per_sample.cases import CASES
from bench.timing import Timing


def measure(name: str, rounds: int, clock: str) -> None:
    torch.manual_seed(0)
    try:
        calls = CASES[name]()
    except ImportError as error:
        print(f"{name} is skipped: {error}", file=sys.stderr)
        return
    now = getattr(time, clock)
    results = {label: call() for label, call in calls.items()}  # also the warm-up
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(rounds):
        for label, call in calls.items():
            start = now()
            call()
            times[label].append(now() - start)
    ours = results["fastclip"]
    for label, call in calls.items():
        timing, result = Timing.of(times[label]), results[label]
        ratio = timing.median / Timing.of(times["fastclip"]).median
        megabytes = min(peak_bytes(call) for _ in range(2)) / 1e6
        difference = ""
        if result is not None and ours is not None and result is not ours:
            difference = f"{(result - ours).norm() / ours.norm():.0e}"
        print(
            f"| {name} | {label} | {timing} | {ratio:.2f} | {megabytes:,.0f} | {difference} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.per_sample", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5, help="timed calls of each, at least 2")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--clock",
        choices=["perf_counter", "process_time"],
        default="perf_counter",
        help="process_time, on one thread, is steadier on a busy machine",
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("error", "jacobian fell back")
    print(
        f"torch {torch.__version__}, {options.threads} thread(s); "
        f"medians of {options.rounds} alternating calls\n"
    )
    print("| Case | Method | Time | Times fastclip | Peak MB | Result differs by |")
    print("|---" * 6 + "|")
    for name in options.cases:
        measure(name, options.rounds, options.clock)


if __name__ == "__main__":
    main()
