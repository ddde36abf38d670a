"""The callback for the Hugging Face Trainer."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

from fastclip import _torch
from fastclip._arguments import is_dtensor
from fastclip.integrations._refusals import closure_refusal, deepspeed_refusal, refusal
from fastclip.integrations._run import Run
from fastclip.integrations._takeover import Takeover
from fastclip.optim._wrappers import shadowing

__all__ = ["ClipCallback"]

# Not the class's name, under which the Trainer would put a new callback in the user's place.
_KEY = "fastclip"


class _LiveState:
    """Becomes the callback's state when the Trainer copies its own, which it does to save it.

    No hook comes just before a checkpoint, and saving at every step would wait for the device.
    """

    def __init__(self, callback: Takeover) -> None:
        self.callback = callback

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.callback.state_dict(),)


def _check(trainer: Any) -> None:
    kind = trainer.accelerator.distributed_type.name
    if kind == "DEEPSPEED":
        raise deepspeed_refusal()
    if kind in ("XLA", "MEGATRON_LM") or is_sagemaker_mp_enabled():
        raise refusal("XLA, Megatron or SageMaker's model parallelism", "use `max_grad_norm` alone")
    if not all(hasattr(Trainer, name) for name in ("_clip_grad_norm", "_get_grad_norm")):
        raise refusal("this version of transformers", "upgrade it, or else fastclip")
    if type(trainer)._clip_grad_norm is not Trainer._clip_grad_norm:
        raise refusal("a Trainer that overrides `_clip_grad_norm`", "remove one of the two")
    is_split = (getattr(trainer.model, "tp_size", None) or 1) > 1
    if is_split and not any(map(is_dtensor, trainer.model.parameters())):
        raise refusal(
            "a `tp_plan` that shards into plain tensors", "use transformers 5.16 or later"
        )
    if sum(isinstance(each, Takeover) for each in trainer.callback_handler.callbacks) > 1:
        raise refusal("a second ClipCallback", "give all the options to one")


def _will_log(args: Any, state: Any) -> bool:
    """Whether the step that is under way may be logged. Any step may turn out to end an epoch."""
    step = state.global_step + 1
    if args.logging_strategy == "epoch" or (step == 1 and args.logging_first_step):
        return True
    return args.logging_strategy == "steps" and step % state.logging_steps == 0


def _checkpoint() -> str | None:
    """What the `train` that is under way has resumed from."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(path := frame.f_locals.get("resume_from_checkpoint"), str | os.PathLike):
            return str(path)
    return None


def _load_quietly(trainer: Any, checkpoint: str | None) -> None:
    """The Trainer's first load. torch 2.16 warns that it casts our state, but we load it again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict .* casts", FutureWarning)
        type(trainer)._load_optimizer_and_scheduler(trainer, checkpoint)


class ClipCallback(Takeover, TrainerCallback):  # type: ignore[misc]
    __doc__ = f"""Clips and steps in the Trainer's place, skips bad steps and logs the norms.
    {Takeover.__doc__}
    Example:
        >>> callback = ClipCallback(skip_above=fastclip.ZScore())
        >>> transformers.Trainer(model, args, callbacks=[callback]).train()
    """

    def on_init_end(self, *_: Any, **__: Any) -> None:
        if (trainer := _torch.caller("transformers", "Trainer")) is not None:
            trainer._load_optimizer_and_scheduler = partial(_load_quietly, trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Callbacks are not handed the Trainer, and no hook comes before its clip or its reporters.
        trainer = _torch.caller("transformers", "Trainer")
        if trainer is None or trainer.state is not state:
            raise RuntimeError("ClipCallback must be among the `callbacks` of a Trainer")
        if getattr(trainer._load_optimizer_and_scheduler, "func", None) is _load_quietly:
            del trainer._load_optimizer_and_scheduler
        # No hook tells of an exception, so an earlier run may have left its replacements behind.
        vars(trainer).get("_clip_callback", self)._release()
        _check(trainer)
        run, saved, self.last_clip = self._start(trainer), state.stateful_callbacks, None
        self.load_state_dict(saved[_KEY]) if _KEY in saved else self._policy.load({})
        saved[_KEY] = _LiveState(self)
        run.on_trainer.callback(lambda: saved.update({_KEY: self.state_dict()}))
        run.on_trainer.enter_context(shadowing(trainer, _clip_callback=self))
        for name, ours in (("_clip_grad_norm", lambda *_: None), ("log", self._log)):
            run.on_trainer.add(trainer, name, self._while_listed(ours))
        run.on_trainer.add(trainer, "_get_grad_norm", self._while_listed(self._clip_if_watched))
        if self._follow(run) and (path := _checkpoint()):
            run.held.core.state.clear()  # torch's class has cast it.
            trainer._load_optimizer_and_scheduler(path)
        run.before.take()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if (run := self._run) is not None:
            self._follow(run)
            run.before.take(anew=True)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._run is not None:
            self._run.check_outcome()
            self._run.before.take(anew=True)  # A subclass's loop may not call `on_step_begin`.

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._release()

    def _while_listed(self, ours: Callable[..., Any]) -> Callable[..., Any]:
        def method(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if (run := self._run) is not None and self in run.trainer.callback_handler.callbacks:
                return ours(run, theirs, *args, **kwargs)
            self._release()  # It has been taken off the Trainer.
            return theirs(*args, **kwargs)

        return method

    def _follow(self, run: Run) -> bool:
        """Gets in front of the Trainer's optimizer, which may be replaced in mid-run."""
        if run.holds(optimizer := run.trainer.optimizer):
            return False
        is_converted = run.attach(optimizer, run.trainer.model, getattr(optimizer, "scaler", None))
        run.on_optimizer.add(optimizer, "step", self._while_listed(self._take_step))
        return is_converted

    def _prepare(self, run: Run) -> None:
        args, state = run.trainer.args, run.trainer.state
        run.prepare("max_norm", args.max_grad_norm, self.depth if _will_log(args, state) else None)

    def _clip_if_watched(self, run: Run, *_: Any, **__: Any) -> None:
        """Callbacks that look at the gradients before the step find them clipped, as without us."""
        self._follow(run)
        hooks = {
            type(each).on_pre_optimizer_step for each in run.trainer.callback_handler.callbacks
        }
        if run.clipper is not None and hooks != {TrainerCallback.on_pre_optimizer_step}:
            self._prepare(run)
            run.clipped = run.clipper.clip_()

    def _take_step(self, run: Run, theirs: Callable[..., Any], closure: None = None) -> None:
        if closure is not None:
            raise closure_refusal(run.held.inner)
        if not run.held.inner.state and _torch.is_making_state():
            theirs()
        elif not run.held.is_accumulating():
            if run.clipped is None:
                self._prepare(run)
            self.last_clip = run.step(theirs)

    def _log(self, _: Run, log: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # Evaluations and the final summary have other keys.
            if "grad_norm" not in logs and self.last_clip is not None:
                logs["grad_norm"] = self.last_clip.raw_norm.item()
            logs.update(self._figures())
        log(logs, *args, **kwargs)
