"""What only the Hugging Face Trainer has."""

import json
from functools import partial
from math import nan

import pytest
import torch
from torch.testing import assert_close

import fastclip
from tests.integrations.runs import GRADIENT, SGD, Transformers, transformers

ClipCallback = Transformers.ClipCallback
UNIT = GRADIENT / 5


@pytest.fixture
def run(tmp_path):
    return Transformers(tmp_path)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "adafactor"])
def test_with_the_trainers_own_optimizer_and_schedule_bad_batches_leave_no_trace(run, optim):
    options = {"optimizer": None, "optim": optim, "learning_rate": 0.1, "weight_decay": 0.1}
    options |= {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 1}
    expected = run(None, [1, 2, -0.1, 3], **options)
    assert_close(run(ClipCallback(skip_above=50), [nan, 1, 2, 99, -0.1, 3], **options), expected)
    assert expected.any()


@pytest.mark.parametrize("ours", [False, True])
def test_log_history_has_the_figures_and_the_trainers_grad_norm(run, ours):
    optimizer = partial(fastclip.optim.SGD, lr=1.0, max_norm=1.0 if ours else None)
    run(ClipCallback(), [1, 100], optimizer=optimizer)
    *steps, summary = run.trainer.state.log_history
    assert [(row["grad_norm"], row["clip/total_norm"]) for row in steps] == [(5, 5), (500, 500)]
    assert "clip/total_norm" not in summary


@pytest.mark.parametrize(
    ("options", "norms"),
    [({"logging_strategy": "epoch"}, [9]), ({"logging_first_step": True, "log_every": 3}, [3, 9])],
)
def test_modules_are_logged_under_each_logging_strategy(run, options, norms):
    run(ClipCallback(depth=1), [1, 2, 3], **options)
    assert run.column("clip/a/norm") == norms


def test_checkpoints_hold_the_trainers_limit_and_the_state_of_their_step(run):
    run(ClipCallback(3.0, skip_above=50), save=True)
    for step, skips in enumerate([[0, 0], [1, 1], [2, 2], [2, 0]], 1):
        folder = run.folder / f"checkpoint-{step}"
        assert torch.load(folder / "training_args.bin", weights_only=False).max_grad_norm == 1
        state = json.loads((folder / "trainer_state.json").read_text())
        assert state["stateful_callbacks"]["fastclip"]["skips"] == skips
    assert run.trainer.state.stateful_callbacks["fastclip"]["skips"] == [2, 0]


def test_restoring_callback_states_keeps_the_users_callback(run):
    run(ClipCallback(skip_above=50), save=True)
    callback = ClipCallback(skip_above=50)
    assert_close(run(callback, resume=2, restore_callback_states_from_checkpoint=True), -2 * UNIT)
    assert callback.skipped_steps == 2


def test_a_search_for_the_batch_size_starts_afresh_with_the_same_limit(run):
    callback = ClipCallback(skip_above=50)
    run.build(callback, [100, 100, 1, 1], auto_find_batch_size=True, per_device_train_batch_size=2)

    def allocate(_, args, kwargs):
        if len(kwargs["x"]) > 1 and callback.skipped_steps:
            raise RuntimeError("CUDA out of memory.")

    run.net.register_forward_pre_hook(allocate, with_kwargs=True)
    assert_close(run.train(), -2 * UNIT)
    assert run.column("clip/skipped_steps") == [1, 1, 2, 2, 2]


def test_other_callbacks_see_clipped_gradients_and_may_interrupt_the_step(run):
    norms = []

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(float(fastclip.get_total_norm([p.grad for p in model.parameters()])))
            if len(norms) == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(ClipCallback(), [1, 2], others=[Watcher()])
    assert_close(run.train(), -2 * UNIT)
    assert norms == pytest.approx([1, 1, 1])


def test_a_language_model_trains_as_under_the_trainers_clip(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (20, 8))]

    def train(*callbacks):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            gradient_accumulation_steps=2,  # The last step of an epoch has one batch.
            optim="sgd",
            learning_rate=0.5,
            max_grad_norm=0.1,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = transformers.GPT2LMHeadModel(config)
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[*callbacks]).train()
        return model.state_dict()

    callback = ClipCallback()
    assert_close(train(callback), train())
    assert callback.last_clip.total_norm > 0.1


@pytest.mark.parametrize("name", ["DeepSpeed", "XLA", "Megatron_LM"])
def test_stacks_that_own_the_gradients_are_refused(run, monkeypatch, name):
    """None is installed, so accelerate names it only once the Trainer has done without it."""

    class Stack(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            accelerator = run.trainer.accelerator
            kind = type(accelerator.distributed_type)[name.upper()]
            monkeypatch.setattr(type(accelerator), "distributed_type", kind)

    with pytest.raises(ValueError, match=name.removesuffix("_LM")):
        run(None, others=[Stack(), ClipCallback()])


def test_layerwise_optimizers_are_refused(run):
    dummy = transformers.trainer_pt_utils.LayerWiseDummyOptimizer
    with pytest.raises(ValueError, match="inside backward"):
        run(ClipCallback(), optimizer=lambda _: dummy(optimizer_dict={}))


def test_a_trainer_with_its_own_clip_is_refused(run):
    class Trainer(transformers.Trainer):
        def _clip_grad_norm(self, model):
            return torch.nn.utils.clip_grad_norm_(model.a.parameters(), 1.0)

    with pytest.raises(ValueError, match="overrides `_clip_grad_norm`"):
        run(ClipCallback(), kind=Trainer)


def test_a_transformers_that_clips_elsewhere_is_refused(run, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_grad_norm")
    with pytest.raises(ValueError, match="this version of transformers"):
        run(ClipCallback())


def test_outside_a_trainer_it_is_refused():
    with pytest.raises(RuntimeError, match="among the `callbacks`"):
        ClipCallback().on_train_begin(None, transformers.TrainerState(), None)


@pytest.mark.parametrize("hook", ["on_step_begin", "on_step_end", "on_pre_optimizer_step"])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")  # It has the old optimizer.
def test_an_optimizer_that_is_replaced_in_mid_run_is_followed_or_stops_the_run(run, hook):
    def replace(self, args, state, *_, **__):
        run.trainer.optimizer = SGD(run.net.parameters())

    switch = type("Switch", (transformers.TrainerCallback,), {hook: replace})
    if hook == "on_pre_optimizer_step":  # Nothing of ours comes between that and the step.
        with pytest.raises(RuntimeError, match="ClipCallback did not take"):
            run(ClipCallback(), [10, nan, 10], others=[switch()])
    else:
        assert_close(run(ClipCallback(), [10, nan, 10], others=[switch()]), -2 * UNIT)


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_trainer_with_a_loop_of_its_own(run, is_raw):
    class Own(transformers.Trainer):
        def train(self, _):
            self.optimizer = self.accelerator.prepare(self.optimizer)
            hooks, arguments = self.callback_handler, (self.args, self.state, self.control)
            self.state.logging_steps = 1
            hooks.on_train_begin(*arguments)
            for batch in self.train_dataset:
                self.accelerator.backward(self.model(batch["x"][None])["loss"])
                (self.optimizer.optimizer if is_raw else self.optimizer).step()
                self.optimizer.zero_grad()
                hooks.on_step_end(*arguments)

    if is_raw:
        with pytest.raises(RuntimeError, match="ClipCallback did not take"):
            run(ClipCallback(), [10, nan], kind=Own)
    else:
        assert_close(run(ClipCallback(), [10, nan], kind=Own), -UNIT)


def test_tensor_parallelism_into_plain_tensors_is_refused(run):
    run.build(ClipCallback())
    run.net.tp_size = 2
    with pytest.raises(ValueError, match="tp_plan"):
        run.train()
