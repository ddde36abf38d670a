"""A clip and then the optimizer on CPU, called back to back: `python -m bench.step [TABLE...]`.

Every step really clips. fastclip alternates with one peer at a time: the peers share torch's code,
so in one race they would keep it in the caches for each other. DeepSpeed's CPU Adam and
Stable-Baselines3 join in if they are installed.
"""

import argparse
import math
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from functools import cache, partial
from importlib.util import find_spec
from sys import stderr
from typing import Any

import torch
from torch import Tensor, nn

import fastclip
from bench.memory import peak_bytes
from bench.timing import Timing, beside, print_table, race
from bench.workloads import WORKLOADS

MAX_NORM = 1.0
Step = Callable[[], object]
Row = dict[str, str]


class Bench:
    """One workload. The contenders share its weights and gradients, and have their own state."""

    def __init__(self, name: str, seconds: float) -> None:
        torch.manual_seed(0)
        self.seconds = seconds
        self.weights: list[Tensor] = [nn.Parameter(torch.randn(shape)) for shape in WORKLOADS[name]]
        self.saved = [torch.randn_like(each) for each in self.weights]
        self.grads = [each.clone() for each in self.saved]
        for weight, grad in zip(self.weights, self.grads, strict=True):
            weight.grad = grad
        assert fastclip.get_total_norm(self.grads) > MAX_NORM

    def restore(self) -> None:
        torch._foreach_copy_(self.grads, self.saved)

    def race(self, contenders: dict[str, Step]) -> dict[str, Timing]:
        """A name with ``foreach=`` in it stands for the faster of its two forms."""
        times = race(contenders, self.restore, self.seconds, min_rounds=7)
        slowest_first = sorted(times, key=lambda name: -times[name].median)
        return {name.partition(" foreach=")[0]: times[name] for name in slowest_first}


def clipped(name: str, weights: list[Tensor], step: Step) -> dict[str, Step]:
    def both(foreach: bool) -> None:
        nn.utils.clip_grad_norm_(weights, MAX_NORM, foreach=foreach)
        step()

    return {f"{name} foreach={each}": partial(both, each) for each in (True, False)}


def torchs_factor(grads: list[Tensor]) -> Tensor:
    return (MAX_NORM / (nn.utils.get_total_norm(grads, foreach=True) + 1e-6)).clamp(max=1.0)


@cache
def deepspeed_adam() -> Any:
    if find_spec("deepspeed") is None:
        return None
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with redirect_stdout(stderr):
        from deepspeed.ops.adam import DeepSpeedCPUAdam
    return DeepSpeedCPUAdam


def adamw(names: list[str], seconds: float) -> Iterator[Row]:
    """AdamW in float32. Each peer's cell has its time, and how many times faster fastclip is."""

    def row(name: str) -> Row:
        bench = Bench(name, seconds)
        weights, grads = bench.weights, bench.grads
        ours = fastclip.optim.AdamW(weights, max_norm=MAX_NORM)
        fused, scaled = (torch.optim.AdamW(weights, fused=True) for _ in range(2))
        default = torch.optim.AdamW(weights)

        def with_grad_scale() -> None:
            vars(scaled)["grad_scale"] = 1 / torchs_factor(grads)
            scaled.step()

        peers: dict[str, Step] = {
            "Default": lambda: (nn.utils.clip_grad_norm_(weights, MAX_NORM), default.step()),
            "Fused, with `grad_scale`": with_grad_scale,
        }
        if (make := deepspeed_adam()) is not None:
            with redirect_stdout(stderr):
                theirs = make(weights, weight_decay=0.01)
            peers["DeepSpeed"] = lambda: theirs.step(grad_scale=float(torchs_factor(grads)))
        times = bench.race({"ours": ours.step} | clipped("Fused", weights, fused.step))
        cells = {"Fused": beside(times["Fused"], times["ours"])}
        for peer, step in peers.items():
            pair = bench.race({"ours": ours.step, peer: step})
            cells[peer] = beside(pair[peer], pair["ours"])
        size = sum(each.nbytes for each in weights)
        extra = peak_bytes(ours.step)
        return (
            {"Workload": f"`{name}`", "fastclip": str(times["ours"])}
            # The gradient is read twice. The weight and two moments are read and written.
            | {"GB/s": f"{8 * size / times['ours'].median / 1e9:.0f}"}
            | cells
            | {"Extra memory": f"{extra / 1024:.0f} of {size / 1024:,.0f} KiB"}
        )

    return map(row, names)


def sgd(names: list[str], seconds: float) -> Iterator[Row]:
    """SGD with momentum, beside torch's clip and fused SGD."""
    for name in names:
        bench = Bench(name, seconds)
        ours = fastclip.optim.SGD(bench.weights, momentum=0.9, max_norm=MAX_NORM)
        fused = torch.optim.SGD(bench.weights, momentum=0.9, fused=True)
        times = bench.race({"ours": ours.step} | clipped("fused", bench.weights, fused.step))
        cells = {"fastclip": str(times["ours"]), "Fused": beside(times["fused"], times["ours"])}
        yield {"Workload": f"`{name}`"} | cells


def thresholds(names: list[str], seconds: float) -> Iterator[Row]:
    """An adaptive limit on `ppo`, and its time over that of a fixed one."""
    bench = Bench("ppo", seconds)
    limits: dict[str, float | fastclip.Threshold] = {
        "Fixed": MAX_NORM,
        "`ZScore`": fastclip.ZScore(high=MAX_NORM),
        "`Percentile`, window 100": fastclip.Percentile(90, 100, MAX_NORM, high=MAX_NORM),
    }

    def restore() -> None:
        bench.restore()
        bench.grads[0].normal_()  # A percentile's cost depends on the order of the norms.

    steps = {k: fastclip.optim.AdamW(bench.weights, max_norm=v).step for k, v in limits.items()}
    times = race(steps, restore, seconds)
    yield {key: beside(times[key], times["Fixed"]) for key in limits}


def sb3(names: list[str], seconds: float) -> Iterator[Row]:
    """Stable-Baselines3 PPO's `train()` on Pendulum, 32 minibatches of 64."""
    if find_spec("stable_baselines3") is None:
        return
    from stable_baselines3 import PPO

    def trainer(patched: bool, **settings: Any) -> Step:
        agent = PPO("MlpPolicy", "Pendulum-v1", n_epochs=1, seed=0, device="cpu", **settings)
        agent.learn(agent.n_steps)

        def train() -> None:
            with fastclip.patch() if patched else nullcontext():
                agent.train()

        return train

    policy = {
        "optimizer_class": fastclip.optim.Adam,
        "optimizer_kwargs": {"eps": 1e-5, "max_norm": 0.5},
    }
    ours = {"max_grad_norm": math.inf, "policy_kwargs": policy}
    steps = {
        "Without fastclip": trainer(False),
        "`fastclip.optim.Adam`": trainer(False, **ours),
        "And `patch()`": trainer(True, **ours),
    }
    times = race(steps, lambda: None, 2 * seconds)
    stock = times["Without fastclip"].median
    yield {key: f"{times[key]}, **{stock / times[key].median:.3g}x**" for key in steps}


TABLES = {each.__name__: each for each in (adamw, sgd, thresholds, sb3)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2.0, help="at least, for each race")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)
    for table in map(TABLES.__getitem__, options.tables or TABLES):
        print_table(table.__doc__, table(options.workloads, options.seconds))


if __name__ == "__main__":
    main()
