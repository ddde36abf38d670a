"""Fisher-vector products and conjugate gradients against dense float64 matrices."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, MultivariateNormal, Normal, kl_divergence
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fastclip import natural
from tests.natural import dense


def kl(model, inputs):
    logits = model(inputs)
    fixed = Categorical(logits=logits.detach(), validate_args=False)
    return kl_divergence(fixed, Categorical(logits=logits, validate_args=False)).mean()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
def test_kl_gives_the_expected_fisher_matrix(dtype, tolerance):
    model, (inputs, _) = dense.Tiny().to(dtype), dense.sample(6, dtype=dtype)
    model.unused = nn.Parameter(torch.ones(2, dtype=dtype))
    fisher = natural.ConjugateGradient(model, iterations=200)  # far past convergence
    fisher.update(kl(model, inputs))
    dense.assert_holds(fisher, dense.expected_fisher(model, inputs), tolerance)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gaussian_policy_has_its_closed_form():
    model, inputs = nn.Linear(3, 2, bias=False), torch.randn(7, 3)
    model.log_std = nn.Parameter(torch.tensor([-1.0, 0.5]))
    mean, std = model(inputs), model.log_std.exp()
    fisher = natural.ConjugateGradient(model, iterations=30)
    fisher.update(kl_divergence(Normal(mean.detach(), std.detach()), Normal(mean, std)).sum() / 7)
    weight = torch.kron(std.detach().pow(-2).diag(), inputs.T @ inputs / 7)
    dense.assert_holds(fisher, torch.block_diag(weight, 2 * torch.eye(2)).double())


def test_a_jacobian_gives_the_sampled_fisher_matrix():
    model, batch = dense.Tiny(), dense.sample()
    fisher = natural.ConjugateGradient(model, iterations=40)
    fisher.update(dense.jacobian(model, batch))
    dense.assert_holds(fisher, dense.fisher(model, batch))


@pytest.mark.parametrize("iterations", [1, 2, 4])
def test_each_iterate_is_the_best_in_its_krylov_space(iterations):
    model, (inputs, _) = dense.Tiny().double(), dense.sample(6, dtype=torch.float64)
    damped = dense.expected_fisher(model, inputs) + 0.1 * torch.eye(92, dtype=torch.float64)
    gradient = torch.randn(92).double()
    powers = [damped.matrix_power(k) @ gradient for k in range(iterations)]
    basis = torch.linalg.qr(torch.stack(powers, 1)).Q
    fisher = natural.ConjugateGradient(model, iterations=iterations)
    fisher.update(kl(model, inputs))
    best = basis @ torch.linalg.solve(basis.T @ damped @ basis, basis.T @ gradient)
    dense.assert_near(fisher.solve(gradient), best, 1e-9)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
def test_gradients_whose_squares_leave_float32(scale):
    model, gradient = dense.Tiny(), torch.randn(92)
    fisher = natural.ConjugateGradient(model, iterations=30)
    fisher.update(kl(model, dense.sample()[0]))
    dense.assert_near(fisher.solve(gradient * scale), fisher.solve(gradient).double() * scale)


def test_curvature_that_is_not_finite_gives_nan():
    model, (inputs, _) = dense.Tiny(), dense.sample()
    inputs[0] = torch.nan
    fisher = natural.ConjugateGradient(model)
    fisher.update(kl(model, inputs))
    assert fisher.solve(torch.randn(92)).isnan().all()


def test_no_host_sync():
    with torch.device("meta"):  # reading any value would raise
        model = dense.Tiny()
        fisher = natural.ConjugateGradient(model, iterations=2)
        fisher.update(model(dense.sample()[0]).square().mean())
        step = fisher.solve(torch.empty(92))
    assert fisher.normalize(fisher.cap_kl(fisher.limit(step, 1), 1)).is_meta


def test_a_kl_without_curvature_is_refused():
    model, (inputs, _) = dense.Tiny(), dense.sample()
    fisher = natural.ConjugateGradient(model)
    with pytest.raises(ValueError, match="take its mean"):
        fisher.update(model(inputs))
    for flat in (kl(model, inputs).detach(), kl(dense.Tiny(), inputs), model.gain.sum()):
        with pytest.raises(ValueError, match="no second derivative"):
            fisher.update(flat)


DISTRIBUTIONS = {
    "categorical": lambda y: Categorical(logits=y),
    "normal": lambda y: Normal(y[:, :2], y[:, 2:].exp()),
    "fixed deviation": lambda y: Normal(y, 0.3),
    "bernoulli": lambda y: torch.distributions.Bernoulli(logits=y),
    "beta": lambda y: torch.distributions.Beta(*y.exp().add(1).chunk(2, 1)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("samples", [1, 500])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_kl_with_nothing_detached_is_refused(name, samples, dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)).to(dtype)
    fisher, make = natural.ConjugateGradient(model), DISTRIBUTIONS[name]
    inputs, gradient = torch.randn(samples, 8, dtype=dtype), torch.randn(420)
    outputs = model(inputs).to(torch.promote_types(dtype, torch.float32))
    fisher.update(kl_divergence(make(outputs.detach()), make(outputs)).mean())
    step, same = fisher.solve(gradient), make(outputs)
    for pair in ((same, same), (same, make(outputs)), (same, make(model(inputs).to(outputs)))):
        with pytest.raises(ValueError, match="detached copy"):
            fisher.update(kl_divergence(*pair).mean())
    assert torch.equal(fisher.solve(gradient), step)


def by_hand(old_mean, old_std, mean, std):
    return std.log() - old_std.log() + (old_std**2 + (old_mean - mean) ** 2) / (2 * std**2)


GAUSSIAN_DIVERGENCES = {
    "normal": lambda *each: kl_divergence(Normal(*each[:2]), Normal(*each[2:])),
    "multivariate": lambda a, b, c, d: kl_divergence(
        MultivariateNormal(a, scale_tril=b.diag_embed()),
        MultivariateNormal(c, scale_tril=d.diag_embed()),
    ),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", GAUSSIAN_DIVERGENCES)
@pytest.mark.parametrize("shared_head", [False, True])
@pytest.mark.parametrize("forgotten", [0, 1], ids=["mean", "std"])
def test_a_kl_with_a_part_not_detached_is_refused(name, shared_head, forgotten):
    model, inputs = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(9, 3)
    model.log_std = nn.Parameter(torch.zeros(2))
    fisher, divergence = natural.ConjugateGradient(model), GAUSSIAN_DIVERGENCES[name]

    def arguments():
        mean, log_std = model(inputs).chunk(2, 1)
        return [mean, (log_std if shared_head else model.log_std).exp()]

    new = arguments()
    old = [each.detach() for each in new]
    fisher.update(divergence(*old, *new).mean())
    for attached in (new[forgotten], new[forgotten].clone(), arguments()[forgotten]):
        old[forgotten] = attached
        with pytest.raises(ValueError, match="detached copy"):
            fisher.update(divergence(*old, *new).mean())


@pytest.mark.parametrize("zero_head", [False, True])
def test_parameters_that_truly_have_no_curvature_are_taken(zero_head):
    """A bias that cancels, a trunk under a head of zeros, and a gate that is always one."""
    trunk, head, gate = nn.Linear(3, 8), nn.Linear(8, 4), nn.Linear(3, 1)
    model, (a, b) = nn.ModuleList([trunk, head, gate]), torch.randn(2, 9, 3)
    if zero_head:
        nn.init.zeros_(head.weight)

    def logits(inputs):
        weight = gate(inputs).exp()
        return head(trunk(inputs) - trunk(b)) * (weight / weight.sum(1, keepdim=True))

    fisher = natural.ConjugateGradient(model)
    fisher.update(kl(logits, a))
    product = fisher.matvec(torch.randn(72))
    assert product[32:68].any()
    assert product[24:32].abs().max() < 1e-6


@pytest.mark.parametrize("seed", range(6))
def test_a_kl_from_an_earlier_policy_warns_and_is_still_capped(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    )
    inputs = torch.randn(128, 8)

    def divergence(mean):
        return kl_divergence(Normal(mean, 0.5), Normal(model(inputs), 0.5)).sum(1).mean()

    rollout, weights = model(inputs).detach(), parameters_to_vector(model.parameters()).detach()
    weights += 0.1 * torch.randn_like(weights)
    vector_to_parameters(weights, model.parameters())
    present = model(inputs).detach()
    gradient = dense.flat_grad((model(inputs) * torch.randn(128, 4)).mean(), model)
    fisher = natural.ConjugateGradient(model)
    fisher.update(divergence(rollout))
    step = fisher.solve(gradient)
    with pytest.warns(RuntimeWarning, match="negative curvature") as caught:
        capped = fisher.cap_kl(step, 0.01)
    assert caught[0].filename == __file__
    fisher.update(divergence(present))
    fisher.cap_kl(fisher.solve(gradient), 0.01)  # a true Fisher matrix ends the warnings
    vector_to_parameters(weights + capped, model.parameters())
    assert 1e-4 < divergence(present) < 0.01


def test_no_rule_is_fooled_by_curvatures_that_cancel():
    model = nn.Linear(2, 1, bias=False)
    fisher = natural.ConjugateGradient(model)
    fisher.update((model.weight.square() * torch.tensor([0.5, -0.5])).sum())
    downwards, flat = torch.tensor([0.0, 4.0]), torch.tensor([8**0.5, 8**0.5])
    for step in (downwards, flat):
        for rule, factor in (
            (lambda step: fisher.cap_kl(step, 2), 1 / 2),
            (lambda step: fisher.limit(step, 2), 1 / 8),
            (fisher.normalize, 1 / 4),
        ):
            with pytest.warns(RuntimeWarning, match="negative curvature"):
                torch.testing.assert_close(rule(step), step * factor)
    fisher.update((model.weight.square() * torch.tensor([0.5, -0.5])).sum())
    fisher.solve(downwards)  # what solve met counts too
    with pytest.warns(RuntimeWarning, match="negative curvature"):
        torch.testing.assert_close(fisher.cap_kl(flat, 2), flat / 2)


def test_fused_attention_names_the_way_out():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    inputs, gradient = torch.randn(3, 4, 8), torch.randn(600)
    fisher = natural.ConjugateGradient(model, iterations=2)
    with pytest.raises(RuntimeError, match=r"sdpa_kernel\(MATH\)"):
        fisher.update(kl(model, inputs))
    with sdpa_kernel(SDPBackend.MATH):
        fisher.update(kl(model, inputs))
    assert fisher.solve(gradient) @ gradient > 0


def test_a_function_that_hides_its_curvature_is_refused():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context, grad):
            return 2 * grad

    model = dense.Tiny()
    with pytest.raises(ValueError, match="once_differentiable"):
        natural.ConjugateGradient(model).update(
            kl(lambda x: Double.apply(model(x)), dense.sample()[0])
        )


def test_a_copy_made_after_a_kl_asks_for_a_new_one():
    model, gradient = dense.Tiny(), torch.randn(92)
    fisher = natural.ConjugateGradient(model)
    fisher.update(kl(model, inputs := dense.sample()[0]))
    pair = model, fisher
    for other_model, other in (pickle.loads(pickle.dumps(pair)), copy.deepcopy(pair)):
        with pytest.raises(RuntimeError, match=r"call update\(\) again"):
            other.solve(gradient)
        other.update(kl(other_model, inputs))
        torch.testing.assert_close(other.solve(gradient), fisher.solve(gradient))
