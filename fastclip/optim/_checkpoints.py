"""What our optimizers add to torch's `state_dict`, and how they load one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from fastclip import _migrations
from fastclip._policy.groups import Groups
from fastclip._policy.policy import Policy, copy_together
from fastclip._rules import MASTER, REMAINDER, SCALES, Method
from fastclip.optim._damage import checked
from fastclip.optim._state import exported, loaded
from fastclip.optim._subclasses import is_opaque

FORMAT_VERSION = 2
KEY = "fastclip"
"""Of the first group. One string there is the only state of a whole optimizer that survives
torch.distributed.checkpoint, and then only if the live group has the key too."""

_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""They say how this optimizer runs, so they never come from a checkpoint."""
_keeping: WeakSet[Optimizer] = WeakSet()


def export_state(saved: dict[str, Any], groups: Groups, method: Method) -> None:
    for theirs, own in zip(saved["param_groups"], groups, strict=True):
        for key, weight in zip(theirs["params"], own["params"], strict=True):
            if key in saved["state"]:
                saved["state"][key] = exported(saved["state"][key], weight, method)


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


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _keep(before: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """After a load, a group keeps a limit that the state lacks. A tensor that the user holds, such
    as an `lr`, takes the saved value, since they may go on changing it in place."""
    written: dict[Tensor, float] = {}  # Groups may share a tensor, and differ as saved.
    for old, group in zip(before, groups, strict=True):
        if "max_norm" in old:
            group.setdefault("max_norm", old["max_norm"])
        for key, own in old.items():
            value = group.get(key) if _is_scalar(own) else None
            if value is not None and written.setdefault(own, float(value)) == float(value):
                copy_together([(own, value)])
                group[key] = own


def keep_limits(optimizer: Optimizer) -> None:
    """Has another class's loader leave the groups' limits as ours does."""
    if optimizer not in _keeping:
        _keeping.add(optimizer)
        limits: list[dict[str, Any]] = []

        def note(optimizer: Optimizer, _: object) -> None:
            groups = optimizer.param_groups
            limits[:] = [{key: each[key] for key in each.keys() & {"max_norm"}} for each in groups]

        optimizer.register_load_state_dict_pre_hook(note)
        optimizer.register_load_state_dict_post_hook(lambda own: _keep(limits, own.param_groups))


@contextmanager
def loading(optimizer: Optimizer, method: Method, policy: Policy) -> Iterator[None]:
    """Around torch's loader, which would cast our state, alias it, and take it unchecked."""
    state, groups = optimizer.state, optimizer.param_groups
    held = [each for group in groups for each in group.values() if _is_scalar(each)]
    history, values = policy.save(), [(each, each.detach().clone()) for each in held]
    ours: dict[Tensor, dict[str, Any]] = {}

    def check(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        weights = checked(saved, groups, method.rule)
        rest, theirs = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
        for key, weight in weights.items():
            if rest.get(key) and not is_opaque(weight, method):
                ours[weight] = loaded(rest[key], weight, method)
                taken = {*ours[weight], MASTER, REMAINDER, SCALES} - {"step"}
                rest[key] = {name: each for name, each in rest[key].items() if name not in taken}
        take_history(theirs, policy)
        for group, own in zip(theirs, groups, strict=True):
            group.update({key: own[key] for key in _FLAGS if key in own})
        return {"state": rest, "param_groups": theirs}

    def finish(_: Optimizer) -> None:
        for weight, each in ours.items():
            optimizer.state[weight].update(each)
        _keep(groups, optimizer.param_groups)

    # Not in a `with`, where Ctrl-C on the way in or out would leave one for the next load.
    hooks: list[RemovableHandle] = []
    try:
        # As hooks, these run after the user's have rewritten the state, and before they see it.
        hooks.append(optimizer.register_load_state_dict_pre_hook(check))
        hooks.append(optimizer.register_load_state_dict_post_hook(finish, prepend=True))
        yield
        for hook in hooks:
            hook.remove()
    except BaseException:
        for hook in hooks:
            hook.remove()
        optimizer.state, optimizer.param_groups = state, groups
        policy.load(history)
        copy_together(values)
        raise
