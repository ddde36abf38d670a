"""The callback for Lightning's Trainer, which two packages publish."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastclip import _torch
from fastclip.integrations._refusals import closure_refusal, deepspeed_refusal, refusal
from fastclip.integrations._run import Run
from fastclip.integrations._takeover import Takeover
from fastclip.optim._wrappers import is_a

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


def _judge_by_buffers(run: Run) -> None:
    """StochasticWeightAveraging ends with an epoch of forward passes, for batch norm's sake."""
    if run.trainer.fit_loop._skip_backward:
        run.before.undo_if_spoiled()


class LightningTakeover(Takeover):
    __doc__ = f"""Clips and steps in the Trainer's place, skips bad steps and logs the norms.
    {Takeover.__doc__}
    Example:
        >>> callback = ClipCallback(skip_above=fastclip.ZScore())
        >>> lightning.Trainer(gradient_clip_val=1.0, callbacks=[callback]).fit(model, data)
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """It takes hold here, since the tuner runs without the callbacks."""
        if stage != "fit":
            return
        if is_a(trainer.strategy, "DeepSpeedStrategy"):
            raise deepspeed_refusal()
        base = next(
            each for each in type(pl_module).__mro__[::-1] if hasattr(each, "clip_gradients")
        )
        for name in ("configure_gradient_clipping", "clip_gradients"):
            if getattr(getattr(pl_module, name), "__func__", None) is not getattr(base, name):
                raise refusal(f"a module that overrides `{name}`", "remove one of the two")
        if sum(isinstance(each, Takeover) for each in trainer.callbacks) > 1:
            raise refusal("a second ClipCallback", "give all the options to one")
        run, plugin = self._start(trainer), trainer.precision_plugin
        if trainer.global_step == 0:  # A new run. A checkpoint is loaded after this.
            self._policy.load({})

        def optimizer_step(theirs: Any, *args: Any, **kwargs: Any) -> Any:
            self._follow()
            return theirs(*args, **kwargs)

        run.on_trainer.add(plugin, "clip_gradients", partial(_no_clip, trainer))
        run.on_trainer.add(plugin, "optimizer_step", optimizer_step)

    def on_fit_start(self, *_: Any) -> None:
        self._follow()  # Before the optimizer's state is loaded, which torch's class would cast.

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._follow().before.take()
        self._steps_before = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        assert self._run is not None
        _judge_by_buffers(self._run)
        if trainer.global_step > self._steps_before or not pl_module.automatic_optimization:
            self._run.check_outcome()
            if pl_module.automatic_optimization and not outputs:  # Under a scaler it takes no step.
                self._run.before.undo()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._release()

    on_exception = teardown

    def _follow(self) -> Run:
        """Gets in front of the Trainer's optimizer, which may be replaced in mid-run."""
        run = self._run
        assert run is not None
        if len((trainer := run.trainer).optimizers) != 1:
            raise refusal(
                "several optimizers", "give them to a fastclip.Clipper in `training_step` instead"
            )
        (optimizer,), scaler = trainer.optimizers, getattr(trainer.precision_plugin, "scaler", None)
        if not run.holds(optimizer):
            # Only FSDP1's wrapper is needed, and DDP's would show in the parameters' names.
            is_fsdp1 = hasattr(trainer.model, "sharding_strategy")
            run.attach(optimizer, trainer.model if is_fsdp1 else trainer.lightning_module, scaler)
            run.on_optimizer.add(optimizer, "step", partial(self._take_step, run))
            if scaler is not None:  # It would not pass on a step that overflows.

                def scaled(theirs: Any, optimizer: Any, **kwargs: Any) -> None:
                    self._take_step(run, partial(theirs, optimizer), **kwargs)

                run.on_optimizer.add(scaler, "step", scaled)
        return run

    def _take_step(
        self, run: Run, theirs: Any, closure: _Closure | None = None, **kwargs: Any
    ) -> Any:
        if not run.optimizer.state and _torch.is_making_state():
            return theirs()
        loss, trainer, logger = None, run.trainer, run.trainer._logger_connector
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            kwargs["closure"] = _replaying(loss, run.optimizer)
            if loss is None and trainer.lightning_module.automatic_optimization:
                run.before.undo()  # The module has dropped the batch.
        _judge_by_buffers(run)
        will_log = logger.should_update_logs or trainer.fast_dev_run
        option = "clip_value" if trainer.gradient_clip_algorithm == "value" else "max_norm"
        run.prepare(option, trainer.gradient_clip_val, self.depth if will_log else None)
        self.last_clip = run.step(theirs, **kwargs)
        if will_log:
            # `LightningModule.log` would repeat these figures on later steps that have none.
            figures = self._figures()
            logger.log_metrics(figures)
            trainer.callback_metrics.update(
                {name: torch.tensor(float(value)) for name, value in figures.items()}
            )
        return loss
