"""A clip and AdamW on bfloat16 weights in each storage: `python -m bench.step_bytes`.

The baseline is torch's clip and fused AdamW in float32. optimi, torchao and bitsandbytes join in if
they are installed, each after torch's clip. Every step really clips.
"""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import fastclip
from bench.memory import peak_bytes
from bench.timing import race
from bench.workloads import WORKLOADS

MAX_NORM = 1.0
Step = Callable[[], object]

# Each one's options, and the bytes that it moves for an element.
STORAGES: dict[str, tuple[dict[str, Any], int]] = {
    "master_weights=True": ({"master_weights": True}, 32),
    "no option": ({}, 18),
    "state_bits=8": ({"state_bits": 8}, 14),
}
PEERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "optimi, Kahan": ("optimi", "AdamW", {"kahan_sum": True}),
    "torchao, 8-bit": ("torchao.optim", "AdamW8bit", {"bf16_stochastic_round": True}),
    "bitsandbytes, 8-bit": ("bitsandbytes.optim", "AdamW8bit", {}),
}


def after_a_clip(weights: list[Tensor], optimizer: Any, max_norm: float) -> Step:
    return lambda: (nn.utils.clip_grad_norm_(weights, max_norm, foreach=True), optimizer.step())


def makers(max_norm: float, peers: dict[str, Any]) -> dict[str, Callable[[list[Tensor]], Step]]:
    """For each contender that is installed, a function from bfloat16 weights to its step."""

    def ours(options: dict[str, Any], weights: list[Tensor]) -> Step:
        return fastclip.optim.AdamW(weights, max_norm=max_norm, **options).step

    def peer(module: str, name: str, options: dict[str, Any], weights: list[Tensor]) -> Step:
        kind = getattr(importlib.import_module(module), name)
        return after_a_clip(weights, kind(weights, lr=1e-3, **options), max_norm)

    found = {name: each for name, each in peers.items() if find_spec(each[0].partition(".")[0])}
    return {name: partial(ours, options) for name, (options, _) in STORAGES.items()} | {
        name: partial(peer, *each) for name, each in found.items()
    }


def table(workload: str, names: list[str], seconds: float) -> None:
    torch.manual_seed(0)
    wide: list[Tensor] = [nn.Parameter(torch.randn(shape)) for shape in WORKLOADS[workload]]
    narrow: list[Tensor] = [nn.Parameter(each.detach().bfloat16()) for each in wide]
    saved = [torch.randn_like(each) for each in narrow]
    for weight, grad in zip(wide + narrow, saved * 2, strict=True):
        weight.grad = grad.to(weight.dtype, copy=True)
    grads: list[Any] = [each.grad for each in wide + narrow]
    numel = sum(each.numel() for each in wide)
    baseline = after_a_clip(wide, torch.optim.AdamW(wide, fused=True), MAX_NORM)

    print(f"\n`{workload}`\n")
    print("| | Peak bytes | Time | torch, float32 | Faster | GB/s |\n|---|---|---|---|---|---|")
    for name, make in makers(MAX_NORM, PEERS).items():
        if names and not any(part in name for part in names):
            continue
        make(narrow)()  # What it imports or compiles is not its state.
        step = make(narrow)
        peak = 4 + peak_bytes(lambda: (step(), step())) / numel  # noqa: B023
        restore = partial(torch._foreach_copy_, grads, saved * 2)
        theirs, own = race({"torch": baseline, name: step}, restore, seconds).values()
        speed = f"{STORAGES[name][1] * numel / own.median / 1e9:.0f}" if name in STORAGES else ""
        ratio = theirs.median / own.median
        print(f"| {name} | {peak:.1f} | {own} | {theirs} | {ratio:.2f}x | {speed} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step_bytes", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the contenders' names; all by default")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["resnet50", "gpt2"])
    parser.add_argument("--seconds", type=float, default=2.0, help="at least, for each race")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for workload in options.workloads:
        table(workload, options.names, options.seconds)


if __name__ == "__main__":
    main()
