"""Unscaling, clamping, clipping and stepping, for any optimizer."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer

from fastclip import _torch
from fastclip._arguments import as_list, check_tensors, is_dtensor
from fastclip._backends.batch import Report, Request
from fastclip._backends.gpu import is_capturing
from fastclip._migrations import check_format
from fastclip._native import C
from fastclip._policy.policy import Limit, Policy, names_in
from fastclip._policy.result import ClipResult, result_of
from fastclip._policy.scaler import LossScaling, refuse_float16
from fastclip._policy.skips import Named, at_fault
from fastclip._policy.thresholds import History
from fastclip.optim import RAT
from fastclip.optim._master import MasterWeights
from fastclip.optim._stepping import Handover, lends_to, shadowing
from fastclip.optim._wrappers import Held, is_optimizer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["ClipResult", "Clipper"]  # Pickles name both here.

_FORMAT_VERSION = 2


class Clipper:
    """Unscales gradients, clamps them to ``clip_value`` and clips them to ``max_norm``.

    If anything is non-finite they are only unscaled, and :meth:`step` skips the update.

    Args:
        target: an optimizer, a list of optimizers, a module or an iterable of parameters.
            :meth:`step`, ``scaler`` and ``master`` need optimizers.
        max_norm: a number, a one-element tensor that is read at each call, a :class:`Percentile`,
            a :class:`ZScore`, or None for no limit.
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
        self._policy = Policy(max_norm, norm_type, clip_value, skip_above, max_skips, process_group)
        self._target: Any = target
        if not (isinstance(target, Module) or is_optimizer(target)):
            self._target = list(as_list(target, "target"))
        if master is not None and not isinstance(master, MasterWeights):
            raise TypeError(f"`master` must be a MasterWeights, not {type(master).__name__}")
        self._master, self._scaler = master, scaler
        self._attach()
        parameters = self._parameters()
        check_tensors(parameters, "target")
        self._policy.check(parameters)
        if parameters:  # Now, since the first clip may be inside a CUDA graph.
            self._policy.follow(parameters[0].device)

    def _attach(self) -> None:
        """Sets up all that a pickle does not hold."""
        listed = self._target if isinstance(self._target, list) else [self._target]
        self._held = [Held(each) for each in listed] if all(map(is_optimizer, listed)) else []
        self._last: ClipResult | None = None
        if len({id(held.inner) for held in self._held}) < len(self._held):
            raise ValueError("`target` lists an optimizer twice")
        if any(isinstance(held.inner, RAT) and held.inner._changes_gradient for held in self._held):
            raise ValueError(
                'under `replica_group` or memory="kaczmarz", RAT forms its gradient inside its '
                "step, too late for a Clipper: give the options to RAT itself"
            )

        if self._scaler is not None:
            self._optimizers("`scaler`")
        has_group = self._policy.process_group is not None
        is_global = has_group or (bool(self._held) and any(map(is_dtensor, self._parameters())))
        self._scaling = LossScaling(self._scaler, self._held, is_global)
        if self._master is not None:
            self._optimizers("`master`")
            self._master._attach(self._held)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_held", "_last", "_scaling")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        if "_policy" not in own:  # Format 1.
            history, max_norm = own.pop("_history"), own.pop("_max_norm")
            order, clip_value = own.pop("_order"), own.pop("_clip_value")
            limit = max_norm if history is None else history.rule
            clip_value = None if clip_value == math.inf else clip_value
            self._policy = Policy(limit, order, clip_value, None, None, own.pop("_process_group"))
            if history is not None:
                self._policy.loader({"threshold": history.save()})()
        self._attach()

    @property
    def max_norm(self) -> Limit:
        """The limit. It may be assigned between steps; a new threshold starts a new history."""
        return self._policy.max_norm

    @max_norm.setter
    def max_norm(self, max_norm: Limit) -> None:
        self._policy.set_max_norm(max_norm)

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d count of the clips whose result was ``skipped``."""
        return self._policy.skipped_steps()

    def _optimizers(self, user: str) -> list[Held]:
        if not self._held:
            raise ValueError(f"{user} needs an optimizer as the Clipper's `target`")
        return self._held

    def _parameters(self) -> list[Tensor]:
        if self._held:
            groups = [group for held in self._held for group in held.inner.param_groups]
            return [parameter for group in groups for parameter in group["params"]]
        return list(self._target.parameters()) if isinstance(self._target, Module) else self._target

    def _named(self) -> Named:
        if isinstance(self._target, Module):
            return self._target.named_parameters()
        if not self._held:
            return [(f"parameter {i}", each) for i, each in enumerate(self._target)]
        where = " in optimizer {}" if len(self._held) > 1 else ""
        return [
            (name + where.format(i), parameter)
            for i, held in enumerate(self._held)
            for name, parameter in names_in(held.inner)
        ]

    def _is_accumulating(self) -> bool:
        return len(self._held) > 0 and self._held[0].is_accumulating()

    def _nothing(self) -> ClipResult:
        return result_of(Report(*self._policy.nothing(self._parameters())))

    def clip_(self) -> ClipResult:
        """Unscales, clamps and clips in place, without waiting for the device.

        The scaler is left as by its own ``unscale_``. A spike is clipped like any other gradient,
        so whoever steps without :meth:`step` must test the result's ``skipped``.
        """
        if self._is_accumulating():
            return self._nothing()
        parameters = self._parameters()
        result, scale = self._clip(parameters, None)
        if self._held:
            self._last = result
            if not is_dynamo_compiling():
                result._stamp = self._stamp(parameters)
                if not result.found_inf.is_cpu and is_capturing(result.found_inf.device):
                    result._steppers = None
        self._policy.skips.watch(self._named, scale)
        return result

    def _clip(
        self, parameters: list[Tensor], handover: Handover | None
    ) -> tuple[ClipResult, Tensor | None]:
        """The result, and the loss scale."""
        policy, outs = self._policy, None
        # Under master weights, the scaler's own unscaling would have reached the wrong gradients.
        scale, found_inf = self._scaling.begin(may_be_unscaled=self._master is None)
        held = parameters
        if self._master is not None:
            parameters, outs = self._master._route(held)
        writes = policy.changes or scale is not None or outs is not None
        batch = policy.batch(
            parameters, policy.usage if writes else policy.usage._replace(writes=False), outs
        )
        if batch is None:
            report = Report(*policy.nothing(parameters))
        else:
            if scale is not None:
                refuse_float16(batch, held)
            update = None if handover is None else handover.update_for(batch)
            report = Report(*policy.run(batch, scale, found_inf, update, writes))
        self._scaling.mark_unscaled(report.found_inf_float)
        return result_of(report), scale

    def step(self, result: ClipResult | None = None) -> ClipResult:
        """Clips, then steps the optimizers unless the result is ``skipped``.

        ``scaler.update()`` is left to you, unless a trainer's wrapper would have called it.

        Args:
            result: what :meth:`clip_` returned for this step. Without it, that clip is used
                only if the gradients are unchanged, and checking that waits for the device.

        Returns:
            The result of the clip. What ``.grad`` holds afterwards is unspecified.
        """
        if is_dynamo_compiling():
            # A graph sees neither a skip nor the version counters that master weights watch.
            return torch.compiler.disable(self.step)(result)
        optimizers, master = self._optimizers("step()"), self._master
        if result is not None and not isinstance(result, ClipResult):
            raise TypeError(
                f"`result` must be what clip_() returned, not {type(result).__name__}. "
                "step() takes no closure: call clip_() inside yours."
            )
        if self._is_accumulating():
            return self._nothing() if result is None else result
        if result is None and self._last is not None and self._still_holds(self._last):
            result = self._last
        if result is None and type(self).clip_ is not Clipper.clip_:  # A subclass's must run.
            result = self.clip_()

        # With one plain optimizer, the multiplication can be left to its own pass.
        is_alone = len(optimizers) == 1 and len(optimizers[0].layers) == 1 and master is None
        alone = optimizers[0].inner if is_alone else None
        if result is None and lends_to(alone):
            return self._step_lending(alone)
        handover, scale, clips = Handover(alone), None, result is None
        if result is None:
            result, scale = self._clip(self._parameters(), handover)
            skipped = result.skipped
        else:
            self._accept(result)
            skipped = result.found_inf | result.skipped  # The caller may have set the first.
        self._last = None
        if result._steppers is not None:
            result._steppers += (id(self),)

        if master is None:
            for held in optimizers:
                held.step(skipped, handover.divisor)
        else:
            with master._stepping(self._parameters(), refreshed=clips):
                for held in optimizers:
                    held.step(skipped, None)
        self._scaling.mark_stepped()
        if clips:
            self._policy.skips.watch(self._named, scale)
        return result

    def _step_lending(self, optimizer: Any) -> ClipResult:
        """One of our optimizers runs this policy inside its own step."""
        scale = self._scaling.begin(may_be_unscaled=False)[0]
        self._last = None
        with shadowing(optimizer, _lent=self._policy, grad_scale=scale):
            optimizer.step()
        report = Report(*optimizer._findings)
        self._scaling.mark_unscaled(report.found_inf_float)
        self._scaling.mark_stepped()
        self._policy.skips.watch(self._named, scale)
        result = result_of(report)
        result._steppers = (id(self),)
        return result

    def _stamp(self, parameters: list[Tensor]) -> bytes:
        return C.stamp(parameters if self._master is None else parameters + self._master._model)

    def _still_holds(self, result: ClipResult) -> bool:
        """Whether the gradients are as that clip left them.

        A stamp misses ``.data`` and collectives, so the norm must agree too. Ranks go by the norm
        alone, which they share.
        """
        parameters, policy = self._parameters(), self._policy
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
        self._scaling.check_unscaled()
        if result._steppers is None:
            return
        if id(self) in result._steppers:
            raise RuntimeError(
                "this Clipper has already stepped with `result`, which says nothing of the present "
                "gradients: call step() without it"
            )
        # A clip that raises no version counter leaves a stamp that new gradients can have too.
        vouches = self._policy.changes or self._scaling.scaler is not None
        if result._stamp not in (None, vouches and self._stamp(self._parameters())):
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
        check_format(state, "Clipper", "threshold", _FORMAT_VERSION)
        saved, history = state["threshold"], self._policy.request.max_norm
        theirs = "a fixed limit" if saved is None else History.rule_in(saved)
        own = history.rule._name if isinstance(history, History) else "a fixed limit"
        if theirs != own:
            raise ValueError(f"`state` was saved under {theirs}, but this Clipper has {own}")
        if isinstance(history, History) and not history.fits(saved):
            raise ValueError(
                f"the saved history does not fit {history.rule}: use the same `window`"
            )
        self._policy.loader(state)()
