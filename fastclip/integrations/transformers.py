"""The callback for the Hugging Face Trainer."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

from fastclip import _torch
from fastclip._policy.result import ClipResult
from fastclip.integrations._takeover import Takeover, deepspeed_refusal, refusal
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

    _trainer: Any
    _clipped: ClipResult | None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Callbacks are not handed the Trainer, and no hook comes before its clip or its reporters.
        trainer = _torch.caller("transformers", "Trainer")
        if trainer is None or trainer.state is not state:
            raise RuntimeError(
                "ClipCallback must be among the `callbacks` of a transformers.Trainer"
            )
        # No hook tells of an exception, so an earlier run may have left its replacements behind.
        self._release()
        vars(trainer).get("_clip_callback", self)._release()
        _check(trainer)
        self.last_clip = None
        self._policy.load({})
        if _KEY in state.stateful_callbacks:
            self.load_state_dict(state.stateful_callbacks[_KEY])

        saved, run = state.stateful_callbacks, self._on_trainer
        saved[_KEY] = _LiveState(self)
        run.callback(lambda: saved.update({_KEY: self.state_dict()}))
        run.enter_context(shadowing(trainer, _clip_callback=self))
        run.enter_context(shadowing(self, _trainer=trainer, _clipped=None))
        run.add(trainer, "_clip_grad_norm", self._while_listed(lambda *_: None))
        run.add(trainer, "_get_grad_norm", self._while_listed(self._clip_if_watched))
        run.add(trainer, "log", self._while_listed(self._log))
        self._follow()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._release()

    def _while_listed(self, ours: Callable[..., Any]) -> Callable[..., Any]:
        def method(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self in self._trainer.callback_handler.callbacks:
                return ours(theirs, *args, **kwargs)
            self._release()  # It has been taken off the Trainer.
            return theirs(*args, **kwargs)

        return method

    def _follow(self) -> None:
        """Gets in front of the Trainer's optimizer, whoever steps it."""
        optimizer = self._trainer.optimizer
        if self._held is None or self._held.outer is not optimizer:
            self._attach(optimizer, self._trainer.model, getattr(optimizer, "scaler", None))
            self._on_optimizer.add(optimizer, "step", self._while_listed(self._take_step))

    def _prepare_step(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        self._prepare("max_norm", args.max_grad_norm, will_log=_will_log(args, state))

    def _clip_if_watched(self, *_: Any, **__: Any) -> None:
        """Callbacks that look at the gradients before the step find them clipped, as without us."""
        self._follow()
        self._clipped, idle = None, TrainerCallback.on_pre_optimizer_step
        hooks = [
            type(each).on_pre_optimizer_step for each in self._trainer.callback_handler.callbacks
        ]
        if self._clipper is not None and any(hook is not idle for hook in hooks):
            self._prepare_step()
            self._clipped = self._clipper.clip_()

    def _take_step(self, theirs: Callable[..., Any], closure: None = None) -> None:
        assert self._held is not None
        if closure is not None:
            raise refusal("a closure", "run it before the step")
        if not self._held.is_accumulating():
            clipped, self._clipped = self._clipped, None
            if clipped is None:
                self._prepare_step()
            self._step(theirs, clipped)

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kw: Any) -> None:
        if "loss" in logs:  # Evaluations and the final summary have other keys.
            if "grad_norm" not in logs and self.last_clip is not None:
                logs["grad_norm"] = self.last_clip.raw_norm.item()
            logs.update(self._figures())
        log(logs, *args, **kw)
