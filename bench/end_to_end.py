"""The share of a training step that clipping takes: `python -m bench.end_to_end [NAME...]`.

The GPT-2 rows need `transformers`. Weights and data are random, and every step really clips.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fastclip
from bench.jobs import JOBS
from bench.timing import Timing, race

MAX_NORM = 0.01
CLIPS: dict[str, Callable[..., Tensor]] = {
    "torch foreach=True": partial(nn.utils.clip_grad_norm_, foreach=True),
    "torch foreach=False": partial(nn.utils.clip_grad_norm_, foreach=False),
    "fastclip": fastclip.clip_grad_norm_,
}


def measure(name: str, seconds: float) -> str:
    """A row of the table. Each clip is timed inside its step, with the caches as they are there."""
    torch.manual_seed(0)
    model, loss = JOBS[name]()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    spent: dict[str, list[float]] = {clip: [] for clip in CLIPS}

    def step(clip: str) -> None:
        loss().backward()
        start = time.perf_counter()
        norm = CLIPS[clip](model.parameters(), MAX_NORM)
        spent[clip].append(time.perf_counter() - start)
        assert norm > MAX_NORM
        optimizer.step()
        optimizer.zero_grad()

    steps = race({clip: partial(step, clip) for clip in CLIPS}, lambda: None, seconds)
    clips = {clip: Timing.of(times[1:]) for clip, times in spent.items()}
    theirs = min(CLIPS.keys() - {"fastclip"}, key=lambda clip: clips[clip].median)
    cells = [
        f"{clips[clip]} | {steps[clip]} | {clips[clip].median / steps[clip].median:.1%}"
        for clip in (theirs, "fastclip")
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--seconds", type=float, default=10.0, help="at least, for each row")
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    print("| Job | torch's clip | Step | Share | fastclip's clip | Step | Share |")
    print("|---" * 7 + "|")
    for name in options.names or JOBS:
        print(measure(name, options.seconds), flush=True)


if __name__ == "__main__":
    main()
