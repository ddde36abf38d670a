"""What our optimizers add to torch's `state_dict`, and how they load one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastclip import _migrations
from fastclip._policy.policy import Policy, copy_together
from fastclip._rules import MASTER, Method
from fastclip.optim._damage import checked
from fastclip.optim._state import loaded
from fastclip.optim._subclasses import is_opaque

FORMAT_VERSION = 2
KEY = "fastclip"
"""Of the first group. One string there is the only state of a whole optimizer that survives
torch.distributed.checkpoint, and then only if the live group has the key too."""

_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""They say how this optimizer runs, so they never come from a checkpoint."""


def add_history(saved: dict[str, Any], policy: Policy) -> None:
    for first in saved["param_groups"][:1]:
        first[KEY] = json.dumps({"format_version": FORMAT_VERSION, **policy.save_plainly()})


def take_history(groups: list[dict[str, Any]], policy: Policy) -> None:
    """Loads the histories and the skip counts. It may change ``groups``."""
    history: Any = {}
    if text := groups and _migrations.optimizer_groups(groups, KEY):
        try:
            history = json.loads(text)
        except (TypeError, ValueError):
            history = None
        _migrations.check_format(history, "optimizer", "skips", FORMAT_VERSION)
    policy.load(history)


@contextmanager
def loading(optimizer: Optimizer, method: Method, policy: Policy) -> Iterator[None]:
    """Around torch's loader, which would cast our state, alias it, and take it unchecked."""
    state, groups = optimizer.state, optimizer.param_groups
    # The user holds these, such as a tensor `lr`, and may go on changing them in place.
    held = [
        (g, key, each)
        for g, group in enumerate(groups)
        for key, each in group.items()
        if isinstance(each, Tensor) and each.numel() == 1
    ]
    history, values = policy.save(), [(each, each.detach().clone()) for *_, each in held]
    ours: dict[Tensor, dict[str, Any]] = {}

    def check(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        weights = checked(saved, groups, method.rule)
        rest, theirs = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
        for key, weight in weights.items():
            if rest.get(key) and not is_opaque(weight, method):
                ours[weight] = loaded(rest[key], weight, method)
                taken = {*ours[weight], MASTER} - {"step"}
                rest[key] = {name: each for name, each in rest[key].items() if name not in taken}
        take_history(theirs, policy)
        for group, own in zip(theirs, groups, strict=True):
            # A state of torch's class must not take a group's limit away.
            kept = _FLAGS if "max_norm" in group else (*_FLAGS, "max_norm")
            group.update({key: own[key] for key in kept if key in own})
        return {"state": rest, "param_groups": theirs}

    def finish(_: Optimizer) -> None:
        for weight, each in ours.items():
            optimizer.state[weight].update(each)
        written: dict[Tensor, float] = {}  # Groups may share a tensor, and differ as saved.
        for g, key, own in held:
            value = optimizer.param_groups[g].get(key)
            if value is not None and written.setdefault(own, float(value)) == float(value):
                copy_together([(own, value)])
                optimizer.param_groups[g][key] = own

    try:
        # As hooks, these run after the user's have rewritten the state, and before they see it.
        with (
            optimizer.register_load_state_dict_pre_hook(check),
            optimizer.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            yield
    except BaseException:
        optimizer.state, optimizer.param_groups = state, groups
        policy.load(history)
        copy_together(values)
        raise
