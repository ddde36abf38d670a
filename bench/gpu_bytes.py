"""`bench.step_bytes` on a GPU: `python -m bench.gpu_bytes`.

The times are those of `bench.gpu`. Each case names its peak bytes a parameter.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.gpu import DEVICE, Stopwatch, compared, forced, report
from bench.gpu_step import SHAPES
from bench.step_bytes import MAX_NORM, PEERS, STORAGES, after_a_clip, makers

GPU_PEERS = PEERS | {
    "FlashOptim": ("flashoptim", "FlashAdamW", {}),
    "optimi, flash": ("optimi", "AdamW", {"flash": True}),
    "optimi, flash and quantize": ("optimi", "AdamW", {"flash": True, "quantize": True}),
}


def rows(
    name: str, dtype: torch.dtype, stopwatch: Stopwatch, bandwidth: float, rounds: int
) -> Iterator[list[str]]:
    if dtype != torch.bfloat16:
        return
    numel = sum(map(math.prod, SHAPES[name]))
    torch.cuda.empty_cache()
    if 38 * numel > torch.cuda.mem_get_info()[0]:
        yield [name, "too large for this GPU", *[""] * 7]
        return
    wide: list[Tensor] = [nn.Parameter(torch.randn(each, device=DEVICE)) for each in SHAPES[name]]
    narrow: list[Tensor] = [nn.Parameter(each.detach().to(dtype)) for each in wide]
    saved = [torch.randn_like(each) for each in narrow]
    for weight, grad in zip(wide + narrow, saved * 2, strict=True):
        weight.grad = grad.to(weight.dtype, copy=True)
    grads: list[Any] = [each.grad for each in wide + narrow]
    restore = partial(torch._foreach_copy_, grads, saved * 2)
    baseline = after_a_clip(wide, torch.optim.AdamW(wide, fused=True), MAX_NORM)
    baseline()

    for contender, make in makers(MAX_NORM, GPU_PEERS).items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        try:
            step = make(narrow)
            step(), step()
        except (TypeError, torch.OutOfMemoryError) as error:  # An older release lacks the option.
            yield [name, f"{contender}: {type(error).__name__}", *[""] * 7]
            continue
        case = f"{4 + (torch.cuda.max_memory_allocated() - before) / numel:.1f} bytes"
        calls, moved = {"torch, float32": baseline, contender: step}, 0
        if contender in STORAGES:
            calls, moved = calls | forced(f"{contender}, triton", step), STORAGES[contender][1]
        timings = stopwatch.race(calls, restore, rounds)
        yield from ([name, case, *row] for row in compared(timings, moved * numel, bandwidth))
        del step, calls


if __name__ == "__main__":
    report(__doc__, {name: SHAPES[name] for name in ("resnet50", "gpt2", "7b")}, rows)
