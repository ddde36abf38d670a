"""Whether a weight's gradients are held as factors or stored whole."""

from collections.abc import Sequence

import torch

BIAS = "factored: bias"
MANY_USES = "stored: used too often a sample for factors to be smaller"


def worth_factoring(held: int, shape: Sequence[int]) -> bool:
    """Whether factors of ``held`` elements a sample should stand for a weight of ``shape``."""
    size = torch.Size(shape).numel()
    # One outer product is always kept, since it has the fastest Gram matrix.
    return held < size or held == shape[0] + size // shape[0]


def factor_size(tokens: int, shape: Sequence[int], groups: int = 1) -> int:
    """Elements a sample, with patches cut. Groups have no factored algebra, so they never fit."""
    size = torch.Size(shape).numel()
    return tokens * (shape[0] + size // shape[0]) if groups == 1 else 2 * size + 2
