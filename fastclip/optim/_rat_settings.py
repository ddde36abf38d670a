"""RAT's settings: their checks, and their place in a distributed checkpoint."""

import json
from typing import Any, Literal

import torch

from fastclip._arguments import as_number
from fastclip._migrations import PREDATES_MAX_KL
from fastclip._policy.groups import Groups

Memory = Literal["gradient", "kaczmarz"] | None
SETTINGS = ("damping", "memory", "decay", "max_kl")
"""Every group holds the same values of these, so that they are saved as torch's are."""
_PACKED = (*SETTINGS, PREDATES_MAX_KL)
_CARRIER = "dampening"
"""A key that every RAT's groups have, as SGD's do, and that means nothing with no momentum."""


def checked(damping: float, memory: Memory, decay: float, max_kl: float | None) -> dict[str, Any]:
    if memory not in ("gradient", "kaczmarz", None):
        raise ValueError(f'`memory` must be "gradient", "kaczmarz" or None, not {memory!r}')
    if not 0 <= (decay := as_number(decay, "decay")) <= 1:
        raise ValueError(f"`decay` must be from 0 to 1, not {decay}")
    if not 0 < (damping := as_number(damping, "damping")) < torch.inf:
        raise ValueError(f"`damping` must be positive and finite, not {damping}")
    if max_kl is not None and not (max_kl := as_number(max_kl, "max_kl")) > 0:
        raise ValueError(f"`max_kl` must be positive, or None for no trust region, not {max_kl}")
    return {"damping": damping, "memory": memory, "decay": decay, "max_kl": max_kl}


def check_settings(groups: Groups) -> None:
    first = checked(*(groups[0][key] for key in SETTINGS))
    for group in groups[1:]:
        if differing := [key for key in SETTINGS if group[key] != first[key]]:
            raise ValueError(f"`{differing[0]}` is for all groups together, but theirs differ")


def packed(group: dict[str, Any]) -> dict[str, Any]:
    """A saved group that adds no key to SGD's, since a distributed load insists on every key.

    An empty dict has no key on disk, and still stands in for the live group's.
    """
    settings = {key: group[key] for key in _PACKED if key in group}
    return group | {key: {} for key in settings} | {_CARRIER: json.dumps(settings, default=float)}


def unpacked(group: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `packed`. Any other group comes back as it is."""
    group = {key: each for key, each in group.items() if key not in _PACKED or each != {}}
    if isinstance(text := group.get(_CARRIER), str):
        group |= json.loads(text) | {_CARRIER: 0}
    return group
