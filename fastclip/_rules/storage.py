"""How weights and slots are kept between steps. No rule knows of it."""

from typing import NamedTuple

import torch
from torch import Tensor

MASTER = "master_weight"
HALVES = (torch.float16, torch.bfloat16)


class Storage(NamedTuple):
    """The binding reads these fields by position."""

    master_weights: bool = False
    as_torch: bool = False
    """Exactly torch's layout and rounding."""

    def has_master(self, weight: Tensor) -> bool:
        return self.master_weights and weight.dtype in HALVES


TORCH_STORAGE = Storage(as_torch=True)
