"""A clip and AdamW on a GPU, against torch's fused step: `python -m bench.gpu_step`.

The times are those of `bench.gpu`. The 7B model has 8 of its 32 layers, so that its state fits.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import fastclip
from bench.gpu import DEVICE, Call, Stopwatch, Workloads, compared, forced, llama_7b, report
from bench.workloads import WORKLOADS

SHAPES: Workloads = WORKLOADS | {"7b": llama_7b(layers=8)}


def contenders(weights: list[Tensor], max_norm: float) -> dict[str, Call]:
    theirs = torch.optim.AdamW(weights, fused=True)
    theirs.step()

    def ours(limit: float | fastclip.ZScore) -> Call:
        optimizer = fastclip.optim.AdamW(weights, max_norm=limit)
        optimizer.state = theirs.state  # One copy of the moments serves them all.
        return optimizer.step

    calls: dict[str, Call] = {
        "torch": lambda: (torch.nn.utils.clip_grad_norm_(weights, max_norm), theirs.step()),
        "Clipper": fastclip.Clipper(theirs, max_norm).step,
        "fastclip": ours(max_norm),
        "fastclip, ZScore": ours(fastclip.ZScore(high=max_norm)),
    }
    return calls | forced("fastclip, triton", ours(max_norm))


def master_contenders(weights: list[Tensor], max_norm: float) -> dict[str, Call]:
    ours = fastclip.optim.AdamW(weights, max_norm=max_norm, master_weights=True)
    ours.step()
    copies = [ours.state[weight]["master_weight"].requires_grad_() for weight in weights]
    theirs = torch.optim.AdamW(copies, fused=True)
    grads = [weight.grad for weight in weights if weight.grad is not None]
    for copy, weight in zip(copies, weights, strict=True):
        copy.grad, theirs.state[copy] = torch.empty_like(copy), ours.state[weight]
    wide = [copy.grad for copy in copies]

    @torch.no_grad()
    def by_hand() -> None:
        torch._foreach_copy_(wide, grads)
        torch.nn.utils.clip_grad_norm_(copies, max_norm)
        theirs.step()
        torch._foreach_copy_(weights, copies)

    return {"torch": by_hand, "fastclip": ours.step} | forced("fastclip, triton", ours.step)


def rows(
    name: str, dtype: torch.dtype, stopwatch: Stopwatch, bandwidth: float, rounds: int
) -> Iterator[list[str]]:
    workload = f"{name}, {str(dtype).removeprefix('torch.')}"
    numel = sum(map(math.prod, SHAPES[name]))
    torch.cuda.empty_cache()
    if 24 * numel > torch.cuda.mem_get_info()[0]:
        yield [workload, "too large for this GPU", *[""] * 7]
        return
    saved = [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in SHAPES[name]]
    grads = [grad.clone() for grad in saved]
    weights: list[Tensor] = [torch.nn.Parameter(torch.randn_like(grad)) for grad in saved]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    restore = partial(torch._foreach_copy_, grads, saved)
    max_norm = fastclip.get_total_norm(saved).item() / 2

    # The gradient is read twice. The weight, its copy and two moments are read and written.
    case, make = (
        ("AdamW", contenders) if dtype.itemsize == 4 else ("master weights", master_contenders)
    )
    timings = stopwatch.race(make(weights, max_norm), restore, rounds)
    yield from ([workload, case, *row] for row in compared(timings, 32 * numel, bandwidth))


if __name__ == "__main__":
    report(__doc__, SHAPES, rows)
