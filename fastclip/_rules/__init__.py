"""What a step computes (a `Rule`), and how its numbers are kept (a `Storage`)."""

import torch

from fastclip._rules.adagrad import ADAGRAD
from fastclip._rules.adam import ADAM
from fastclip._rules.method import Method, Row
from fastclip._rules.rmsprop import RMSPROP
from fastclip._rules.rule import Rule, Slot
from fastclip._rules.sgd import SGD
from fastclip._rules.storage import MASTER, REMAINDER, SCALES, TORCH_STORAGE, Form, Storage

ALL_RULES = (SGD, ADAM, RMSPROP, ADAGRAD)
"""In the order of csrc/rules/all.h."""
RULES: dict[type, Rule] = {rule.torch_class: rule for rule in ALL_RULES} | {torch.optim.AdamW: ADAM}

__all__ = [
    "ALL_RULES",
    "MASTER",
    "REMAINDER",
    "RULES",
    "SCALES",
    "TORCH_STORAGE",
    "Form",
    "Method",
    "Row",
    "Rule",
    "Slot",
    "Storage",
]
