"""The optimizer inside accelerate's, Fabric's and Lightning's wrappers, and what those expect."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from fastclip.optim._stepping import shadowing, step_unless


def is_optimizer(target: object) -> bool:
    return hasattr(target, "param_groups") and callable(getattr(target, "step", None))


def _is_a(optimizer: object, *names: str) -> bool:
    """By name, so that no trainer is imported."""
    return any(kind.__name__ in names for kind in type(optimizer).__mro__)


class Held:
    """An optimizer that a Clipper was given."""

    def __init__(self, outer: Any) -> None:
        self.outer = self.inner = outer
        self.layers = [outer]
        self.accelerated: Any = None
        self.scaler: GradScaler | None = None
        """The enabled scaler that a wrapper steps through and updates."""
        while True:
            if _is_a(
                self.inner, "DeepSpeedOptimizerWrapper", "ZeROOptimizer", "DeepSpeedOptimizer"
            ):
                raise TypeError(
                    "DeepSpeed keeps the gradients to itself, and steps inside backward: set "
                    "`gradient_clipping` in its configuration instead"
                )
            if _is_a(self.inner, "AcceleratedOptimizer"):
                self.accelerated, scaler = self.inner, self.inner.scaler
            elif _is_a(self.inner, "_FabricOptimizer", "LightningOptimizer"):
                strategy = self.inner._strategy
                plugin = getattr(strategy, "precision_plugin", getattr(strategy, "precision", None))
                scaler = getattr(plugin, "scaler", None)
            else:
                break
            if scaler is not None and scaler.is_enabled():
                self.scaler = scaler
            self.inner = self.inner.optimizer
            self.layers.append(self.inner)
        self.known_as = outer if self.scaler is None else self.inner
        """The object under which a scaler keeps this optimizer's state."""

    def is_accumulating(self) -> bool:
        return self.accelerated is not None and not self.accelerated.gradient_state.sync_gradients

    def step(self, skipped: Tensor, divisor: Tensor | None) -> None:
        """A wrapper's own `step` runs even for a skip, since it counts steps and calls hooks."""
        inner, step = self.inner, self.inner.step
        if self.outer is inner:
            step_unless(skipped, inner, step, divisor)
            return

        def gate(closure: Callable[[], Any] | None = None) -> Any:
            loss = None if closure is None else closure()
            step_unless(skipped, inner, step, divisor)
            return loss

        with ExitStack() as stack:
            stack.enter_context(shadowing(inner, step=gate))
            if self.scaler is not None:
                # The gradients are unscaled, and the Clipper updates once for all its optimizers.
                idle = dict.fromkeys(("unscale_", "update"), lambda *_: None)
                stack.enter_context(
                    shadowing(self.scaler, step=lambda _, *args, **kw: gate(*args, **kw), **idle)
                )
            self.outer.step()
        if self.accelerated is not None:  # On a device, only a scheduler that asks has to wait.
            self.accelerated._is_overflow = bool(skipped) if skipped.is_cpu else skipped
