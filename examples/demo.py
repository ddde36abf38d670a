"""Trains one small language model twice, side by side: with torch's step and with fastclip's."""

import argparse
import statistics
import sys
import time

import torch
from language_model import LanguageModel, batch

import fastclip

MAX_NORM = 0.5


class Run:
    """With torch at its fastest: its clip, then its fused AdamW."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = LanguageModel()
        self.parameters = list(self.model.parameters())
        self.optimizer = self.make_optimizer()
        self.seconds: list[float] = []

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters, 2e-3, fused=True)

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_NORM)
        self.optimizer.step()

    def step(self, text: torch.Tensor) -> float:
        loss = self.model(text)
        loss.backward()
        start = time.perf_counter()
        self.update()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        return loss.item()


class FastclipRun(Run):
    optimizer: fastclip.optim.AdamW

    def make_optimizer(self) -> torch.optim.Optimizer:
        return fastclip.optim.AdamW(self.parameters, 2e-3, max_norm=MAX_NORM)

    def update(self) -> None:
        self.optimizer.step()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = max(parser.parse_args().steps, 1)

    runs = Run(), FastclipRun()
    gap, clipped = 0.0, 0
    print("step  loss with torch  loss with fastclip")
    for step in range(1, steps + 1):
        theirs, ours = (run.step(batch(step)) for run in runs)
        gap = max(abs(theirs - ours), gap)
        result = runs[1].optimizer.last_clip
        clipped += result is not None and bool(result.total_norm > MAX_NORM)
        if step == 1 or step % 25 == 0:
            print(f"{step:4}  {theirs:15.5f}  {ours:18.5f}")

    theirs, ours = (statistics.median(run.seconds) * 1e6 for run in runs)
    print(f"\n{clipped} of {steps} steps clipped. The losses differ by at most {gap:.1e}.")
    print(
        f"Inside the loop, the clip, AdamW and zero_grad took {theirs:.0f} us with torch's fused "
        f"optimizer and {ours:.0f} us with fastclip: {theirs / ours:.1f} times faster, on the "
        f"{fastclip.info()['cpu_isa']} kernels."
    )
    # The norms differ in their last bits, and training slowly magnifies that.
    return 0 if gap < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
