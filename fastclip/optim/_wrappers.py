"""An optimizer that is not ours to call directly: what wraps it, and how it is stepped."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from fastclip import _torch
from fastclip._policy.groups import Groups
from fastclip._rules import RULES, TORCH_STORAGE, Method
from fastclip.optim._base import ClippingOptimizer
from fastclip.optim._checkpoints import keep_limits


@contextmanager
def shadowing(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives ``owner`` these attributes for the length of a block."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def is_optimizer(target: object) -> bool:
    return hasattr(target, "param_groups") and callable(getattr(target, "step", None))


def is_a(optimizer: object, *names: str) -> bool:
    """By name, so that no trainer is imported."""
    return any(kind.__name__ in names for kind in type(optimizer).__mro__)


class Held:
    """An optimizer that a Clipper was given, in any wrappers of accelerate, Fabric or Lightning."""

    def __init__(self, outer: Any) -> None:
        self.layers = [outer]
        self.accelerated: Any = None
        self.scaler: GradScaler | None = None
        """The scaler that a wrapper steps through and updates, enabled or not."""
        while True:
            inner = self.layers[-1]
            if is_a(inner, "DeepSpeedOptimizerWrapper", "ZeROOptimizer", "DeepSpeedOptimizer"):
                raise TypeError(
                    "DeepSpeed keeps the gradients to itself, and steps inside backward: set "
                    "`gradient_clipping` in its configuration instead"
                )
            if is_a(inner, "AcceleratedOptimizer"):
                self.accelerated, scaler = inner, inner.scaler
            elif is_a(inner, "_FabricOptimizer", "LightningOptimizer"):
                strategy = inner._strategy
                plugin = getattr(strategy, "precision_plugin", getattr(strategy, "precision", None))
                scaler = getattr(plugin, "scaler", None)
            else:
                break
            self.scaler = scaler or self.scaler
            self.layers.append(inner.optimizer)
        self.outer, self.inner = outer, inner
        self.known_as = inner if self.scaler and self.scaler.is_enabled() else outer
        """The object under which a scaler keeps this optimizer's state."""
        core = getattr(inner, "optim", inner) if is_a(inner, "ZeroRedundancyOptimizer") else inner
        self.core = core
        """The optimizer that takes the step: `inner`, or the one inside ZeRO."""
        self.ours = core if isinstance(core, ClippingOptimizer) else None
        self.is_ours = isinstance(inner, ClippingOptimizer)
        self.owns_key = self.ours is None and "max_norm" in getattr(core, "defaults", ())
        """Whether a group's "max_norm" is an option of the optimizer's own."""
        self.has_rule = type(inner) in RULES or (self.is_ours and inner._is_plain())
        # Lightning's runs the module's `on_before_optimizer_step`.
        self.has_hooks = any(is_a(layer, "LightningOptimizer") for layer in self.layers)

    def adopt_groups(self) -> None:
        """For the groups of an optimizer that knows nothing of our options."""
        if self.ours is None:
            foreign = {"clip_value", "skip_above", "max_skips"} - {
                *getattr(self.core, "defaults", ())
            }
            if given := [key for group in self.groups() for key in foreign if key in group]:
                raise ValueError(f"`{given[0]}` is for all groups together: give it to the Clipper")
            if not self.owns_key and hasattr(self.inner, "_optimizer_load_state_dict_pre_hooks"):
                keep_limits(self.inner)

    def groups(self) -> Groups:
        groups = self.inner.param_groups
        return [{"params": group["params"]} for group in groups] if self.owns_key else groups

    def is_accumulating(self) -> bool:
        return self.accelerated is not None and not self.accelerated.gradient_state.sync_gradients

    def method(self) -> Method | None:
        """How our step can stand in for the optimizer's. None if anyone could tell."""
        inner = self.inner
        if not self.has_rule or self.has_hooks or _torch.is_intercepted(inner):
            return None
        if inner.defaults["differentiable"]:
            return None
        return inner._method if self.is_ours else Method(RULES[type(inner)], TORCH_STORAGE)

    def in_place_of_step(self, work: Callable[[], None]) -> None:
        """Post-hooks and the profiler see ``work`` as the optimizer's step."""
        if _torch.is_observed(self.inner):
            Optimizer.profile_hook_step(lambda _: work())(self.inner)
        else:
            work()

    def _skips_on_device(self) -> bool:
        """Whether the optimizer is known to leave everything alone under a true ``found_inf``.

        On MPS torch's fused Adam may ignore it, and a skipped fused SGD leaves its new momentum
        uninitialised.
        """
        inner = self.inner
        if type(inner) not in RULES:
            return self.is_ours and not inner.defaults["differentiable"]
        for group in inner.param_groups:
            for first in group["params"][:1]:
                is_known = group.get("fused") and (first.is_cuda or first.is_cpu)
                if not is_known or (group.get("momentum") and self._lacks_state(group["params"])):
                    return False
        return True

    def _lacks_state(self, parameters: list[Tensor]) -> bool:
        return any(p.requires_grad and not self.inner.state.get(p) for p in parameters)

    def ready_for_scaler(self) -> None:
        """Has ``scaler.step`` skip on the host, if torch's fused kernel cannot be trusted to."""
        if type(self.inner) in RULES and self.inner.defaults.get("fused"):
            _torch.set_takes_scale(self.inner, takes=self._skips_on_device())

    def step_unless(self, skipped: Tensor, step: Callable[[], object]) -> None:
        if not skipped.is_cpu and self._skips_on_device():  # Reading it would wait for the device.
            with shadowing(self.inner, found_inf=skipped.float()):
                step()
        elif not skipped:
            step()

    def step_through(self, step: Callable[[], object]) -> None:
        """Runs the wrappers' own steps, which count and call hooks, around ``step``."""
        _torch.mark_called(self.inner)
        if self.outer is self.inner:
            step()
            return

        def heart(closure: Callable[[], Any] | None = None) -> Any:
            loss = None if closure is None else closure()
            step()
            return loss

        with ExitStack() as stack:
            stack.enter_context(shadowing(self.inner, step=heart))
            if self.scaler is not None:
                # The gradients are unscaled, and the Clipper updates once for all its optimizers.
                idle = dict.fromkeys(("unscale_", "update"), lambda *_: None)
                stack.enter_context(
                    shadowing(self.scaler, step=lambda _, *args, **kw: heart(*args, **kw), **idle)
                )
            self.outer.step()

    def tell_scheduler(self, skipped: Tensor) -> None:
        """accelerate's waits after a skip. On a device, only one that asks has to wait for it."""
        if self.accelerated is not None:
            self.accelerated._is_overflow = bool(skipped) if skipped.is_cpu else skipped
