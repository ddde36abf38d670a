"""What a rule declares."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Number = float | Tensor
Pace = dict[str, Any]
"""A group's options, and the numbers that follow from them and from the count of steps.
Under "roughness" is the share of the slots below which their difference is only rounding."""

COMMON_OPTIONS = ("lr", "weight_decay", "maximize")


class Slot(NamedTuple):
    """A tensor of state with the weight's shape."""

    key: str
    squares: bool = False
    """Whether it is never negative."""
    needs: str | None = None
    """The option without which a group does not use it."""
    starts_at: str | None = None
    """The option that has its first value, if that is not zero."""
    sparse: bool = False
    """Whether torch's class makes it a sparse tensor for a sparse gradient."""


class Rule(NamedTuple):
    """The binding reads the first four fields. csrc/rules/ and triton_kernels/rules/ take the
    options and the slots in the order that they have here."""

    name: str
    options: tuple[str, ...]
    """The keys that it reads from a group, from `COMMON_OPTIONS` on."""
    slots: tuple[Slot, ...]
    needs_step: bool
    torch_class: type
    pace: Callable[[Pace, Tensor | None], Pace]
    """From the options and the steps taken so far, if they are counted, to more numbers. It works
    in float64."""
    advance: Callable[[Tensor, Tensor, dict[str, Tensor], Pace], Tensor]
    """From the weight, the clipped gradient and the slots in use to the new weight. It puts the new
    slots in the dictionary, and writes to no tensor."""
    moves_all: bool = False
    """Whether a sparse gradient stands for its dense form. Otherwise only its own rows move."""
    first_step_needs: str | None = None
    """The option under which new slots come with a ``step``, though the rule can do without."""

    def moments(self, group: dict[str, Any]) -> list[str]:
        """The keys of the slots that this group uses."""
        return [slot.key for slot in self.slots if slot.needs is None or group[slot.needs]]

    def counts(self, group: dict[str, Any]) -> bool:
        """Whether the state must have a ``step``."""
        return self.needs_step


def decayed(grad: Tensor, weight: Tensor, decay: Number) -> Tensor:
    return grad + weight * decay if isinstance(decay, Tensor) or decay != 0 else grad
