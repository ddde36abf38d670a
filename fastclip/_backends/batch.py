"""The back-end interface: reduce a list to norms, decide on them, and transform the list."""

import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastclip._native import C

if TYPE_CHECKING:
    from fastclip._backends.runs import Runs, SparseRows

Scalar = float | Tensor
"""A number, or a real 0-d tensor that needs no gradient. Its device may not be the batch's."""

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
"""Indexed by the codes of csrc/entry.h."""

KERNEL_ORDERS = (2.0, 1.0, inf)
_UNSQUARABLE = 2.0**64


def is_limit(limit: object) -> bool:
    """False when ``limit`` is known, without reading a tensor, to be infinite."""
    # torch.compile puts no guard on `!= inf`: it takes every symbolic float to be finite.
    return not isinstance(limit, float) or limit <= sys.float_info.max


def widest(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def scalar_like(value: Scalar, model: Tensor) -> Tensor:
    """A new 0-d tensor. A CPU value travels as a kernel argument, since a copy could not be
    captured in a CUDA graph."""
    if isinstance(value, Tensor):
        value = value.to(model.dtype) if value.is_cpu else value.to(model.device, model.dtype)
    return torch.ones_like(model) * value


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that does not make the host wait, as one from pageable memory may."""
    if tensor.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def clip_factor(max_norm: Scalar, total_norm: Tensor) -> Tensor:
    """csrc/verdict.h's, in ``total_norm``'s dtype: torch's operations in torch's order."""
    if not is_limit(max_norm):
        return torch.ones_like(total_norm)
    inverse = (total_norm + 1e-6).reciprocal()
    if not isinstance(max_norm, Tensor):
        return (inverse * max_norm).clamp(max=1.0)
    if total_norm.is_cpu and not max_norm.is_mps:  # The factor then stays on the limit's device.
        max_norm = max_norm.to(total_norm.dtype)
    elif not max_norm.is_cpu:
        max_norm = max_norm.to(total_norm.device, total_norm.dtype)
    else:
        max_norm = scalar_like(max_norm, total_norm)
    return torch.where(max_norm == inf, 1.0, (inverse * max_norm).clamp(max=1.0))


def join_norms(norms: Tensor, order: float) -> Tensor:
    """The norm of a whole, from the norms of its parts along dimension 0."""
    if order == 0:
        return norms.sum(0)
    return torch.linalg.vector_norm(norms, order, dim=0)


def empty_norm(order: float) -> float:
    """The norm of no elements: the value that `join_norms` ignores."""
    return inf if order < 0 else 0.0


class Usage(NamedTuple):
    """What will be done with a list, so that all of it can be checked before the first write."""

    order: float = 2.0
    grads: bool = False
    """The list has parameters, and their gradients are meant."""
    writes: bool = False
    clamps: bool = False
    signs: bool = False
    """They matter to `Batch.stats`. All else commutes with lazy negation and conjugation."""
    widens: bool = False
    """It is only read, for an update in float32, so the clamp is not rounded to 16 bits."""
    once: bool = False
    """An item that is listed twice counts once."""


class Grid(NamedTuple):
    """The ranks whose tables lie one after the other, with the first dimension varying fastest."""

    sizes: tuple[int, ...]
    rows: int
    sharded_rows: int
    """These come first, and row r is sharded along the dimensions that are the bits of r + 1: on
    two dimensions, along the first, the second, and both. All else is replicated."""
    order: float


class Resident:
    """A vector that follows the gradients' device. It changes in place, as CUDA graphs require."""

    def _start(self, numbers: "array[Any]", dtype: torch.dtype) -> None:
        # On the CPU the tensor and the array are the same memory.
        self.numbers = numbers
        with torch.inference_mode(False):
            self.state = self.host = torch.frombuffer(numbers, dtype=dtype)

    def follow(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            if device.type == "cpu":
                self.state = self.host.copy_(self.state)
            else:
                dtype = widest(device) if self.host.is_floating_point() else self.host.dtype
                self.state = to_device(self.state.to(dtype), device)


class AdaptiveLimit(Resident):
    """csrc/threshold.h in torch's operations."""

    settings: tuple[float, ...]
    """Whether it is a z-score, and then the fields of its struct."""

    def limit(self, norm: Tensor) -> Tensor:
        raise NotImplementedError

    def record(self, norm: Tensor, recorded: Tensor) -> None:
        raise NotImplementedError


class SkipCounts(Resident):
    """`Skips` of csrc/verdict.h: the total, those in a row, the patience and the alarms."""

    def count(self, skipped: Tensor) -> None:
        total, in_a_row, patience, alarms = self.state.unbind()
        in_a_row = (in_a_row + 1) * skipped
        counts = [total + skipped, in_a_row, patience, alarms + (in_a_row > patience)]
        self.state.copy_(torch.stack(counts))


class Request(NamedTuple):
    """Each element becomes ``clamp(x * (1 / scale), clip_value) * factor``.

    The arithmetic is float32 (float64 for float64 tensors) with one rounding at the end, and
    ``clip_value`` is first rounded to the destination's dtype. NaN stays NaN.
    """

    order: float = 2.0
    scale: Tensor | None = None
    """A float32 loss scale. Its reciprocal is taken in float64 and rounded to float32."""
    clip_value: float = inf
    max_norm: Scalar | AdaptiveLimit = inf
    skip_above: Scalar | AdaptiveLimit = inf
    found_inf: Tensor | None = None
    """If this is true, gradients are unscaled and no more, and weights are left alone."""
    total_norm: Tensor | None = None
    """For `Batch.transform`. Its dtype, float32 or float64, is the factor's."""
    skips: SkipCounts | None = None
    writes: bool = True
    """False if `Batch.run` only measures."""

    def decided(self, report: "Report", *, steps: bool) -> "Request":
        """What is left for `Batch.transform`. A spike holds back a step, but not a clip."""
        return Request(
            scale=self.scale,
            clip_value=self.clip_value,
            max_norm=report.max_norm,
            found_inf=report.skipped if steps else report.found_inf,
            total_norm=report.total_norm,
        )


class Report(NamedTuple):
    """The 0-d results of `Batch.decide`. Norms are float32, or float64 if the batch is."""

    raw_norm: Tensor
    total_norm: Tensor
    max_norm: Tensor
    final_norm: Tensor
    found_inf: Tensor
    skipped: Tensor
    found_inf_float: Tensor
    """``found_inf`` in float32, as GradScaler takes it."""
    group_norms: Tensor | None = None
    """Each group's norm after the clamp, if groups have limits of their own."""


Findings = Iterable[Any]
"""The fields of a `Report`. Kernels make its tensors only when they are asked for."""


class Packed:
    """`Findings` as a GPU writes them. Seven allocations would take as long as its launches."""

    __slots__ = "flags", "found_inf_float", "norms"

    def __init__(self, norms: Tensor, flags: Tensor, found_inf_float: Tensor | None) -> None:
        """The last is None if the norms are float32 too, and it is the fifth of those."""
        self.norms, self.flags, self.found_inf_float = norms, flags, found_inf_float

    def __iter__(self) -> Iterator[Tensor]:
        *norms, fifth = self.norms.unbind()
        own = self.found_inf_float
        return iter((*norms, *self.flags.unbind(), fifth if own is None else own))


Update = Callable[[Request], None]
"""Takes the place of `Batch.transform`, with any skip as the request's ``found_inf``."""


Limits = Sequence[Scalar | None]
"""Each group's own limit, or None for the groups that share the request's."""


def _usable(limit: Tensor) -> Tensor:
    return torch.where(limit >= 0, limit, 0.0)


def _joined(norms: Tensor, order: float) -> Tensor:
    """Their squares may not fit their own dtype."""
    return join_norms(norms.to(widest(norms.device)), order).to(norms.dtype)


def _shared_norm(limits: Limits, norms: Tensor, order: float) -> Tensor:
    sharing = [norm for norm, own in zip(norms.unbind(), limits, strict=True) if own is None]
    return _joined(torch.stack(sharing), order) if sharing else norms.new_zeros(())


def group_requests(
    request: Request, report: Report, limits: Limits, *, steps: bool
) -> list[Request]:
    """`Request.decided` for each group."""
    assert report.group_norms is not None
    decided = request.decided(report, steps=steps)
    shared = decided._replace(total_norm=_shared_norm(limits, report.group_norms, request.order))
    return [
        shared
        if own is None
        else decided._replace(max_norm=_usable(scalar_like(own, norm)), total_norm=norm)
        for own, norm in zip(limits, report.group_norms.unbind(), strict=True)
    ]


def decide_in_torch(
    request: Request, norms: Tensor, dtype: torch.dtype, limits: Limits | None = None
) -> Report:
    """csrc/cpu/decide.h in torch's operations. With ``limits``, ``norms`` has a row a group."""
    order, group_norms = request.order, None
    if limits is not None:
        norms, group_norms = join_norms(norms, order), norms[:, 1].to(dtype, copy=True)
    raw, clamped = norms.to(dtype, copy=True).unbind()
    total = torch.where(raw < inf, clamped, raw)  # The clamp must not hide an overflow.
    found_inf = ~(total < inf)
    if request.found_inf is not None:
        found_inf = found_inf | (scalar_like(request.found_inf, total) != 0)

    def limit_of(limit: Scalar | AdaptiveLimit, norm: Tensor) -> Tensor:
        if not isinstance(limit, AdaptiveLimit):
            return scalar_like(limit, norm)
        value = limit.limit(norm).to(dtype)
        limit.record(norm, (norm > 0) & ~found_inf)  # Zero says nothing about scale.
        return value

    # The parts that have a factor each: first the groups that share the request's limit.
    parts: list[tuple[Scalar | AdaptiveLimit, Tensor]] = [(request.max_norm, total)]
    if limits is not None and group_norms is not None:
        pairs = zip(limits, group_norms.unbind(), strict=True)
        parts = [(request.max_norm, _shared_norm(limits, group_norms, order))]
        parts += [(own, norm) for own, norm in pairs if own is not None]
    given = torch.stack([limit_of(*part) for part in parts])
    before, used = torch.stack([norm for _, norm in parts]), _usable(given)
    factors = torch.where(found_inf, 1.0, clip_factor(used, before))
    after = before * (factors != 0 if order == 0 else factors)
    final = after[0] if limits is None else _joined(after, order)
    skipped = found_inf | (used != given).any() | (final >= _UNSQUARABLE)
    if is_limit(request.skip_above):
        skipped |= ~(total <= limit_of(request.skip_above, total))
    if request.skips is not None:
        request.skips.count(skipped)
    return Report(raw, total, used[0], final, found_inf, skipped, found_inf.float(), group_norms)


class Batch:
    """Tensors, each written in place or into a destination of its own. Good for one API call.

    A back end supplies `reduce`, `stats` and `transform`, none of which waits for the device.
    Kernels also override the other three, to fuse them.
    """

    device: torch.device
    """Where results go."""
    dtype: torch.dtype
    """Of the norm that the drop-ins return: bfloat16, float32 or float64."""
    parts: Sequence["Batch"] = ()
    """The batches that this one is made of."""
    groups = 0
    """How many are measured one after the other, if it is a group's. All ranks must agree."""

    def reduce(self, request: Request) -> Tensor:
        """Two float64 norms of the unscaled elements: before and after the clamp."""
        raise NotImplementedError

    def stats(self) -> Tensor:
        """A float64 row a tensor: sum of squares, min, max, zeros, non-finite elements.

        Min and max are NaN if an element is, and are inf and -inf for an empty tensor.
        """
        raise NotImplementedError

    def transform(self, request: Request) -> None:
        """Writes the destinations and raises their version counters. No limit is adaptive."""
        raise NotImplementedError

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Findings:
        """Judges what `reduce` returned, in ``dtype``, and moves the histories and the counts."""
        for part in self.parts:
            if part.device == norms.device:
                return part.decide(request, norms, dtype)
        return decide_in_torch(request, norms, dtype)

    def measure(self, request: Request) -> Tensor:
        """`reduce`, as `decide` needs it."""
        # Without the histories and counts, which some parts may not have on their device.
        norms = self.reduce(Request(request.order, request.scale, request.clip_value))
        if not request.order > 0:  # These orders do not see an infinite element.
            largest = self.reduce(Request(inf, request.scale))[0].to(working_dtype(self.dtype))
            norms = torch.where(largest < inf, norms, largest)
        return norms

    def run(self, request: Request, update: Update | None = None) -> Findings:
        """Reduces, decides, and then writes the gradients or hands them to ``update``."""
        report = Report(*self.decide(request, self.measure(request), working_dtype(self.dtype)))
        if request.writes:
            decided = request.decided(report, steps=update is not None)
            (self.transform if update is None else update)(decided)
        return report

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        """torch's clip, which has no guard and one result: the norm, in `dtype`.

        It is not `run`, because a report costs as much as a small clip. The number inf measures.
        """
        norm = self.reduce(Request(order))[0].to(working_dtype(self.dtype))
        if is_limit(max_norm):
            self.transform(Request(max_norm=max_norm, total_norm=norm))
        return norm.to(self.dtype)

    def join_ranks(self, grid: Grid, asserts: bool) -> tuple[Tensor, Tensor]:
        """`ranks.join_in_torch` as one kernel, for a batch whose one tensor is the tables.

        If ``asserts``, a conflict is a device-side assertion.
        """
        raise NotImplementedError

    def sum_runs(self, runs: "Runs", distinct: Tensor) -> None:
        """`runs.sum_in_torch` on a GPU, for a batch of the stored rows and then of their sums."""
        raise NotImplementedError

    def transform_rows(self, request: Request, rows: "SparseRows") -> None:
        """`transform` for an optimizer's first parameter, with ``rows`` as its gradient."""
        raise NotImplementedError

    def publish(self, norm: Tensor) -> Tensor:
        """``norm`` as the drop-ins return it."""
        return norm


class KernelBatch(Batch):
    """The base of the back ends that work on raw pointers, for the orders in `KERNEL_ORDERS`.

    No two destinations overlap. If the list is an optimizer's, `transform` steps the weights.
    """

    def __init__(self, tensors: C.TensorList) -> None:
        self.tensors = tensors

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.tensors.sources[0].device

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return DTYPES[self.tensors.norm_dtype]
