"""What all four preconditioners share."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fastclip import natural
from fastclip.per_sample import jacobian
from tests.natural import dense

CLASSES = [natural.Diagonal, natural.ConjugateGradient, natural.KFAC, natural.EKFAC]
pytestmark = pytest.mark.parametrize("make", CLASSES)


@pytest.fixture
def case(make):
    """An updated preconditioner, and the dense matrix that it stands for."""
    model, batch = dense.Tiny(), dense.sample()
    fisher = make(model, **({"iterations": 40} if make is natural.ConjugateGradient else {}))
    fisher.update(dense.jacobian(model, batch))
    if make is natural.ConjugateGradient:
        return fisher, dense.fisher(model, batch)
    return fisher, dense.estimate(make.__name__, model, [batch])


def test_rescaling_rules(case):
    (fisher, matrix), step = case, torch.randn(92)
    wide = step.double()
    q, l2 = float(wide @ matrix @ wide), float(wide @ wide)
    dense.assert_near(fisher.limit(step, q / 4), wide / 4)
    dense.assert_near(fisher.limit(step, l2 / 4, "l2"), wide / 4)
    dense.assert_near(fisher.normalize(step), wide / q**0.5)
    dense.assert_near(fisher.cap_kl(step, q / 2 * 0.1**2 / 4, lr=0.1), wide / 2)
    dense.assert_near(fisher.normalize(step * 1e25), wide / q**0.5)
    for unchanged in (
        fisher.limit(step, 2 * q),
        fisher.limit(step, torch.inf, "l2"),
        fisher.cap_kl(step, q),
    ):
        assert torch.equal(unchanged, step)
    zero = torch.zeros(92)
    for result in (fisher.normalize(zero), fisher.limit(zero, 0), fisher.cap_kl(zero, 0)):
        assert torch.equal(result, zero)


def test_damping_can_change_and_autocast_is_ignored(case):
    fisher, matrix = case
    fisher.damping = 0.7
    with torch.autocast("cpu", torch.bfloat16):
        dense.assert_holds(fisher, matrix)


def test_solve_leaves_its_argument_alone(case):
    gradient = torch.randn(92, requires_grad=True)
    kept = gradient.detach().clone()
    assert not case[0].solve(gradient).requires_grad
    assert torch.equal(gradient, kept)


def test_several_outputs_add_up_within_a_sample(make):
    model, (inputs, labels), vector = dense.Tiny(), dense.sample(), torch.randn(92)
    once, twice = make(model), make(model)
    once.update(dense.jacobian(model, (inputs, labels)))
    twice.update(
        jacobian(lambda x, y: dense.log_prob(model(x), y).expand(2), model, inputs, labels)
    )
    dense.assert_near(twice.matvec(vector), 2 * once.matvec(vector).double())


def test_an_empty_batch_has_no_curvature(make):
    model = dense.Tiny()
    fisher = make(model)
    fisher.update(dense.jacobian(model, dense.sample(0)))
    dense.assert_holds(fisher, torch.zeros(92, 92).double())


def test_autocast_is_ignored_in_compiled_code_too(make):
    model, gradient = nn.Linear(5, 4), torch.randn(24)
    jac = dense.jacobian(model, (torch.randn(9, 5), torch.randint(4, (9,))))
    fisher = make(model, **({"iterations": 1} if make is natural.ConjugateGradient else {}))

    def step():
        fisher.update(jac)
        return fisher.solve(gradient)

    torch.compiler.reset()
    with torch.autocast("cpu"):
        compiled = torch.compile(step, backend="eager")()
    dense.assert_near(compiled, step().double())


def test_copies_give_the_same_steps(case):
    fisher, gradient = case[0], torch.randn(92)
    for other in (pickle.loads(pickle.dumps(fisher)), copy.deepcopy(fisher)):
        assert torch.equal(other.solve(gradient), fisher.solve(gradient))


def test_bfloat16_models_get_float32(make):
    model = dense.Tiny().bfloat16()
    batch, gradient = dense.sample(40, dtype=torch.bfloat16), torch.randn(92).bfloat16()
    steps = []
    for dtype in (torch.bfloat16, torch.float32):
        fisher = make(model.to(dtype))
        fisher.update(dense.jacobian(model, (batch[0].to(dtype), batch[1])))
        steps.append(fisher.solve(gradient))
    assert steps[0].dtype == torch.float32
    dense.assert_near(steps[0], steps[1].double(), 2e-2)


def test_bad_arguments(make, case):
    model, fisher, step = dense.Tiny(), case[0], torch.ones(92)
    for call, error, text in [
        (lambda: make(model.parameters()), TypeError, "`model` must be an nn.Module"),
        (lambda: make(nn.ReLU()), ValueError, "no trainable"),
        (lambda: make(model, damping=0), ValueError, "`damping` must be positive"),
        (lambda: make(model, damping=torch.nan), ValueError, "`damping` must be positive"),
        (lambda: natural.KFAC(model, decay=1.5), ValueError, "`decay`"),
        (lambda: natural.KFAC(model, refresh=0), ValueError, "`refresh`"),
        (lambda: natural.ConjugateGradient(model, iterations=2.5), TypeError, "`iterations`"),
        (lambda: make(model).solve(step), RuntimeError, r"call update\(\) first"),
        (lambda: fisher.update([step]), TypeError, "per_sample.jacobian"),
        (lambda: fisher.update(dense.jacobian(model, dense.sample())), ValueError, "same model"),
        (lambda: fisher.solve(step[1:]), ValueError, r"gradient must have shape \(92,\)"),
        (lambda: fisher.limit(step, -1), ValueError, "`limit`"),
        (lambda: fisher.limit(step, 1, "l1"), ValueError, "`norm`"),
        (lambda: fisher.cap_kl(step, torch.nan), ValueError, "`max_kl`"),
        (lambda: fisher.load_state_dict(None), TypeError, "`state`"),
    ]:
        with pytest.raises(error, match=text):
            call()
