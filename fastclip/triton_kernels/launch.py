"""The host's side of each kernel: workspace, scalars, grid and options.

All of it runs inside `on_device`. Workspace comes from torch's allocator on the current stream,
so it may be dropped as soon as its last kernel has been queued.
"""

import warnings
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from math import inf

import torch
from torch import Tensor
from triton.runtime import JITFunction, driver

from fastclip._backends.batch import DTYPES, AdaptiveLimit, Request, Scalar
from fastclip.triton_kernels import reduce, stats, table, transform

INTERPRETED = not isinstance(reduce.reduce_kernel, JITFunction)

_ORDERS = {1.0: reduce.L1.value, 2.0: reduce.L2.value, inf: reduce.LARGEST.value}
PROGRAMS: int = table.MAX_PROGRAMS.value


@contextmanager
def _interpreting() -> Iterator[None]:
    # The interpreter computes with NumPy, which warns about every inf and NaN.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device's current stream, wherever its arguments live."""
    return _interpreting() if INTERPRETED else torch.cuda.device(device.index)


@cache
def _prepare(device: torch.device) -> dict[str, object]:
    """The launch options, on first use of a device."""
    if INTERPRETED:
        return {}
    # A warm-up before graph capture would not otherwise compile and load the kernel behind this.
    table.upload_by_value(array("q", [0]), device)
    warps = table.THREADS.value // driver.active.get_current_target().warp_size
    # Left to fuse multiplies and adds, two builds of one sum might round differently.
    return {"num_warps": warps, "enable_fp_fusion": False}


def _capturing() -> bool:
    return not INTERPRETED and torch.cuda.is_current_stream_capturing()


class Launcher:
    """Launches kernels over some entries of `TensorList.table`."""

    def __init__(self, entries: bytes, device: torch.device) -> None:
        plan = table.plan(entries, PROGRAMS)
        self.device, self.options = device, _prepare(device)
        self.entries, self.pairs, self.programs = plan.entries, plan.pairs, plan.programs
        upload = table.upload_by_value if _capturing() else table.upload
        self.table = upload(plan.words, device), plan.entries, plan.share

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _scalar(self, value: Scalar | None) -> tuple[float, Tensor | None]:
        """The two arguments of `rule.scalar`. None stands for a loss scale of 1."""
        if not isinstance(value, Tensor):
            return 1.0 if value is None else float(value), None
        if value.device != self.device:
            if value.is_cpu:
                return float(value), None
            value = value.to(self.device)
        if value.dtype not in (torch.float32, torch.float64):
            value = value.double()
        return 0.0, value.resolve_neg()

    def _partials(self, order: int, scale: tuple[float, Tensor | None], limit: float) -> Tensor:
        partials = self._empty((2 * table.MAX_PROGRAMS.value,))
        reduce.reduce_kernel[(self.programs,)](
            *self.table, partials, *scale, limit, self.pairs, order, limit != inf, **self.options
        )
        return partials

    def reduce(self, order: float, scale: Tensor | None, limit: float) -> Tensor:
        code, out = _ORDERS[order], self._empty((2,))
        partials = self._partials(code, self._scalar(scale), limit)
        reduce.norms_kernel[(1,)](partials, self.programs, out, code, limit != inf, **self.options)
        return out

    def stats(self) -> Tensor:
        partials = self._empty((self.programs + self.entries, stats.FIELDS.value))
        stats.survey_kernel[(self.programs,)](*self.table, partials, self.pairs, **self.options)
        out = self._empty((self.entries, stats.FIELDS.value))
        stats.stats_kernel[(self.entries,)](*self.table, partials, out, **self.options)
        return out

    def transform(self, step: Request) -> None:
        norm = step.total_norm
        assert not isinstance(step.max_norm, AdaptiveLimit)
        transform.transform_kernel[(self.programs,)](
            *self.table,
            *self._scalar(step.scale),
            step.clip_value,
            *self._scalar(inf if norm is None else step.max_norm),
            *self._scalar(0.0 if norm is None else norm),
            self.pairs,
            DTYPES.index(torch.float32 if norm is None else norm.dtype),
            step.clip_value != inf,
            step.found_inf is not None,
            **self.options,
        )

    def clip(self, order: float, max_norm: Scalar, dtype: torch.dtype, writes: bool) -> Tensor:
        code = _ORDERS[order]
        partials, out = self._partials(code, (1.0, None), inf), self._empty((), dtype)
        transform.clip_kernel[(self.programs if writes else 1,)](
            *self.table,
            partials,
            self.programs,
            *self._scalar(max_norm),
            out,
            self.pairs if writes else (),
            code,
            DTYPES.index(dtype),
            **self.options,
        )
        return out
