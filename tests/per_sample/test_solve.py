"""rat.solve against float64 algebra, from the ordinary case to the singular one."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import functional_call, grad, vmap

from fastclip import flat_grads
from fastclip.per_sample import jacobian
from fastclip.per_sample._matrix import memory, precision
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.rat import _parameter_space, solve
from tests.per_sample.oracle import dense_step, exact_dense, relative_error
from tests.per_sample.zoo import CASES, gaussian_policy, mlp

pytestmark = pytest.mark.usefixtures("linear_algebra")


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
    monkeypatch.setattr(precision, "may_look", lambda tensor: True)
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


@pytest.mark.parametrize("size", [1, 60], ids=["parameter space", "sample space"])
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
    given[where][0 if where == "previous" else 3] = value
    assert solve(**given).isnan().all()
    assert solve(**given, center=True).isnan().all()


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


def test_a_parameter_system_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 2**28)
    one = torch.ones(())
    with pytest.raises(torch.OutOfMemoryError, match=r"5000 parameters.* 400\.0 MB.*Conjugate"):
        solve(one.expand(200_000, 5000), one.expand(200_000))


@pytest.mark.parametrize("samples", [12, 64, 2000])
@pytest.mark.parametrize("center", [False, True])
def test_nearly_dependent_columns_whose_squares_lose_the_damping(samples, center):
    for _ in range(5):
        dense, advantages = torch.randn(samples, 4) @ torch.randn(4, 8) * 1e6, torch.randn(samples)
        x = solve(dense, advantages, damping=1e-3, center=center)
        step = expected(dense, advantages, torch.ones(samples), 1e-3, None, center=center)[1]
        assert relative_error(x @ dense.double() / samples, step) < 1e-4


@pytest.mark.parametrize(("samples", "by_rows"), [(2433, True), (2434, True), (4000, False)])
def test_the_cheaper_system_is_chosen(samples, by_rows, monkeypatch):
    """With 1,217 parameters, the float32 Gram matrix is still the cheaper at twice as many rows."""
    model = mlp(17, 64, 1)
    jac = jacobian(model, model, torch.randn(samples, 17))
    for name in ("gram", "dense"):
        monkeypatch.setattr(Matrix, name, lambda *_, name=name: pytest.fail(name))
    with pytest.raises(pytest.fail.Exception, match="gram" if by_rows else "dense"):
        solve(jac, torch.ones(samples))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("damping", [0.1, 1e-9], ids=["Cholesky", "QR"])
def test_many_rows_are_formed_a_few_at_a_time(center, damping, monkeypatch):
    monkeypatch.setattr(_parameter_space, "SCRATCH", 0)
    monkeypatch.setattr(_parameter_space, "_FEWEST_ROWS", 50)
    jac, _, advantages, ratio, previous = problem(420, masked=True, hidden=(4,))
    dense, heights, original = exact_dense(jac), [], Matrix.dense
    if damping < 0.1:
        jac = dense = (torch.randn(420, 2) @ torch.randn(2, len(previous)) * 1e4).double()

    def spy(*arguments):
        heights.append(len(slab := original(*arguments)))
        return slab

    monkeypatch.setattr(Matrix, "dense", spy)
    x = solve(jac, advantages, ratio=ratio, damping=damping, previous=previous, center=center)
    step = expected(dense, advantages, ratio, damping, previous, center=center)[1]
    assert relative_error(ratio * x / 420 @ dense, step) < 1e-4
    assert max(heights) == 50


def expected(dense, advantages, ratio, damping, previous, outputs=1, center=True):
    """``dense_step`` on rows that are centred by hand, ``outputs`` of them to a sample."""
    both = torch.cat([dense.double(), advantages.double().reshape(-1, 1)], 1)
    if center:
        for k in range(outputs):
            weights = ratio[k::outputs].double()
            both[k::outputs] -= weights @ both[k::outputs] / weights.sum()
    return dense_step(both[:, :-1], both[:, -1], ratio.double() * outputs, damping, previous)


@pytest.mark.parametrize(
    "name", [name for name in HARD if "same" not in name and "one" not in name]
)
def test_centred_step_meets_the_contract(name):
    options, damping = HARD[name]
    jac, model, advantages, ratio, previous = problem(**options)
    advantages += 30
    x = solve(jac, advantages, ratio=ratio, damping=damping, previous=previous, center=True)
    expected_x, step = expected(exact_dense(jac), advantages, ratio, damping, previous)
    jac.backward(ratio * x / len(x))
    assert relative_error(flat_grads(model.parameters()), step) < 1e-4
    assert relative_error(x, expected_x) < 1e-4


@pytest.mark.parametrize("size", [8, 200], ids=["parameter space", "sample space"])
@pytest.mark.parametrize("mean", [0.0, 1.0, 10.0, 100.0, 1e4])
def test_centring_rows_that_are_mostly_their_mean(mean, size):
    dense, ratio = torch.randn(150, size) + mean * torch.randn(size), torch.rand(150)
    advantages, previous = torch.randn(150, 2), torch.randn(size)
    x = solve(dense, advantages, ratio=ratio, previous=previous, center=True)
    for got, column in zip(x.T, advantages.T, strict=True):
        step = expected(dense, column, ratio, 0.1, previous)[1]
        assert relative_error(ratio * got / 150 @ dense.double(), step) < 1e-4


@pytest.mark.parametrize("size", [4, 200], ids=["parameter space", "sample space"])
def test_centring_that_leaves_nothing(size):
    dense, advantages, ratio = torch.randn(90, size), torch.randn(90).double(), torch.rand(90)
    assert not solve(dense, torch.full((90,), 0.3), ratio=ratio, center=True).any()
    assert not solve(dense[:1], advantages[:1], center=True).any()
    same = solve(dense[:1].expand(90, size), advantages, center=True)
    torch.testing.assert_close(same, (advantages - advantages.mean()) / 0.1)
    no_mean = solve(dense, advantages, ratio=0 * ratio, center=True)
    torch.testing.assert_close(no_mean, advantages / 0.1)


@pytest.mark.parametrize("hidden", [2, 32], ids=["parameter space", "sample space"])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("damping", [0.1, 1e-5])
def test_several_outputs_a_sample(hidden, center, damping):
    model = mlp(4, hidden, 3)
    jac = jacobian(model, model, torch.randn(50, 4))
    advantages, ratio = torch.randn(50, 3) + torch.arange(3), torch.rand(50, 1) + 0.1
    ratio[::7] = 0
    options = {"damping": damping, "previous": torch.randn(jac.shape[1]), "center": center}
    by_row = ratio.repeat(1, 3)
    x = solve(jac, advantages, ratio=ratio[:, 0], **options)
    expected_x, step = expected(
        exact_dense(jac), advantages, by_row.flatten(), outputs=3, **options
    )
    assert relative_error(x, expected_x.view(50, 3)) < 1e-4
    assert relative_error(jac.rmatvec(ratio * x / 50), step) < 1e-4
    for same in (ratio, by_row, by_row.flatten()):
        assert torch.equal(solve(jac, advantages.flatten(), ratio=same, **options), x.flatten())
    both = torch.stack([advantages, advantages], 2)
    for columns in (both, both.flatten(0, 1)):
        pair = solve(jac, columns, ratio=ratio, **options)
        assert pair.shape == columns.shape
        assert relative_error(pair[..., 1].flatten(), expected_x) < 1e-4
    with pytest.raises(ValueError, match=r"\(150,\) or \(50, 3\)"):
        solve(jac, advantages[:, 0])
    with pytest.raises(ValueError, match=r"\(150,\).*\(50,\), for each sample"):
        solve(jac, advantages, ratio=ratio[:3, 0])


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("center", [False, True])
def test_an_empty_batch(outputs, center):
    model, nothing = mlp(4, 8, outputs), torch.zeros(0)
    jac = jacobian(model, model, torch.zeros(0, 4))
    x = solve(jac, jac.output, ratio=nothing, previous=torch.ones(jac.shape[1]), center=center)
    assert (x.shape, x.dtype) == (jac.output.shape, torch.float64)
    assert not jac.rmatvec(x).any()
    assert solve(torch.zeros(0, 5), nothing, center=center).shape == (0,)


def test_a_call_on_fake_tensors_leaves_nothing_behind():
    jac, model, advantages, ratio, previous = problem(samples=37)  # a size that is new to any cache
    with FakeTensorMode(allow_non_fake_inputs=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Accessing the data pointer")
        for given in (torch.randn(37, 200), jac):
            assert solve(given, torch.randn(37)).shape == (37,)
    jac.backward(torch.zeros(37).double())
    check_step(jac, model, advantages, ratio, previous, 0.1)
