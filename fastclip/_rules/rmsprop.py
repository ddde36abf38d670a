"""RMSprop."""

import torch
from torch import Tensor

from fastclip._rules.rule import COMMON_OPTIONS, Pace, Rule, Slot, decayed


def _pace(options: Pace, steps: Tensor | None) -> Pace:
    return {"take": 1 - options["alpha"]}


def _advance(weight: Tensor, grad: Tensor, slots: dict[str, Tensor], pace: Pace) -> Tensor:
    grad = decayed(grad, weight, pace["weight_decay"])
    square = slots["square_avg"] = slots["square_avg"] * pace["alpha"] + grad * pace["take"] * grad
    if pace["centered"]:
        mean = slots["grad_avg"] = slots["grad_avg"] * pace["alpha"] + grad * pace["take"]
        square = torch.maximum(square - mean * mean, square * pace["roughness"])
    direction = grad / (square.sqrt() + pace["eps"])
    if "momentum_buffer" in slots:
        direction = slots["momentum_buffer"] * pace["momentum"] + direction
        slots["momentum_buffer"] = direction
    return weight - direction * pace["lr"]


RMSPROP = Rule(
    "rmsprop",
    (*COMMON_OPTIONS, "alpha", "eps", "momentum", "centered"),
    (
        Slot("square_avg", squares=True),
        Slot("momentum_buffer", needs="momentum"),
        Slot("grad_avg", needs="centered"),
    ),
    needs_step=True,
    torch_class=torch.optim.RMSprop,
    pace=_pace,
    advance=_advance,
)
