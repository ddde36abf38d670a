"""The callback for Lightning's Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from fastclip._policy.result import ClipResult
from fastclip.integrations._takeover import Takeover, closure_refusal, deepspeed_refusal, refusal
from fastclip.optim._stepping import shadowing, step_unless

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


def _step_unless_skipped(
    optimizer: Any,
    step: Callable[..., Any],
    results: list[ClipResult],
    closure: _Closure | None = None,
    **kwargs: Any,
) -> Any:
    """Stands in for the optimizer's ``step``. Without a scaler, the closure fills ``results``."""
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
        kwargs["closure"] = _replaying(loss, optimizer)
    if not results:
        raise refusal("a precision plugin that never clips", "use one of Lightning's own")
    optimizer._opt_called = True  # Or a scheduler takes a skipped first step for a wrong order.
    step_unless(results.pop().skipped, optimizer, partial(step, **kwargs), None)
    return loss


def _no_clip(*_: Any, **__: Any) -> None:
    raise refusal(
        "a call of `clip_gradients`, which would hide spikes", "give the limit to the callback"
    )


def _no_raw_step(plugin: Any, *_: Any) -> None:
    if "_clip_gradients" not in vars(plugin):  # It is there for the length of a step of ours.
        raise refusal(
            "a step that goes around Lightning", "step the optimizer that `self.optimizers()` gives"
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
        self._attach_to(trainer)
        plugin = trainer.precision_plugin
        step = partial(self._optimizer_step, trainer, plugin.optimizer_step)
        self._shadows.enter_context(shadowing(plugin, optimizer_step=step, clip_gradients=_no_clip))
        if self._clipper is not None and not pl_module.automatic_optimization:
            hook = partial(_no_raw_step, plugin)
            self._shadows.enter_context(trainer.optimizers[0].register_step_pre_hook(hook))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release()

    def _attach_to(self, trainer: Any) -> None:
        if len(trainer.optimizers) != 1:
            raise refusal(
                "several optimizers", "give them to a fastclip.Clipper in `training_step` instead"
            )
        module, by_value = trainer.lightning_module, trainer.gradient_clip_algorithm == "value"
        # Only FSDP1's wrapper is needed, and DDP's would show in the parameters' names.
        model = trainer.model if hasattr(trainer.model, "sharding_strategy") else module
        self._attach(module.optimizers(), model, trainer.gradient_clip_val, by_value)

    def _optimizer_step(
        self,
        trainer: Any,
        theirs: Callable[..., Any],
        optimizer: Any,
        model: Any,
        closure: _Closure,
        **kwargs: Any,
    ) -> Any:
        """The precision plugin's step, with our clip and our skip in it."""
        if self._held is None or self._held.inner is not optimizer:  # It was replaced in mid-run.
            self._attach_to(trainer)
        assert self._held is not None
        has_scaler, logger = self._held.scaler is not None, trainer._logger_connector
        will_log = logger.should_update_logs or trainer.fast_dev_run
        results: list[ClipResult] = []
        losses: list[Any] = []

        def backward() -> Any:
            if losses:
                raise closure_refusal(optimizer)
            losses.append(closure())
            return losses[0]

        def is_abandoned() -> bool:
            """Under a scaler, Lightning takes no step after a `training_step` that gave None."""
            return (
                has_scaler and losses[0] is None and trainer.lightning_module.automatic_optimization
            )

        def clip(*_: Any, **__: Any) -> None:
            if is_abandoned():
                return
            by_norm = trainer.gradient_clip_algorithm != "value"
            is_scaled = getattr(optimizer, "_step_supports_amp_scaling", False)
            result = self._clip(trainer.gradient_clip_val if by_norm else None, will_log, is_scaled)
            results.extend([] if result is None else [result])

        step = partial(_step_unless_skipped, optimizer, optimizer.step, results)
        with (
            shadowing(trainer.precision_plugin, _clip_gradients=clip),
            self._observing() if self._clipper is None else shadowing(optimizer, step=step),
        ):
            output = theirs(optimizer, model=model, closure=backward, **kwargs)
        if will_log and not is_abandoned():
            # `LightningModule.log` would repeat these figures on later steps that have none.
            figures = self._figures()
            logger.log_metrics(figures)
            trainer.callback_metrics.update(
                {name: torch.tensor(float(value)) for name, value in figures.items()}
            )
        return output
