"""The `triton` back end. Triton itself is imported only once this is used."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastclip._backends.batch import KernelBatch, Request, Scalar, is_limit
from fastclip._native import C

if TYPE_CHECKING:
    from fastclip.triton_kernels.launch import Launcher

_OLDEST = (3, 6)


@cache
def _launch() -> ModuleType:
    return importlib.import_module("fastclip.triton_kernels.launch")


@cache
def _import_problem() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed"
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST:
            return f"triton {version} is older than {_OLDEST[0]}.{_OLDEST[1]}"
        _launch()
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
    return (tensors.gpu < 0) == _launch().INTERPRETED


class TritonBatch(KernelBatch):
    @contextmanager
    def _launcher(self) -> Iterator["Launcher"]:
        launch, device = _launch(), self.device
        with launch.on_device(device):
            yield launch.Launcher(self.tensors.table(), device)

    def _apart(self, value: Any) -> Any:
        """A scalar among the gradients is copied: programs would read it after others' writes."""
        shared = isinstance(value, Tensor) and self.tensors.writes_to(value.data_ptr())
        return value.clone() if shared else value

    def reduce(self, request: Request) -> Tensor:
        with self._launcher() as launcher:
            return launcher.reduce(request.order, request.scale, request.clip_value)

    def stats(self) -> Tensor:
        with self._launcher() as launcher:
            return launcher.stats()

    def transform(self, request: Request) -> None:
        request = Request(*map(self._apart, request))
        self.tensors.mark_written()
        with self._launcher() as launcher:
            launcher.transform(request)

    def clip(self, order: float, max_norm: Scalar) -> Tensor:
        writes = is_limit(max_norm)
        if writes:
            self.tensors.mark_written()
        with self._launcher() as launcher:
            return launcher.clip(order, self._apart(max_norm), self.dtype, writes)
