"""A back end's first work on a GPU: each of its kernels, on small lists, beside the CPU's."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastclip._backends import kinds as codes
from fastclip._backends.batch import (
    DTYPES,
    KERNEL_ORDERS,
    Batch,
    Grid,
    Report,
    Request,
    SkipCounts,
    Usage,
)
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.kinds import EVERY_CLIP, Kinds
from fastclip._backends.ranks import join_in_torch
from fastclip._backends.triton import TritonBatch
from fastclip._native import C
from fastclip._policy.thresholds import History, Percentile, ZScore
from fastclip._rules import ALL_RULES, MASTER, SCALES, Form, Method, Rule, Storage, compact

Kernels = Callable[[C.TensorList], Batch]
Results = Iterator[tuple[str, Tensor]]

# Two tensors of several blocks' work with ragged ends, the second off its alignment.
_LONG = [4099, 8210]
# The same, but too short for 8-bit slots.
_UNCODED = [2051, 4090]
# More tensors than CUDA's small tables hold: its large ones have kernels of their own.
_MANY = 130

# Options under which every slot is in use, and a step is long enough to show in 16 bits. The
# rate is negative so that a step adds to the weights, which are positive.
_OPTIONS: dict[str, Any] = {
    "lr": -4.0,
    "weight_decay": 0.0625,
    "maximize": False,
    "eps": 0.5,
    "momentum": 0.015625,
    "dampening": 0.25,
    "nesterov": False,
    "betas": (0.5, 0.75),
    "amsgrad": True,
    "decoupled_weight_decay": False,
    "alpha": 2**-7,
    "centered": True,
    "lr_decay": 0.015625,
    "initial_accumulator_value": 0.0,
}


class Sample:
    """A new list of ``kinds``. Its numbers are exact in every dtype, and nothing cancels."""

    def __init__(self, kernels: Kernels, device: torch.device, kinds: Kinds, many: bool) -> None:
        self.device = device
        self.buffers: dict[str, Tensor] = {}
        uncoded = [code for code in kinds.codes if code < codes.CODED]
        sizes = dict.fromkeys(kinds.codes, _LONG)
        if len(uncoded) < len(sizes):
            sizes |= dict.fromkeys(uncoded, _UNCODED)
        if many and uncoded:
            sizes[uncoded[-1]] = sizes[uncoded[-1]] + [1] * _MANY
        rule = kinds.rule
        tensors = self._clips(sizes) if rule is None else self._steps(sizes, ALL_RULES[rule])
        self.batch = kernels(tensors)
        if isinstance(self.batch, TritonBatch):
            self.batch.by_value = many

    def _views(self, name: str, code: int, dtype: torch.dtype, sizes: list[int]) -> list[Tensor]:
        # A fixed pattern leaves the random state alone.
        pattern = torch.arange(sum(sizes), device="cpu") % (61 - len(name)) + 20
        source, other = (str(DTYPES[each % 4]).removeprefix("torch.") for each in (code // 4, code))
        form = f", {Form(code // codes.MASTER).name.lower()}" if code >= codes.MASTER else ""
        buffer = pattern.to(dtype).to(self.device)
        self.buffers[f"{name} ({source} to {other}{form})"] = buffer
        return list(buffer.split(sizes))

    def _clips(self, sizes: dict[int, list[int]]) -> C.TensorList:
        sources, outs = [], []
        for code, each in sizes.items():
            source, out = DTYPES[code // 4], DTYPES[code % 4]
            views = self._views("values", code, source, each)
            sources += views
            outs += views if out == source else self._views("copied values", code, out, each)
        (tensors,), _ = C.split(sources, outs, Usage())
        return tensors

    def _steps(self, sizes: dict[int, list[int]], rule: Rule) -> C.TensorList:
        forms = {Form(code // codes.MASTER) for code in sizes}
        bits = 8 if Form.CODED in forms else None
        method = Method(rule, Storage(Form.MASTER in forms, bits, as_torch=forms == {Form.PLAIN}))
        parameters, states = [], {}
        for code, each in sizes.items():
            weights = self._views("weights", code, DTYPES[code % 4], each)
            grads = self._views("gradients", code, DTYPES[code // 4 % 4], each)
            form, extra = Form(code // codes.MASTER), method.storage.extra(weights[0])
            wide = (weights[0].dtype, torch.float32, torch.bfloat16, None)[form]
            dtypes = {s.key: wide or compact.code_dtype(squares=s.squares) for s in rule.slots}
            if extra is not None:
                dtypes[extra] = torch.float32 if extra == MASTER else torch.int8
            state = {key: self._views(key, code, dtypes[key], each) for key in dtypes}
            if form == Form.CODED:
                counts = [-(-size // compact.BLOCK) * len(rule.slots) for size in each]
                state[SCALES] = [
                    x.fill_(133) for x in self._views(SCALES, code, torch.uint8, counts)
                ]
            for master, weight in zip(state.get(MASTER, ()), weights[:1], strict=False):
                master.copy_(weight).add_(2**-8)  # Unlike the others, it rounds to its weight.
            state["step"] = self._views("step", code, torch.float32, [1] * len(each))
            for i, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
                weight.grad_dtype, weight.grad = None, grad
                states[weight] = {key: state[key][i] for key in state}
            parameters += weights
        group = _OPTIONS | {"params": parameters}
        tensors = C.direct_updates([group], states, method, True)
        assert tensors is not None
        return tensors

    def contents(self, call: str) -> Results:
        return ((f"{name} after {call}", buffer) for name, buffer in self.buffers.items())


def _decisions(batch: Batch, device: torch.device) -> Results:
    zscore, percentile = History(ZScore(warmup=2)), History(Percentile(25, 2, 50.0))
    skips = SkipCounts()
    skips._start(array("q", [0, 0, 0, 0]), torch.int64)
    residents = {"z-score": zscore, "percentile": percentile, "skip count": skips}
    for each in residents.values():
        each.follow(device)
    request = Request(max_norm=zscore, skip_above=percentile, skips=skips)
    for norm in (2.0, 3.0, 9.0):
        norms = torch.tensor([norm + 1, norm], dtype=torch.float64, device=device)
        report = batch.decide(request, norms, torch.float32)
    yield from ((f"{name} from decide", x) for name, x in zip(Report._fields, report, strict=False))
    yield from ((f"{name} after decide", each.state) for name, each in residents.items())


def _results(kernels: Kernels, device: torch.device, kinds: Kinds, many: bool) -> Results:
    scale, norm = torch.tensor([4.0, 3000.0], dtype=torch.float32, device=device).unbind()
    request = Request(2.0, scale, 15.0, 1000.0)
    sample = Sample(kernels, device, kinds, many)
    for order in KERNEL_ORDERS:
        yield f"norms of order {order:g}", sample.batch.reduce(request._replace(order=order))
    if not many:
        yield from _decisions(sample.batch, device)
    if kinds.rule is None:
        yield "statistics", sample.batch.stats()
        yield "norm from clip", sample.batch.clip(2.0, 1000.0)
        yield from sample.contents("clip")
        sample = Sample(kernels, device, kinds, many)
    report = sample.batch.run(request)
    yield from ((f"{name} from run", x) for name, x in zip(Report._fields, report, strict=False))
    yield from sample.contents("run")
    sample = Sample(kernels, device, kinds, many)
    sample.batch.transform(request._replace(total_norm=norm))
    yield from sample.contents("transform")


def compare(what: str, got: Tensor, want: Tensor) -> None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise AssertionError(
            f"wrong {what}: {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
        )
    is_code = want.dtype in (torch.int8, torch.uint8)
    tolerance = max(2e-6, 2 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0
    got, want = got.cpu().double().flatten(), want.double().flatten()
    close = (got - want).abs() <= tolerance * want.abs()
    if is_code:  # Its rounding may go the other way, and a remainder's may carry.
        close = (got - want + 1) % 256 <= 2
    wrong = (~close).nonzero()
    if len(wrong):
        at = int(wrong[0])
        raise AssertionError(
            f"wrong {what}: {len(wrong)} of {len(want)} numbers, the first at {at}, "
            f"{got[at].item()!r} instead of {want[at].item()!r}"
        )


def _check(kernels: Kernels, device: torch.device, kinds: Kinds) -> None:
    for many in (False, True):
        expected = _results(CpuBatch, torch.device("cpu"), kinds, many)
        results = _results(kernels, device, kinds, many)
        for (what, got), (_, want) in zip(results, expected, strict=True):
            compare(what, got, want)


@contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """Keeps this one wait for the GPU from a user who is hunting for their own."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def failure(kernels: Kernels, device: torch.device, kinds: Kinds = EVERY_CLIP) -> str | None:
    """How ``kernels`` failed on ``device`` for lists of ``kinds``, or None if they are right."""
    return failure_of(device, lambda: _check(kernels, device, kinds))


def join_failure(kernels: Kernels, device: torch.device, order: float) -> str | None:
    """The same for `Batch.join_ranks`, which only a sharded list needs."""

    def check() -> None:
        grid = Grid((2, 3), 4, 3, order)
        norms = torch.arange(48.0, dtype=torch.float64, device="cpu").view(24, 2)
        tables = torch.cat([norms, torch.ones_like(norms)], 1)
        (tensors,), _ = C.split([tables.to(device)], None, Usage())
        results = kernels(tensors).join_ranks(grid, asserts=False)
        for got, want in zip(results, join_in_torch(tables, grid), strict=True):
            compare("norms of the ranks", got, want)

    return failure_of(device, check)


def failure_of(device: torch.device, check: Callable[[], None]) -> str | None:
    try:
        with _free_to_wait(device):
            check()
    except torch.OutOfMemoryError:
        raise  # That says nothing about the kernels, so the next call checks again.
    except Exception as error:  # Triton's compiler raises many kinds.
        return f"failed its self-check on {device}: {type(error).__name__}: {error}"
    return None
