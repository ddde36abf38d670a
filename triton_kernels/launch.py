"""The host's side of each kernel: results, workspace, table and grid.

The table, with the workspace at its end, comes from torch's allocator on the current stream, so it
may be dropped as soon as its last kernel has been queued.
"""

import warnings
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from math import inf
from struct import Struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import JITFunction, driver

from fastclip._backends.batch import AdaptiveLimit, Packed, Request, Scalar, is_limit
from fastclip._backends.kinds import Kinds
from fastclip._native import C
from fastclip._rules import ALL_RULES

from . import header
from .decide import judge_kernel
from .elements import FLOAT64
from .reduce import reduce_kernel
from .stats import FIELDS, stats_kernel, survey_kernel
from .table import CHUNK, MAX_PROGRAMS, THREADS
from .transform import transform_kernel
from .update import update_kernel

INTERPRETED = not isinstance(reduce_kernel, JITFunction)
PROGRAMS: int = MAX_PROGRAMS.value
# Just under the 4 KB of arguments that every GPU takes.
WORDS_BY_VALUE = 496

# A thread's registers. Four programs then fit a multiprocessor, or two that read four tensors each.
_REGISTERS = {reduce_kernel: 64, survey_kernel: 64, transform_kernel: 64, update_kernel: 128}

SQUARES = [tuple(int(slot.squares) for slot in rule.slots) for rule in ALL_RULES]

_ADDRESSES = Struct("7q")
_AS_IT_IS = nullcontext()
_BLANK = bytes(8 * header.ENTRIES.value)
# Triton compiles for an integer's width and divisibility. These claim nothing of the real words.
_ANY_WORDS = (2**62 + 1,) * WORDS_BY_VALUE


@contextmanager
def _interpreting() -> Iterator[None]:
    # The interpreter computes with NumPy, which warns about every inf and NaN.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device's current stream, wherever its arguments live."""
    if INTERPRETED:
        return _interpreting()
    return _AS_IT_IS if device.index == torch.cuda.current_device() else torch.cuda.device(device)


def is_capturing() -> bool:
    return not INTERPRETED and torch.cuda.is_current_stream_capturing()


def options() -> dict[str, object]:
    """What every kernel is compiled with."""
    if INTERPRETED:
        return {}
    warps = THREADS.value // driver.active.get_current_target().warp_size
    # Left to fuse multiplies and adds, two builds of one sum might round differently.
    return {"num_warps": warps, "enable_fp_fusion": False}


Launch = Callable[..., None]
"""It takes the number of programs, the stream, the table, and any arguments after that."""


def _compiled(kernel: Any, *arguments: Any) -> Launch:
    """Finds the variant for ``arguments`` once, which is most of Triton's work in a launch."""
    if INTERPRETED:
        return lambda programs, _, table, *rest: kernel[(programs,)](table, *rest)
    chosen = options()
    if driver.active.get_current_target().backend == "cuda":
        # A constant's last two bits are a dtype. float64 takes twice the registers.
        wide = kernel in _REGISTERS and any(code % 4 == FLOAT64.value for code in arguments[0])
        chosen["maxnreg"] = min(_REGISTERS.get(kernel, 255) * (2 if wide else 1), 255)
    variant = kernel.warmup(torch.int64, *arguments, grid=(1,), **chosen)
    run = variant.run  # This loads it.
    # As Triton and inductor call it, but with no hooks.
    fixed = variant.function, variant.packed_metadata, None, None, None
    return lambda programs, stream, table, *rest: run(
        programs, 1, 1, stream, *fixed, table.data_ptr(), *rest
    )


def _stream(device: torch.device) -> int:
    return 0 if INTERPRETED else driver.active.get_current_stream(device.index)


@triton.jit
def write_words(table: tl.tensor, words: tl.tuple) -> None:
    for i in tl.static_range(len(words)):
        tl.store(table + i, words[i])


@cache
def _word_writer(device: torch.device) -> Launch:
    return _compiled(write_words, _ANY_WORDS)


def upload_by_value(words: "array[int]", device: torch.device, spare: int = 0) -> Tensor:
    """Writes the table from kernel arguments, which a captured graph owns and replays.

    A captured copy would read host memory that has long been freed.
    """
    size, launch, stream = WORDS_BY_VALUE, _word_writer(device), _stream(device)
    padded = (*words, *[0] * (-len(words) % size))
    table = torch.empty(len(padded) + spare, dtype=torch.int64, device=device)
    for at in range(0, len(padded), size):
        launch(1, stream, table[at:], padded[at : at + size])
    return table


def upload(words: "array[int]", device: torch.device, spare: int) -> Tensor:
    """Copying the ``spare`` words too takes less time than a second allocation."""
    words.frombytes(bytes(8 * spare))
    host = torch.frombuffer(words, dtype=torch.int64)
    # torch does not reuse pinned memory until the copies that read it have run.
    return host.pin_memory().to(device, non_blocking=True) if device.type != "cpu" else host


class _Kernels(dict[str, Callable[[int, int, Tensor], None]]):
    """Those for one kind of list on one device, each compiled when it is first asked for."""

    def __init__(self, kinds: Kinds, device: torch.device) -> None:
        self.kinds, self.empty = kinds, partial(torch.empty, device=device)
        _word_writer(device)  # So that a warm-up before graph capture compiles and loads it too.

    def __missing__(self, name: str) -> Callable[[int, int, Tensor], None]:
        codes, sources, rule = self.kinds
        kernel, *constants = {
            "reduce": (reduce_kernel, sources),
            "judge": (judge_kernel,),
            "survey": (survey_kernel, sources),
            "stats": (stats_kernel,),
            "write": (transform_kernel, codes)
            if rule is None
            else (update_kernel, codes, rule, SQUARES[rule]),
        }[name]
        launch = _compiled(kernel, *constants)
        self[name] = lambda programs, stream, table: launch(programs, stream, table, *constants)
        return self[name]


@cache
def _kernels_for(kinds: tuple[int, int | None], device: torch.device) -> _Kernels:
    return _Kernels(Kinds.of(*kinds), device)


class Launcher:
    """One call's kernels. Use it inside `on_device`."""

    def __init__(self, tensors: C.TensorList, device: torch.device, by_value: bool) -> None:
        self.tensors, self.device = tensors, device
        self.kernels, self.stream = _kernels_for(tensors.kinds, device), _stream(device)
        self.upload = upload_by_value if by_value or is_capturing() else upload

    def _describe(self, request: Request, programs: int, *, wide: bool) -> None:
        words, self.programs, self.counts, self.kept = self.tensors.table(
            request, CHUNK.value, programs
        )
        self.words = array("q", _BLANK + words)
        self.words[header.WIDE.value] = wide
        self.words[header.WORKSPACE.value] = len(self.words)

    def _add_report(self, dtype: torch.dtype) -> Packed:
        empty, size = self.kernels.empty, dtype.itemsize
        norms, flags = empty(5, dtype=dtype), empty(2, dtype=torch.bool)
        first, flag = norms.data_ptr(), flags.data_ptr()
        last = first + 4 * size
        own = None if dtype is torch.float32 else empty((), dtype=torch.float32)
        fields = *range(first, last, size), flag, flag + 1, last if own is None else own.data_ptr()
        _ADDRESSES.pack_into(self.words, 8 * header.REPORT.value, *fields)
        return Packed(norms, flags, own)

    def _queue(self, *, measures: bool, judges: bool, writes: bool) -> None:
        kernels, programs, stream = self.kernels, self.programs, self.stream
        partials = self.words[header.PARTIALS.value] = programs if measures else 0
        self.words[header.JUDGED.value] = judges
        table = self.upload(self.words, self.device, 2 * partials + self.counts)
        if writes:
            self.tensors.mark_written()
        if measures or self.counts:
            kernels["reduce"](partials or 1, stream, table)
        if judges:
            kernels["judge"](1, stream, table)
        if writes:
            kernels["write"](programs, stream, table)

    def reduce(self, request: Request) -> Tensor:
        bare = Request(request.order, request.scale, request.clip_value)
        self._describe(bare, PROGRAMS, wide=True)
        norms = self.kernels.empty(2, dtype=torch.float64)
        self.words[header.NORMS.value] = norms.data_ptr()
        self._queue(measures=True, judges=True, writes=False)
        return norms

    def stats(self) -> Tensor:
        self._describe(Request(), PROGRAMS, wide=True)
        entries = len(self.tensors.sources)
        rows = self.kernels.empty((entries, FIELDS.value), dtype=torch.float64)
        self.words[header.NORMS.value] = rows.data_ptr()
        table = self.upload(self.words, self.device, (self.programs + entries) * FIELDS.value)
        self.kernels["survey"](self.programs, self.stream, table)
        self.kernels["stats"](entries, self.stream, table)
        return rows

    def transform(self, request: Request) -> None:
        norm = request.total_norm
        self._describe(request, PROGRAMS, wide=norm is not None and norm.dtype == torch.float64)
        self._queue(measures=False, judges=False, writes=True)

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Packed:
        self._describe(request, 0, wide=dtype == torch.float64)
        norms = norms.to(self.device, torch.float64).contiguous()
        self.words[header.TOTAL_NORM.value + 1] = norms.data_ptr()
        report = self._add_report(dtype)
        self._queue(measures=False, judges=True, writes=False)
        return report

    def run(self, request: Request, dtype: torch.dtype) -> Packed:
        self._describe(request, PROGRAMS, wide=dtype is torch.float64)
        report, writes = self._add_report(dtype), request.writes
        adapts = isinstance(request.max_norm, AdaptiveLimit) or isinstance(
            request.skip_above, AdaptiveLimit
        )
        self._queue(measures=True, judges=adapts or not writes, writes=writes)
        return report

    def clip(self, order: float, max_norm: Scalar, dtype: torch.dtype) -> Tensor:
        self._describe(Request(order, None, inf, max_norm), PROGRAMS, wide=dtype == torch.float64)
        norm, writes = self.kernels.empty((), dtype=dtype), is_limit(max_norm)
        self.words[header.NORM.value] = norm.data_ptr()
        self.words[header.NORM.value + 1] = self.tensors.norm_dtype
        self._queue(measures=True, judges=not writes, writes=writes)
        return norm
