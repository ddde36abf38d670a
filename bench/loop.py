"""The step where a user meets it: `python -m bench.loop [TABLE...] [--jobs JOB...]`.

The clip, the optimizer and `zero_grad` are timed after a real forward and backward pass, which
leaves the caches cold. Two contenders take turns on one model, and every step really clips.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastclip
from bench.jobs import JOBS
from bench.timing import Timing, beside, print_table, race

MAX_NORM = 1e-3
Step = Callable[[], object]
Row = dict[str, str]


class Loop:
    def __init__(self, job: str, seconds: float) -> None:
        torch.manual_seed(0)
        (model, self.loss), self.seconds = JOBS[job](), seconds
        self.weights: list[Tensor] = [each for each in model.parameters() if each.requires_grad]

    def race(self, *steps: Step) -> list[Timing]:
        spent: list[list[float]] = [[] for _ in steps]

        def train(i: int) -> None:
            self.loss().backward()
            start = time.perf_counter()
            steps[i]()
            spent[i].append(time.perf_counter() - start)

        turns = {str(i): partial(train, i) for i in range(len(steps))}
        race(turns, lambda: None, self.seconds, min_rounds=15)
        self.loss().backward()
        assert fastclip.get_total_norm([each.grad for each in self.weights]) > MAX_NORM  # type: ignore[misc]
        for weight in self.weights:
            weight.grad = None
        return [Timing.of(times[1:]) for times in spent]

    def torchs(self, name: str, foreach: bool | None = None, **options: Any) -> Step:
        optimizer = getattr(torch.optim, name)(self.weights, 1e-5, **options)

        def step() -> None:
            nn.utils.clip_grad_norm_(self.weights, MAX_NORM, foreach=foreach)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def ours(self, name: str, groups: Any = None) -> Step:
        optimizer = getattr(fastclip.optim, name)(groups or self.weights, 1e-5, max_norm=MAX_NORM)
        return lambda: (optimizer.step(), optimizer.zero_grad())

    def clipper(self) -> Step:
        optimizer = torch.optim.AdamW(self.weights, 1e-5)
        clipper = fastclip.Clipper(optimizer, MAX_NORM)
        return lambda: (clipper.step(), optimizer.zero_grad())


def adamw(options: argparse.Namespace) -> Iterator[Row]:
    """AdamW, and how many times faster it is than torch's foreach clip and fused optimizer."""
    speedups = {}
    for job in options.jobs:
        loop = Loop(job, options.seconds)
        best = loop.torchs("AdamW", foreach=True, fused=True)
        theirs, ours = loop.race(best, loop.ours("AdamW"))
        again, clipper = loop.race(best, loop.clipper())
        speedups[job] = theirs.median / ours.median, again.median / clipper.median
        yield {
            "Model": f"`{job}`",
            "torch": str(theirs),
            "`fastclip.optim`": f"{ours}, **{speedups[job][0]:.3g}x**",
            "`Clipper` over torch's": f"{clipper}, **{speedups[job][1]:.3g}x**",
        }
    if options.figure:
        draw(speedups).savefig(options.figure, dpi=100)


def draw(speedups: dict[str, tuple[float, float]]) -> Figure:
    figure = Figure(figsize=(7.5, 2.4), layout="constrained")
    axes = figure.subplots()
    for i, label in enumerate(("fastclip.optim.AdamW", "Clipper over torch's AdamW")):
        places = [at + 0.38 * (i - 0.5) for at in range(len(speedups))]
        bars = axes.bar(places, [pair[i] for pair in speedups.values()], 0.36, label=label)
        axes.bar_label(bars, fmt="%.1fx")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set(xticks=range(len(speedups)), xticklabels=list(speedups))
    axes.set(title="Clip, step and zero_grad, in a training loop", ylabel="times faster than torch")
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def rules(options: argparse.Namespace) -> Iterator[Row]:
    """The other rules on `ppo`, beside torch's defaults."""
    for name in ("RMSprop", "Adagrad"):
        loop = Loop("ppo", options.seconds)
        theirs, ours = loop.race(loop.torchs(name), loop.ours(name))
        yield {"Rule": name, "fastclip": str(ours), "torch": beside(theirs, ours)}


def groups(options: argparse.Namespace) -> Iterator[Row]:
    """AdamW on `ppo` in two groups, with one limit and with a limit for each."""
    loop = Loop("ppo", options.seconds)
    halves = loop.weights[:7], loop.weights[7:]
    one, two = loop.race(
        loop.ours("AdamW", [{"params": half} for half in halves]),
        loop.ours("AdamW", [{"params": half, "max_norm": MAX_NORM} for half in halves]),
    )
    yield {"One limit": str(one), "Two limits": beside(two, one)}


TABLES = {each.__name__: each for each in (adamw, rules, groups)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.loop", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seconds", type=float, default=3.0, help="at least, for each race")
    parser.add_argument("--figure", help="a file in which to draw the first table")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    for table in map(TABLES.__getitem__, options.tables or TABLES):
        print_table(table.__doc__, table(options))


if __name__ == "__main__":
    main()
