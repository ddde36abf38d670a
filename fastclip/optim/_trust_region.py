"""The KL divergence that a RAT step predicts, and the learning rates that keep it in bounds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastclip._backends.reference import beside
from fastclip._policy.groups import Groups


def centred(moves: Tensor, share: Tensor, samples: int) -> Tensor:
    """``moves`` less the weighted mean over the samples, for each of a sample's outputs."""
    moves, share = moves.unflatten(0, (samples, -1)), share.unflatten(0, (samples, -1))
    total = share.sum(0)
    return (moves - (share * moves).sum(0) / total.where(total > 0, 1)).flatten(0, 1)


def curvature(moves: Tensor, share: Tensor) -> Tensor:
    """The Q for which the groups' learning rates r predict a KL divergence of ``r @ Q @ r / 2``.

    Args:
        moves: H s, with a column for each group's part of the step s.
        share: one column, of ratio / N.
    """
    return (moves[:, None] * (share * moves)[..., None]).sum(0)  # A matmul would follow autocast.


@contextmanager
def shortened(groups: Groups, curvature: Tensor | None, max_kl: float | None) -> Iterator[None]:
    """Lowers every group's ``lr`` by one factor for the length of a block. It reads no tensor."""
    rates = [group["lr"] for group in groups]
    try:
        if curvature is not None and max_kl is not None:
            near = [beside(r.reshape(()), curvature) if torch.is_tensor(r) else r for r in rates]
            twice_kl = curvature
            for _ in range(2):  # A group that was added since the solve has no part in its step.
                first, *rest = (r * row for r, row in zip(near, twice_kl.unbind(), strict=False))
                twice_kl = sum(rest, first)
            factor = (twice_kl / (2 * max_kl)).clamp_(min=1).rsqrt_().nan_to_num_(0)
            for group, rate in zip(groups, near, strict=True):
                group["lr"] = factor * rate
        yield
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
