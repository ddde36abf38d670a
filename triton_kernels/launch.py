"""The host's side of each kernel: results, workspace, table and grid.

Workspace and table come from torch's allocator on the current stream, so they may be dropped as
soon as their last kernel has been queued.
"""

import warnings
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from math import inf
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

_SQUARES = [tuple(int(slot.squares) for slot in rule.slots) for rule in ALL_RULES]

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
    return _interpreting() if INTERPRETED else torch.cuda.device(device.index)


def is_capturing() -> bool:
    return not INTERPRETED and torch.cuda.is_current_stream_capturing()


def options() -> dict[str, object]:
    """What every kernel is compiled with."""
    if INTERPRETED:
        return {}
    warps = THREADS.value // driver.active.get_current_target().warp_size
    # Left to fuse multiplies and adds, two builds of one sum might round differently.
    return {"num_warps": warps, "enable_fp_fusion": False}


@lru_cache(maxsize=1024)
def _launcher(kernel: Any, device: torch.device, programs: int, *constants: Any) -> Any:
    """Calling this skips the half of Triton's work that looks for the right variant."""
    grid = programs, 1, 1
    if INTERPRETED:
        return kernel[grid]
    chosen = options()
    if driver.active.get_current_target().backend == "cuda":
        # A constant's last two bits are a dtype. float64 takes twice the registers.
        wide = kernel in _REGISTERS and any(code % 4 == FLOAT64.value for code in constants[0])
        chosen["maxnreg"] = 255 if wide else _REGISTERS.get(kernel, 255)
    return kernel.warmup(torch.int64, *constants, grid=grid, **chosen)[grid]


@triton.jit
def write_words(table: tl.tensor, words: tl.tuple) -> None:
    for i in tl.static_range(len(words)):
        tl.store(table + i, words[i])


@cache
def _word_writer(device: torch.device) -> Any:
    return _launcher(write_words, device, 1, _ANY_WORDS)


def upload_by_value(words: "array[int]", device: torch.device) -> Tensor:
    """Writes the table from kernel arguments, which a captured graph owns and replays.

    A captured copy would read host memory that has long been freed.
    """
    size, launch = WORDS_BY_VALUE, _word_writer(device)
    padded = (*words, *[0] * (-len(words) % size))
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    for at in range(0, len(padded), size):
        launch(table[at:], padded[at : at + size])
    return table


def upload(words: "array[int]", device: torch.device) -> Tensor:
    host = torch.frombuffer(words, dtype=torch.int64)
    # torch does not reuse pinned memory until the copies that read it have run.
    return host.pin_memory().to(device, non_blocking=True) if device.type != "cpu" else host


class Launcher:
    """One call's kernels. Use it inside `on_device`."""

    def __init__(self, tensors: C.TensorList, device: torch.device, by_value: bool) -> None:
        self.tensors, self.device, self.kinds = tensors, device, Kinds.of(*tensors.kinds)
        self.upload = upload_by_value if by_value or is_capturing() else upload
        _word_writer(device)  # So that a warm-up before graph capture compiles and loads it too.

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _describe(self, request: Request, wide: bool, programs: int) -> None:
        words, self.programs, self.counts, self.kept = self.tensors.table(
            request, CHUNK.value, programs
        )
        self.words = array("q", _BLANK + words)
        self.words[header.WIDE.value] = wide

    def _add_workspace(self, size: int) -> None:
        self.workspace = self._empty((size,))
        self.words[header.WORKSPACE.value] = self.workspace.data_ptr()

    def _add_report(self, dtype: torch.dtype) -> Packed:
        norms, flags = self._empty((4,), dtype), self._empty((2,), torch.bool)
        report = Packed(norms, flags, self._empty((), torch.float32))
        first, size, flag = norms.data_ptr(), dtype.itemsize, flags.data_ptr()
        fields = *range(first, first + 4 * size, size), flag, flag + 1
        at = header.REPORT.value
        self.words[at : at + 7] = array("q", [*fields, report.found_inf_float.data_ptr()])
        return report

    def _launch(self, kernel: Any, programs: int, table: Tensor, *constants: object) -> None:
        _launcher(kernel, self.device, programs, *constants)(table, *constants)

    def _queue(self, measures: bool, judges: bool, writes: bool) -> None:
        kinds, programs = self.kinds, self.programs
        if measures or self.counts:
            copies = len(self.tensors.sources) if self.counts else 0
            self._add_workspace(2 * MAX_PROGRAMS.value + copies)
        self.words[header.PARTIALS.value] = programs if measures else 0
        self.words[header.JUDGED.value] = judges
        table = self.upload(self.words, self.device)
        if writes:
            self.tensors.mark_written()
        if measures or self.counts:
            self._launch(reduce_kernel, programs if measures else 1, table, kinds.sources)
        if judges:
            self._launch(judge_kernel, 1, table)
        if writes and kinds.rule is not None:
            self._launch(
                update_kernel, programs, table, kinds.codes, kinds.rule, _SQUARES[kinds.rule]
            )
        elif writes:
            self._launch(transform_kernel, programs, table, kinds.codes)

    def reduce(self, request: Request) -> Tensor:
        self._describe(Request(request.order, request.scale, request.clip_value), True, PROGRAMS)
        norms = self._empty((2,))
        self.words[header.NORMS.value] = norms.data_ptr()
        self._queue(True, True, False)
        return norms

    def stats(self) -> Tensor:
        self._describe(Request(), True, PROGRAMS)
        entries = len(self.tensors.sources)
        rows = self._empty((entries, FIELDS.value))
        self.words[header.NORMS.value] = rows.data_ptr()
        self._add_workspace((self.programs + entries) * FIELDS.value)
        table = self.upload(self.words, self.device)
        self._launch(survey_kernel, self.programs, table, self.kinds.sources)
        self._launch(stats_kernel, entries, table)
        return rows

    def transform(self, request: Request) -> None:
        norm = request.total_norm
        self._describe(request, norm is not None and norm.dtype == torch.float64, PROGRAMS)
        self._queue(False, False, True)

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Packed:
        self._describe(request, dtype == torch.float64, 0)
        norms = norms.to(self.device, torch.float64).contiguous()
        self.words[header.WORKSPACE.value] = norms.data_ptr()
        report = self._add_report(dtype)
        self._queue(False, True, False)
        return report

    def run(self, request: Request, dtype: torch.dtype) -> Packed:
        self._describe(request, dtype == torch.float64, PROGRAMS)
        report = self._add_report(dtype)
        limits = request.max_norm, request.skip_above
        adapts = any(isinstance(limit, AdaptiveLimit) for limit in limits)
        self._queue(True, adapts or not request.writes, request.writes)
        return report

    def clip(self, order: float, max_norm: Scalar, dtype: torch.dtype) -> Tensor:
        self._describe(Request(order, None, inf, max_norm), dtype == torch.float64, PROGRAMS)
        norm, writes = self._empty((), dtype), is_limit(max_norm)
        self.words[header.NORM.value] = norm.data_ptr()
        self.words[header.NORM.value + 1] = self.tensors.norm_dtype
        self._queue(True, not writes, writes)
        return norm
