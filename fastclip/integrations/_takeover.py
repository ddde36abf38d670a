"""What the callbacks share: the options, the saved state, the refusals and the logged figures."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from fastclip._arguments import as_count
from fastclip._clip.stats import GradStats, grad_stats
from fastclip._migrations import check_format
from fastclip._policy.policy import Limit, Policy
from fastclip._policy.result import ClipResult
from fastclip._policy.skips import Named
from fastclip.optim._base import ClippingOptimizer
from fastclip.optim._clipper import Clipper
from fastclip.optim._wrappers import Held, _is_a

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FORMAT_VERSION = 1
_LOGGED = ("total_norm", "max_norm", "final_norm")


def refusal(what: str, remedy: str) -> ValueError:
    return ValueError(f"ClipCallback cannot work with {what}: {remedy}")


def deepspeed_refusal() -> ValueError:
    return refusal(
        "DeepSpeed, which keeps the gradients to itself",
        "set `gradient_clipping` in its configuration instead",
    )


def closure_refusal(optimizer: object) -> ValueError:
    return refusal(
        f"{type(optimizer).__name__}, which evaluates its closure more than once a step",
        "call fastclip.Clipper.clip_() in a closure of your own instead",
    )


def _check_optimizer(optimizer: Any, parameters: list[Tensor]) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise closure_refusal(optimizer)
    if (
        _is_a(optimizer, "LayerWiseDummyOptimizer", "Lomo", "AdaLomo")
        or getattr(optimizer, "_overlap_with_ddp", False)
        or any(hasattr(each, "_in_backward_optimizers") for each in parameters)
    ):
        raise refusal(
            "an optimizer that steps inside backward, before the norm is known",
            "choose one that steps afterwards",
        )


def _fsdp1_group(model: Module, parameters: list[Tensor]) -> "ProcessGroup | None":
    """The ranks among which FSDP1 has divided the parameters, if it has."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = [] if fsdp is None else fsdp.FullyShardedDataParallel.fsdp_modules(model)
    # A unit keeps its group even if it replicates, which is harmless only in a group of one.
    sharding = [
        unit
        for unit in units
        if unit.sharding_strategy.name != "NO_SHARD" or unit.process_group.size() == 1
    ]
    if not sharding:
        return None
    ranks = {tuple(torch.distributed.get_process_group_ranks(u.process_group)) for u in sharding}
    whole = [p for p in parameters if p.requires_grad and not hasattr(p, "_fsdp_flattened")]
    if len(ranks) > 1 or len(sharding) < len(units) or whole:
        raise refusal(
            "an FSDP1 model whose trained parameters are not all sharded over the same ranks",
            "shard them alike, or use fully_shard",
        )
    return sharding[0].process_group


class _ModelClipper(Clipper):
    """Names parameters as the model does."""

    model: Module

    def _named(self) -> Named:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [(names.get(id(each), name), each) for name, each in super()._named()]


class Takeover:
    """
    Args:
        max_norm: a number, a one-element tensor, a :class:`fastclip.Percentile` or a
            :class:`fastclip.ZScore`. None takes the trainer's own limit.
        norm_type: the order of the norm.
        clip_value: the largest magnitude of an element, applied before the norm.
        skip_above: a limit of the same kinds. A step whose norm is above it is skipped, as a step
            whose gradients are not finite always is.
        max_skips: more skipped steps in a row than this raise ``RuntimeError``. Without it, the
            50th in a row warns.
        depth: also log the norm of each module this deep in the model, before the clip.
    """

    last_clip: ClipResult | None
    """What the last step found. None before the first."""

    def __init__(
        self,
        max_norm: Limit = None,
        *,
        norm_type: float | str = 2.0,
        clip_value: float | None = None,
        skip_above: Limit = None,
        max_skips: int | None = None,
        depth: int | None = None,
    ) -> None:
        self._options: dict[str, Any] = {
            "norm_type": norm_type,
            "clip_value": clip_value,
            "skip_above": skip_above,
            "max_skips": max_skips,
        }
        self._depth = None if depth is None else as_count(depth, "depth")
        self._policy = Policy(None, process_group=None, **self._options)
        self._held: Held | None = None
        self._clipper: Clipper | None = None
        """None over an optimizer that clips for itself."""
        self._stats: GradStats | None = None
        self._shadows = ExitStack()
        """Undoes all that was done to the trainer."""
        self.last_clip, self.max_norm = None, max_norm

    @property
    def max_norm(self) -> Limit:
        """The limit, or None for the trainer's. It may be assigned between steps."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, max_norm: Limit) -> None:
        if max_norm is not None and not isinstance(max_norm, Tensor) and max_norm == 0:
            raise ValueError(
                "max_norm=0 would zero every gradient: pass None for the trainer's limit, or "
                "math.inf for none"
            )
        if max_norm is not None and self._held is not None and self._clipper is None:
            raise ValueError("the optimizer clips for itself: assign to its `max_norm` instead")
        self._policy.set_max_norm(max_norm)
        self._max_norm = max_norm

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d count of the skipped steps, with those before a resumed checkpoint."""
        if self._held is not None and self._clipper is None:
            return self._held.inner.skipped_steps
        return self._policy.skipped_steps()

    def state_dict(self) -> dict[str, Any]:
        """The histories and the skip counts, as values that JSON can hold."""
        state = {"format_version": _FORMAT_VERSION, **self._policy.save()}
        return json.loads(json.dumps(state, default=Tensor.tolist))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what either callback saved. The options stay those of the constructor."""
        check_format(state_dict, "ClipCallback", "skips", _FORMAT_VERSION)
        self._policy.loader(state_dict)()

    def _attach(
        self, optimizer: Any, model: Module, limit: float | None, by_value: bool = False
    ) -> None:
        """``optimizer`` is in the trainer's wrapper, and ``limit`` is the trainer's."""
        is_limited = limit is not None and 0 < limit < inf
        held = Held(optimizer)
        parameters = [each for group in held.inner.param_groups for each in group["params"]]
        _check_optimizer(held.inner, parameters)
        self._group = _fsdp1_group(model, parameters)
        clipper = None
        if isinstance(held.inner, ClippingOptimizer) and held.inner._policy.measures:
            given = {"max_norm": self._max_norm, **self._options}
            if self._policy.request.order == 2:
                del given["norm_type"]
            if names := [f"`{name}`" for name, value in given.items() if value is not None]:
                raise ValueError(
                    f"fastclip.optim.{type(held.inner).__name__} clips for itself here, so give "
                    f"{', '.join(names)} to it and not to ClipCallback"
                )
            own, name = held.inner._policy, "clip_value" if by_value else "max_norm"
            if is_limited and (own.request.clip_value == inf if by_value else own.max_norm is None):
                warnings.warn(
                    f"ClipCallback switches the trainer's clip to {limit} off, and the optimizer "
                    f"has no `{name}` to take its place. Give it one, or set the trainer's to 0.",
                    stacklevel=2,
                )
        else:
            options = dict(self._options)
            if options["clip_value"] is None and by_value and is_limited:
                options["clip_value"] = limit
            clipper = _ModelClipper(optimizer, self._max_norm, process_group=self._group, **options)
            clipper.model = model
            clipper._policy.loader(self._policy.save())()
            self._policy = clipper._policy
        self._held, self._clipper, self._model = held, clipper, model

    def _release(self) -> None:
        """Leaves the trainer as it was, and keeps nothing of it, so that the callback pickles."""
        self._shadows.close()
        if self._held is not None and self._clipper is None:
            self._policy.skips.load(self._held.inner._policy.skips.save())
        self._held = self._clipper = self._group = self._policy.process_group = None
        vars(self).pop("_model", None)

    def _clip(self, limit: float | None, will_log: bool, is_scaled: bool) -> ClipResult | None:
        """Call this where the trainer would clip to ``limit``. None if the optimizer will."""
        assert self._held is not None
        self._stats = None
        if will_log and self._depth is not None:
            scaler = self._held.scaler if is_scaled else None
            self._stats = grad_stats(
                self._model, depth=self._depth, scaler=scaler, process_group=self._group
            )
        if self._clipper is None:
            return None
        if self._max_norm is None:
            self._clipper.max_norm = limit if limit is not None and limit > 0 else None
        self.last_clip = self._clipper.clip_()
        return self.last_clip

    @contextmanager
    def _observing(self) -> Iterator[None]:
        """Around the step of an optimizer that clips for itself, which a scaler may leave out."""
        assert self._held is not None
        optimizer, results = self._held.inner, []
        with optimizer.register_step_post_hook(lambda *_: results.append(optimizer.last_clip)):
            yield
        self.last_clip = results[-1] if results else None

    def _figures(self) -> dict[str, float]:
        figures = {}
        if self.last_clip is not None:
            found = self.last_clip.to_dict()
            figures = {f"clip/{name}": found[name] for name in _LOGGED}
        figures["clip/skipped_steps"] = int(self.skipped_steps)
        if self._stats is not None:
            norms = zip(self._stats.names, self._stats.norm.tolist(), strict=True)
            figures |= {f"clip/{name}/norm": norm for name, norm in norms}
        return figures
