"""What makes one of torch's optimizers ours: the options, the step and the saved state."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fastclip import _migrations, _torch
from fastclip._native import C
from fastclip._policy.groups import has_limit, limits_of, names_in, parameters_in
from fastclip._policy.options import HasPolicy
from fastclip._policy.policy import DEFAULTS, Limit, Policy, needs_norm
from fastclip._policy.result import ClipResult
from fastclip._policy.skips import Named
from fastclip._rules import RULES, Method, Storage
from fastclip.optim._checkpoints import FORMAT_VERSION, KEY, add_history, export_state, loading
from fastclip.optim._step import step
from fastclip.optim._zero import serve

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

OPTIONS = frozenset((*DEFAULTS, "process_group", "master_weights", "state_bits"))


class ClippingOptimizer(HasPolicy, Optimizer):
    """Comes before one of torch's classes, whose arguments and groups it takes."""

    _for_all_groups = OPTIONS - {"max_norm"}

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        max_norm: Limit = None,
        norm_type: float | str = 2.0,
        clip_value: float | None = None,
        skip_above: Limit = None,
        max_skips: int | None = None,
        process_group: "ProcessGroup | None" = None,
        master_weights: bool = False,
        state_bits: int | None = None,
        **kwargs: Any,
    ) -> None:
        given = max_norm, norm_type, clip_value, skip_above, max_skips
        policy = Policy(dict(zip(DEFAULTS, given, strict=True)), process_group, always=False)
        self._adopt(policy, Storage.checked(master_weights, state_bits))
        # It leaves no mark on the share of the parameters that it hands over.
        if zero := _torch.caller("torch.distributed.optim", "ZeroRedundancyOptimizer"):
            serve(zero, self, params, OPTIONS)
        super().__init__(params, *args, **kwargs)
        self.defaults.update(
            policy.options,
            process_group=process_group,
            master_weights=self.master_weights,
            state_bits=state_bits,
        )
        self._check(policy.options)
        if zero and self._step_supports_amp_scaling:
            _torch.set_takes_scale(zero, takes=True)

    def _adopt(self, policy: Policy, storage: Storage) -> None:
        rule = next(RULES[kind] for kind in type(self).__mro__ if kind in RULES)
        self._policy, self._method = policy, Method(rule, storage)

    def _measures(self) -> bool:
        return self._policy.measures or has_limit(self.param_groups)

    def _is_plain(self) -> bool:
        """Whether its step is `step` of _step.py and no more."""
        kind, base = type(self), ClippingOptimizer
        return kind.step is base.step and kind._update is base._update

    def _refuse_clipper(self) -> None:
        if self._measures():
            raise ValueError(
                f"fastclip.optim.{type(self).__name__} measures its own steps here, and a Clipper "
                "or a ClipCallback would hide the true norm from it: give all the options to one"
            )

    def _check(self, options: dict[str, Any]) -> None:
        measures = needs_norm(options) or has_limit(self.param_groups)
        if self.defaults["differentiable"] and (measures or self._method.storage != Storage()):
            raise ValueError("differentiable=True goes with none of fastclip's options")
        if measures:
            self._policy.check(self.param_groups)

    def _assign(self, name: str, value: Any) -> None:
        self._check(self._policy.options | {name: value})
        super()._assign(name, value)
        self.defaults[name] = value
        self._reserve_key()

    @property
    def master_weights(self) -> bool:
        return self._method.storage.master_weights

    @property
    def state_bits(self) -> int | None:
        return self._method.storage.state_bits

    @property
    def last_clip(self) -> ClipResult | None:
        """What the last step found. None before it, or if nothing is measured."""
        return self._policy.last_clip()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler leaves the unscaling to us, and calls the steps that overflow too."""
        if self._measures() or self.master_weights or self.defaults.get("fused"):
            return True
        # It refuses to unscale these itself.
        return any(each.dtype is torch.float16 for each in parameters_in(self.param_groups))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructor sets it for ``fused``."""

    def _check_group(self, group: dict[str, Any]) -> None:
        if not self._for_all_groups.isdisjoint(group):
            raise ValueError(
                f"`{min(self._for_all_groups & group.keys())}` is for all groups together, and "
                "cannot be given to one. Pass it to the constructor, or use several optimizers."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # It raises.
        # A copy of `defaults`, the caller's or torch's, must not make the shared limit its own.
        options = self._for_all_groups | OPTIONS
        if all(param_group.get(key, ...) is self.defaults.get(key) for key in options):
            param_group = {key: each for key, each in param_group.items() if key not in options}
        self._check_group(param_group)
        limits_of([param_group])
        absent = options - param_group.keys()
        try:
            super().add_param_group(param_group)
        finally:
            for key in absent:
                param_group.pop(key, None)
        self._reserve_key()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """torch's, in one native call."""
        if not set_to_none or is_dynamo_compiling() or _torch.is_profiling():
            super().zero_grad(set_to_none)
        else:
            C.drop_grads(self.param_groups)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Measures the gradients, then unscales, clips and updates in one pass, or skips.

        Args:
            closure: runs first, so the gradients that it computes are those that are clipped.
        """
        if is_dynamo_compiling():  # The kernels are already the fused form.
            return torch.compiler.disable(ClippingOptimizer.step)(self, closure)
        # A subclass's own `step` has been wrapped, and has already run the hooks.
        if _torch.is_observed(self) and not hasattr(type(self).step, "runs_hooks"):
            return (
                _observed_step(self) if closure is None else _observed_step(self, closure=closure)
            )
        try:
            return self._step(closure)
        except BaseException:
            self._forget_scale()
            raise

    # Keeps torch from wrapping it for hooks and the profiler, which takes as long as a small step.
    step.hooked = True  # type: ignore[attr-defined]

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        hooked = Optimizer.profile_hook_step(func)

        @wraps(hooked)
        def wrapped(self: ClippingOptimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                return hooked(self, *args, **kwargs)
            except BaseException:
                self._forget_scale()
                raise

        wrapped.runs_hooks = True  # type: ignore[attr-defined]
        return wrapped

    def _forget_scale(self) -> None:
        """GradScaler takes these away only after a step that returns."""
        for name in ("grad_scale", "found_inf"):
            vars(self).pop(name, None)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        if self.defaults["differentiable"]:
            self._check(self._policy.options)
            theirs: Any = super().step.__func__  # type: ignore[attr-defined]
            return (theirs.__wrapped__ if hasattr(theirs, "hooked") else theirs)(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        own, policy = self.__dict__, self._policy
        for group in self.param_groups:
            if not self._for_all_groups.isdisjoint(group):
                self._check_group(group)
        scale, found_inf = own.get("grad_scale"), own.get("found_inf")
        # A scaler that saw no gradient gives the number 0.
        self._update(scale, None if type(found_inf) is int else found_inf)
        if policy.findings is not None:
            if found_inf is not None and _torch.is_distributed():
                self._share_overflow()
            skips = policy.skips
            if skips.numbers[1] or skips.told or skips.state is not skips.host:  # Else all is well.
                skips.watch(self._named, scale)
        return loss

    def _update(self, scale: Tensor | None, found_inf: Tensor | None) -> None:
        step(self.param_groups, self.state, self._method, self._policy, scale, found_inf)

    def _share_overflow(self) -> None:
        """The scaler has looked at this rank alone, so the ranks' scales would drift apart."""
        scaler, result = _torch.caller("torch.amp", "GradScaler"), self.last_clip
        if scaler is not None and result is not None:
            _torch.set_stage(scaler, self, "READY", result._report.found_inf_float)

    def _named(self) -> Named:
        return names_in(self.param_groups)

    def _reserve_key(self) -> None:
        for first in self.param_groups[:1]:
            first.pop(KEY, None)
            if self._measures():
                first[KEY] = []

    def state_dict(self) -> dict[str, Any]:
        """torch's, with the histories and the skip counts as one string in the first group.

        8-bit moments are given as the values that they stand for.
        """
        self._reserve_key()
        if "torch.distributed.checkpoint" in sys.modules:  # It loads into what this returns.
            _migrations.extend_load_planner()

        def finish(_: Optimizer, saved: dict[str, Any]) -> None:
            export_state(saved, self.param_groups, self._method)
            if self._measures():
                add_history(saved, self._policy)

        # As the first hook, so that the user's see it.
        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state or torch's, whole or not at all. The constructor's options stay."""
        with loading(self, self._method, self._policy):
            super().load_state_dict(state_dict)
            self._reserve_key()

    def __getstate__(self) -> dict[str, Any]:
        own = {"format_version": FORMAT_VERSION, "policy": self._policy}
        return super().__getstate__() | {KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if KEY in state:  # torch's load_state_dict comes here too.
            _migrations.check_format(state[KEY], "optimizer", "policy", FORMAT_VERSION)
            state = _migrations.optimizer(dict(state), KEY)
            storage = Storage(state["defaults"]["master_weights"], state["defaults"]["state_bits"])
            self._adopt(state.pop(KEY)["policy"], storage)
        super().__setstate__(state)


def signature_with_options(signature: inspect.Signature) -> inspect.Signature:
    """``signature`` with those of our options that it lacks, in place of any ``**``."""
    ours = inspect.signature(ClippingOptimizer.__init__).parameters
    named = {n: each for n, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
    more = [each for name, each in ours.items() if name in OPTIONS and name not in named]
    return signature.replace(parameters=[*named.values(), *more])


@ClippingOptimizer.profile_hook_step
def _observed_step(optimizer: ClippingOptimizer, closure: Callable[[], Any] | None = None) -> Any:
    return optimizer._step(closure)
