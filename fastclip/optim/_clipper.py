"""Unscaling, clamping, clipping and stepping, for any optimizer."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer

from fastclip import _migrations, _torch
from fastclip._arguments import as_list, check_tensors, is_dtensor
from fastclip._backends.batch import KernelBatch, Request, Usage
from fastclip._backends.gpu import is_capturing
from fastclip._backends.memory import overlapping
from fastclip._native import C
from fastclip._policy.groups import Groups, limits_of, names_in, parameters_in, parts_of
from fastclip._policy.options import HasPolicy
from fastclip._policy.policy import DEFAULTS, Limit, Policy
from fastclip._policy.result import ClipResult
from fastclip._policy.scaler import LossScaling, refuse_float16
from fastclip._policy.skips import Named, at_fault
from fastclip._policy.thresholds import History
from fastclip._rules import TORCH_STORAGE, Method
from fastclip.optim._master import MasterWeights
from fastclip.optim._step import step
from fastclip.optim._wrappers import Held, is_optimizer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FORMAT_VERSION = 3


class Clipper(HasPolicy):
    """Unscales gradients, clamps them to ``clip_value`` and clips them to ``max_norm``.

    If anything is non-finite they are only unscaled, and :meth:`step` skips the update.

    Args:
        target: an optimizer, a list of optimizers, a module or an iterable of parameters.
            :meth:`step`, ``scaler`` and ``master`` need optimizers.
        max_norm: a number, a one-element tensor that is read at each call, a :class:`Percentile`,
            a :class:`ZScore`, or None for no limit. An optimizer's group may have its own.
        norm_type: the order of the norm.
        clip_value: the largest magnitude of an element, applied before the norm.
        skip_above: a limit of the same kinds. :meth:`step` skips a step whose norm is above it.
        max_skips: more skipped steps in a row than this raise ``RuntimeError``. Without it, the
            50th in a row warns.
        scaler: the ``torch.amp.GradScaler`` of the loss. Do not call its ``unscale_``. That of an
            accelerate, Fabric or Lightning optimizer is found without this.
        master: the :class:`MasterWeights` whose parameters the optimizer holds.
        process_group: ranks that hold disjoint parts of the gradient, all of which must call.

    Example:
        >>> clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler)
        >>> scaler.scale(loss).backward()
        >>> result = clipper.step()
        >>> scaler.update()
    """

    def __init__(
        self,
        target: Optimizer | Iterable[Optimizer] | Module | Tensor | Iterable[Tensor],
        max_norm: Limit = None,
        *,
        norm_type: float | str = 2.0,
        clip_value: float | None = None,
        skip_above: Limit = None,
        max_skips: int | None = None,
        scaler: GradScaler | None = None,
        master: MasterWeights | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        given = max_norm, norm_type, clip_value, skip_above, max_skips
        self._policy = Policy(dict(zip(DEFAULTS, given, strict=True)), process_group)
        self._target: Any = target
        if not (isinstance(target, Module) or is_optimizer(target)):
            self._target = list(as_list(target, "target"))
        if master is not None and not isinstance(master, MasterWeights):
            raise TypeError(f"`master` must be a MasterWeights, not {type(master).__name__}")
        self._master, self._scaler = master, scaler
        self._attach()
        parameters = parameters_in(groups := self._groups())
        check_tensors(parameters, "target")
        limits_of(groups)
        for held in self._held:
            held.adopt_groups()
        self._check_optimizers()
        self._policy.check(groups)
        if master is not None:
            master._check(parameters)
        if parameters:  # Now, since the first clip may be inside a CUDA graph.
            self._policy.follow(parameters[0].device)

    def _attach(self) -> None:
        """Sets up all that a pickle does not hold."""
        listed = self._target if isinstance(self._target, list) else [self._target]
        self._held = [Held(each) for each in listed] if all(map(is_optimizer, listed)) else []
        self._pending: ClipResult | None = None
        """The last result of `clip_`, until a step is taken."""
        if len({id(held.inner) for held in self._held}) < len(self._held):
            raise ValueError("`target` lists an optimizer twice")
        self._scaling = self._find_scaler()
        if self._master is not None:
            self._master._attach(self._optimizers("`master`"))

    def _find_scaler(self) -> LossScaling | None:
        trainers = {held.scaler for held in self._held if held.scaler and held.scaler.is_enabled()}
        scalers = trainers if self._scaler is None else {self._scaler, *trainers}
        for scaler in scalers:
            _torch.check_scaler(scaler)
            self._optimizers("`scaler`")
        if not (enabled := [each for each in scalers if each.is_enabled()]):
            return None
        if len(enabled) > 1:
            raise ValueError("`scaler` and the optimizers' wrappers must all have the same scaler")
        is_local = hasattr(enabled[0], "process_group") and self.process_group is None
        if is_local and not any(map(is_dtensor, parameters_in(self._groups()))):
            raise ValueError(
                f"under a {type(enabled[0]).__name__}, an overflow on one rank must reach them "
                "all: pass process_group=model.process_group"
            )
        for held in self._held:
            held.ready_for_scaler()
        known = [held.known_as for held in self._held]
        scaling = LossScaling(enabled[0], known, is_trainers=bool(trainers))
        # Under master weights, the scaler's own unscaling would have reached the wrong gradients.
        scaling.may_be_unscaled &= self._master is None
        return scaling

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_held", "_pending", "_scaling")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.clipper(state))
        self._attach()

    @property
    def scaler(self) -> GradScaler | None:
        return self._scaler

    @property
    def master(self) -> MasterWeights | None:
        return self._master

    def _optimizers(self, user: str) -> list[Held]:
        if not self._held:
            raise ValueError(f"{user} needs an optimizer as the Clipper's `target`")
        return self._held

    def _check_optimizers(self) -> None:
        for held in self._held:
            if held.ours is not None:
                held.ours._refuse_clipper()

    def _groups(self) -> Groups:
        if len(self._held) == 1:
            return self._held[0].groups()
        if self._held:
            return [group for held in self._held for group in held.groups()]
        is_module = isinstance(self._target, Module)
        return [{"params": list(self._target.parameters()) if is_module else self._target}]

    def _named(self) -> Named:
        if isinstance(self._target, Module):
            return self._target.named_parameters()
        if not self._held:
            return [(f"parameter {i}", each) for i, each in enumerate(self._target)]
        where = " in optimizer {}" if len(self._held) > 1 else ""
        return [
            (name + where.format(i), parameter)
            for i, held in enumerate(self._held)
            for name, parameter in names_in(held.inner.param_groups)
        ]

    def _begin(self) -> tuple[Tensor | None, Tensor | None]:
        """The loss scale that the gradients carry, or else what the scaler has found."""
        self._check_optimizers()
        return (None, None) if self._scaling is None else self._scaling.begin()

    def _conclude(self, result: ClipResult, scale: Tensor | None) -> ClipResult:
        """Tells the scaler of a measurement, and raises after too many skips."""
        if self._scaling is not None:
            self._scaling.mark("UNSCALED", result)
        try:
            self._policy.skips.watch(self._named, scale)
        except Exception:
            if self._scaling is not None:  # The next step is right, with an update() or without.
                self._scaling.finish("READY", result)
            raise
        return result

    def clip_(self) -> ClipResult:
        """Unscales, clamps and clips in place, without waiting for the device.

        The scaler is left as by its own ``unscale_``. A spike is clipped like any other gradient,
        so whoever steps without :meth:`step` must test the result's ``skipped``.
        """
        policy, groups, is_eager = self._policy, self._groups(), not is_dynamo_compiling()
        if self._held and self._held[0].is_accumulating():
            return ClipResult(policy.nothing(groups))
        limits, (scale, found_inf) = limits_of(groups), self._begin()
        policy.check(groups)
        parts = parts_of(groups, limits)
        parameters = parts[0] if limits is None else parameters_in(groups)
        if limits is not None and is_eager:
            _unshare(parameters)
        writes = policy.changes or scale is not None or bool(limits or self._master)
        usage, batches = policy.usage if writes else policy.usage._replace(writes=False), []
        for part in parts:
            sources, outs = (part, None) if self._master is None else self._master._route(part)
            batches.append(batch := policy.batch(sources, usage, outs))
            is_known = isinstance(batch, KernelBatch) and not batch.tensors.writes_float16
            if scale is not None and not is_known:
                refuse_float16(part)
        findings = policy.run(batches, limits, scale, found_inf, writes=writes)
        result = self._conclude(ClipResult(findings or policy.nothing(groups, limits)), scale)
        if self._held:
            self._pending = result
        if self._held and is_eager:
            result._stamp = self._stamp(parameters)
            if policy.device is not None and is_capturing(policy.device):
                result._steppers = None
            for held in self._held if self._scaling is not None else ():
                held.ready_for_scaler()
        return result

    def step(self, result: ClipResult | None = None) -> ClipResult:
        """Clips, then steps the optimizers unless the result is ``skipped``.

        ``scaler.update()`` is left to you, unless a trainer's wrapper would have called it.

        Args:
            result: what :meth:`clip_` returned for this step. Without it, that clip is used
                only if the gradients are unchanged, and checking that waits for the device.

        Returns:
            The result of the clip. Afterwards ``.grad`` is unscaled, and may be clipped.
        """
        if is_dynamo_compiling():
            # A graph sees neither a skip nor the version counters that master weights watch.
            return torch.compiler.disable(self.step)(result)
        if result is not None and not isinstance(result, ClipResult):
            raise TypeError(
                f"`result` must be what clip_() returned, not {type(result).__name__}. "
                "step() takes no closure: call clip_() inside yours."
            )
        return self._step(result)

    def _step(self, result: ClipResult | None, **arguments: Any) -> ClipResult:
        """``arguments`` are for the optimizer's own step."""
        first, *others = optimizers = self._optimizers("step()")
        if first.is_accumulating():
            return result or self.clip_()
        if result is not None:
            self._accept(result)
        elif self._pending is not None and self._still_holds(self._pending):
            result = self._pending
        is_alone = not (result or others or self._master) and type(self).clip_ is Clipper.clip_
        if is_alone and (method := first.method()) is not None:
            result = self._step_for(first, method)
        else:
            result = result or self.clip_()
            skipped = result.found_inf | result.skipped  # The caller may have set the first.
            master, parameters = self._master, parameters_in(self._groups())
            with nullcontext() if master is None else master._stepping(parameters):
                for held in optimizers:
                    own = partial(held.inner.step, **arguments)
                    held.step_through(partial(held.step_unless, skipped, own))
                    held.tell_scheduler(skipped)
        self._pending = None
        if result._steppers is not None:
            result._steppers += (id(self),)
        if self._scaling is not None:
            self._scaling.finish("STEPPED", result)
        return result

    def _step_for(self, held: Held, method: Method) -> ClipResult:
        """Our step, on the optimizer's groups and state."""
        (scale, found_inf), inner, policy = self._begin(), held.inner, self._policy
        groups = held.groups()
        if scale is not None and method.storage == TORCH_STORAGE:
            refuse_float16(parameters_in(groups))
        held.in_place_of_step(partial(step, groups, inner.state, method, policy, scale, found_inf))
        result = self._conclude(policy.last_clip() or ClipResult(policy.nothing(groups)), scale)
        held.step_through(lambda: None)
        if held.accelerated is not None:
            held.tell_scheduler(result.skipped)
        return result

    def _stamp(self, parameters: list[Tensor]) -> bytes:
        return C.stamp(parameters if self._master is None else parameters + self._master._model)

    def _still_holds(self, result: ClipResult) -> bool:
        """Whether the gradients are as that clip left them.

        A stamp misses ``.data`` and collectives, so the norm must agree too. Ranks go by the norm
        alone, which they share.
        """
        parameters, policy = parameters_in(self._groups()), self._policy
        if result._stamp not in (None, self._stamp(parameters)) and not _torch.is_distributed():
            return False
        batch = policy.batch(parameters, policy.usage._replace(writes=False))
        if batch is None:
            return False
        norm, expected = float(batch.reduce(Request(policy.usage.order))[0]), result.final_norm
        if result.found_inf:
            return not norm < torch.finfo(expected.dtype).max
        return math.isclose(norm, expected, rel_tol=torch.finfo(torch.bfloat16).eps)

    def _accept(self, result: ClipResult) -> None:
        """Raises unless a step may be taken on an earlier clip's word."""
        if self._scaling is not None:
            self._scaling.check_unscaled()
        if result._steppers is None:
            return
        if id(self) in result._steppers:
            raise RuntimeError(
                "this Clipper has already stepped with `result`, which says nothing of the present "
                "gradients: call step() without it"
            )
        # A clip that raises no version counter leaves a stamp that new gradients can have too.
        vouches = self._policy.changes or self._scaling is not None
        if result._stamp not in (None, vouches and self._stamp(parameters_in(self._groups()))):
            names, broken = at_fault(self._named())
            if broken and not result.skipped:
                raise RuntimeError(
                    f"since `result` was measured, the gradients of {', '.join(names)} have "
                    "stopped being finite: call clip_() again"
                )

    def state_dict(self) -> dict[str, Any]:
        """The histories and the skip counts. Save the scaler and the master weights separately."""
        return {"format_version": _FORMAT_VERSION, **self._policy.save()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what was saved, on any device, under the same kind of ``max_norm``."""
        _migrations.check_format(state, "Clipper", "threshold", _FORMAT_VERSION)
        saved, history = state["threshold"], self._policy.request.max_norm
        theirs = "a fixed limit" if saved is None else History.rule_in(saved)
        own = history.rule._name if isinstance(history, History) else "a fixed limit"
        if theirs != own:
            raise ValueError(f"`state` was saved under {theirs}, but this Clipper has {own}")
        if isinstance(history, History) and not history.fits(saved):
            raise ValueError(
                f"the saved history does not fit {history.rule}: use the same `window`"
            )
        self._policy.load(state)


def _unshare(parameters: list[Tensor]) -> None:
    """Each group's gradients get their own factor, so they need memory of their own."""
    holders = [each for each in dict.fromkeys(parameters) if each.grad is not None]
    grads: list[Any] = [each.grad for each in holders]
    if C.direct_list(grads, Usage(writes=True)) is None:
        for i in overlapping(grads):
            holders[i].grad = grads[i].clone()
