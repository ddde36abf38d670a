"""Randomized Advantage Transformation as an optimizer: the solve's memory, and the replicas."""

import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

import fastclip
from fastclip import _migrations, _torch
from fastclip._backends.batch import Request, group_requests, working_dtype
from fastclip._backends.memory import check_readable, densified
from fastclip._backends.reference import Scaling, beside
from fastclip._clip.flat import new_grad, refuse_dtensor
from fastclip._policy.groups import limits_of, parameters_in
from fastclip._policy.policy import Limit
from fastclip.optim._base import OPTIONS, signature_with_options
from fastclip.optim._optimizers import SGD
from fastclip.optim._rat_settings import SETTINGS, Memory, check_settings, checked, packed, unpacked
from fastclip.optim._state import APPLIED
from fastclip.optim._step import unscaler
from fastclip.optim._trust_region import centred, curvature, shortened

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from fastclip.per_sample import Jacobian


@dataclasses.dataclass
class _Notes:
    """What calls leave for a step. It is one object, since a trainer's wrapper of an optimizer
    keeps for itself any attribute that is assigned."""

    curvature: Tensor | None = None
    """Of the last solve, if there is a trust region."""
    has_solved: bool = False
    has_compared_weights: bool = False
    versions: list[int | None] | None = None
    """Of the gradients at the last solve, until a step."""
    is_accumulated: bool = False
    """Whether `.grad` holds what came of an earlier solve than the last."""
    is_unscaled: bool = False
    """Whether `backward` wrote the last solve's gradient."""


def _versions(weights: list[Tensor]) -> list[int | None]:
    """They change when something is added to a ``.grad``."""
    grads = (weight.grad for weight in weights)
    return [None if g is None else 0 if g.is_inference() else _torch.version_of(g) for g in grads]


def _flat(weights: list[Tensor], parts: list[Tensor | None]) -> Tensor:
    """One real vector in the order of H's columns, with zeros for a part that is None."""
    pieces, device = [], weights[0].device
    for weight, part in zip(weights, parts, strict=True):
        part = torch.zeros_like(weight) if part is None else densified(part)
        part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
        pieces.append((part if part.device == device else part.to(device)).flatten())
    return torch.cat(pieces)


def _split(weights: list[Tensor], flat: Tensor) -> list[Tensor]:
    """The reverse of `_flat`, but each part is still real and flat."""
    return [*flat.split_with_sizes([w.numel() * (1 + w.is_complex()) for w in weights])]


def _like(weight: Tensor, part: Tensor) -> Tensor:
    part = torch.complex(part[::2], part[1::2]) if weight.is_complex() else part
    return part.view_as(weight)


class RAT(SGD):
    """Plain SGD on natural gradients that are solved in sample space. It has a trust region.

    Below, g is the gradient of the last unskipped step, after any clip and before ``lr`` and the
    trust region. It is optimizer state, so ``zero_grad`` leaves it alone.

    Args:
        params: the parameters, or groups that each have their own ``lr``.
        lr: the learning rate, which ``max_kl`` may lower for a step.
        max_kl: the largest KL divergence that a step may cause, as predicted on the samples of the
            last solve. It also makes the optimizer skip a step that is not finite. ``None`` turns
            it off.
        damping: that of :func:`fastclip.rat.solve`.
        max_norm: as for :class:`SGD`. So are ``norm_type``, ``clip_value``, ``skip_above``,
            ``max_skips``, ``process_group``, ``master_weights`` and ``state_bits``.
        memory: ``"gradient"`` solves with ``previous = g``, as RAT's authors do. ``"kaczmarz"``
            solves with ``previous = -decay * g``, and adds ``decay * g`` to the gradient before
            the clip. ``None`` keeps nothing.
        decay: from 0 to 1. Only ``"kaczmarz"`` uses it.
        replica_group: ranks with the same parameters and their own samples. A step takes the mean
            of their gradients before the clip, and of their predicted KL divergences.

    Example:
        >>> optimizer = fastclip.optim.RAT(policy.parameters())
        >>> jac = fastclip.per_sample.jacobian(log_prob, policy, obs, action)
        >>> optimizer.zero_grad()
        >>> optimizer.backward(jac, advantages, ratio=ratio)
        >>> optimizer.step()
    """

    _for_all_groups = SGD._for_all_groups | {"replica_group"}
    _given: frozenset[str]

    @_migrations.noting_keywords
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        *,
        max_kl: float | None = 2e-4,
        damping: float = 0.1,
        max_norm: Limit = None,
        memory: Memory = "kaczmarz",
        decay: float = 0.9,
        replica_group: "ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        if unknown := {key for key in options.keys() - OPTIONS if options[key]}:  # SGD's are off.
            raise TypeError(f"RAT() got an unexpected keyword argument {min(unknown)!r}")
        self._first_settings, self._notes = checked(damping, memory, decay, max_kl), _Notes()
        if replica_group is not None and not isinstance(replica_group, dist.ProcessGroup):
            raise TypeError(
                "`replica_group` must be a ProcessGroup that this rank is in, "
                f"not {replica_group!r}"
            )
        self._replicas = replica_group if replica_group and replica_group.size() > 1 else None
        super().__init__(params, lr, max_norm=max_norm, **options)
        self.defaults["replica_group"] = self._replicas
        self._read_settings()

    vars(__init__)["__signature__"] = signature_with_options(inspect.signature(__init__))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A scaler then calls every step, so no rank misses an all-reduce."""
        return True

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        pass

    @property
    def memory(self) -> Memory:
        return self.param_groups[0]["memory"]

    @property
    def decay(self) -> float:
        return self.param_groups[0]["decay"]

    @property
    def damping(self) -> float:
        """It may be assigned between steps."""
        return self.param_groups[0]["damping"]

    @damping.setter
    def damping(self, damping: float) -> None:
        self._write_settings(checked(damping, self.memory, self.decay, self.max_kl))

    @property
    def max_kl(self) -> float | None:
        """It may be assigned between updates."""
        return self.param_groups[0]["max_kl"]

    @max_kl.setter
    def max_kl(self, max_kl: float | None) -> None:
        self._write_settings(checked(self.damping, self.memory, self.decay, max_kl))

    def _settings(self) -> dict[str, Any]:
        return {key: self.param_groups[0][key] for key in SETTINGS}

    def _write_settings(self, settings: dict[str, Any]) -> None:
        for group in self.param_groups:
            group.update(settings)
        self._read_settings()

    def _read_settings(self) -> None:
        """Takes in what a load, a scheduler or the user has put in the groups."""
        check_settings(self.param_groups)
        self.defaults.update(self._settings())
        # With no clip, something else must make it find the steps that are not finite.
        if self._policy.always != (self.max_kl is not None):
            self._policy.always = self.max_kl is not None
            self.max_norm = self.max_norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self._settings() if self.param_groups else self._first_settings
        for key, value in settings.items() if isinstance(param_group, dict) else ():
            if param_group.get(key, value) != value:
                raise ValueError(f"`{key}` is for all groups together: pass it to the constructor")
        super().add_param_group(param_group)
        self.param_groups[-1].update(settings)

    @property
    def _changes_gradient(self) -> bool:
        """Whether the gradient to clip is known only inside the step."""
        return self._replicas is not None or self.memory == "kaczmarz"

    def _refuse_clipper(self) -> None:
        if self._changes_gradient or self.max_kl is not None:
            raise ValueError(
                'under `max_kl`, `replica_group` or memory="kaczmarz", RAT forms its step by '
                "itself, too late for a Clipper: give the options to RAT"
            )
        super()._refuse_clipper()

    def _trainable(self) -> list[Tensor]:
        return [
            weight
            for weight in dict.fromkeys(parameters_in(self.param_groups))
            if weight.requires_grad
        ]

    def _applied(self, weights: list[Tensor]) -> Tensor:
        """g, as one vector."""
        parts = [self.state.get(weight, {}).get(APPLIED) for weight in weights]
        if any(p is not None and p.shape != w.shape for w, p in zip(weights, parts, strict=True)):
            raise ValueError(
                "RAT's memory does not fit its parameters. Was the state saved for another model?"
            )
        return _flat(weights, parts)

    def solve(
        self,
        jac: "Jacobian",
        advantages: Tensor,
        *,
        ratio: Tensor | None = None,
        center: bool = False,
    ) -> Tensor:
        """Returns the x of :func:`fastclip.rat.solve`, under this damping and this memory.

        ``max_kl`` holds the next step by this solve's samples, and by its first column.

        Raises:
            ValueError: unless ``jac`` is of this optimizer's trainable parameters, in any order.
        """
        if not isinstance(jac, fastclip.per_sample.Jacobian):
            raise TypeError(f"`jac` must come from per_sample.jacobian, not {type(jac).__name__}")
        from fastclip.per_sample._jacobian import matrix_of  # The package loads on first use.
        from fastclip.rat._solve import by_row

        weights = list(matrix_of(jac).parameters)
        if differing := set(weights) ^ set(own := self._trainable()):
            extra = len(differing.intersection(weights))
            raise ValueError(
                f"`jac` must be of this optimizer's trainable parameters, but has {extra} others "
                f"and lacks {len(differing) - extra} of them"
            )
        self._read_settings()
        wrapper = matrix_of(jac).replicated_by
        if wrapper and self.max_kl and self._replicas is None and dist.get_world_size() > 1:
            raise RuntimeError(
                f"this Jacobian is of {wrapper}, whose replicas would each shorten the step by "
                "their own trust region, and drift apart: give RAT a `replica_group`"
            )
        previous = None
        if self.memory is not None:
            previous = self._applied(weights).to(jac.device, jac.dtype)
            if self.memory == "kaczmarz":
                previous *= -self.decay
        x = fastclip.rat.solve(
            jac, advantages, ratio=ratio, damping=self.damping, previous=previous, center=center
        )
        notes, versions = self._notes, _versions(own)
        has_grown = notes.is_accumulated or notes.versions not in (None, versions)
        notes.is_accumulated = has_grown and any(each is not None for each in versions)
        notes.has_solved, notes.curvature = True, None
        notes.versions, notes.is_unscaled = versions, False
        if self.max_kl is None or not x.numel():
            return x

        rows, shape = jac.shape[0], jac.output.shape
        first, wanted = (each.detach().reshape(rows, -1)[:, :1].to(x) for each in (x, advantages))
        share = torch.ones_like(first) if ratio is None else by_row(ratio, shape).detach()[:, None]
        share = share.to(x) / shape[0]
        if len(self.param_groups) == 1:
            # The system itself gives H s, which spares a pass back and a pass forward.
            moves = self.damping * first - wanted
            if previous is not None and self.memory == "gradient":
                moves += jac.matvec(previous)[:, None]
        else:
            step = jac.rmatvec(-share * first)[:, 0]
            if previous is not None and self.memory == "kaczmarz":
                step -= previous
            moves = jac.matvec(self._by_group(weights, step)).to(x)
        notes.curvature = curvature(centred(moves, share, shape[0]) if center else moves, share)
        return x

    def _by_group(self, weights: list[Tensor], step: Tensor) -> Tensor:
        """A column for each group, with its part of ``step`` and zeros elsewhere."""
        places = {w: at for at, group in enumerate(self.param_groups) for w in group["params"]}
        columns = step.new_zeros(len(step), len(self.param_groups))
        parts = zip(weights, _split(weights, step), _split(weights, columns), strict=True)
        for weight, part, rows in parts:
            rows[:, places[weight]] = part
        return columns

    def backward(
        self,
        jac: "Jacobian",
        advantages: Tensor,
        *,
        ratio: Tensor | None = None,
        center: bool = False,
    ) -> Tensor:
        """Solves for one column, adds ``H.T @ (-ratio * x / N)`` to ``.grad``, and returns x."""
        from fastclip.rat._solve import by_row

        x = self.solve(jac, advantages, ratio=ratio, center=center)
        if x.numel() != jac.shape[0]:
            raise ValueError(
                f"backward takes one column of advantages, not shape {tuple(x.shape)}: call solve, "
                "and weight each loss by its column"
            )
        weights = x.flatten() / -len(jac.output)
        if ratio is not None:
            weights *= by_row(ratio, jac.output.shape).detach().to(weights.device)
        jac.backward(weights)
        self._notes.is_unscaled = True
        return x

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        notes = self._notes
        notes.is_accumulated = notes.is_unscaled = False
        if notes.versions is not None:
            notes.versions = _versions(self._trainable())

    @torch.no_grad()
    def reset(self) -> None:
        """Forgets g."""
        for state in self.state.values():
            if APPLIED in state:
                state[APPLIED].zero_()

    def _update(self, scale: Tensor | None, found_inf: Tensor | None) -> None:
        if self._replicas is not None and (scale is not None or found_inf is not None):
            raise RuntimeError(
                "a loss scaler decides on one rank's gradients, so it cannot go with "
                "`replica_group`: train in float32 or bfloat16"
            )
        for group in self.param_groups:
            for key in ("momentum", "weight_decay", "maximize"):
                if group[key]:
                    raise ValueError(
                        f"RAT takes plain SGD steps, but a group has {key!r} set. A cyclic "
                        "scheduler needs cycle_momentum=False."
                    )
        self._read_settings()
        self._check_gradient(has_scaler=scale is not None or found_inf is not None)
        weights = self._trainable()
        has_gradient = any(weight.grad is not None for weight in weights)
        if not has_gradient and (self._replicas is None or not weights):
            return super()._update(scale, found_inf)
        notes = self._notes
        if not (notes.has_solved and notes.has_compared_weights) and not _torch.is_making_state():
            self._check_start(weights, has_gradient=has_gradient)
        with torch.no_grad():
            curvature = notes.curvature if has_gradient else None
            gradient, curvature = self._gradient(weights, scale, curvature)
            with shortened(self.param_groups, curvature, self.max_kl):
                if self._changes_gradient:
                    # Some of the parts would be views of `gradient`, which the step unscales.
                    parts = _split(weights, gradient if scale is None else gradient.clone())
                    pairs = zip(weights, parts, strict=True)
                    unscale = unscaler(self.param_groups, scale)
                    with self._gradients({w: new_grad(w, _like(w, x)) for w, x in pairs}):
                        super()._update(scale, found_inf)
                    unscale()
                else:
                    super()._update(scale, found_inf)
            if self.memory is not None:
                self._remember(weights, gradient, scale, found_inf)

    def _check_gradient(self, *, has_scaler: bool) -> None:
        """Refuses one that the memory or the trust region would make a wrong step of."""
        notes = self._notes
        if notes.is_accumulated and (self.memory == "kaczmarz" or self.max_kl is not None):
            raise RuntimeError(
                'under `max_kl` or memory="kaczmarz" a step takes one solve, but `.grad` has '
                "accumulated several: join their Jacobians with per_sample.cat, or call "
                "optimizer.zero_grad() in between"
            )
        if notes.is_unscaled and has_scaler and (self.memory or self.max_kl):
            raise RuntimeError(
                "optimizer.backward applies no loss scale, which this scaler would divide by: "
                "call x = optimizer.solve(...), and jac.backward(scaler.scale(-ratio * x / len(x)))"
            )
        notes.versions, notes.is_accumulated, notes.is_unscaled = None, False, False

    def _check_start(self, weights: list[Tensor], *, has_gradient: bool) -> None:
        """At the first step and not before, since weights are often loaded in between."""
        if self._replicas is not None and not self._notes.has_compared_weights:
            own = _flat(weights, [weight.detach() for weight in weights]).view(torch.uint8)
            dist.broadcast(first := own.clone(), group=self._replicas, group_src=0)
            differ = [own.new_empty(1) for _ in range(self._replicas.size())]
            dist.all_gather(differ, (own != first).any().byte()[None], self._replicas)
            if ranks := [rank for rank, each in enumerate(differ) if each]:
                raise RuntimeError(
                    f"ranks {ranks} of `replica_group` have other weights than its first: "
                    "seed the ranks alike, or broadcast the weights"
                )
        self._notes.has_compared_weights = True
        if has_gradient and not self._notes.has_solved:
            warnings.warn(
                "RAT has never solved, so this step is plain SGD: call optimizer.backward(jac, "
                "advantages) in place of loss.backward()",
                stacklevel=5,
            )

    def _gradient(
        self, weights: list[Tensor], scale: Tensor | None, curvature: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """What the step is to clip, still under any loss scale, and the replicas' curvature."""
        grads = [weight.grad for weight in weights]
        for weight, grad in zip(weights, grads, strict=True):
            refuse_dtensor(weight, "a parameter of RAT")
            if grad is not None:
                check_readable(grad)
        gradient = _flat(weights, grads)
        dtype = working_dtype(gradient.dtype)
        gradient = gradient.to(dtype)
        if self.memory == "kaczmarz":  # Before the mean, in case the replicas' memories differ.
            kept = self._applied(weights).to(dtype) * self.decay
            gradient += kept if scale is None else kept * beside(scale.reshape(()), kept)
        if self._replicas is not None:
            count = 0 if self.max_kl is None else len(self.param_groups)
            both = torch.cat([gradient, gradient.new_zeros(count**2)])
            gradient, mean = both[: len(gradient)], both[len(gradient) :].view(count, count)
            if curvature is not None and count:
                mean[: len(curvature), : len(curvature)] = curvature
            dist.all_reduce(both.div_(self._replicas.size()), group=self._replicas)
            curvature = mean
        return gradient, curvature

    @contextmanager
    def _gradients(self, grads: dict[Tensor, Tensor]) -> Iterator[None]:
        """Puts ``grads`` in the place of each ``.grad`` for the length of a block."""
        own = {weight: weight.grad for weight in parameters_in(self.param_groups)}
        try:
            for weight in own:
                weight.grad = grads.get(weight)
            yield
        finally:
            for weight, grad in own.items():
                weight.grad = grad

    def _clipped(self, weights: list[Tensor], gradient: Tensor, scale: Tensor | None) -> Tensor:
        """``gradient`` as the last step applied it."""
        request, result = self._policy.request._replace(scale=scale), self.last_clip
        if result is None:
            return Scaling.of(Request(scale=scale))(gradient, gradient.dtype)
        if (limits := limits_of(self.param_groups)) is None:
            return Scaling.of(request.decided(result._report, steps=True))(gradient, gradient.dtype)
        requests = group_requests(request, result._report, limits, steps=True)
        pairs = zip(self.param_groups, map(Scaling.of, requests), strict=True)
        scalings = {weight: scaling for group, scaling in pairs for weight in group["params"]}
        parts = zip(weights, _split(weights, gradient), strict=True)
        return torch.cat([scalings[weight](part, part.dtype) for weight, part in parts])

    def _remember(
        self, weights: list[Tensor], gradient: Tensor, scale: Tensor | None, skipped: Tensor | None
    ) -> None:
        applied = self._clipped(weights, gradient, scale)
        if self.last_clip is not None:
            skipped = self.last_clip.skipped
        if skipped is not None:  # Reading it would wait for the device.
            skipped = beside(skipped.reshape(()).bool(), applied)
            applied = torch.where(skipped, self._applied(weights), applied)
        for weight, part in zip(weights, _split(weights, applied), strict=True):
            state = self.state[weight]
            if APPLIED not in state:
                with torch.inference_mode(False):
                    dtype = torch.float32 if self._method.has_master(weight) else None
                    state[APPLIED] = torch.empty_like(weight, dtype=dtype)
            state[APPLIED].copy_(_like(weight, part))
        for weight, state in self.state.items():
            if APPLIED in state and not weight.requires_grad:  # It has been frozen since.
                state[APPLIED].mul_(0 if skipped is None else beside(skipped, weight))

    def state_dict(self) -> dict[str, Any]:
        """Also holds ``damping``, ``memory``, ``decay`` and ``max_kl``, in each group."""
        saved = super().state_dict()
        if _torch.is_in_distributed_checkpoint():
            saved["param_groups"] = [*map(packed, saved["param_groups"])]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also loads ``damping``, ``memory``, ``decay`` and ``max_kl``."""
        max_norm = self.max_norm

        def complete(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal max_norm
            if not saved.get("param_groups"):
                return saved  # The next hook says what is wrong with it.
            saved = {**saved, "param_groups": [*map(unpacked, saved["param_groups"])]}
            groups, max_norm = _migrations.rat_groups(
                saved, self._settings(), max_norm, self._given
            )
            check_settings(groups)
            return {**saved, "param_groups": groups}

        with self.register_load_state_dict_pre_hook(complete):
            super().load_state_dict(state_dict)
        self._read_settings()
        if max_norm is not self.max_norm:
            self.max_norm = max_norm

    def __getstate__(self) -> dict[str, Any]:
        own = ("_given", "_replicas", "_notes")
        return super().__getstate__() | {name: vars(self)[name] for name in own}
