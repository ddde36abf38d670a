"""Times ``solve`` as the samples outgrow the parameters: ``python -m bench.rat.samples``."""

import argparse
import functools

import torch
from torch import nn

import fastclip
from bench.memory import peak_bytes
from bench.timing import race

SAMPLES = (1024, 2433, 2434, 2800, 3200, 4096, 20_000, 200_000)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rat.samples", description=__doc__)
    parser.add_argument("--samples", nargs="+", type=int, default=SAMPLES)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 1))
    print(f"torch {torch.__version__}, {options.threads} threads, 1,217 parameters\n")
    print("| N | solve | Centred | Peak MB |\n|---|---|---|---|")
    for samples in options.samples:
        jac = fastclip.per_sample.jacobian(model, model, torch.randn(samples, 17))
        solve = functools.partial(fastclip.rat.solve, jac, torch.randn(samples))
        calls = {"plain": solve, "centred": functools.partial(solve, center=True)}
        times = race(calls, lambda: None, seconds=1, min_rounds=2)
        peak = peak_bytes(solve) / 1e6
        print(f"| {samples:,} | {times['plain']} | {times['centred']} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
