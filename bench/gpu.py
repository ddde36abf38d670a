"""Clipping on a GPU, against torch: `python -m bench.gpu`.

Each call starts on restored gradients and a cold L2 cache. Three times are taken:

- call: from the start of the call to the end of its last kernel, on an idle GPU.
- host: until the call returns.
- GPU: of the kernels alone, queued behind a delay that outlasts the host's part.
"""

import argparse
import contextvars
import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fastclip
from bench.timing import Timing
from bench.workloads import WORKLOADS, Shape

Call = Callable[[], object]
Workloads = dict[str, list[Shape]]
DEVICE = "cuda"


def llama_7b(
    layers: int = 32, width: int = 4096, hidden: int = 11008, words: int = 32000
) -> list[Shape]:
    attention, norm = [(width, width)] * 4, (width,)
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), norm, norm]
    return [(words, width), *layer * layers, norm, (words, width)]


SHAPES: Workloads = WORKLOADS | {"7b": llama_7b()}


class Stopwatch:
    def __init__(self) -> None:
        l2_bytes = torch.cuda.get_device_properties(DEVICE).L2_cache_size
        self.ballast = torch.zeros(l2_bytes, dtype=torch.float32, device=DEVICE)
        self.start, self.end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def time(self, call: Call, delay: float = 0.0) -> tuple[float, float]:
        """Seconds between two events around the call, and seconds on the host."""
        self.ballast.sum()  # Reading evicts the cache without leaving lines to be written back.
        torch.cuda.synchronize()
        if delay:
            torch.cuda._sleep(int(delay * 3e9))  # No GPU's clock is faster.
        self.start.record()
        begin = time.perf_counter()
        call()
        host = time.perf_counter() - begin
        self.end.record()
        self.end.synchronize()
        return self.start.elapsed_time(self.end) / 1e3, host

    def race(self, calls: dict[str, Call], restore: Call, rounds: int) -> dict[str, list[Timing]]:
        """Each contender's call, host and GPU times. They take turns, after two warm-up rounds."""
        samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in calls}
        for _ in range(2 + rounds):
            for name, call in calls.items():
                restore()
                whole, host = self.time(call)
                restore()
                samples[name].append((whole, host, self.time(call, min(2 * host, 0.05) + 1e-4)[0]))
        return {
            name: [Timing.of(list(column)) for column in zip(*rows[2:], strict=True)]
            for name, rows in samples.items()
        }

    def copy_bandwidth(self) -> float:
        """Bytes read and written a second, by a copy far larger than the cache."""
        source = self.ballast.repeat(8)
        copy = partial(torch.empty_like(source).copy_, source)
        return 2 * source.nbytes / self.race({"copy": copy}, lambda: None, 10)["copy"][2].median


def forced(name: str, call: Call) -> dict[str, Call]:
    """``call`` on Triton, if that is not the back end which it takes anyway."""
    backends = fastclip.info()["backends"]
    if not backends["cuda"] == backends["triton"] == "available":
        return {}
    with fastclip.use_backend("triton"):  # Entering this is no part of a call.
        return {name: partial(contextvars.copy_context().run, call)}


def compared(timings: dict[str, list[Timing]], moved: int, bandwidth: float) -> Iterator[list[str]]:
    """A row for each contender, against the faster of torch's. ``moved`` is in bytes."""
    theirs = [each for each in timings if each.startswith("torch")]
    baseline, *slower = sorted(theirs, key=lambda each: timings[each][0].median)
    for contender, times in timings.items():
        if contender not in slower:
            ratio, speed = timings[baseline][0].median / times[0].median, moved / times[2].median
            shares = f"{ratio:.2f}", f"{speed / 1e9:.0f}", f"{speed / bandwidth:.0%}"
            yield [contender, *map(str, times), *shares]


def contenders(parameters: list[torch.Tensor], max_norm: float) -> dict[str, Call]:
    theirs = partial(torch.nn.utils.clip_grad_norm_, parameters, max_norm)
    calls: dict[str, Call] = {
        "torch": partial(theirs, foreach=True),
        "torch, foreach=False": partial(theirs, foreach=False),
        "fastclip": partial(fastclip.clip_grad_norm_, parameters, max_norm),
    }
    calls |= forced("fastclip, triton", calls["fastclip"])
    if importlib.util.find_spec("amp_C"):
        apex = importlib.import_module("apex.contrib.clip_grad")
        calls["apex"] = partial(apex.clip_grad_norm_, parameters, max_norm)
    return calls


def clipper_contenders(parameters: list[torch.Tensor], max_norm: float) -> dict[str, Call]:
    """Unscaling and clipping, and what a threshold adds."""
    optimizer, scaler = torch.optim.SGD(parameters), torch.amp.GradScaler(DEVICE, init_scale=2.0)
    scaler.scale(torch.ones((), device=DEVICE))

    def theirs() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        scaler.update(2.0)

    def ours(limit: float | fastclip.ZScore | fastclip.Percentile) -> Call:
        clipper = fastclip.Clipper(optimizer, limit, scaler=scaler)

        def call() -> None:
            clipper.clip_()
            scaler.update(2.0)

        return call

    return {
        "torch": theirs,
        "Clipper": ours(max_norm),
        "Clipper, ZScore": ours(fastclip.ZScore(high=max_norm)),
        "Clipper, Percentile": ours(fastclip.Percentile(90, 100, max_norm)),
    }


def rows(
    name: str, dtype: torch.dtype, stopwatch: Stopwatch, bandwidth: float, rounds: int
) -> Iterator[list[str]]:
    workload = f"{name}, {str(dtype).removeprefix('torch.')}"
    size = sum(map(math.prod, SHAPES[name])) * dtype.itemsize
    torch.cuda.empty_cache()
    if 2.1 * size > torch.cuda.mem_get_info()[0]:
        yield [workload, "too large for this GPU", *[""] * 7]
        return
    saved = [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in SHAPES[name]]
    grads = [grad.clone() for grad in saved]
    parameters = [grad.new_empty(()).expand_as(grad).requires_grad_() for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    norm = fastclip.get_total_norm(grads).item()

    # A clip must read twice and write once; under the limit it need only read.
    cases = [
        ("clipping", contenders(parameters, norm / 2), 3),
        ("under", contenders(parameters, norm * 1000), 1),
    ]
    if dtype == torch.float32:
        cases.append(("loss scale", clipper_contenders(parameters, norm / 4), 3))
    for case, calls, passes in cases:
        timings = stopwatch.race(calls, partial(torch._foreach_copy_, grads, saved), rounds)
        yield from ([workload, case, *row] for row in compared(timings, passes * size, bandwidth))


def report(
    description: str | None, shapes: Workloads, rows: Callable[..., Iterator[list[str]]]
) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=list(shapes), default=list(shapes))
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each contender")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")
    if not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU\n")

    for backend in ("cuda", "triton"):  # One that cannot run is left out of the table.
        try:
            with fastclip.use_backend(backend):
                fastclip.get_total_norm([torch.ones(1, device=DEVICE)])
        except RuntimeError as error:
            print(error)
    stopwatch = Stopwatch()
    bandwidth = stopwatch.copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"Copy bandwidth: {bandwidth / 1e9:.0f} GB/s\n")
    print("| Workload | Case | Contender | Call | Host | GPU | Times torch | GB/s | Of a copy |")
    print("|---" * 9 + "|")
    for name in options.workloads:
        for dtype in (torch.float32, torch.bfloat16):
            for row in rows(name, dtype, stopwatch, bandwidth, options.rounds):
                print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nBack ends: {fastclip.info()['gpus']}")


if __name__ == "__main__":
    report(__doc__, SHAPES, rows)
