"""``if tensor:`` under vmap: follow a branch on which the samples agree, or else split them."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastclip.per_sample._taps.tracker import Tracker, is_batched

_RANDOM = re.compile(
    "rand|dropout|attention|bernoulli|binomial|multinomial|normal(_?$)|uniform|exponential|"
    "geometric|cauchy|poisson|gamma|dirichlet|gumbel|rrelu|fractional"
)


class SamplesDisagree(BaseException):
    """The samples take different branches. No ``except Exception`` in ``fn`` may swallow this."""

    def __init__(self, outcomes: Tensor) -> None:
        self.outcomes = outcomes


@functools.cache
def _may_draw(name: str) -> bool:
    return _RANDOM.search(name) is not None


class Branches:
    """Answers for all of a pass's samples at once.

    Samples that disagree run again with new random numbers. That would bias a branch that depends
    on them, so it is refused whatever its outcome. A mask that is made from integers is known not
    to depend on dropout, since random floats have no way into it.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.drawn = False  # whether some operation may have used random numbers
        self._drawn_into_integers = False

    @staticmethod
    def follows(name: str) -> bool:
        """Whether the operation matters here even if nothing has been drawn."""
        return name in ("__bool__", "__contains__", "is_nonzero", "item") or _may_draw(name)

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Follow random numbers through the operation that has just run."""
        draws = _may_draw(name)
        self.drawn |= draws
        if self.drawn and not self._drawn_into_integers:
            written = args[:1] if result is None else (result,)
            results = result if isinstance(result, tuple) else written
            if any(isinstance(each, Tensor) and not each.is_floating_point() for each in results):
                self._drawn_into_integers = draws or any(
                    isinstance(each, Tensor) and each.is_floating_point() and is_batched(each)
                    for each in args
                )

    def answer(self, name: str, args: Sequence[Any]) -> bool | None:
        """The truth value that the operation asks for, or None if it asks for none."""
        if name == "__contains__" and is_batched(args[0]):
            if self.drawn and args[0].is_floating_point():
                return None
            tensor = (args[0] == args[1]).any()
        elif name in ("__bool__", "is_nonzero") or (name == "item" and args[0].dtype == torch.bool):
            tensor = args[0]
        else:
            return None
        if not is_batched(tensor) or tensor.numel() != 1:
            return None
        if self._drawn_into_integers or (self.drawn and tensor.is_floating_point()):
            raise NotImplementedError("it branches on a tensor that may depend on random numbers")
        outcomes = self._tracker.lower(tensor, name).flatten().bool().cpu()
        if outcomes.all() or not outcomes.any():
            return bool(outcomes[0])
        raise SamplesDisagree(outcomes)
