"""Per-sample gradients and the RAT solve on a GPU."""

from contextlib import nullcontext

import pytest
import torch

from fastclip import flat_grads, natural
from fastclip.per_sample import jacobian
from fastclip.rat import solve
from tests.gpu.hardware import never_waiting
from tests.optim import dense_rat
from tests.per_sample.oracle import (
    assert_methods_match,
    dense_step,
    exact_dense,
    loop_jacobian,
    relative_error,
)
from tests.per_sample.zoo import CASES, gaussian_policy, mlp

DEVICE = "cuda"

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:jacobian fell back"),
]

# Models whose fn holds no tensor of its own, so that they can be moved.
MOVABLE = [
    "categorical_policy", "gaussian_policy", "one_sample", "matrix_products", "few_tokens",
    "some_tokens", "trunk_called_twice", "tied_weights", "weight_used_directly_too", "lstm",
    "in_place_activations", "norm_layers", "convolutions", "embeddings", "embedding_bags",
    "tied_table_few_tokens", "cross_attention_in_eval_mode", "parametrized_weights",
]  # fmt: skip


def on_device(case, dtype=torch.float32, device=DEVICE):
    fn, model, batch = case
    moved = [t.to(device, dtype if t.is_floating_point() else None) for t in batch]
    return fn, model.to(device, dtype), moved


def problem(copies=1, dtype=torch.float32, **options):
    policy = {"observations": 17, "actions": 6, "hidden": (64, 64), **options}
    fn, model, batch = on_device(gaussian_policy(256 // copies, **policy), dtype)
    jac = jacobian(fn, model, *(tensor.repeat(copies, 1) for tensor in batch))
    advantages, noise = torch.randn(2, 256, device=DEVICE)
    previous = torch.randn(jac.shape[1], device=DEVICE)
    return jac, model, advantages, noise.exp().clamp(0.1, 10), 0.5 * previous / previous.norm()


@pytest.mark.parametrize("name", MOVABLE)
def test_methods_equal_a_loop(name):
    # On a GPU, torch's weight_norm takes a float32 square root even in float64.
    fn, model, batch = on_device(CASES[name].build(), torch.float64, "cpu")
    dense = loop_jacobian(fn, model, *batch)[0].to(DEVICE)
    fn, model, batch = on_device((fn, model, batch), torch.float64)
    with pytest.warns(match="jacobian fell back") if CASES[name].loops else nullcontext():
        jac = jacobian(fn, model, *batch)
    assert_methods_match(jac, model, dense, 1e-11)


@pytest.mark.parametrize("kind", ["Diagonal", "KFAC", "EKFAC", "ConjugateGradient"])
def test_preconditioners_equal_those_on_the_cpu(kind):
    case, steps = gaussian_policy(64, observations=5, actions=2, hidden=(8,)), []
    for device in ("cpu", DEVICE):
        fn, model, batch = on_device(case, torch.float64, device)
        jac, fisher = jacobian(fn, model, *batch), getattr(natural, kind)(model)
        fisher.update(jac)
        gradient = jac.rmatvec(torch.linspace(-1, 1, 64, dtype=torch.float64, device=device))
        steps.append(fisher.cap_kl(fisher.solve(gradient), 1e-3).cpu())
    assert relative_error(steps[1], steps[0]) < 1e-8


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    ("options", "damping"),
    [({}, 0.1), ({}, 1e-5), ({"copies": 4, "log_std": -7.0}, 0.1), ({"hidden": (3,)}, 0.1)],
    ids=["ordinary", "little damping", "duplicates", "more samples than parameters"],
)
def test_step_meets_the_contract(options, damping, tf32):
    jac, model, advantages, ratio, previous = problem(**options)
    ratio[::3] = 0
    expected = dense_step(exact_dense(jac), advantages, ratio, damping, previous)[1]
    switches = torch.backends.cuda.matmul
    before, switches.fp32_precision = switches.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        with torch.autocast(DEVICE, torch.bfloat16):
            x = solve(jac, advantages, ratio=ratio, damping=damping, previous=previous)
            jac.backward(ratio * x / len(x))
    finally:
        switches.fp32_precision = before
    assert (x.device, x.dtype) == (advantages.device, torch.float64)
    assert relative_error(flat_grads(model.parameters()), expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_accumulate_in_float32(dtype):
    jac = problem(dtype=dtype)[0]
    dense = exact_dense(jac)
    assert relative_error(jac.gram(), dense @ dense.T) < 1e-6


LIMITS = {"max_norm": 0.05, "max_kl": 1e-5}


def updater(hidden, memory="gradient"):
    """A model, an optimizer, and a whole update of them as a function of a minibatch."""
    model = mlp(3, hidden, 1).to(DEVICE)
    optimizer = dense_rat.published(model.parameters(), memory=memory, **LIMITS)
    return model, optimizer, lambda batch: dense_rat.step(model, optimizer, batch)


def minibatch(seed):
    return [torch.cat([each] * 8).to(DEVICE) for each in dense_rat.minibatch(seed)]


both_spaces = pytest.mark.parametrize("hidden", [64, 1], ids=["samples", "parameters"])


@both_spaces
def test_an_update_never_waits(hidden):
    update, batch = updater(hidden)[2], minibatch(0)
    for _ in range(2):  # Loading a kernel may wait.
        update(batch)
    with never_waiting():
        update(batch)


@both_spaces
@pytest.mark.parametrize("memory", dense_rat.MEMORIES)
def test_a_graph_of_an_update_takes_new_data_and_skips(hidden, memory):
    (model, optimizer, update), inputs = updater(hidden, memory), minibatch(0)
    dense, graph = dense_rat.DenseRAT(model, memory, **LIMITS), torch.cuda.CUDAGraph()
    dense.step(inputs)
    update(inputs)
    with torch.cuda.graph(graph):
        update(inputs)
    for seed in range(1, 4):
        for place, new in zip(inputs, minibatch(seed), strict=True):
            place.copy_(new)
        if seed == 2:
            inputs[2][0] = -1
        else:
            dense.step(inputs)
        graph.replay()
        dense.check(model)
    assert optimizer.skipped_steps == 1
    with pytest.raises(ValueError, match="must not be negative, but was in an earlier solve"):
        update(inputs)


def test_a_large_system_of_wide_pixels_keeps_the_promise_with_no_wait():
    levels = (torch.randn(2000, 8) @ torch.randn(8, 28_224) / 3).clamp(-1, 1).mul(2).add(2).round()
    dense, advantages = levels.mul(50 / 255).to(DEVICE), torch.randn(2000, device=DEVICE)
    solve(dense, advantages)  # Loading a library may wait.
    with never_waiting():
        x = solve(dense, advantages, damping=10)
    expected = dense_step(dense.double(), advantages, torch.ones_like(advantages), 10)[1]
    assert relative_error(x @ dense.double() / len(x), expected) < 1e-4


@pytest.mark.parametrize("memory", dense_rat.MEMORIES)
def test_the_optimizer_matches_dense_algebra_past_a_skipped_step(memory):
    model = dense_rat.network().to(DEVICE)
    dense = dense_rat.DenseRAT(model, memory, **LIMITS)
    optimizer = dense_rat.published(model.parameters(), memory=memory, **LIMITS)
    for seed in range(4):
        batch = [each.to(DEVICE) for each in dense_rat.minibatch(seed)]
        if seed == 1:
            batch[1][0] = torch.nan
        else:
            dense.step(batch)
        dense_rat.step(model, optimizer, batch)
        dense.check(model)
