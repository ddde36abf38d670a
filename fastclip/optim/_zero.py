"""Our optimizer inside ZeroRedundancyOptimizer, which knows nothing of its options or its history,
and copies its own groups' values into ours before each step."""

from collections.abc import Set
from typing import Any

from fastclip._policy.groups import parameters_in
from fastclip.optim._checkpoints import add_history, keep_limits, take_history
from fastclip.optim._step import unscaler


def serve(zero: Any, optimizer: Any, share: Any, options: Set[str]) -> None:
    """``share`` is the groups from which ``zero`` is making ``optimizer``."""
    policy = optimizer._policy
    lent: dict[str, Any] = {}  # What a GradScaler has put on ZeRO for this step.
    policy.is_partial = True
    # It has copied the constructor's options into each group.
    copied = {key: zero.defaults.pop(key) for key in options & zero.defaults.keys()}
    for group in (*share, *zero.param_groups):
        for key in [key for key in copied if group[key] is copied[key]]:
            del group[key]

    def before(*_: Any) -> None:
        lent.clear()
        lent.update({n: vars(zero).pop(n) for n in ("grad_scale", "found_inf") if n in vars(zero)})
        vars(optimizer).update(lent)

    def after(*_: Any) -> None:
        optimizer._forget_scale()
        vars(zero).update(lent)
        own = set(parameters_in(optimizer.param_groups))
        others = [each for each in parameters_in(zero.param_groups) if each not in own]
        unscaler([{"params": others}], lent.get("grad_scale"))()
        for group in optimizer.param_groups:  # Or one that ZeRO's group loses would stay in force.
            group.pop("max_norm", None)

    zero.register_step_pre_hook(before)
    zero.register_step_post_hook(after)
    zero.register_state_dict_post_hook(lambda _, saved: add_history(saved, policy))
    zero.register_load_state_dict_pre_hook(
        lambda _, saved: take_history(saved["param_groups"], policy)
    )
    keep_limits(zero)
