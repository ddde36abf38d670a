"""How grad_stats names, pools and shows what it measures."""

import pickle
import warnings
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fastclip
from tests.oracle import assert_same


@pytest.fixture
def model():
    model = nn.ModuleDict(
        {"encoder": nn.Linear(2, 1), "module": nn.Linear(1, 1), "idle": nn.Linear(1, 1)}
    )
    model.encoder.weight.grad, model.encoder.bias.grad = (
        torch.tensor([[3.0, 0]]),
        torch.tensor([-4.0]),
    )
    model.module.weight.grad, model.module.bias.grad = torch.tensor([[12.0]]), torch.tensor([0.0])
    return model


def test_a_row_for_each_module(model):
    stats = fastclip.grad_stats(model, depth=1)
    assert stats.names == ["encoder", "module"]
    fields = [stats.norm, stats.min, stats.max, stats.zeros, stats.nonfinite, stats.numel]
    assert [field.tolist() for field in fields] == [
        [5, 12],
        [-4, 0],
        [3, 12],
        [1, 1],
        [0, 0],
        [3, 2],
    ]
    assert stats.total_norm == 13
    assert str(stats).splitlines() == [
        "name     norm  min  max  zeros  nonfinite  numel",
        "encoder     5   -4    3      1          0      3",
        "module     12    0   12      1          0      2",
        "total      13",
    ]


@pytest.mark.parametrize("bad", [nan, inf])
def test_finds_the_module_that_blew_up(model, bad):
    assert fastclip.grad_stats(model).exploding(3.5) == ["encoder.bias", "module.weight"]
    model.encoder.bias.grad[0] = bad
    stats = fastclip.grad_stats(model.named_parameters(), depth=1)
    assert stats.exploding(inf) == ["encoder"]
    assert_same(stats.max.tolist(), [bad, 12.0])
    assert stats.nonfinite.tolist() == [1, 0]


def test_to_dict_holds_the_fields_as_floats(model):
    model.encoder.weight.grad.normal_()
    stats = fastclip.grad_stats(model)
    logged = stats.to_dict()
    assert logged == {
        f"{name}/{field}": getattr(stats, field)[i].item()
        for i, name in enumerate(stats.names)
        for field in ("norm", "min", "max", "zeros", "nonfinite", "numel")
    }
    assert {type(value) for value in logged.values()} == {float}


def test_wrappers_leave_no_prefix(model):
    names = fastclip.grad_stats(model).names
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert fastclip.grad_stats(wrapped).names == names
    assert fastclip.grad_stats(wrapped.named_parameters()).names == names
    outer = nn.ModuleDict({"actor": wrapped})
    assert fastclip.grad_stats(outer).names == [f"actor.{name}" for name in names]


def test_checkpointing_leaves_no_prefix(model):
    names = fastclip.grad_stats(model).names
    model.encoder = checkpoint_wrapper(model.encoder)
    assert fastclip.grad_stats(model).names == names
    assert fastclip.grad_stats(checkpoint_wrapper(nn.DataParallel(model))).names == names
    assert fastclip.grad_stats(model, depth=2).names == names


def test_fabric_leaves_no_prefix(model):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu")
    names = fastclip.grad_stats(model).names
    wrapped = fabric.setup_module(nn.DataParallel(model))
    assert fastclip.grad_stats(wrapped).names == names
    assert fastclip.grad_stats(wrapped.named_parameters()).names == names


def test_a_child_called_module_keeps_its_name_when_it_alone_has_gradients(model):
    model.encoder.zero_grad()
    assert fastclip.grad_stats(model.named_parameters(), depth=1).names == ["module"]


def test_group_names_the_rows(model):
    def kind(name):
        return None if name == "module.bias" else name.rpartition(".")[2]

    wrapped = nn.DataParallel(model)
    for group in (kind, {name: kind(name) for name, _ in model.named_parameters()}):
        stats = fastclip.grad_stats(wrapped, group=group)
        assert (stats.names, stats.numel.tolist()) == (["weight", "bias"], [3, 1])
        assert stats.norm.tolist() == pytest.approx([153**0.5, 4])
    assert fastclip.grad_stats(model, group=lambda name: None).names == []


def test_to_dict_takes_a_prefix_and_fields(model):
    stats = fastclip.grad_stats(model, depth=1)
    assert stats.to_dict("clip/", "norm") == {"clip/encoder/norm": 5, "clip/module/norm": 12}
    chosen = {"encoder/numel": 3, "encoder/min": -4, "module/numel": 2, "module/min": 0}
    assert stats.to_dict(fields=["numel", "min"]) == chosen
    with pytest.raises(ValueError, match="'mean'"):
        stats.to_dict(fields=["mean"])


def test_a_parameter_listed_twice_counts_once(model):
    weight, bias = model.encoder.weight, model.encoder.bias
    stats = fastclip.grad_stats([("a", weight), ("b", bias), ("tied", weight)])
    assert (stats.names, stats.total_norm) == (["a", "b"], 5)


def test_gradients_in_place_of_parameters_warn(model):
    with pytest.warns(UserWarning, match="pass their parameters") as caught:
        fastclip.grad_stats({"weight": model.encoder.weight.grad})
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fastclip.grad_stats(model.idle)


@pytest.mark.parametrize("scale", [1000.0, 2.0**100])
def test_a_scaler_gives_the_figures_after_its_own_unscaling(scale):
    model, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="not scaled anything"):
        fastclip.grad_stats(model, scaler=scaler)
    scaler.scale(model(torch.randn(4)).square().sum()).backward()
    model.bias.grad[:2] = torch.tensor([0, inf])
    stats = fastclip.grad_stats(model, scaler=scaler)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already unscaled"):
        fastclip.grad_stats(model, scaler=scaler)
    scaler.update()
    expected = fastclip.grad_stats(model, scaler=torch.amp.GradScaler("cpu", enabled=False))
    torch.testing.assert_close(stats.norm, expected.norm, rtol=2e-7, atol=0)
    exact = ["min", "max", "zeros", "nonfinite", "numel"]
    assert stats.to_dict(fields=exact) == expected.to_dict(fields=exact)


def test_a_pickle_has_the_attributes_of_format_1(model):
    stats = fastclip.grad_stats(model, depth=1)
    assert type(stats).__module__ == "fastclip._clip.stats"
    assert set(vars(stats)) == {"names", "_rows", "_sizes", "_dtype"}
    assert pickle.loads(pickle.dumps(stats)).to_dict() == stats.to_dict()


def test_no_gradients():
    stats = fastclip.grad_stats(nn.Linear(1, 1))
    assert (stats.names, stats.to_dict(), stats.exploding(0), stats.total_norm) == ([], {}, [], 0)
    assert stats.norm.shape == stats.numel.shape == (0,)


def test_bad_input(model):
    for source in (model.parameters(), model.encoder.weight, None):
        with pytest.raises(TypeError, match="named_parameters"):
            fastclip.grad_stats(source)
    with pytest.raises(ValueError, match="depth"):
        fastclip.grad_stats(model, depth=0)
    with pytest.raises(ValueError, match="not both"):
        fastclip.grad_stats(model, depth=1, group=str)
    with pytest.raises(TypeError, match="`process_group`"):
        fastclip.grad_stats(model, group=3)
    with pytest.raises(TypeError, match="a string or None"):
        fastclip.grad_stats(model, group=len)
    with pytest.raises(TypeError, match="GradScaler"):
        fastclip.grad_stats(model, scaler=1024.0)
