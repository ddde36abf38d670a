"""Keeps a GradScaler in step with a clip that has done its unscaling for it."""

import torch
from torch import Tensor
from torch.amp import GradScaler

from fastclip import _torch
from fastclip._backends.batch import Batch, KernelBatch
from fastclip.optim._stepping import guard_state
from fastclip.optim._wrappers import Held


class LossScaling:
    """With no enabled scaler, given or found in a wrapper, each method does nothing."""

    def __init__(self, given: GradScaler | None, optimizers: list[Held], is_global: bool) -> None:
        """``is_global`` says whether the norm is that of all ranks."""
        scalers = {given, *(held.scaler for held in optimizers)} - {None}
        for scaler in scalers:
            _torch.check_scaler(scaler)
        enabled = [each for each in scalers if each is not None and each.is_enabled()]
        if len(enabled) > 1:
            raise ValueError("`scaler` and the optimizers' wrappers must all have the same scaler")
        self.scaler = enabled[0] if enabled else None
        self.is_trainers = any(held.scaler is not None for held in optimizers)
        self.optimizers = [held.known_as for held in optimizers]
        if hasattr(self.scaler, "process_group") and not is_global:
            raise ValueError(
                f"under a {type(self.scaler).__name__}, an overflow on one rank must reach them "
                "all: pass process_group=model.process_group"
            )
        for held in optimizers if enabled else ():
            guard_state(held.inner)

    def begin(self, may_be_unscaled: bool) -> tuple[Tensor | None, Tensor | None]:
        """The scale that is still to be divided out, or else what the scaler found in doing so."""
        if self.scaler is None:
            return None, None
        if self.is_trainers and may_be_unscaled:  # A trainer unscales when it sees fit.
            found_inf = _torch.found_in_unscaling(self.scaler, self.optimizers)
            if found_inf is not None:
                return None, found_inf
        scales = [_torch.loss_scale(self.scaler, each) for each in self.optimizers]  # May raise.
        return scales[0], None

    def mark_unscaled(self, found_inf: Tensor) -> None:
        if self.scaler is not None:
            for optimizer in self.optimizers:
                _torch.mark_unscaled(self.scaler, optimizer, found_inf)

    def check_unscaled(self) -> None:
        if self.scaler is not None:
            for optimizer in self.optimizers:
                _torch.check_unscaled(self.scaler, optimizer)

    def mark_stepped(self) -> None:
        if self.scaler is not None:
            for optimizer in self.optimizers:
                _torch.mark_stepped(self.scaler, optimizer)
            if self.is_trainers:  # Its wrappers would have, and were kept from it.
                self.scaler.update()


def refuse_float16(batch: Batch, parameters: list[Tensor]) -> None:
    if isinstance(batch, KernelBatch):
        found = batch.tensors.writes_float16
    else:
        found = any(p.grad is not None and p.grad.dtype is torch.float16 for p in parameters)
    if found:
        raise ValueError(
            "Attempting to unscale FP16 gradients. They would underflow: use an optimizer of "
            "fastclip.optim with master_weights=True, or fastclip.MasterWeights."
        )
