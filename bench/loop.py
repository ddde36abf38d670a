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

        race({str(i): partial(train, i) for i in range(len(steps))}, lambda: None, self.seconds)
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


def adamw(jobs: list[str], seconds: float) -> Iterator[Row]:
    """AdamW, and how many times faster it is than torch's foreach clip and fused optimizer."""
    for job in jobs:
        loop = Loop(job, seconds)
        best = loop.torchs("AdamW", foreach=True, fused=True)
        theirs, ours = loop.race(best, loop.ours("AdamW"))
        again, clipper = loop.race(best, loop.clipper())
        yield {
            "Model": f"`{job}`",
            "torch": str(theirs),
            "`fastclip.optim`": f"{ours}, **{theirs.median / ours.median:.3g}x**",
            "`Clipper` over torch's": f"{clipper}, **{again.median / clipper.median:.3g}x**",
        }


def rules(jobs: list[str], seconds: float) -> Iterator[Row]:
    """The other rules on `ppo`, beside torch's defaults."""
    for name in ("RMSprop", "Adagrad"):
        loop = Loop("ppo", seconds)
        theirs, ours = loop.race(loop.torchs(name), loop.ours(name))
        yield {"Rule": name, "fastclip": str(ours), "torch": beside(theirs, ours)}


def groups(jobs: list[str], seconds: float) -> Iterator[Row]:
    """AdamW on `ppo` in two groups, with one limit and with a limit for each."""
    loop = Loop("ppo", seconds)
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
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    for table in map(TABLES.__getitem__, options.tables or TABLES):
        print_table(table.__doc__, table(options.jobs, options.seconds))


if __name__ == "__main__":
    main()
