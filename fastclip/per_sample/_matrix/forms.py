"""A parameter's columns of H, and whether they are held as factors or stored whole."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

BIAS = "factored: bias"
MANY_USES = "stored: used too often a sample for factors to pay"

# Factors of several uses take tens of launches in each product, where a stored block takes two.
# An accelerator moves this many elements in the time of a few launches.
_CHEAP_TO_STORE = 2**24


def real_shape(parameter: Tensor) -> torch.Size:
    """A complex number is a pair of columns."""
    return torch.Size((*parameter.shape, 2)) if parameter.is_complex() else parameter.shape


def worth_factoring(held: int, shape: Sequence[int], rows: int, device: torch.device) -> bool:
    """Whether factors of ``held`` elements a row should stand for a weight of ``shape``."""
    size = math.prod(shape)
    if held == shape[0] + size // shape[0]:  # One outer product has the fastest Gram matrix.
        return True
    return size > (4 * held if device.type != "cpu" and rows * size <= _CHEAP_TO_STORE else held)


def factor_size(tokens: int, shape: Sequence[int], groups: int = 1) -> int:
    """Elements a sample, with patches cut. Groups have no factored algebra, so they never fit."""
    size = math.prod(shape)
    return tokens * (shape[0] + size // shape[0]) if groups == 1 else 2 * size + 2
