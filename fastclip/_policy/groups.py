"""An optimizer's groups: their parameters, and the limits that they have of their own."""

from collections.abc import Sequence
from math import inf
from typing import Any

from torch import Tensor

from fastclip._arguments import as_limit, refuse_zero
from fastclip._backends.batch import Limits, Scalar
from fastclip._policy.thresholds import Threshold

Groups = Sequence[dict[str, Any]]


def parameters_in(groups: Groups) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def names_in(groups: Groups) -> list[tuple[str, Tensor]]:
    """The parameters, by name if the optimizer was given names."""
    return [
        (group["param_names"][i] if "param_names" in group else f"parameter {i} of group {g}", each)
        for g, group in enumerate(groups)
        for i, each in enumerate(group["params"])
    ]


def as_max_norm(value: Any) -> Scalar:
    if type(value) is float and value > 0:
        return value
    if isinstance(value, Threshold):
        raise TypeError("a group's `max_norm` is a number, a tensor or None, and not a threshold")
    refuse_zero(limit := inf if value is None else as_limit(value), "max_norm")
    return limit


def limits_of(groups: Groups) -> Limits | None:
    """None if no group has a limit of its own."""
    for first in groups:
        if "max_norm" in first:
            return [
                as_max_norm(each["max_norm"]) if "max_norm" in each else None for each in groups
            ]
    return None


def has_limit(groups: Groups) -> bool:
    return any(group.get("max_norm") is not None for group in groups)


def parts_of(groups: Groups, limits: Limits | None) -> list[list[Tensor]]:
    """The lists that are measured apart. A parameter counts in the first group that has it."""
    if limits is None:
        return [parameters_in(groups)]
    parts: list[list[Tensor]] = []
    seen: set[Tensor] = set()
    for group in groups:
        parts.append([each for each in group["params"] if each not in seen])
        seen.update(parts[-1])
    return parts
