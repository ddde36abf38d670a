"""A rule together with a storage, and what they are applied to."""

from typing import Any, NamedTuple

from torch import Tensor

from fastclip._rules.rule import Rule
from fastclip._rules.storage import CODED_FROM, MASTER, Form, Storage


class Row(NamedTuple):
    """One parameter's part in a step. A sparse gradient has been summed."""

    group: dict[str, Any]
    weight: Tensor
    grad: Tensor
    state: dict[str, Any]
    place: int = 0
    """The parameter's index among all of the optimizer's, with a gradient or without."""
    offset: int = 0
    """How many elements come before these, if they are a piece of the parameter."""


class Method(NamedTuple):
    rule: Rule
    storage: Storage

    def has_master(self, weight: Tensor) -> bool:
        return self.storage.extra(weight) == MASTER

    def form_of(self, row: Row) -> Form:
        """The binding decides the same way. A piece after the first may be short."""
        is_long = row.weight.numel() >= CODED_FROM or row.offset > 0
        may_code = is_long and bool(self.rule.moments(row.group))
        return self.storage.form_of(row.weight, may_code=may_code)

    def shaped(self, row: Row) -> list[str]:
        """The keys of all the state that has the weight's shape."""
        extra = self.storage.extra(row.weight)
        return self.rule.moments(row.group) + ([] if extra is None else [extra])

    def moves_all(self, group: dict[str, Any]) -> bool:
        """Whether a sparse gradient also moves the rows that it does not hold."""
        decay = group["weight_decay"]
        decays = isinstance(decay, Tensor) or decay != 0
        return self.rule.moves_all and (decays or bool(self.rule.moments(group)))
