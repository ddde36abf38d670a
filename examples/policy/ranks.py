"""The processes that torchrun starts. Without it, each function here has nothing to do."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import fastclip


@contextlib.contextmanager
def joined() -> Iterator[None]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_initialized() else None


def count() -> int:
    return dist.get_world_size() if group() else 1


def rank() -> int:
    return dist.get_rank() if group() else 0


def gather(value: Any) -> list[Any]:
    """Every rank's ``value``."""
    values = [value] * count()
    if group():
        dist.all_gather_object(values, value)
    return values


def mean(tensor: Tensor) -> Tensor:
    """Replace ``tensor`` by its mean over the ranks."""
    if group():
        dist.all_reduce(tensor.div_(count()))
    return tensor


def variance_and_mean(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of every rank's rows together. Each has as many."""
    variance, own = torch.var_mean(rows, 0, correction=0)
    whole = mean(own.clone())
    return mean(variance + (own - whole).square()), whole


def average_grads(parameters: Sequence[Tensor]) -> None:
    if group():
        fastclip.set_grads_from_flat(parameters, mean(fastclip.flat_grads(parameters)))
