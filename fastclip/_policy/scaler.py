"""Keeps a GradScaler in step with a clip that has done its unscaling for it."""

from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from fastclip import _torch
from fastclip._policy.result import ClipResult


class LossScaling:
    """An enabled scaler, and the optimizers as it knows them."""

    def __init__(self, scaler: GradScaler, optimizers: list[Any], *, is_trainers: bool) -> None:
        self.scaler, self.optimizers = scaler, optimizers
        self.may_be_unscaled = self.updates = is_trainers
        """A trainer unscales when it sees fit, and its wrappers are kept from their update."""

    def begin(self) -> tuple[Tensor | None, Tensor | None]:
        """The scale that is still to be divided out, or else what the scaler found in doing so."""
        if self.may_be_unscaled:
            found_inf = _torch.found_in_unscaling(self.scaler, self.optimizers)
            if found_inf is not None:
                return None, found_inf
        scales = [_torch.loss_scale(self.scaler, each) for each in self.optimizers]  # May raise.
        return scales[0], None

    def mark(self, stage: str, result: ClipResult) -> None:
        for optimizer in self.optimizers:
            _torch.set_stage(self.scaler, optimizer, stage, result._report.found_inf_float)

    def check_unscaled(self) -> None:
        for optimizer in self.optimizers:
            _torch.check_unscaled(self.scaler, optimizer)

    def finish(self, stage: str, result: ClipResult) -> None:
        self.mark(stage, result)
        if self.updates:
            self.scaler.update()


def refuse_float16(parameters: list[Tensor]) -> None:
    if any(p.grad is not None and p.grad.dtype is torch.float16 for p in parameters):
        raise ValueError(
            "Attempting to unscale FP16 gradients. They would underflow: leave them to the "
            "step of an optimizer of fastclip.optim, or use fastclip.MasterWeights."
        )
