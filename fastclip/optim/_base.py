"""The step and the saved state that our optimizers share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fastclip import _torch
from fastclip._arguments import is_dtensor
from fastclip._backends.batch import KERNEL_ORDERS, Findings, Report, Request
from fastclip._backends.choice import kernels_for
from fastclip._backends.cpu import CpuBatch
from fastclip._clip.coalesce import coalesce_
from fastclip._lists.updates import Updates
from fastclip._migrations import check_format
from fastclip._native import C
from fastclip._policy.policy import Limit, Policy, names_in
from fastclip._policy.result import ClipResult, result_of
from fastclip._policy.skips import Named
from fastclip._rules import MASTER, RULES, Method, Row, Storage
from fastclip.optim._carrier import FORMAT_VERSION, KEY, is_called_by_zero, loader, text_of
from fastclip.optim._state import loaded, mended

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FLAGS = ("foreach", "fused", "capturable", "differentiable")
OPTIONS = ("max_norm", "norm_type", "clip_value", "skip_above", "max_skips", "master_weights")


class ClippingOptimizer(Optimizer):
    """Comes before one of torch's classes, whose arguments and groups it takes."""

    _whole_options: tuple[str, ...] = OPTIONS
    """The arguments that a group cannot have."""
    _lent: Policy | None = None
    """A Clipper's policy, during the step that the Clipper asked for."""
    _findings: Findings | None = None
    _is_checked = False
    _given_to_zero: dict[str, Any] | None = None
    """The options, if ZeroRedundancyOptimizer built this. It copies them into each group."""
    _sent: list[str] | None = None
    """The list in the first group that `state_dict` last filled."""
    grad_scale: Tensor | None
    found_inf: Tensor | int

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
        **kwargs: Any,
    ) -> None:
        self._policy = Policy(max_norm, norm_type, clip_value, skip_above, max_skips, process_group)
        self._rule = self._method(bool(master_weights))
        if is_called_by_zero():
            given = max_norm, norm_type, clip_value, skip_above, max_skips, master_weights
            self._given_to_zero = dict(zip(OPTIONS, given, strict=True))
        super().__init__(params, *args, **kwargs)
        self.max_norm = max_norm
        if master_weights:
            self._step_supports_amp_scaling = True
        if self._policy.measures:
            self._check_norm_is_whole()

    def _method(self, master_weights: bool) -> Method:
        rule = next(rule for kind, rule in RULES.items() if isinstance(self, kind))
        return Method(rule, Storage(master_weights=master_weights))

    @property
    def max_norm(self) -> Limit:
        """The limit. It may be assigned between steps; a new threshold starts a new history."""
        return self._policy.max_norm

    @max_norm.setter
    def max_norm(self, max_norm: Limit) -> None:
        if max_norm is not None and not isinstance(max_norm, Tensor) and max_norm == 0:
            raise ValueError("max_norm=0 would zero every gradient: pass None for no limit")
        policy = self._policy
        measures = max_norm is not None or policy.has_others
        if self.defaults["differentiable"] and (measures or self._rule.storage.master_weights):
            raise ValueError("differentiable=True goes with none of fastclip's options")
        self._receive()
        if measures and not policy.measures:
            self._check_norm_is_whole()
        policy.set_max_norm(max_norm)
        self._reserve_key()

    def _check_norm_is_whole(self) -> None:
        if self._given_to_zero is not None and self._policy.process_group is None:
            raise ValueError(
                "under ZeroRedundancyOptimizer the norm would be one rank's. It keeps "
                "`process_group` for itself, so bind that to the class with functools.partial."
            )
        self._policy.check(self._parameters())

    def _first_group(self) -> dict[str, Any]:
        return self.param_groups[0] if self.param_groups else {}

    def _reserve_key(self) -> None:
        first = self._first_group()
        if not self._policy.measures and self._given_to_zero is None:
            first.pop(KEY, None)
        elif first.get(KEY) != []:
            first[KEY] = []

    def _receive(self) -> None:
        """Loads what has been put straight into the first group, as _carrier.py explains."""
        if saved := self._first_group().get(KEY):
            if saved is not self._sent:
                loader(self._policy, saved)()
                self._sent = saved
            self._reserve_key()

    @property
    def last_clip(self) -> ClipResult | None:
        """What the last step found. None before it, or if nothing is measured."""
        if self._findings is None:
            return None
        self._findings = Report(*self._findings)
        return result_of(self._findings)

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d count of the steps that this optimizer has skipped."""
        self._receive()
        return self._policy.skipped_steps()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = self._given_to_zero or {}
        for key in self._whole_options if isinstance(param_group, dict) else ():
            if key in param_group and not (key in given and param_group[key] is given[key]):
                raise ValueError(
                    f"`{key}` is for all groups together, and cannot be given to one. Pass it to "
                    "the constructor, or use an optimizer for each group."
                )
        super().add_param_group(param_group)
        self._is_checked = False
        if len(self.param_groups) == 1:
            self._reserve_key()

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _named(self) -> Named:
        return names_in(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Measures the gradients, then unscales, clips and updates in one pass, or skips.

        Args:
            closure: runs first, so the gradients that it computes are those that are clipped.
        """
        if is_dynamo_compiling():  # The kernels are already the fused form.
            return torch.compiler.disable(ClippingOptimizer.step)(self, closure)
        # A subclass's own `step` has been wrapped, and has already run the hooks.
        if not _torch.is_observed(self) or hasattr(type(self).step, "runs_hooks"):
            return self._step(closure)
        return _observed_step(self) if closure is None else _observed_step(self, closure=closure)

    # Keeps torch from wrapping it for hooks and the profiler, which takes as long as a small step.
    step.hooked = True  # type: ignore[attr-defined]

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        wrapped: Any = Optimizer.profile_hook_step(func)
        wrapped.runs_hooks = True
        return wrapped

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.defaults["differentiable"]:
            theirs: Any = super().step.__func__  # type: ignore[attr-defined]
            return (theirs.__wrapped__ if hasattr(theirs, "hooked") else theirs)(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.param_groups and self.param_groups[0].get(KEY):
            self._receive()
            self._sent = None  # If it comes back after this step, it has been loaded.
        own, policy = self.__dict__, self._lent or self._policy
        scale, found_inf = own.get("grad_scale"), own.get("found_inf")
        # A scaler that saw no gradient gives the number 0.
        if found_inf is not None and not isinstance(found_inf, Tensor):
            found_inf = None
        measures, skips = policy.measures or policy is self._lent, policy.skips

        is_local = policy.process_group is None and policy.request.order in KERNEL_ORDERS
        tensors = kernels = None
        if self._is_checked and (is_local or not measures):
            tensors = C.direct_updates(self.param_groups, self.state, self._rule, False)
            kernels = None if tensors is None else kernels_for(tensors)
        if tensors is None or kernels is None:
            self._findings = self._step_by_rows(policy if measures else None, scale, found_inf)
        elif not measures:
            self._findings = None
            kernels(tensors).transform(Request(scale=scale, found_inf=found_inf))
        elif kernels is CpuBatch and scale is found_inf is None and skips.state is skips.host:
            # The same as below. A step starts from cold caches, where those few Python calls take
            # a quarter of a small network's time.
            self._findings = C.cpu_run(tensors, policy.request)
            if not (skips.numbers[1] or skips.told):  # No run of skips to speak of, or to forget.
                return loss
        else:
            self._findings = policy.run(kernels(tensors), scale, found_inf)
        if policy.measures and policy is not self._lent:
            skips.watch(self._named, scale)
        return loss

    def _rows(self) -> list[Row]:
        rows: dict[int, Row] = {}
        for group in self.param_groups:
            for weight in group["params"]:
                if (grad := weight.grad) is None or id(weight) in rows:
                    continue
                if is_dtensor(grad) and grad.placements != weight.placements:
                    grad = grad.redistribute(placements=weight.placements)
                rows[id(weight)] = Row(group, weight, grad, self.state.get(weight) or {})
        return list(rows.values())

    @torch.no_grad()
    def _step_by_rows(
        self, policy: Policy | None, scale: Tensor | None, found_inf: Tensor | None
    ) -> Findings | None:
        """The step in its general form, which also makes the state."""
        rows = self._rows()
        updates = Updates(rows, self._rule)
        coalesce_([rows[i].grad for i in updates.rest])
        mends = [(rows[i], new) for i in updates.rest if (new := mended(rows[i], self._rule))]
        parameters, batch = self._parameters(), None
        if policy is not None:
            batch = policy.batch(parameters, policy.usage._replace(writes=False, widens=True))
        created = [row.weight for row, _ in mends if not row.state]
        for row, new in mends:
            row.state.update(new)
            self.state[row.weight] = row.state
        if mends:
            updates = Updates(rows, self._rule)

        findings: Findings | None = None
        if policy is None:
            updates(Request(scale=scale, found_inf=found_inf))
        elif batch is None:
            findings = policy.nothing(parameters)
        else:
            findings = Report(*policy.run(batch, scale, found_inf, updates))
            found_inf = findings.skipped
        # On a device a skipped first step leaves state that is as good as none, and is not read.
        if created and found_inf is not None and found_inf.is_cpu and found_inf:
            for weight in created:
                del self.state[weight]
        self._is_checked = True
        return findings

    def state_dict(self) -> dict[str, Any]:
        """torch's, with the histories and the skip counts as one string in the first group."""
        if not (self._policy.measures and self.param_groups):
            return super().state_dict()

        def add(_: Optimizer, state: dict[str, Any]) -> None:
            live = self.param_groups[0].get(KEY)
            self._receive()
            text = state["param_groups"][0][KEY] = text_of(self._policy)
            if self._given_to_zero is not None and isinstance(live, list):
                live[:] = [text]
                self._sent = live

        with self.register_state_dict_post_hook(add, prepend=True):  # The user's hooks see it.
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our state or torch's. The options stay those of the constructor."""
        flags = [{key: g[key] for key in _FLAGS if key in g} for g in self.param_groups]
        seen: list[Any] = []

        def check(_: Optimizer, saved: dict[str, Any]) -> None:
            first = saved["param_groups"][0] if saved["param_groups"] else {}
            seen[:] = saved, loader(self._policy, first.get(KEY))

        def finish(_: Optimizer) -> None:
            saved, load = seen
            load()
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for key, weight in zip(keys, self._parameters(), strict=True):
                if saved["state"].get(key):
                    self.state[weight].pop(MASTER, None)
                    self.state[weight].update(loaded(saved["state"][key], weight, self._rule))
            for group, own in zip(self.param_groups, flags, strict=True):
                group.update(own)
            self._reserve_key()

        # As hooks, these run after the user's have rewritten the state, and before they see it.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._receive()
        own = {
            "format_version": FORMAT_VERSION,
            "policy": self._policy,
            "master_weights": self._rule.storage.master_weights,
            "unscales": vars(self).get("_step_supports_amp_scaling", False),
        }
        return super().__getstate__() | {KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (own := state.pop(KEY, None)) is not None:  # torch's load_state_dict comes here too.
            check_format(own, "optimizer", "policy", FORMAT_VERSION)
            self._policy = own["policy"]
            self._rule = self._method(own["master_weights"])
            if own["unscales"]:
                self._step_supports_amp_scaling = True
        super().__setstate__(state)


@Optimizer.profile_hook_step
def _observed_step(optimizer: ClippingOptimizer, closure: Callable[[], Any] | None = None) -> Any:
    return optimizer._step(closure)
