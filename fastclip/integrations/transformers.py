"""The callback for the Hugging Face Trainer."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

from fastclip.integrations._takeover import Takeover, deepspeed_refusal, refusal
from fastclip.optim._stepping import shadowing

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


def _trainer_of(state: object) -> Any:
    """Callbacks are not handed the Trainer, and no hook comes before its clip or its reporters."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, Trainer) and caller.state is state:
                return caller
    raise RuntimeError("ClipCallback must be among the `callbacks` of a transformers.Trainer")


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
    if sum(isinstance(each, Takeover) for each in trainer.callback_handler.callbacks) > 1:
        raise refusal("a second ClipCallback", "give all the options to one")


def _will_log(args: Any, state: Any) -> bool:
    """Whether the step that is under way may be logged. Any step may turn out to end an epoch."""
    step = state.global_step + 1
    if args.logging_strategy == "epoch" or (step == 1 and args.logging_first_step):
        return True
    return args.logging_strategy == "steps" and step % state.logging_steps == 0


class ClipCallback(Takeover, TrainerCallback):  # type: ignore[misc]
    __doc__ = f"""Clips in the Trainer's place, skips bad steps and logs the norms.
    {Takeover.__doc__}
    Example:
        >>> callback = ClipCallback(skip_above=fastclip.ZScore())
        >>> transformers.Trainer(model, args, callbacks=[callback]).train()
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _trainer_of(state)
        # No hook tells of an exception, so an earlier run may have left its shadows behind.
        self._release()
        vars(trainer).get("_clip_callback", self)._release()
        _check(trainer)
        self.last_clip = None
        self._policy.loader({})()
        if _KEY in state.stateful_callbacks:
            self.load_state_dict(state.stateful_callbacks[_KEY])
        self._attach(trainer.optimizer, trainer.model, args.max_grad_norm)

        saved = state.stateful_callbacks
        saved[_KEY] = _LiveState(self)
        self._shadows.callback(lambda: saved.update({_KEY: self.state_dict()}))
        self._shadows.enter_context(shadowing(trainer, _clip_callback=self))
        self._replace(trainer, trainer, "_clip_grad_norm", lambda *_: None)
        self._replace(trainer, trainer, "_get_grad_norm", lambda *_, **__: self._norm(trainer))
        self._replace(trainer, trainer, "log", self._log)
        self._replace(trainer, trainer.callback_handler, "on_pre_optimizer_step", self._take_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._release()

    def _replace(self, trainer: Any, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        """``ours`` gets the method that it replaces, and then that method's arguments."""
        theirs = getattr(owner, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            if self in trainer.callback_handler.callbacks:
                return ours(theirs, *args, **kwargs)
            self._release()  # It has been taken off the Trainer.
            return theirs(*args, **kwargs)

        self._shadows.enter_context(shadowing(owner, **{name: method}))

    def _norm(self, trainer: Any) -> Tensor | None:
        """Clips, and gives the Trainer its `grad_norm`."""
        args = trainer.args
        result = self._clip(args.max_grad_norm, _will_log(args, trainer.state), is_scaled=True)
        return None if result is None else result.raw_norm

    def _take_step(self, run_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Takes over the step that follows, once no callback can raise and leave it untaken."""
        control = run_callbacks(*args, **kwargs)
        assert self._held is not None
        optimizer, once = self._held.outer, ExitStack()

        def step() -> None:
            once.close()
            if self._clipper is not None:
                self._clipper.step(self.last_clip)
                return
            with self._observing():
                optimizer.step()

        once.enter_context(shadowing(optimizer, step=step))
        return control

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kw: Any) -> None:
        if "loss" in logs:  # Evaluations and the final summary have other keys.
            if "grad_norm" not in logs and self.last_clip is not None:
                logs["grad_norm"] = self.last_clip.raw_norm.item()
            logs.update(self._figures())
        log(logs, *args, **kw)
