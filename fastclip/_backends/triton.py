"""The `triton` back end. Triton itself is imported only once this is used."""

import importlib
import importlib.util
import os
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastclip._backends.batch import (
    Findings,
    Grid,
    KernelBatch,
    Request,
    Scalar,
    Update,
    working_dtype,
)
from fastclip._backends.runs import Runs, SparseRows
from fastclip._native import C

_OLDEST = (3, 6)


@cache
def _kernels(name: str = "launch") -> ModuleType:
    return importlib.import_module(f"fastclip.triton_kernels.{name}")


@cache
def _import_problem() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            return f"triton {version} is older than {_OLDEST[0]}.{_OLDEST[1]}"
        _kernels()
    except Exception as error:  # A broken optional package must not take fastclip down with it.
        return f"triton cannot be imported: {error!r}"
    return None


def problem() -> str | None:
    """Why this back end cannot run here, or None if it can."""
    if os.environ.get("TRITON_INTERPRET") != "1" and not torch.cuda.is_available():
        return "torch sees no GPU, and TRITON_INTERPRET is not 1"
    return _import_problem()


def takes(tensors: C.TensorList) -> bool:
    """The interpreter can follow only host pointers, and compiled kernels only device ones."""
    return (tensors.gpu < 0) == _kernels().INTERPRETED


class TritonBatch(KernelBatch):
    by_value = False
    """Whether the table is written as it is under graph capture."""

    def _call(self, method: str, *arguments: object) -> Any:
        launch, device = _kernels(), self.device
        with launch.on_device(device):
            return getattr(launch.Launcher(self.tensors, device, self.by_value), method)(*arguments)

    def reduce(self, request: Request) -> Tensor:
        return self._call("reduce", request)

    def stats(self) -> Tensor:
        return self._call("stats")

    def transform(self, request: Request) -> None:
        self._call("transform", request)

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Findings:
        return self._call("decide", request, norms, dtype)

    def run(self, request: Request, update: Update | None = None) -> Findings:
        if update is not None:
            return super().run(request, update)
        return self._call("run", request, working_dtype(self.dtype))

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        return self._call("clip", order, max_norm, self.dtype)

    def join_ranks(self, grid: Grid, asserts: bool) -> tuple[Tensor, Tensor]:
        return _kernels("ranks").join(self.tensors.sources[0], grid, asserts)

    def sum_runs(self, runs: Runs, distinct: Tensor) -> None:
        _kernels("coalesce").sum_runs(*self.tensors.sources, runs, distinct)

    def transform_rows(self, request: Request, rows: SparseRows) -> None:
        _kernels("row_update").transform_rows(self.tensors, request, rows)
