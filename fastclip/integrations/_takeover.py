"""What the callbacks share: the options, the saved state, the step and the logged figures."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from math import inf
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module

from fastclip import _migrations, _torch
from fastclip._arguments import as_count
from fastclip._clip.stats import GradStats, grad_stats
from fastclip._policy.groups import parameters_in
from fastclip._policy.options import HasPolicy
from fastclip._policy.policy import DEFAULTS, Limit, Policy
from fastclip._policy.result import ClipResult
from fastclip._policy.skips import Named
from fastclip.optim._clipper import Clipper
from fastclip.optim._wrappers import Held, is_a, shadowing

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FORMAT_VERSION = 2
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
        is_a(optimizer, "LayerWiseDummyOptimizer", "Lomo", "AdaLomo")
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


def _differs(option: str, value: Any) -> bool:
    return float(value) != 2 if option == "norm_type" else value is not None


class _ModelClipper(Clipper):
    """Names parameters as the model does."""

    model: Module

    def _named(self) -> Named:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [(names.get(id(each), name), each) for name, each in super()._named()]


class Replacements(ExitStack):
    """Methods of a trainer's objects that ours stand in for, until this is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.originals: list[tuple[Any, str, Any]] = []

    def add(self, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        """``ours`` gets the method that it replaces, and then that method's arguments."""
        theirs = getattr(owner, name)

        @wraps(getattr(theirs, "__func__", theirs))  # A scheduler looks for its own mark.
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            return ours(theirs, *args, **kwargs)

        self.originals.append((owner, name, theirs))
        self.callback(self.originals.pop)
        self.enter_context(shadowing(owner, **{name: MethodType(method, owner)}))

    def undone(self) -> ExitStack:
        """A block in which the originals are back."""
        stack = ExitStack()
        for owner, name, theirs in self.originals:
            stack.enter_context(shadowing(owner, **{name: theirs}))
        return stack


class Takeover(HasPolicy):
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
        given = max_norm, norm_type, clip_value, skip_above, max_skips
        self._policy = Policy(dict(zip(DEFAULTS, given, strict=True)))
        self.depth, self.last_clip = None if depth is None else as_count(depth, "depth"), None
        self._start_detached()

    def _start_detached(self) -> None:
        self._held: Held | None = None
        self._judge = self._policy
        """The policy in force: the optimizer's own, if that measures."""
        self._stats: GradStats | None = None
        self._on_trainer, self._on_optimizer = Replacements(), Replacements()

    def __getstate__(self) -> dict[str, Any]:
        """Nothing of a run that is under way. A subclass's own attributes are kept."""
        run = "_held _judge _stats _on_trainer _on_optimizer _clipper _model _group _scaler"
        left_out = {*run.split(), "_trainer", "_clipped"}
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.callback(state))
        self._start_detached()

    def _assign(self, name: str, value: Any) -> None:
        if self._judge is not self._policy and _differs(name, value):
            raise ValueError(f"the optimizer clips for itself: assign to its `{name}` instead")
        super()._assign(name, value)

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d count of the skipped steps, with those before a resumed checkpoint."""
        return self._judge.skips.total()

    def state_dict(self) -> dict[str, Any]:
        """The histories and the skip counts, as values that JSON can hold."""
        return {"format_version": _FORMAT_VERSION, **self._policy.save_plainly()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what either callback saved. The options stay those of the constructor."""
        _migrations.check_format(state_dict, "ClipCallback", "skips", _FORMAT_VERSION)
        self._policy.load(state_dict)

    def _attach(self, optimizer: Any, model: Module, scaler: GradScaler | None) -> None:
        """``scaler`` is the one that the trainer steps through, and then updates."""
        self._detach()
        held = Held(optimizer)
        parameters = parameters_in(held.groups())
        _check_optimizer(held.inner, parameters)
        group, clipper = _fsdp1_group(model, parameters), None
        if held.ours is not None and held.ours._measures():
            if names := [f"`{n}`" for n, x in self._policy.options.items() if _differs(n, x)]:
                raise ValueError(
                    f"fastclip.optim.{type(held.ours).__name__} clips for itself here, so give "
                    f"{', '.join(names)} to it and not to ClipCallback"
                )
            self._judge = held.ours._policy
        else:
            clipper = _ModelClipper(optimizer, scaler=scaler, process_group=group)
            clipper.model, clipper._policy = model, self._policy
            self._policy.process_group = group
            self._policy.assign({})
            if clipper._scaling is not None:
                clipper._scaling.may_be_unscaled = True
        self._held = held
        self._on_optimizer.enter_context(
            shadowing(self, _clipper=clipper, _model=model, _group=group, _scaler=scaler)
        )

    _clipper: Clipper | None
    _model: Module
    _group: "ProcessGroup | None"
    _scaler: GradScaler | None

    def _detach(self) -> None:
        self._on_optimizer.close()
        if self._judge is not self._policy:
            self._policy.load({"skips": self._judge.skips.save()})
        self._judge.borrow({})
        self._held, self._judge, self._policy.process_group = None, self._policy, None

    def _release(self) -> None:
        """Leaves the trainer as it was, and keeps nothing of it."""
        self._on_trainer.close()
        self._detach()

    def _prepare(self, option: str, limit: float | None, *, will_log: bool) -> None:
        """Call this where the trainer would clip to ``limit``, which stands in for ``option``."""
        self._judge.borrow({option: limit} if limit is not None and limit > 0 else {})
        self._stats, scaler = None, self._scaler
        if will_log and self.depth is not None:
            scaler = None if scaler is None or _torch.has_unscaled(scaler) else scaler
            self._stats = grad_stats(
                self._model, depth=self.depth, scaler=scaler, process_group=self._group
            )

    def _step(
        self, theirs: Callable[..., Any], result: ClipResult | None = None, **arguments: Any
    ) -> None:
        """Takes the place of the trainer's call of ``theirs``."""
        with self._on_optimizer.undone():
            if self._clipper is not None:
                self.last_clip = self._clipper._step(result, **arguments)
                return
            before = self._judge.last_clip()
            theirs(**arguments)
        # Around ZeRO, a scaler drops an overflow before the optimizer can see it.
        self.last_clip = None if self._judge.last_clip() is before else self._judge.last_clip()
        if self._held is not None and self.last_clip is not None:
            self._held.tell_scheduler(self.last_clip.skipped)

    def _figures(self) -> dict[str, float]:
        figures = {}
        if self.last_clip is not None:
            found = self.last_clip.to_dict()
            if found["max_norm"] == inf:  # Strict JSON has no such number.
                del found["max_norm"]
            figures = {f"clip/{name}": found[name] for name in _LOGGED if name in found}
        figures["clip/skipped_steps"] = int(self.skipped_steps)
        if self._stats is not None:
            norms = zip(self._stats.names, self._stats.norm.tolist(), strict=True)
            figures |= {f"clip/{name}/norm": norm for name, norm in norms}
        return figures
