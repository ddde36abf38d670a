"""The solve that goes straight to float64: checked at once on the CPU, and late on a device."""

import warnings

import pytest
import torch

from fastclip.per_sample._matrix import precision
from fastclip.rat import solve
from fastclip.rat._sample_space import SampleSpace
from tests.per_sample import test_solve as large
from tests.per_sample.oracle import relative_error

pytestmark = pytest.mark.usefixtures("place")
on_a_device = pytest.mark.parametrize("place", ["device"], indirect=True)
both_spaces = pytest.mark.parametrize("size", [2, 400], ids=["parameter space", "sample space"])


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(precision, "may_look", lambda tensor: False)
    yield
    hear_of_earlier_solves()


def hear_of_earlier_solves():
    solve(torch.ones(1, 2), torch.ones(1))


test_step_meets_the_contract = large.test_step_meets_the_contract
test_centred_step_meets_the_contract = large.test_centred_step_meets_the_contract
test_memory_that_cancels = large.test_kaczmarz_term_that_cancels_the_advantages
test_advantages_at_the_ends_of_float32 = large.test_advantages_at_the_ends_of_float32
test_tiny_ratios = large.test_tiny_ratios
test_huge_gradients = large.test_gradients_whose_squares_overflow_float32
test_several_right_hand_sides = large.test_several_right_hand_sides
test_zeros = large.test_zeros
test_step_that_cancels_to_nothing = large.test_step_that_cancels_to_nothing
test_non_finite_input_gives_nan = large.test_non_finite_input_gives_nan
test_centring_that_leaves_nothing = large.test_centring_that_leaves_nothing
test_several_outputs_a_sample = large.test_several_outputs_a_sample


def test_an_ordinary_system_needs_no_estimate(monkeypatch):
    monkeypatch.setattr(SampleSpace, "solve", None)
    large.check_step(*large.problem(64, masked=True), 0.1)


@pytest.mark.parametrize("size", [40, 400], ids=["parameter space", "sample space"])
@pytest.mark.parametrize("distinct", [1, 8, 32])
@pytest.mark.parametrize("decades", [0, 6], ids=["alike", "of many sizes"])
def test_a_step_is_within_the_promise_or_a_warning_follows(size, distinct, decades):
    """Copies of a few samples, so that a small system gives the step without any cancellation."""
    group, ratio = torch.arange(96) % distinct, torch.rand(96).double() + 0.5
    advantages, rows = torch.randn(96).double(), torch.randn(distinct, size).double()
    rows *= torch.logspace(0, -decades, distinct).unsqueeze(1)
    mass = ratio.view(-1, distinct).sum(0)
    means = (ratio * advantages).view(-1, distinct).sum(0) / mass
    warned = []
    for scale in torch.logspace(-1, 6, 22).tolist():
        h = scale * rows
        step = h.T @ torch.linalg.solve(h @ h.T + torch.diag(1e-5 * 96 / mass), means)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = solve(h[group], advantages, ratio=ratio, damping=1e-5)
            hear_of_earlier_solves()
        error = relative_error((ratio * x / 96) @ h[group], step)
        assert all("raise the damping" in str(each.message) for each in caught)
        assert scale > 1 if caught else error < 1e-4, (scale, error)
        warned.append(bool(caught))
    assert warned[-1] or decades


@on_a_device
@both_spaces
def test_a_negative_ratio_gives_nan_and_then_one_error(size):
    dense, ratio = torch.randn(30, size), torch.ones(30)
    ratio[3] = -1e-30
    assert solve(dense, torch.randn(30), ratio=ratio).isnan().all()
    with pytest.raises(ValueError, match="must not be negative, but was in an earlier solve"):
        hear_of_earlier_solves()


@on_a_device
def test_a_lost_damping_gives_nan_and_then_one_warning():
    with torch.inference_mode():
        x = solve(torch.randn(3, 60).repeat(10, 1), torch.randn(30), damping=1e-25)
    assert x.isnan().all()
    with pytest.warns(RuntimeWarning, match="earlier solve.*raise the damping"):
        hear_of_earlier_solves()
