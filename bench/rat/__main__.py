"""Times one RAT update: ``python -m bench.rat``.

The peers are optional: ``pip install --no-deps torchjd asdfghjkl``.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch

import fastclip
from bench.memory import peak_bytes
from bench.rat.contenders import CONTENDERS, Update
from bench.rat.problems import SIZES, Problem, make_problem
from bench.timing import Timing


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@dataclass
class Entry:
    problem: Problem
    update: Update
    totals: list[float] = field(default_factory=list)
    phases: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def run(self) -> torch.Tensor:
        self.problem.policy.zero_grad()
        for _ in self.update():
            pass
        return fastclip.flat_grads(self.problem.policy.parameters())

    def time(self) -> None:
        device = self.problem.ratio.device
        self.problem.policy.zero_grad()
        start = last = _now(device)
        for phase in self.update():
            now = _now(device)
            self.phases[phase].append(now - last)
            last = now
        self.totals.append(_now(device) - start)

    def peak_megabytes(self) -> float:
        """What one update adds, at its peak, to the memory that the process holds."""
        device = self.problem.ratio.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            self.run()
            return (torch.cuda.max_memory_allocated(device) - before) / 1e6
        return peak_bytes(self.run) / 1e6


def measure(name: str, contenders: list[str], rounds: int, device: torch.device) -> None:
    entries = {}
    for contender in contenders:
        problem = make_problem(name, device)
        try:
            entries[contender] = Entry(problem, CONTENDERS[contender](problem))
        except ImportError as error:
            print(f"{contender} is skipped: {error}", file=sys.stderr)
    steps = {contender: entry.run() for contender, entry in entries.items()}  # also the warm-up
    for _ in range(rounds):
        for entry in entries.values():
            entry.time()
    ours = statistics.median(entries["fastclip"].totals)
    for contender, entry in entries.items():
        timing = Timing.of(entry.totals)
        difference = (steps[contender] - steps["fastclip"]).norm() / steps["fastclip"].norm()
        phases = (f"{k} {1e3 * statistics.median(v):,.1f}" for k, v in entry.phases.items())
        cells = [name, SIZES[name][2], contender, timing, f"{timing.median / ours:.1f}"]
        cells += [f"{entry.peak_megabytes():,.0f}", f"{difference:.0e}", "; ".join(phases)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rat", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=SIZES, default=list(SIZES)[1:])
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[name for name in CONTENDERS if name != "fastclip"],
        help="default: all, but only asdl at 4,096 samples, where the others take a minute a call",
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed calls of each, at least 2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(options.threads)
    print(
        f"torch {torch.__version__}, {options.device}, {options.threads} threads, "
        f"{fastclip.info()['cpu_isa']}; medians of {options.rounds} alternating calls\n"
    )
    print(
        "| Problem | N | Method | Time | Times fastclip | Peak MB | Step differs by | Phases, ms |"
    )
    print("|---" * 8 + "|")
    for name in options.problems:
        peers = options.peers
        if peers is None:
            peers = ["asdl"] if SIZES[name][2] > 1024 else ["textbook", "torchjd", "asdl"]
            peers += ["graph"] if options.device.type == "cuda" else []
        measure(name, ["fastclip", *peers], options.rounds, options.device)


if __name__ == "__main__":
    main()
