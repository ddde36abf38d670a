"""The callback for Lightning's Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from fastclip.integrations._takeover import Takeover, closure_refusal, deepspeed_refusal, refusal

__all__ = ["ClipCallback"]

_Closure = Callable[[], Any]


def _replaying(loss: Any, optimizer: object) -> _Closure:
    """Stands in for a closure that has already run."""
    losses = [loss]

    def closure() -> Any:
        if not losses:
            raise closure_refusal(optimizer)
        return losses.pop()

    return closure


def _no_clip(
    trainer: Any,
    theirs: Any,
    optimizer: Any,
    clip_val: float = 0.0,
    gradient_clip_algorithm: Any = None,
) -> None:
    """Stands in for the precision plugin's clip, which Lightning calls with the Trainer's limit."""
    is_trainers = clip_val == (trainer.gradient_clip_val or 0)
    if not (is_trainers and trainer.lightning_module.automatic_optimization):
        raise refusal(
            "a call of `clip_gradients`, which would hide spikes", "give the limit to the callback"
        )


class ClipCallback(Takeover, Callback):  # type: ignore[misc]
    __doc__ = f"""Clips in the Trainer's place, skips bad steps and logs the norms.
    {Takeover.__doc__}
    Example:
        >>> callback = ClipCallback(skip_above=fastclip.ZScore())
        >>> lightning.Trainer(gradient_clip_val=1.0, callbacks=[callback]).fit(model, data)
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise deepspeed_refusal()
        for name in ("configure_gradient_clipping", "clip_gradients"):
            if is_overridden(name, pl_module, LightningModule):
                raise refusal(f"a module that overrides `{name}`", "remove one of the two")
        if sum(isinstance(each, Takeover) for each in trainer.callbacks) > 1:
            raise refusal("a second ClipCallback", "give all the options to one")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._release()
        self._follow(trainer)
        plugin = trainer.precision_plugin
        self._on_trainer.add(plugin, "clip_gradients", partial(_no_clip, trainer))
        self._on_trainer.add(plugin, "optimizer_step", partial(self._optimizer_step, trainer))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release()

    def _follow(self, trainer: Any) -> None:
        """Gets in front of the trainer's optimizer, whoever steps it."""
        if len(trainer.optimizers) != 1:
            raise refusal(
                "several optimizers", "give them to a fastclip.Clipper in `training_step` instead"
            )
        (optimizer,), scaler = trainer.optimizers, getattr(trainer.precision_plugin, "scaler", None)
        if self._held is not None and self._held.outer is optimizer:
            return
        # Only FSDP1's wrapper is needed, and DDP's would show in the parameters' names.
        is_fsdp1 = hasattr(trainer.model, "sharding_strategy")
        self._attach(optimizer, trainer.model if is_fsdp1 else trainer.lightning_module, scaler)
        self._on_optimizer.add(optimizer, "step", partial(self._take_step, trainer))
        if scaler is not None:  # It would not pass on a step that overflows.

            def scaled(theirs: Any, optimizer: Any, **kwargs: Any) -> None:
                self._take_step(trainer, partial(theirs, optimizer), **kwargs)

            self._on_optimizer.add(scaler, "step", scaled)

    def _optimizer_step(self, trainer: Any, theirs: Any, *args: Any, **kwargs: Any) -> Any:
        self._follow(trainer)  # It may have been replaced in mid-run.
        return theirs(*args, **kwargs)

    def _take_step(
        self, trainer: Any, theirs: Any, closure: _Closure | None = None, **kwargs: Any
    ) -> Any:
        loss, logger = None, trainer._logger_connector
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            kwargs["closure"] = _replaying(loss, trainer.optimizers[0])
        will_log = bool(logger.should_update_logs or trainer.fast_dev_run)
        option = "clip_value" if trainer.gradient_clip_algorithm == "value" else "max_norm"
        self._prepare(option, trainer.gradient_clip_val, will_log=will_log)
        self._step(theirs, **kwargs)
        if will_log:
            # `LightningModule.log` would repeat these figures on later steps that have none.
            figures = self._figures()
            logger.log_metrics(figures)
            trainer.callback_metrics.update(
                {name: torch.tensor(float(value)) for name, value in figures.items()}
            )
        return loss
