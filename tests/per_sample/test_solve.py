"""rat.solve against float64 algebra, from the ordinary case to the singular one."""

import warnings

import pytest
import torch
from torch.func import functional_call, grad, vmap

from fastclip import flat_grads
from fastclip.per_sample import _precision, jacobian
from fastclip.per_sample._matrix import Matrix
from fastclip.rat import solve
from tests.per_sample.oracle import dense_step, exact_dense, relative_error
from tests.per_sample.zoo import CASES, gaussian_policy, mlp

pytestmark = [pytest.mark.usefixtures("linear_algebra"), pytest.mark.filterwarnings("error")]


def problem(samples=150, copies=1, masked=False, **policy):
    fn, model, batch = gaussian_policy(samples // copies, **{"hidden": (32, 32), **policy})
    jac = jacobian(fn, model, *(tensor.repeat(copies, 1) for tensor in batch))
    ratio = torch.randn(samples).exp().clamp(0.1, 10)
    if masked:
        ratio[::3] = 0
    previous = torch.randn(jac.shape[1])
    return jac, model, torch.randn(samples), ratio, 0.5 * previous / previous.norm()


def check_step(jac, model, advantages, ratio, previous, damping):
    x = solve(jac, advantages, ratio=ratio, damping=damping, previous=previous)
    assert x.dtype == torch.float64
    expected_x, step = dense_step(exact_dense(jac), advantages, ratio, damping, previous)
    weights = ratio * x / len(x)
    jac.backward(weights)
    assert relative_error(flat_grads(model.parameters()), step) < 1e-4
    assert relative_error(jac.rmatvec(weights), step) < 1e-4
    assert relative_error(x, expected_x) < 1e-4


HARD = {
    "ordinary": ({}, 0.1),
    "one sample": ({"samples": 1}, 0.1),
    "a third masked": ({"masked": True}, 0.1),
    "little damping": ({}, 1e-5),
    "masked, little damping": ({"masked": True}, 1e-5),
    "much damping": ({}, 1e6),
    "duplicates, narrow policy": ({"copies": 5, "log_std": -7.0}, 0.1),
    "duplicates, narrow policy, masked": ({"copies": 5, "log_std": -7.0, "masked": True}, 0.1),
    "all the same sample": ({"copies": 150, "log_std": -3.0}, 0.1),
    "a few more samples than parameters": ({"hidden": (12,)}, 1e-3),
    "many more samples than parameters": ({"hidden": (4,), "samples": 3000}, 0.1),
    "more samples, narrow, masked": ({"hidden": (4,), "log_std": -7.0, "masked": True}, 0.1),
    "more samples, little damping": ({"hidden": (4,), "copies": 10}, 1e-5),
}


@pytest.mark.parametrize("kaczmarz", [False, True])
@pytest.mark.parametrize("name", HARD)
def test_step_meets_the_contract(name, kaczmarz):
    options, damping = HARD[name]
    jac, model, advantages, ratio, previous = problem(**options)
    check_step(jac, model, advantages, ratio, previous if kaczmarz else None, damping)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("log_std", [0.0, -1.0, -2.0, -3.0, -4.0, -5.5])
@pytest.mark.parametrize("damping", [1e-1, 1e-3])
def test_no_gap_between_trusting_and_refining(copies, log_std, damping):
    options = {"observations": 2, "actions": 1, "hidden": (16, 16)}
    check_step(*problem(copies=copies, log_std=log_std, **options), damping)


def test_kaczmarz_term_that_cancels_the_advantages():
    jac, model, advantages, ratio, previous = problem()
    advantages = exact_dense(jac) @ previous.double() + 1e-5 * advantages
    check_step(jac, model, advantages, ratio, previous, 0.1)


@pytest.mark.parametrize("size", [1e-42, 1e30])
def test_advantages_at_the_ends_of_float32(size):
    jac, _, advantages, ratio, _ = problem()
    x = solve(jac, advantages.double() * size, ratio=ratio)
    assert relative_error(x / size, solve(jac, advantages, ratio=ratio)) < 1e-5


def test_tiny_ratios():
    jac, model, advantages, ratio, previous = problem()
    ratio[:45] = torch.logspace(-44, 0, 45)
    check_step(jac, model, advantages, ratio, previous, 0.1)


def test_gradients_whose_squares_overflow_float32():
    dense, advantages = torch.randn(20, 50) * 1e25, torch.randn(20)
    x = solve(dense, advantages)
    expected = dense_step(dense.double(), advantages, torch.ones(20), 0.1)[1]
    assert relative_error(x @ dense.double() / 20, expected) < 1e-4


@pytest.mark.parametrize("name", ["embeddings", "tied_table_few_tokens", "transformer_block"])
def test_other_kinds_of_block(name):
    fn, model, batch = CASES[name].build()
    jac = jacobian(fn, model, *(torch.cat([tensor, tensor]) for tensor in batch))
    check_step(jac, model, torch.randn(10), torch.rand(10), torch.randn(jac.shape[1]), 1e-5)


def test_the_ordinary_case_stays_in_float32(monkeypatch):
    monkeypatch.setattr(_precision, "may_look", lambda tensor: True)
    jac, _, advantages, ratio, previous = problem(observations=17, actions=6, masked=True)
    dtypes = []
    for name in ("matvec", "rmatvec", "gram"):

        def spy(self, argument, original=getattr(Matrix, name)):  # noqa: B008
            dtypes.append(getattr(argument, "dtype", argument))
            return original(self, argument)

        monkeypatch.setattr(Matrix, name, spy)
    jac.backward(ratio * solve(jac, advantages, ratio=ratio, previous=previous) / 150)
    assert set(dtypes) == {torch.float32}


@pytest.mark.parametrize("columns", [0, 1, 3, 11])
@pytest.mark.parametrize("options", [{}, {"copies": 3, "log_std": -2.0}, {"hidden": (4,)}])
def test_several_right_hand_sides(columns, options):
    jac, _, _, ratio, previous = problem(masked=True, **options)
    advantages = torch.randn(columns, 150).T
    x = solve(jac, advantages, ratio=ratio, previous=previous)
    assert x.shape == (150, columns)
    for got, column in zip(x.T, advantages.T, strict=True):
        assert (
            relative_error(got, dense_step(exact_dense(jac), column, ratio, 0.1, previous)[0])
            < 1e-4
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_dense_and_dict_jacobians(dtype):
    model, inputs, advantages = (
        mlp(4, 16, 1).to(dtype),
        torch.randn(30, 4, dtype=dtype),
        torch.randn(30),
    )
    parameters = dict(model.named_parameters())
    gradient = grad(lambda p, x: functional_call(model, p, x).sum())
    grads = vmap(gradient, in_dims=(None, 0))(parameters, inputs)
    dense = torch.cat([g.detach().flatten(1) for g in grads.values()], 1)
    previous = torch.randn(dense.shape[1])
    expected = dense_step(dense.double(), advantages, torch.ones(30), 0.1, previous)[0]
    for given in (grads, dense, dense.T.contiguous().T):
        x = solve(given, advantages, previous=previous)
        assert relative_error(x, expected) < (1e-12 if dtype == torch.float64 else 1e-4)
        assert not x.requires_grad


def test_zeros():
    jac, _, advantages, ratio, _ = problem()
    assert not solve(jac, 0 * advantages).any()
    torch.testing.assert_close(solve(jac, advantages, ratio=0 * ratio), advantages.double() / 0.1)
    torch.testing.assert_close(solve(torch.zeros(150, 200), advantages), advantages.double() / 0.1)


@pytest.mark.parametrize("size", [40, 400], ids=["parameter space", "sample space"])
def test_a_step_that_float64_cannot_hold_warns(size):
    """Eight distinct samples, so that an 8 x 8 system gives the step without any cancellation."""
    group, ratio = torch.arange(256) % 8, torch.rand(256).double() + 0.5
    advantages, rows = torch.randn(256).double(), torch.randn(8, size).double()
    mass = ratio.view(-1, 8).sum(0)
    means = (ratio * advantages).view(-1, 8).sum(0) / mass
    outcomes = set()
    for scale in torch.logspace(0, 5, 41).tolist():
        h = scale * rows
        step = h.T @ torch.linalg.solve(h @ h.T + torch.diag(1e-5 * 256 / mass), means)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = solve(h[group], advantages, ratio=ratio, damping=1e-5)
        error = relative_error((ratio * x / 256) @ h[group], step)
        assert all("raise the damping" in str(each.message) for each in caught)
        assert not error < 1e-6 if caught else error < 1e-4, (scale, error)
        outcomes.add((bool(caught), bool(x.isnan().any())))
    assert outcomes >= {(False, False), (True, False)}


@pytest.mark.parametrize("hidden", [(4,), (32, 32)], ids=["parameter space", "sample space"])
def test_step_that_cancels_to_nothing(hidden):
    jac, _, advantages, _, _ = problem(copies=2, hidden=hidden)
    advantages[75:] = -advantages[:75]
    torch.testing.assert_close(solve(jac, advantages), advantages.double() / 0.1)


@pytest.mark.parametrize("size", [8, 60], ids=["parameter space", "sample space"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["jac", "advantages", "ratio", "previous"])
@pytest.mark.parametrize("masked", [False, True])
def test_non_finite_input_gives_nan(where, value, size, masked):
    given = {
        "jac": torch.randn(30, size),
        "advantages": torch.randn(30),
        "ratio": torch.ones(30),
        "previous": torch.randn(size),
    }
    given["ratio"][3] = 0 if masked else 1
    given[where][3] = value
    assert solve(**given).isnan().all()


def test_damping_below_float64_rounding_warns():
    with pytest.warns(RuntimeWarning, match="raise the damping"):
        x = solve(torch.randn(3, 60).repeat(10, 1), torch.randn(30), damping=1e-25)
    assert x.isnan().all()


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"advantages": torch.ones(5)}, ValueError, r"advantages must have shape \(6,\)"),
        ({"advantages": torch.ones(6, 1, 1)}, ValueError, "advantages must have shape"),
        ({"advantages": [1.0] * 6}, TypeError, "advantages must be a real tensor"),
        ({"ratio": torch.ones(6, 1)}, ValueError, r"ratio must have shape \(6,\)"),
        ({"ratio": torch.arange(-1.0, 5.0)}, ValueError, "ratio must not be negative"),
        ({"previous": torch.ones(3)}, ValueError, "previous must have shape"),
        ({"damping": 0}, ValueError, "damping must be positive"),
        ({"damping": -0.1}, ValueError, "damping must be positive"),
        ({"jac": torch.ones(6)}, ValueError, r"jac must have shape \(N, P\)"),
        ({"jac": {"a": torch.ones(6, 2), "b": torch.ones(5)}}, ValueError, "same number"),
        ({"jac": torch.ones(6, 2) * 1j}, TypeError, "real and imaginary parts as rows"),
        ({"jac": {}}, ValueError, "same number"),
        ({"jac": [torch.ones(6, 2)]}, TypeError, "jac must come from"),
    ],
)
def test_bad_arguments(changes, error, message, size):
    with pytest.raises(error, match=message):
        solve(**{"jac": torch.ones(6, size), "advantages": torch.ones(6), **changes})


def test_repeatable_and_leaves_inputs_and_generator_alone():
    jac, _, *inputs = problem()
    advantages, ratio, previous = (tensor.double() for tensor in inputs)
    state = torch.get_rng_state()
    first, second = (solve(jac, advantages, ratio=ratio, previous=previous) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, (advantages, ratio, previous), (t.double() for t in inputs)))


def test_a_gram_matrix_that_cannot_fit_is_refused():
    one = torch.ones(())
    with pytest.raises(torch.OutOfMemoryError, match=r"3000000 samples.* needs 72\.0 TB"):
        solve(one.expand(3_000_000, 3_000_000), one.expand(3_000_000))
