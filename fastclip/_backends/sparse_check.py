"""The self-check of the kernels that only sparse gradients need, before their first use."""

import warnings
from collections.abc import Callable
from functools import partial

import torch

from fastclip._backends.batch import Request, Usage
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.gpu import is_capturing
from fastclip._backends.kinds import Kinds
from fastclip._backends.runs import Runs, SparseRows, sum_in_torch
from fastclip._backends.self_check import Kernels, Results, Sample, compare, failure_of
from fastclip._native import C

_passed: dict[tuple[object, ...], bool] = {}


def check_sums(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Short runs and one of several tiles, in narrow rows and in rows of whole vectors."""
    flat = (torch.arange(300, device="cpu") * 37 % 211 - 100).clamp(min=3)
    for width in (3, 10, 48):
        values = (torch.arange(300 * width, device="cpu") % 59).view(300, width).to(dtype)
        runs = Runs.of(flat.to(device), 200)
        distinct = runs.keys.new_empty(runs.capacity)
        sums = distinct.new_empty(runs.capacity, width, dtype=dtype)
        (tensors,), _ = C.split([values.to(device), sums], None, Usage())
        kernels(tensors).sum_runs(runs, distinct)
        expected = sum_in_torch(Runs.of(flat, 200), values)
        compare("distinct indices", distinct, expected[0])
        compare("sums of repeated rows", sums, expected[1])


def check_rows(
    kernels: Kernels, device: torch.device, kinds: tuple[int, int | None], moves_all: bool
) -> None:
    """Rows that share blocks and rows of whole vectors, beside the CPU's kernels."""

    def stepped(kernels: Kernels, device: torch.device, width: int) -> Results:
        sample = Sample(kernels, device, Kinds.of(*kinds), many=False)
        keys = torch.tensor([0, 1, 5, 6, 7, 30, 4096 // width - 1], device="cpu").to(device)
        values = sample.batch.tensors.sources[0][: len(keys) * width]  # type: ignore[attr-defined]
        scale, norm = torch.tensor([4.0, 3000.0], dtype=torch.float32, device=device).unbind()
        request = Request(2.0, scale, 15.0, 1000.0, total_norm=norm)
        sample.batch.transform_rows(
            request, SparseRows(keys, values, 4096 // width, width, moves_all)
        )
        return sample.contents("a step on some rows")

    for width in (5, 64):
        expected = stepped(CpuBatch, torch.device("cpu"), width)
        for (what, got), (_, want) in zip(stepped(kernels, device, width), expected, strict=True):
            compare(what, got, want)


def is_proven(
    check: Callable[..., None], kernels: Kernels, device: torch.device, *case: object
) -> bool:
    """Whether ``check(kernels, device, *case)`` passes. It runs once, and waits for the GPU."""
    key = check, kernels, device, *case
    if key not in _passed and not is_capturing(device):
        failure = failure_of(device, partial(check, kernels, device, *case))
        _passed[key] = failure is None
        if failure is not None:
            warnings.warn(
                f"fastclip uses torch's operations for sparse gradients: its kernel {failure}",
                RuntimeWarning,
                stacklevel=2,
            )
    return _passed.get(key, False)
