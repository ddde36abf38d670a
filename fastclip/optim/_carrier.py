"""How the histories and the skip counts travel in an optimizer's checkpoints.

They go as one string in the first group, the only state of a whole optimizer that survives
torch.distributed.checkpoint, and then only if the live group has the key too.

ZeroRedundancyOptimizer never saves our groups, and never calls our ``load_state_dict``. It copies
the groups' values by reference, both ways, around each step. So the live value is a list, which is
mostly empty. Our ``state_dict``, which ``consolidate_state_dict`` calls, puts the string in it, and
a string in some other list has come from a checkpoint.
"""

import json
import sys
from collections.abc import Callable
from types import FrameType

from torch import Tensor

from fastclip._migrations import check_format
from fastclip._policy.policy import Policy

FORMAT_VERSION = 1
KEY = "fastclip"


def text_of(policy: Policy) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **policy.save()}, default=Tensor.tolist)


def loader(policy: Policy, saved: object) -> Callable[[], None]:
    """Checks a group's value under `KEY`, and returns the function that loads it."""
    if not saved:
        return policy.loader({})
    try:
        state = json.loads(saved[0] if isinstance(saved, list) else saved)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        state = None
    check_format(state, "optimizer", "skips", FORMAT_VERSION)
    return policy.loader(state)


def is_called_by_zero() -> bool:
    """ZeroRedundancyOptimizer leaves no mark on the share of the parameters that it hands over."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.distributed.optim.zero_redundancy_optimizer":
            return True
        frame = frame.f_back
    return False
