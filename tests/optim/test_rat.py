"""fastclip.optim.RAT against dense float64 algebra."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.fx.experimental.proxy_tensor import make_fx

import fastclip
from fastclip.optim import RAT
from fastclip.per_sample import jacobian
from tests.optim.dense_rat import MEMORIES, DenseRAT, flat, minibatch, network, published, step
from tests.oracle import through_a_file

by_hand = pytest.mark.filterwarnings("ignore:RAT has never solved")
memories = pytest.mark.parametrize("memory", MEMORIES)
trust_regions = pytest.mark.parametrize("max_kl", [None, 1e-5])


@memories
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        *({"max_norm": limit} for limit in (0.05, 100.0, None)),
        {"clip_value": 0.02},
        *({"max_kl": limit, "max_norm": None} for limit in (1e-6, 1.0)),
        {"max_kl": 1e-6, "max_norm": 0.05},
    ],
    ids=str,
)
def test_steps_match_dense_algebra(memory, backend, options):
    model = network()
    dense = DenseRAT(model, memory, decay=0.7, **options)
    optimizer = published(model.parameters(), memory=memory, decay=0.7, **options)
    for seed in range(4):
        optimizer.damping = dense.damping = 0.1 * (1 + seed)
        with fastclip.use_backend(backend):
            x = step(model, optimizer, minibatch(seed))
        norm, (expected,) = dense.step(minibatch(seed))
        torch.testing.assert_close(x, expected, rtol=1e-4, atol=1e-4)
        dense.check(model)
        assert (dense.factor < 1) == (options.get("max_kl") == 1e-6)
        if options.get("max_norm"):
            assert (norm > options["max_norm"]) == (options["max_norm"] < 1)
            assert float(optimizer.last_clip.total_norm) == pytest.approx(norm, rel=1e-4)


@memories
@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("factor", [math.nan, 1e4])
def test_a_skipped_step_leaves_no_trace(memory, at, factor):
    model = network()
    dense = DenseRAT(model, memory)
    optimizer = published(model.parameters(), memory=memory, skip_above=100.0)
    for seed in range(4):
        inputs, advantages, ratio = minibatch(seed)
        step(model, optimizer, (inputs, advantages * (factor if seed == at else 1), ratio))
        if seed != at:
            dense.step(minibatch(seed))
        dense.check(model)
    assert optimizer.skipped_steps == 1


def by_state_dict(model, optimizer, fresh, folder):
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return model, fresh


def by_distributed_checkpoint(model, optimizer, fresh, folder):
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    model.zero_grad()
    state = get_optimizer_state_dict(model, fresh)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, fresh, state)
    return model, fresh


def by_pickle(model, optimizer, fresh, folder):
    return pickle.loads(pickle.dumps((model, optimizer)))


@memories
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("resume", [by_state_dict, by_distributed_checkpoint, by_pickle])
def test_a_resumed_run_goes_on(memory, resume, tmp_path):
    model, options = network(), {"memory": memory, "decay": 0.6, "damping": 0.3, "max_kl": 1e-5}
    dense, optimizer = DenseRAT(model, **options), published(model.parameters(), **options)
    for seed in range(4):
        if seed == 2:
            fresh = RAT(model.parameters(), max_norm=0.5, memory=memory and "kaczmarz")
            model, optimizer = resume(model, optimizer, fresh, tmp_path)
        step(model, optimizer, minibatch(seed))
        dense.step(minibatch(seed))
    dense.check(model)


@memories
def test_groups_in_another_order_a_frozen_parameter_hooks_and_reset(memory):
    model = network()
    model[0].bias.requires_grad_(False)
    dense, calls = DenseRAT(model, memory), []
    optimizer = published([{"params": p} for p in reversed([*model.parameters()])], memory=memory)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for seed in range(4):
        if seed == 2:
            optimizer.reset()
            dense.g.zero_()
        step(model, optimizer, minibatch(seed))
        dense.step(minibatch(seed))
    dense.check(model)
    assert len(calls) == 4


@memories
@trust_regions
def test_a_closure_and_another_loss_are_part_of_the_step(memory, max_kl):
    model = network()
    dense = DenseRAT(model, memory, max_kl=max_kl)
    optimizer = published(model.parameters(), memory=memory, max_kl=max_kl)
    for seed in range(3):
        inputs, advantages, ratio = minibatch(seed)

        def closure(inputs=inputs, advantages=advantages, ratio=ratio):
            optimizer.zero_grad(set_to_none=False)
            (0.1 * sum(p.sum() for p in model.parameters())).backward()
            optimizer.backward(jacobian(model, model, inputs), advantages, ratio=ratio)
            return 7

        assert optimizer.step(closure) == 7
        dense.step(minibatch(seed), extra=0.1)
    dense.check(model)


@memories
@pytest.mark.parametrize("unscales", ["scaler", "optimizer"])
@pytest.mark.parametrize("max_norm", [0.05, None])
@trust_regions
def test_the_memory_is_unscaled_whoever_unscales(memory, unscales, max_norm, max_kl):
    model, scaler = network(), torch.amp.GradScaler("cpu", 1024.0)
    dense = DenseRAT(model, memory, max_norm=max_norm, max_kl=max_kl)
    optimizer = published(model.parameters(), memory=memory, max_norm=max_norm, max_kl=max_kl)
    for seed in range(4):
        inputs, advantages, ratio = minibatch(seed)
        jac = jacobian(model, model, inputs)
        weights = -ratio * optimizer.solve(jac, advantages, ratio=ratio) / len(inputs)
        optimizer.zero_grad()
        jac.backward(scaler.scale(weights * (math.inf if seed == 1 else 1)))
        if unscales == "scaler":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if seed != 1:
            dense.step(minibatch(seed))
        dense.check(model)
    assert optimizer.skipped_steps == bool(max_norm or max_kl)


@pytest.mark.parametrize("max_norm", [None, 100.0])
@by_hand
def test_a_parameter_that_was_frozen_in_between_has_no_memory(max_norm):
    a, b = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = published([a, b], 1.0, max_norm=max_norm, memory="kaczmarz")
    for trains, size in [(True, 1.0), (False, 0.0), (True, 0.0)]:
        optimizer.zero_grad()
        (size * (a + b.requires_grad_(trains))).backward()
        optimizer.step()
    assert b.item() == -1


@by_hand
def test_the_state_of_another_model_is_refused():
    small, large = nn.Linear(3, 1), nn.Linear(3, 2)
    optimizer, other = published(small.parameters()), published(large.parameters())
    large(torch.ones(3)).sum().backward()
    other.step()
    with pytest.raises(ValueError, match="another model"):
        optimizer.load_state_dict(other.state_dict())
    optimizer.state[small.bias] = other.state[large.bias]
    with pytest.raises(ValueError, match="another model"):
        step(small, optimizer, minibatch(0))


@by_hand
def test_master_weights_keep_a_float32_memory_through_a_checkpoint():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer, fresh = (published([weight], max_norm=1.0, master_weights=True) for _ in range(2))
    weight.grad = torch.tensor([3.0, 4.0], dtype=torch.bfloat16)
    optimizer.step()
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(fresh.state[weight]["applied_gradient"], torch.tensor([0.6, 0.8]))


@by_hand
def test_kaczmarz_moves_a_parameter_with_no_gradient_and_leaves_grad_alone():
    a, b = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    optimizer = published([a, b], 1.0, max_norm=None, memory="kaczmarz", decay=0.5)
    a.grad, b.grad = torch.tensor([2.0]), torch.tensor([4.0])
    optimizer.step()
    b.grad = None
    optimizer.step()
    assert (a.item(), b.item(), a.grad.item(), b.grad) == (-5, -6, 2, None)
    optimizer.zero_grad()
    optimizer.step()
    assert (a.item(), b.item()) == (-5, -6)


@pytest.mark.parametrize("center", [False, True])
def test_several_outputs_divide_by_the_samples(center):
    model, (inputs, _, ratio) = nn.Linear(3, 2).double(), minibatch(0)
    jac, advantages = jacobian(model, model, inputs.double()), torch.randn(12, 2).double()
    x = published(model.parameters()).backward(jac, advantages, ratio=ratio, center=center)
    torch.testing.assert_close(x, fastclip.rat.solve(jac, advantages, ratio=ratio, center=center))
    expected = jac.dense().T @ (-ratio[:, None] * x).flatten() / 12
    torch.testing.assert_close(fastclip.flat_grads(model.parameters()), expected)


def test_a_clipper_may_clip_first_only_if_the_gradient_is_final():
    model = network()
    dense = DenseRAT(model, "gradient", max_norm=0.05)
    optimizer = published(model.parameters(), max_norm=None)
    for seed in range(3):
        step(model, optimizer, minibatch(seed), fastclip.Clipper(optimizer, 0.05))
        dense.step(minibatch(seed))
    dense.check(model)
    for options in ({"memory": "kaczmarz"}, {"max_kl": 1e-3}):
        with pytest.raises(ValueError, match="too late for a Clipper"):
            fastclip.Clipper(published(model.parameters(), **options), 1.0)


def test_the_wrong_jacobian_or_columns_write_nothing():
    model, (inputs, advantages, _) = network(), minibatch(0)
    optimizer, twin = published(model.parameters()), copy.deepcopy(model)
    jac = jacobian(model, model, inputs)
    with pytest.raises(ValueError, match="has 4 others and lacks 4"):
        optimizer.backward(jacobian(twin, twin, inputs), advantages)
    with pytest.raises(ValueError, match="has 0 others and lacks 2"):
        optimizer.solve(jacobian(model[0], model[0], inputs), advantages)
    with pytest.raises(TypeError, match="per_sample"):
        optimizer.solve(jac.dense(), advantages)
    with pytest.raises(ValueError, match="one column"):
        optimizer.backward(jac, torch.randn(12, 2))
    assert all(p.grad is None for p in [*model.parameters(), *twin.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        *({"damping": value} for value in (0, math.nan, math.inf)),
        *({"decay": value} for value in (-0.1, 1.1, math.nan)),
        *({"max_kl": value} for value in (0, -1, math.nan)),
        {"memory": "none"},
        {"momentum": 0.9},
        {"replica_group": "world"},
        {"max_norm": 0},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        published(network().parameters(), **options)
    if "momentum" not in options:
        with pytest.raises(ValueError, match=r"for all groups together|max_norm=0"):
            published([{"params": network().parameters(), **options}])


@pytest.mark.parametrize("memory", ["gradient", "kaczmarz"])
@by_hand
def test_the_memory_is_clipped_group_by_group(memory):
    a, b = (nn.Parameter(torch.zeros(2)) for _ in range(2))
    optimizer = published(
        [{"params": a, "max_norm": 2.0}, {"params": b}], 1, max_norm=1, memory=memory
    )
    a.grad, b.grad = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.0])
    optimizer.step()
    for weight, expected in [(a, [1.2, 1.6]), (b, [0.6, 0.8])]:
        assert optimizer.state[weight]["applied_gradient"].tolist() == pytest.approx(expected)
        assert (-weight).tolist() == pytest.approx(expected)


def test_a_scheduler_that_sets_momentum_is_refused():
    model = network()
    optimizer, before = published(model.parameters()), flat(model)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    with pytest.raises(ValueError, match="'momentum'"):
        step(model, optimizer, minibatch(0))
    assert torch.equal(flat(model), before)


@memories
def test_complex_parameters_step_as_their_real_pairs_do(memory):
    start, scale = torch.randn(3, 2), torch.ones(1)
    runs = [
        [nn.Parameter(scale.clone()), nn.Parameter(view(start.clone()))]
        for view in (torch.view_as_complex, torch.clone)
    ]
    for scale, weight in runs:
        optimizer = RAT([scale, weight], memory=memory, max_norm=0.05)

        def fn(x, scale=scale, weight=weight):
            z = weight if weight.is_complex() else torch.view_as_complex(weight)
            return (scale * x * z).sum().cosh().log().real

        for inputs, advantages, ratio in map(minibatch, range(3)):
            optimizer.zero_grad()
            optimizer.backward(jacobian(fn, [scale, weight], inputs), advantages, ratio=ratio)
            optimizer.step()
    torch.testing.assert_close(torch.view_as_real(runs[0][1]), runs[1][1])
    assert (runs[1][1] != start).all()


@memories
@pytest.mark.parametrize("make", [published, RAT])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_update_reads_nothing_from_the_device(memory, make, groups):
    model = network().to("meta")
    parts = [{"params": [*model.parameters()][i::groups]} for i in range(groups)]
    optimizer = make(parts, memory=memory)
    for seed in range(2):
        assert step(model, optimizer, [each.to("meta") for each in minibatch(seed)]).is_meta
    assert optimizer.last_clip.skipped.is_meta


@memories
@pytest.mark.parametrize(
    "options", [{"max_norm": 0.05}, {"max_norm": None, "max_kl": 1e-5}], ids=str
)
def test_a_trace_of_an_update_takes_new_data_and_skips(memory, options, monkeypatch):
    monkeypatch.setattr("fastclip.rat._late._tallies", {})
    model = network()
    dense = DenseRAT(model, memory, **options)
    optimizer = published(model.parameters(), memory=memory, **options)
    step(model, optimizer, minibatch(0))
    trace = make_fx(lambda *batch: step(model, optimizer, batch))(*minibatch(1))
    for seed in range(2):
        dense.step(minibatch(seed))
    for seed in range(2, 5):
        inputs, advantages, ratio = minibatch(seed)
        if seed == 3:
            ratio[0] = -1
        else:
            dense.step((inputs, advantages, ratio))
        with torch.no_grad():
            trace(inputs, advantages, ratio)
        dense.check(model)


@memories
def test_the_trust_region_follows_each_groups_rate(memory):
    model, rates = network(), [0.3, torch.tensor([0.02])]
    groups = [
        {"params": model[i].parameters(), "lr": lr} for i, lr in zip((0, 2), rates, strict=True)
    ]
    optimizer = RAT(groups[::-1], memory=memory, max_kl=1e-5)
    each = torch.tensor([0.3] * 20 + [0.02] * 6).double()
    dense = DenseRAT(
        model,
        memory,
        max_norm=None,
        max_kl=1e-5,
        lr=each,
        damping=optimizer.damping,
        decay=optimizer.decay,
    )
    for seed in range(3):
        step(model, optimizer, minibatch(seed))
        dense.step(minibatch(seed))
        dense.check(model)
        assert dense.factor < 1
    assert all(g["lr"] is lr for g, lr in zip(optimizer.param_groups, rates[::-1], strict=True))


@memories
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_trust_region_sums_a_samples_outputs_and_takes_the_first_column(memory, center, groups):
    model = nn.Linear(3, 2).double()
    parts = [{"params": [*model.parameters()][i::groups]} for i in range(groups)]
    optimizer = RAT(parts, 1.0, memory=memory, max_kl=1e-5)
    for inputs, _, ratio in ([each.double() for each in minibatch(seed)] for seed in range(2)):
        jac, before = jacobian(model, model, inputs), flat(model)
        x = optimizer.solve(jac, torch.randn(12, 2, 3).double(), ratio=ratio, center=center)
        optimizer.zero_grad()
        jac.backward(-ratio[:, None] * x[..., 0] / 12)
        optimizer.step()
        moves = (jac.dense() @ (flat(model) - before)).view(12, 2)
        moves -= center * ratio @ moves / ratio.sum()
        assert float((ratio @ moves**2).sum() / 24) == pytest.approx(1e-5, rel=1e-6)


def test_max_kl_is_the_divergence_that_a_step_causes():
    model, states = nn.Linear(3, 4), torch.randn(4000, 3)

    def policy(states):
        return torch.distributions.Categorical(logits=model(states), validate_args=False)

    optimizer, before = RAT(model.parameters(), 1.0, max_kl=1e-3), policy(states)
    actions = before.sample()
    jac = jacobian(lambda state, action: policy(state).log_prob(action), model, states, actions)
    optimizer.backward(jac, actions.float())
    optimizer.step()
    kl = torch.distributions.kl_divergence(before, policy(states)).mean()
    assert kl.item() == pytest.approx(1e-3, rel=0.1)


@pytest.mark.parametrize("when", ["constructed", "assigned", "loaded"])
def test_a_trust_region_skips_a_step_that_is_not_finite(when):
    model, (inputs, advantages, ratio) = network(), minibatch(0)
    optimizer = RAT(model.parameters(), max_kl=1e-3 if when == "constructed" else None)
    if when == "assigned":
        optimizer.max_kl = 1e-3
    elif when == "loaded":
        optimizer.load_state_dict(RAT(model.parameters()).state_dict())
    before = flat(model)
    step(model, optimizer, (inputs, advantages * math.nan, ratio))
    assert torch.equal(flat(model), before)
    step(model, optimizer, minibatch(0))
    assert flat(model).isfinite().all()
    assert optimizer.skipped_steps == 1


def test_the_settings_are_in_every_group_and_a_bad_state_changes_nothing():
    model, settings = network(), {"damping": 0.3, "memory": None, "decay": 0.5, "max_kl": 0.01}
    optimizer = RAT(model[0].parameters(), **settings)
    optimizer.param_groups[0]["damping"] = settings["damping"] = 0.4
    optimizer.add_param_group({"params": model[2].parameters()})
    saved = optimizer.state_dict()
    assert all(group.items() >= settings.items() for group in saved["param_groups"])
    for group, text in zip(
        saved["param_groups"][::-1], ["theirs differ", "from 0 to 1"], strict=True
    ):
        group["decay"] = 2.0
        with pytest.raises(ValueError, match=text):
            optimizer.load_state_dict(saved)
        assert optimizer.decay == 0.5
    optimizer.param_groups[1]["max_kl"] = None
    with pytest.raises(ValueError, match="theirs differ"):
        step(model, optimizer, minibatch(0))


def test_a_solve_through_a_trainers_wrapper_holds_the_step():
    wrapper = pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer
    model = network()
    dense = DenseRAT(model, "gradient", max_kl=1e-6)
    optimizer = published(model.parameters(), max_kl=1e-6)
    step(model, wrapper(optimizer), minibatch(0), optimizer)
    dense.step(minibatch(0))
    dense.check(model)


def test_a_step_with_no_solve_warns():
    model = network()
    model(torch.ones(3)).backward()
    with pytest.warns(UserWarning, match="plain SGD") as caught:
        RAT(model.parameters()).step()
    assert caught[0].filename == __file__


def test_a_state_from_before_max_kl_keeps_the_defaults_of_its_time():
    model = network()
    dense, optimizer = DenseRAT(model, "gradient"), published(model.parameters())
    for seed in range(4):
        batch = minibatch(seed)
        batch[1].mul_(10)
        step(model, optimizer, batch)
        assert dense.step(batch)[0] > 0.5
        saved = through_a_file(optimizer.state_dict())
        for key in ("damping", "memory", "decay", "max_kl") * (seed == 0):
            del saved["param_groups"][0][key]
        optimizer = RAT(model.parameters())
        optimizer.load_state_dict(saved)
    dense.check(model)


@pytest.mark.parametrize("options", [{}, {"memory": None}, {"max_kl": None}], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("route", ["backward", "solve"])
def test_a_gradient_of_several_solves_is_refused(options, set_to_none, route):
    model = network()
    optimizer = RAT(model.parameters(), **options)
    settings = {key: getattr(optimizer, key) for key in ("damping", "decay", "max_kl")}
    dense = DenseRAT(
        model, optimizer.memory, max_norm=None, lr=optimizer.defaults["lr"], **settings
    )

    def add(seed, *, is_first):
        inputs, advantages, ratio = minibatch(seed)
        jac = jacobian(model, model, inputs)
        x = optimizer.solve(jac, advantages, ratio=ratio)  # A solve alone adds nothing.
        if is_first:
            optimizer.zero_grad(set_to_none)
        if route == "solve":
            jac.backward(-ratio * x / len(x))
        else:
            optimizer.backward(jac, advantages, ratio=ratio)

    for seed in range(2):
        add(10, is_first=True)
        add(11, is_first=False)
        with pytest.raises(RuntimeError, match="takes one solve"):
            optimizer.step()
        add(seed, is_first=True)
        optimizer.step()
        dense.step(minibatch(seed))
        dense.check(model)


@pytest.mark.parametrize("unscales", ["scaler", "optimizer"])
def test_a_scaler_does_not_divide_what_backward_never_scaled(unscales):
    model, scaler, (inputs, advantages, _) = network(), torch.amp.GradScaler("cpu"), minibatch(0)
    optimizer, before = RAT(model.parameters()), flat(model)
    optimizer.backward(jacobian(model, model, inputs), advantages)
    scaler.scale(model(inputs).mean()).backward()
    if unscales == "scaler":
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="no loss scale"):
        scaler.step(optimizer)
    assert torch.equal(flat(model), before)
