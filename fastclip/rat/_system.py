"""The RAT system, and what the two ways of solving it share.

With s = sqrt(ratio / N) and y = s x the system is symmetric and positive definite:

    (diag(s) H H^T diag(s) + damping I) y = s b,    b = advantages - H previous,

and the step H^T (ratio x) / N is H^T (s y). Centring puts C H for H and C b for b, where C
subtracts the weighted mean. The weighted mean of x is then zero, so H and C H give the same step.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip.per_sample._matrix.matrix import Matrix

PROMISED = 1e-4
ROUNDS = 4
# Below this s, y / s may have underflowed, so x comes from the row's own equation.
MASKED = 1e-12


def negative_ratio(detail: str) -> ValueError:
    return ValueError(
        f"ratio must not be negative, but {detail}; "
        "pass exp(new log-probability - old log-probability)"
    )


class Solution(NamedTuple):
    x: Tensor
    inexact: bool  # its step may miss the promise


class Verdict(NamedTuple):
    error: float
    has_masked: bool


class System:
    """One call's inputs, in float64 on the Jacobian's device. Vectors over rows are columns."""

    def __init__(
        self,
        matrix: Matrix,
        advantages: Tensor,
        ratio: Tensor | None,
        damping: float,
        previous: Tensor | None,
        *,
        center: bool,
    ) -> None:
        self.matrix, self.damping, self.center = matrix, damping, center
        self.outputs, self.wide = matrix.rows // matrix.samples, widest(matrix.device)
        advantages = advantages.detach().to(matrix.device, self.wide)
        ones = advantages.new_ones(matrix.rows) if ratio is None else ratio.detach()
        self.ratio = ones.to(matrix.device, self.wide)
        self.weights = (self.ratio / matrix.samples).unsqueeze(1)
        self.scale = self.weights.sqrt()
        if previous is not None:
            previous = previous.detach().to(
                matrix.device, torch.promote_types(previous.dtype, torch.float32)
            )
        self.previous = previous
        if center:
            weights = self.by_sample(self.weights)
            self.totals = total = weights.sum(0)
            self.shares = (weights / total).where(total != 0, 0)  # (N, K, 1): of each output's mean
            # A constant then leaves exact zeros, and not rounding errors to be solved for.
            grouped = self.by_sample(advantages)
            heaviest = weights.argmax(0, keepdim=True).expand(1, *grouped.shape[1:])
            offset = grouped.gather(0, heaviest).where(total != 0, 0)
            advantages = self.centered((grouped - offset).flatten(0, 1))
        self.advantages = advantages

    def by_sample(self, columns: Tensor) -> Tensor:
        """(rows, C) as (samples, K, C)."""
        return columns.unflatten(0, (len(columns) // self.outputs, self.outputs))

    def centered(self, columns: Tensor) -> Tensor:
        """``columns`` less each output's weighted mean over the samples, if centring was asked."""
        if not self.center:
            return columns
        grouped = self.by_sample(columns)
        return (grouped - (self.shares * grouped).sum(0)).flatten(0, 1)

    def is_finite(self) -> bool:
        given = [self.advantages, self.ratio, self.matrix.squared_norms(self.wide)]
        given += [] if self.previous is None else [self.previous]
        return math.isfinite(self.damping) and all(bool(x.isfinite().all()) for x in given)

    def judge(self, error: Tensor) -> Verdict:
        """Bring ``error`` to the host, and with it all else that the host needs: the one sync."""
        negative = ((self.ratio < 0) & self.ratio.isfinite()).any()
        masked = (self.scale < MASKED).any()
        estimate, is_negative, has_masked = torch.stack([error, negative, masked]).tolist()
        if is_negative:
            raise negative_ratio(f"holds {float(self.ratio[self.ratio < 0].min())}")
        return Verdict(estimate, bool(has_masked))

    def steps(self, weights: Tensor) -> list[Tensor]:
        """H^T w, for each column w of ``weights``."""
        return [self.matrix.rmatvec(column) for column in weights.T]

    def rounding(self, weights: Tensor, squared_norms: Tensor) -> Tensor:
        """The error of H^T w, for each column w of ``weights``, from rounding alone."""
        # The terms are rounded, and then the running sum, which added about sqrt(N) / 8 as much.
        growth = 1 + math.sqrt(self.matrix.rows) / 4
        return (squared_norms @ weights.square()).sqrt_() * (growth * torch.finfo(self.wide).eps)

    def is_nonzero(self, b: Tensor, squared_norms: Tensor) -> Tensor:
        """For each column, whether there is a step at all: it is zero just when H^T (s^2 b) is."""
        weights = self.weights * b
        return norms(self.steps(weights)) > 10 * self.rounding(weights, squared_norms)


def norms(vectors: Iterable[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(vector) for vector in vectors])
