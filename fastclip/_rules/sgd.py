"""SGD, with or without momentum."""

import torch
from torch import Tensor

from fastclip._rules.rule import COMMON_OPTIONS, Pace, Rule, Slot, decayed


def _pace(options: Pace, steps: Tensor | None) -> Pace:
    dampening = options["dampening"]
    # The first gradient is not dampened.
    return {"take": 1 - (dampening if steps is None else steps.clamp(max=1) * dampening)}


def _advance(weight: Tensor, grad: Tensor, slots: dict[str, Tensor], pace: Pace) -> Tensor:
    grad = decayed(grad, weight, pace["weight_decay"])
    if "momentum_buffer" in slots:
        buffer = slots["momentum_buffer"] * pace["momentum"] + grad * pace["take"]
        slots["momentum_buffer"] = buffer
        grad = grad + buffer * pace["momentum"] if pace["nesterov"] else buffer
    return weight - grad * pace["lr"]


SGD = Rule(
    "sgd",
    (*COMMON_OPTIONS, "momentum", "dampening", "nesterov"),
    (Slot("momentum_buffer", needs="momentum", sparse=True),),
    needs_step=False,
    torch_class=torch.optim.SGD,
    pace=_pace,
    advance=_advance,
    moves_all=True,
    first_step_needs="dampening",
)
