"""Adagrad."""

import torch
from torch import Tensor

from fastclip._rules.rule import COMMON_OPTIONS, Pace, Rule, Slot, decayed


def _pace(options: Pace, steps: Tensor | None) -> Pace:
    return {"rate": options["lr"] / (1 + steps * options["lr_decay"])}


def _advance(weight: Tensor, grad: Tensor, slots: dict[str, Tensor], pace: Pace) -> Tensor:
    grad = decayed(grad, weight, pace["weight_decay"])
    total = slots["sum"] = slots["sum"] + grad * grad
    return weight - grad / (total.sqrt() + pace["eps"]) * pace["rate"]


ADAGRAD = Rule(
    "adagrad",
    (*COMMON_OPTIONS, "lr_decay", "eps", "initial_accumulator_value"),
    (Slot("sum", squares=True, starts_at="initial_accumulator_value"),),
    needs_step=True,
    torch_class=torch.optim.Adagrad,
    pace=_pace,
    advance=_advance,
)
