"""How weights and slots are kept between steps. No rule knows of it."""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

MASTER = "master_weight"
REMAINDER = "weight_remainder"
SCALES = "block_scales"
"""For each block of the weight's memory, a byte for each of the rule's slots."""

HALVES = (torch.float16, torch.bfloat16)
CODED_FROM = 4096
"""Elements. Smaller tensors, such as biases, hold little of a model's memory."""


class Form(IntEnum):
    """Of one parameter. csrc/storage.h describes each."""

    PLAIN = 0
    MASTER = 1
    REMAINDER = 2
    CODED = 3

    def roughness(self, dtype: torch.dtype) -> float:
        """``dtype`` is the weight's."""
        if self is Form.CODED:
            return 0.25
        last_place = torch.finfo(torch.float32 if self is Form.MASTER else dtype).eps / 2
        return 0.0625 if last_place > 2**-24 else last_place


class Storage(NamedTuple):
    """The binding reads these fields by position."""

    master_weights: bool = False
    state_bits: int | None = None
    as_torch: bool = False
    """Exactly torch's layout and rounding."""

    @staticmethod
    def checked(master_weights: Any = False, state_bits: Any = None) -> "Storage":
        if state_bits is not None and (not isinstance(state_bits, int) or state_bits != 8):
            raise ValueError(f"`state_bits` must be 8 or None, not {state_bits!r}")
        if state_bits and master_weights:
            raise ValueError(
                "master_weights=True keeps float32 moments, and state_bits=8 keeps 8-bit ones: "
                "pass one of the two"
            )
        return Storage(bool(master_weights), state_bits)

    def extra(self, weight: Tensor) -> str | None:
        """The key of what holds the part of a weight that its 16 bits cannot."""
        if self.as_torch or weight.dtype not in HALVES:
            return None
        return MASTER if self.master_weights else REMAINDER

    def form_of(self, weight: Tensor, *, may_code: bool) -> Form:
        if self.as_torch or weight.dtype not in (*HALVES, torch.float32):
            return Form.PLAIN
        if may_code and self.state_bits:
            return Form.CODED
        if weight.dtype not in HALVES:
            return Form.PLAIN
        return Form.MASTER if self.master_weights else Form.REMAINDER


TORCH_STORAGE = Storage(as_torch=True)
