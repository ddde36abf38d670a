"""Adam and AdamW."""

import torch
from torch import Tensor

from fastclip._rules.rule import COMMON_OPTIONS, Pace, Rule, Slot, decayed


def _pace(options: Pace, steps: Tensor | None) -> Pace:
    assert steps is not None
    lr, decay, (beta1, beta2) = options["lr"], options["weight_decay"], options["betas"]
    decoupled = options["decoupled_weight_decay"]
    return {
        "decay": 0 if decoupled else decay,
        "shrink": 1 - lr * decay if decoupled else 1,
        "keep1": beta1,
        "take1": 1 - beta1,
        "keep2": beta2,
        "take2": 1 - beta2,
        "rate": lr / (1 - beta1 ** (steps + 1)),
        "inv_root_bias": (1 - beta2 ** (steps + 1)).rsqrt(),
    }


def _advance(weight: Tensor, grad: Tensor, slots: dict[str, Tensor], pace: Pace) -> Tensor:
    grad = decayed(grad, weight, pace["decay"])
    mean = slots["exp_avg"] = slots["exp_avg"] * pace["keep1"] + grad * pace["take1"]
    square = slots["exp_avg_sq"] = slots["exp_avg_sq"] * pace["keep2"] + grad * pace["take2"] * grad
    if pace["amsgrad"]:
        square = slots["max_exp_avg_sq"] = torch.maximum(slots["max_exp_avg_sq"], square)
    direction = mean / (square.sqrt() * pace["inv_root_bias"] + pace["eps"])
    return weight * pace["shrink"] - direction * pace["rate"]


ADAM = Rule(
    "adam",
    (*COMMON_OPTIONS, "betas", "eps", "amsgrad", "decoupled_weight_decay"),
    (
        Slot("exp_avg"),
        Slot("exp_avg_sq", squares=True),
        Slot("max_exp_avg_sq", squares=True, needs="amsgrad"),
    ),
    needs_step=True,
    torch_class=torch.optim.Adam,
    pace=_pace,
    advance=_advance,
)
