"""The checks that a saved state passes before any of it is loaded."""

from collections.abc import Mapping
from math import inf, isfinite
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastclip import _torch
from fastclip._policy.groups import Groups, limits_of
from fastclip._rules import MASTER, REMAINDER, Rule
from fastclip.optim._state import APPLIED

_ADDED_LATER = ("maximize", "decoupled_weight_decay")
"""torch's own loader fills these in."""


def _refusal(what: str) -> ValueError:
    return ValueError(f"the state cannot be loaded: {what}")


def _check_group(saved: Mapping[str, Any], rule: Rule) -> None:
    needed = [key for key in rule.options if key not in _ADDED_LATER]
    if missing := [key for key in needed if key not in saved]:
        raise _refusal(f"a group lacks {missing[0]!r}, so it is not a state of {rule.name}")
    for key in needed:
        is_pair = isinstance(saved[key], list | tuple) and len(saved[key]) == 2
        values, bound = (saved[key], 1) if is_pair else ([saved[key]], inf)
        # A schedule may end a rounding error below zero.
        fits = all(isinstance(x, Real | Tensor) and -1e-9 <= float(x) < bound for x in values)
        if not fits or is_pair != (key == "betas"):
            raise _refusal(f"a group's {key!r} is {saved[key]!r}")


def _check_tensor(value: Any, what: str, weight: Tensor, *, squares: bool) -> None:
    if not isinstance(value, Tensor) or value.shape != weight.shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(type(value))
        raise _refusal(f"{what} has {found}, not {tuple(weight.shape)}. Is it of another model?")
    own = _torch.local(value).detach()
    own = own.coalesce().values() if own.is_sparse else own
    if type(own) is Tensor and own.layout == torch.strided and own.numel() and not own.is_meta:
        own = torch.view_as_real(own.resolve_conj()) if own.is_complex() else own
        low, high = map(float, torch.aminmax(own))
        # An infinite mean square stops its element, as in torch, where another infinity spreads.
        if not (low >= 0 if squares else isfinite(low) and isfinite(high)):
            raise _refusal(f"{what} runs from {low} to {high}")


def _check_state(saved: Any, name: str, weight: Tensor, group: Any, rule: Rule) -> None:
    if not isinstance(saved, Mapping):
        raise _refusal(f"that of {name} is a {type(saved).__name__}")
    saved = {key: value for key, value in saved.items() if value is not None}
    needed = rule.moments(group) + ["step"] * rule.counts(group)
    if saved and (missing := [key for key in needed if key not in saved]):
        raise _refusal(f"{name} lacks {missing[0]!r}")
    count = saved.get("step", 0)
    is_number = isinstance(count, Real) or (isinstance(count, Tensor) and count.numel() == 1)
    if not (is_number and (getattr(count, "is_meta", False) or 0 <= float(count) < inf)):
        raise _refusal(f"the step count of {name} is {count!r}")
    squares = {slot.key: slot.squares for slot in rule.slots}
    for key in saved.keys() & {*squares, MASTER, REMAINDER, APPLIED}:
        _check_tensor(saved[key], f"{key!r} of {name}", weight, squares=squares.get(key, False))


def checked(saved: Any, groups: Groups, rule: Rule) -> dict[Any, Tensor]:
    """The parameter for each key of ``saved["state"]``."""
    if not (isinstance(saved.get("state"), Mapping) and "param_groups" in saved):
        raise _refusal("it is not from an optimizer's state_dict()")
    sizes = [[len(group["params"]) for group in each] for each in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise _refusal(f"its parameter groups have sizes {sizes[0]}, and not {sizes[1]}")
    limits_of(saved["param_groups"])
    weights = {}
    for g, (theirs, own) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        _check_group(theirs, rule)
        for i, (key, weight) in enumerate(zip(theirs["params"], own["params"], strict=True)):
            name = f"parameter {i} of group {g}"
            _check_state(saved["state"].get(key, {}), name, weight, theirs, rule)
            weights[key] = weight
    if strays := {str(key) for key in weights}.intersection(saved["state"].keys() - weights.keys()):
        raise _refusal(f"the key {min(strays)!r} has become text, as it does in JSON")
    return weights
