"""A Clipper's skips, its results, and the orders in which it gets called."""

import copy
import pickle
import warnings
from math import inf, nan

import pytest
import torch
from torch import nn, optim

import fastclip
from fastclip._backends.cpu import CpuBatch
from tests.optim.setups import THREE_FOUR, Pair, assert_at
from tests.oracle import parameters_for, scaler_at, through_a_file


class Run:
    def __init__(self, max_norm=1.0, kind=fastclip.Clipper, **options):
        self.model = Pair()
        self.optimizer = optim.SGD(self.model.named_parameters(), 1.0)
        self.clipper = kind(self.optimizer, max_norm, **options)

    def backward(self, size=1.0):
        self.optimizer.zero_grad()
        self.model(THREE_FOUR * size).backward()

    def steps(self, *sizes):
        for size in sizes:
            self.backward(size)
            result = self.clipper.step()
        return result


def test_a_result_is_no_tuple_and_gives_a_dict():
    result = Run(skip_above=4, clip_value=100).steps(1)
    with pytest.raises(TypeError):
        iter(result)
    assert result.group_norms is None
    expected = {"raw_norm": 5, "total_norm": 5, "max_norm": 1, "final_norm": 1, "found_inf": 0}
    expected = {f"clip/{key}": value for key, value in (expected | {"skipped": 1}).items()}
    assert result.to_dict("clip/") == pytest.approx(expected)
    assert {type(value) for value in result.to_dict().values()} == {float}
    assert pickle.loads(pickle.dumps(result)).skipped
    assert "total_norm=5.0," in repr(result)


def test_a_spike_is_recorded_so_a_lasting_rise_gets_through():
    run = Run(None, skip_above=fastclip.Percentile(100, 2, inf))
    assert [bool(run.steps(size).skipped) for size in (1, 1, 10, 10)] == [0, 0, 1, 0]
    assert_at(run.model, [-36.0, -48.0])


def test_a_spike_does_not_lower_the_loss_scale():
    run = Run(skip_above=4, scaler=(scaler := scaler_at(2.0)))
    assert run.steps(2).skipped
    scaler.update()
    assert scaler.get_scale() == 2


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(("bad", "words"), [(nan, "not finite: weight"), (100, "largest.*weight")])
def test_too_many_skips_in_a_row_raise(backend, bad, words):
    run = Run(skip_above=50, max_skips=2)
    with fastclip.use_backend(backend):
        run.steps(bad, bad, 1, bad, bad)
        with pytest.raises(RuntimeError, match=f"max_skips=2.*{words}"):
            run.steps(bad)
        run.steps(1)
    assert run.clipper.skipped_steps == 5
    assert_at(run.model, [-1.2, -1.6])


def test_those_at_fault_are_named_as_well_as_is_known():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model(torch.ones(1)).backward()
    model[1].weight.grad.fill_(inf)
    layers = [optim.SGD(layer.parameters()) for layer in model]
    for target, name in [
        (model, "1.weight"),
        (model.parameters(), "parameter 2"),
        (layers, "parameter 0 of group 0 in optimizer 1"),
    ]:
        with pytest.raises(RuntimeError, match=rf"not finite: {name}\.$"):
            fastclip.Clipper(target, max_skips=0).clip_()


def test_each_long_run_of_skips_warns_once():
    run = Run()
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            run.steps(1, *[nan] * 49)
        with pytest.warns(RuntimeWarning, match="50 steps in a row.*weight") as seen:
            run.steps(*[nan] * 60)
        assert [each.filename for each in seen] == [__file__]


def test_a_loss_scale_that_has_fallen_to_zero_says_so():
    run = Run(scaler=(scaler := scaler_at(2.0**-90)))
    with pytest.warns(RuntimeWarning) as seen:
        for _ in range(80):
            run.steps(nan)
            scaler.update()
    assert ["fallen to 0" in str(each.message) for each in seen] == [False, True]


def test_counts_that_live_on_a_device_are_read_late_and_seldom():
    run = Run(max_skips=1)
    skips = run.clipper._policy.skips
    skips.state = skips.state.clone()  # It is then no longer the host's own array.
    run.steps(nan, nan, *[1] * 13)
    with pytest.raises(RuntimeError, match="max_skips=1"):
        run.steps(1)
    run.steps(*[1] * 20)


def test_max_skips_holds_in_a_compiled_clip():
    run = Run(max_skips=1)
    clip = torch.compile(run.clipper.clip_, fullgraph=True, backend="aot_eager")
    run.backward(nan)
    assert clip().skipped
    with pytest.raises(RuntimeError, match="max_skips"):
        clip()


def test_a_compiled_clip_reports_a_spike():
    run = Run(skip_above=4)
    run.backward()
    result = torch.compile(run.clipper.clip_, fullgraph=True, backend="aot_eager")()
    assert result.skipped and not result.found_inf
    assert run.clipper.step().skipped


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_counts_and_both_histories_are_saved(how):
    rule = fastclip.Percentile(100, 2, inf)
    first, second = (Run(rule, skip_above=rule, max_skips=2) for _ in range(2))
    first.steps(nan, 1, 1, 2, 3)
    if how == "state_dict":
        second.clipper.load_state_dict(through_a_file(first.clipper.state_dict()))
    else:
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    assert second.clipper.skipped_steps == 3
    second.backward(4)
    with pytest.raises(RuntimeError, match="max_skips=2"):
        second.clipper.clip_()
    torch.testing.assert_close(second.model.weight.grad, THREE_FOUR * 3)


def test_a_history_for_another_skip_threshold_is_left_out():
    state = Run(skip_above=fastclip.ZScore()).clipper.state_dict()
    with pytest.warns(UserWarning, match="`skip_above` is for another threshold"):
        Run(skip_above=9.0).clipper.load_state_dict(state)


def test_max_norm_can_be_read_and_assigned():
    run, rule = Run(), fastclip.Percentile(50, 1, 3.0)
    assert run.clipper.max_norm == 1
    for limit, used in [(2, 2), (None, inf), (rule, 3), (rule, 5), (torch.tensor(4.0), 4)]:
        run.clipper.max_norm = limit
        assert run.clipper.max_norm is limit
        assert run.steps(1).max_norm == used
    with pytest.raises(ValueError, match="zero or more"):
        run.clipper.max_norm = -1
    assert run.steps(1).max_norm == 4


@pytest.mark.parametrize("options", [{"skip_above": -1}, {"max_skips": -1}, {"max_skips": 1.5}])
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Run(**options)


def test_several_optimizers_have_one_norm_and_one_skip():
    models, scaler = (Pair(), Pair()), scaler_at(8.0)
    optimizers = [
        optim.SGD(models[0].parameters(), 1),
        fastclip.optim.SGD(models[1].parameters(), 1),
    ]
    clipper = fastclip.Clipper(optimizers, 1.0, scaler=scaler)
    for value in (4.0, inf):
        for optimizer in optimizers:
            optimizer.zero_grad()
        scaler.scale(models[0]([3.0, 0]) + models[1]([0, value])).backward()
        clipper.step()
        scaler.update()
    assert_at(models[0], [-0.6, 0])
    assert_at(models[1], [0, -0.8])
    assert scaler.get_scale() == 4
    with pytest.raises(ValueError, match="twice"):
        fastclip.Clipper(optimizers * 2)


@pytest.mark.parametrize("scale", [None, 2.0])
def test_step_uses_a_clip_of_the_same_gradients(scale):
    run = Run(fastclip.Percentile(50, 2, 1.0), scaler=scale and scaler_at(scale))
    run.backward(scale or 1)
    assert run.clipper.clip_() is run.clipper.step()
    assert run.clipper.state_dict()["threshold"]["state"].tolist() == [-1, 5]
    assert_at(run.model, [-0.6, -0.8])


@pytest.mark.parametrize("change", ["written", "data", "replaced", "accumulated anew"])
def test_step_clips_again_if_the_gradients_have_changed(change):
    run = Run()
    run.backward()
    run.clipper.clip_()
    if change in ("written", "data"):
        (run.model.weight.grad.data if change == "data" else run.model.weight.grad).mul_(10)
    else:
        run.backward(2 if change == "replaced" else 1)
    if change == "accumulated anew":  # The version counter is then what it was after the clip.
        run.model().backward()
    assert run.clipper.step().total_norm == pytest.approx(10)
    assert_at(run.model, [-0.6, -0.8])


@pytest.mark.parametrize("max_norm", [1.0, None])
@pytest.mark.parametrize("stepped", [False, True])
def test_an_old_result_does_not_vouch_for_new_gradients(stepped, max_norm):
    run = Run(max_norm)
    run.backward()
    old = run.clipper.step() if stepped else run.clipper.clip_()
    run.backward(nan)
    with pytest.raises(RuntimeError, match="already stepped" if stepped else "being finite"):
        run.clipper.step(old)
    assert run.model.weight.isfinite().all()


def test_gradients_may_be_changed_between_a_clip_and_its_step():
    run = Run()
    run.backward()
    result = run.clipper.clip_()
    run.model.weight.grad += 1
    run.clipper.step(result)
    assert_at(run.model, [-1.6, -1.8])


def test_one_result_may_step_each_of_two_clippers():
    runs = Run(), Run()
    for run in runs:
        run.backward()
    result = fastclip.Clipper([run.model.weight for run in runs], 2**0.5).clip_()
    for run in runs:
        run.clipper.step(result)
        assert_at(run.model, [-0.6, -0.8])


def test_step_runs_a_subclasss_clip():
    class Halving(fastclip.Clipper):
        def clip_(self):
            result = super().clip_()
            run.model.weight.grad /= 2
            return result

    run = Run(kind=Halving)
    run.steps(1)
    assert_at(run.model, [-0.3, -0.4])


def test_a_history_does_not_move_inside_a_cuda_graph(monkeypatch):
    monkeypatch.setattr("fastclip._policy.policy.is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="before the capture"):
        Run().clipper._policy.follow(torch.device("cuda", 0))


def test_a_group_that_is_added_after_a_clip_is_measured():
    run, late = Run(), Pair()
    run.backward()
    run.clipper.clip_()
    late([300, nan]).backward()
    run.optimizer.add_param_group({"params": late.named_parameters()})
    assert run.clipper.step().skipped


def test_the_caller_may_set_found_inf():
    run = Run()
    run.backward()
    (result := run.clipper.clip_()).found_inf.fill_(True)
    run.clipper.step(result)
    assert_at(run.model, [0.0, 0.0])


def test_a_module_that_holds_its_own_clipper_can_be_copied():
    model = Pair()
    model.clipper = fastclip.Clipper(model, 1.0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin().backward()
        assert twin.clipper.clip_().total_norm == 5


def test_a_clipped_gradient_can_still_be_swapped():
    run, other = Run(), torch.zeros(2)
    run.backward()
    run.clipper.clip_()
    grad, run.model.weight.grad = run.model.weight.grad, None
    torch.utils.swap_tensors(grad, other)
    torch.testing.assert_close(other, THREE_FOUR / 5)


def test_the_parts_of_a_list_need_not_be_where_the_counts_are(monkeypatch):
    seen, reduce = [], CpuBatch.reduce
    monkeypatch.setattr(CpuBatch, "reduce", lambda *args: seen.append(args[1]) or reduce(*args))
    parameters = parameters_for([torch.ones(2), torch.ones(4)[::2]])
    assert fastclip.Clipper(parameters, fastclip.ZScore()).clip_().total_norm == 2
    assert [(each.skips, each.max_norm) for each in seen] == [(None, inf)]
