"""Randomized Advantage Transformation as an optimizer: the solve's memory, and the replicas."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

import fastclip
from fastclip._arguments import as_number
from fastclip._backends.batch import Request, group_requests, working_dtype
from fastclip._backends.memory import check_readable, densified
from fastclip._backends.reference import Scaling, beside
from fastclip._clip.flat import new_grad, refuse_dtensor
from fastclip._policy.groups import limits_of, parameters_in
from fastclip._policy.policy import Limit
from fastclip.optim._base import OPTIONS, signature_with_options
from fastclip.optim._optimizers import SGD
from fastclip.optim._state import APPLIED
from fastclip.optim._step import unscaler

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from fastclip.per_sample import Jacobian

Memory = Literal["gradient", "kaczmarz"] | None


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
    """Plain SGD on natural gradients that are solved in sample space. It clips, and remembers.

    Below, g is the clipped gradient that the last unskipped step applied, before ``lr``. It is
    optimizer state, so ``zero_grad`` leaves it alone.

    Args:
        params: the parameters, or groups that each have their own ``lr``.
        lr: the learning rate.
        damping: that of :func:`fastclip.rat.solve`.
        max_norm: as for :class:`SGD`. So are ``norm_type``, ``clip_value``, ``skip_above``,
            ``max_skips``, ``process_group``, ``master_weights`` and ``state_bits``.
        memory: ``"gradient"`` solves with ``previous = g``, as RAT's authors do. ``"kaczmarz"``
            solves with ``previous = -decay * g``, and adds ``decay * g`` to the gradient before
            the clip. ``None`` keeps nothing.
        decay: from 0 to 1. Only ``"kaczmarz"`` uses it.
        replica_group: ranks with the same parameters and their own samples. A step takes the mean
            of their gradients before the clip.

    Example:
        >>> optimizer = fastclip.optim.RAT(policy.parameters())
        >>> jac = fastclip.per_sample.jacobian(log_prob, policy, obs, action)
        >>> optimizer.zero_grad()
        >>> optimizer.backward(jac, advantages, ratio=ratio)
        >>> optimizer.step()
    """

    _for_all_groups = SGD._for_all_groups | {"damping", "memory", "decay", "replica_group"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.05,
        *,
        damping: float = 0.1,
        max_norm: Limit = 0.5,
        memory: Memory = "gradient",
        decay: float = 0.9,
        replica_group: "ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        if unknown := {key for key in options.keys() - OPTIONS if options[key]}:  # SGD's are off.
            raise TypeError(f"RAT() got an unexpected keyword argument {min(unknown)!r}")
        if memory not in ("gradient", "kaczmarz", None):
            raise ValueError(f'`memory` must be "gradient", "kaczmarz" or None, not {memory!r}')
        self._memory, self._decay = memory, as_number(decay, "decay")
        if not 0 <= self._decay <= 1:
            raise ValueError(f"`decay` must be from 0 to 1, not {decay}")
        if replica_group is not None and not isinstance(replica_group, dist.ProcessGroup):
            raise TypeError(
                "`replica_group` must be a ProcessGroup that this rank is in, "
                f"not {replica_group!r}"
            )
        self._replicas = replica_group if replica_group and replica_group.size() > 1 else None
        super().__init__(params, lr, max_norm=max_norm, **options)
        self.damping = damping
        self.defaults.update(memory=memory, decay=decay, replica_group=self._replicas)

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
        return self._memory

    @property
    def decay(self) -> float:
        return self._decay

    @property
    def damping(self) -> float:
        """It may be assigned between steps."""
        return self._damping

    @damping.setter
    def damping(self, damping: float) -> None:
        if not 0 < (number := as_number(damping, "damping")) < torch.inf:
            raise ValueError(f"`damping` must be positive and finite, not {number}")
        self._damping = self.defaults["damping"] = number

    @property
    def _changes_gradient(self) -> bool:
        """Whether the gradient to clip is known only inside the step."""
        return self._replicas is not None or self._memory == "kaczmarz"

    def _refuse_clipper(self) -> None:
        if self._changes_gradient:
            raise ValueError(
                'under `replica_group` or memory="kaczmarz", RAT forms its gradient inside its '
                "step, too late for a Clipper: give the options to RAT itself"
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

        Raises:
            ValueError: unless ``jac`` is of this optimizer's trainable parameters, in any order.
        """
        if not isinstance(jac, fastclip.per_sample.Jacobian):
            raise TypeError(f"`jac` must come from per_sample.jacobian, not {type(jac).__name__}")
        from fastclip.per_sample._jacobian import matrix_of  # The package loads on first use.

        weights = list(matrix_of(jac).parameters)
        if differing := set(weights) ^ set(self._trainable()):
            extra = len(differing.intersection(weights))
            raise ValueError(
                f"`jac` must be of this optimizer's trainable parameters, but has {extra} others "
                f"and lacks {len(differing) - extra} of them"
            )
        previous = None
        if self._memory is not None:
            previous = self._applied(weights).to(jac.device, jac.dtype)
            if self._memory == "kaczmarz":
                previous *= -self._decay
        return fastclip.rat.solve(
            jac, advantages, ratio=ratio, damping=self._damping, previous=previous, center=center
        )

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
        return x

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
        weights = self._trainable()
        if not any(self._replicas is not None or weight.grad is not None for weight in weights):
            return super()._update(scale, found_inf)
        with torch.no_grad():
            gradient = self._gradient(weights, scale)
            if self._changes_gradient:
                # Some of the parts would be views of `gradient`, which the step unscales.
                parts = _split(weights, gradient if scale is None else gradient.clone())
                grads = {w: new_grad(w, _like(w, x)) for w, x in zip(weights, parts, strict=True)}
                unscale = unscaler(self.param_groups, scale)
                with self._gradients(grads):
                    super()._update(scale, found_inf)
                unscale()
            else:
                super()._update(scale, found_inf)
            if self._memory is not None:
                self._remember(weights, gradient, scale, found_inf)

    def _gradient(self, weights: list[Tensor], scale: Tensor | None) -> Tensor:
        """What the step is to clip, still under any loss scale."""
        grads = [weight.grad for weight in weights]
        for weight, grad in zip(weights, grads, strict=True):
            refuse_dtensor(weight, "a parameter of RAT")
            if grad is not None:
                check_readable(grad)
        gradient = _flat(weights, grads)
        dtype = working_dtype(gradient.dtype)
        gradient = gradient.to(dtype)
        if self._replicas is not None:
            dist.all_reduce(gradient.div_(self._replicas.size()), group=self._replicas)
        if self._memory == "kaczmarz":
            kept = self._applied(weights).to(dtype) * self._decay
            gradient += kept if scale is None else kept * beside(scale.reshape(()), kept)
        return gradient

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

    def __getstate__(self) -> dict[str, Any]:
        own = ("_damping", "_memory", "_decay", "_replicas")
        return super().__getstate__() | {name: vars(self)[name] for name in own}
