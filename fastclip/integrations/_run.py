"""A callback's hold on one trainer, for the length of a run."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any

from torch.amp import GradScaler
from torch.nn import Module

from fastclip import _torch
from fastclip._clip.stats import GradStats, grad_stats
from fastclip._policy.groups import parameters_in
from fastclip._policy.policy import Policy
from fastclip._policy.result import ClipResult
from fastclip._policy.skips import Named
from fastclip._rules import RULES
from fastclip.integrations._before import Before
from fastclip.integrations._refusals import check_optimizer, fsdp1_group, refusal
from fastclip.optim._clipper import Clipper
from fastclip.optim._optimizers import make_ours
from fastclip.optim._rat import RAT
from fastclip.optim._wrappers import Held, shadowing


def is_set(option: str, value: Any) -> bool:
    return float(value) != 2 if option == "norm_type" else value is not None


def _loses_updates(held: Held) -> bool:
    """Whether it is torch's form of one of our optimizers, and trains 16-bit weights."""
    return type(held.core) in RULES and any(
        each.itemsize == 2 and each.requires_grad for each in parameters_in(held.groups())
    )


class _ModelClipper(Clipper):
    """It names parameters as the model does."""

    model: Module

    def _check_optimizers(self) -> None:
        """It takes an optimizer of ours whose only limits are its groups'."""
        ours = self._held[0].ours
        if ours is not None and (ours._policy.measures or isinstance(ours, RAT)):
            ours._refuse_clipper()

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


class Run:
    def __init__(self, trainer: Any, policy: Policy, storage: dict[str, Any]) -> None:
        self.trainer, self.policy, self.storage = trainer, policy, storage
        self.judge = policy
        """The policy in force: the optimizer's own, if that measures."""
        self.on_trainer, self.on_optimizer = Replacements(), Replacements()
        self.optimizer: Any = None
        self.has_looked = False
        """Whether `holds` has gone through the parameters since the last step."""
        self.stats: GradStats | None = None
        self.clipped: ClipResult | None = None
        """The clip of the coming step, if it had to be done in place."""

    def close(self) -> None:
        self.on_trainer.close()
        self._detach()

    def _detach(self) -> None:
        self.on_optimizer.close()
        if self.judge is not self.policy:
            self.policy.load({"skips": self.judge.skips.save()})
        self.judge.borrow({})
        self.optimizer, self.judge, self.policy.process_group = None, self.policy, None

    def holds(self, optimizer: Any) -> bool:
        """False for a new optimizer, and once 16-bit weights have begun to train under torch's."""
        if optimizer is not self.optimizer:
            return False
        has_looked, self.has_looked = self.has_looked, True
        return has_looked or not _loses_updates(self.held)

    def attach(self, optimizer: Any, model: Module, scaler: GradScaler | None) -> bool:
        """``scaler`` is the trainer's. True if the optimizer has now become one of ours."""
        self._detach()
        held = Held(optimizer)
        parameters = parameters_in(held.groups())
        check_optimizer(held.inner, parameters)
        self.group, self.clipper = fsdp1_group(model, parameters), None
        chosen = {name: value for name, value in self.storage.items() if value}
        if converts := _loses_updates(held) or (type(held.core) in RULES and bool(chosen)):
            make_ours(held.core, **chosen)
            held = Held(optimizer)
        elif any(getattr(held.ours, name, None) != value for name, value in chosen.items()):
            raise refusal(
                f"`{min(chosen)}` over this {type(held.core).__name__}",
                "give that option to the optimizer, which is fastclip's"
                if held.ours
                else "use exactly torch's Adam, AdamW, SGD, RMSprop or Adagrad",
            )
        if held.ours is not None and held.ours._policy.measures:
            if names := [f"`{name}`" for name, x in self.policy.options.items() if is_set(name, x)]:
                raise ValueError(
                    f"fastclip.optim.{type(held.ours).__name__} clips for itself here, so give "
                    f"{', '.join(names)} to it and not to ClipCallback"
                )
            self.judge = held.ours._policy
        else:
            self.clipper = _ModelClipper(optimizer, scaler=scaler, process_group=self.group)
            self.clipper.model, self.clipper._policy = model, self.policy
            self.policy.process_group = self.group
            self.policy.assign({})
            if self.clipper._scaling is not None:
                self.clipper._scaling.may_be_unscaled = True
        self.optimizer, self.held, self.model, self.scaler = optimizer, held, model, scaler
        self.before, self.has_looked = Before(model, parameters), False
        return converts

    def prepare(self, option: str, limit: float | None, depth: int | None) -> None:
        """Call this where the trainer would clip to ``limit``, which stands in for ``option``."""
        self.judge.borrow({option: limit} if limit is not None and limit > 0 else {})
        self.stats, scaler = None, self.scaler
        if depth is not None:
            scaler = None if scaler is None or _torch.has_unscaled(scaler) else scaler
            self.stats = grad_stats(
                self.model, depth=depth, scaler=scaler, process_group=self.group
            )

    def step(self, theirs: Callable[..., Any], **arguments: Any) -> ClipResult | None:
        """Takes the place of the trainer's call of ``theirs``."""
        result, self.clipped, self.has_looked = self.clipped, None, False
        try:
            with self.on_optimizer.undone():
                if self.clipper is not None:
                    result = self.clipper._step(result, **arguments)
                else:
                    last = self.judge.last_clip()
                    theirs(**arguments)
                    # Around ZeRO, a scaler drops an overflow before the optimizer can see it.
                    if self.judge.last_clip() is not last and (result := self.judge.last_clip()):
                        self.held.tell_scheduler(result.skipped)
        except RuntimeError:  # Too many skips, for one.
            self.before.undo()
            raise
        self.before.undo() if result is None else self.before.finish(result.skipped)
        return result

    def check_outcome(self) -> None:
        """Whatever way round us a step took, it shows in the weights."""
        if self.before.weights_moved():
            raise RuntimeError(
                "the weights have changed in a step that ClipCallback did not take, so it was not "
                "clipped: step the trainer's own optimizer, or remove the callback"
            )
