"""Diagonal, KFAC and EKFAC against dense float64 matrices."""

import copy
import io

import pytest
import torch
from torch import nn

import fastclip
from fastclip import natural
from tests.natural import dense

KINDS = ["Diagonal", "KFAC", "EKFAC"]


def build(kind, model, decay=0.7, refresh=3):
    options = {} if kind == "Diagonal" else {"refresh": refresh}
    return getattr(natural, kind)(model, damping=0.05, decay=decay, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 2, 9])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-11)])
def test_running_estimate_matches_dense(kind, tokens, dtype, tolerance):
    model = dense.Tiny().to(dtype)
    fisher, batches = build(kind, model), []
    for _ in range(5):
        batches.append(dense.sample(tokens=tokens, dtype=dtype))
        fisher.update(dense.jacobian(model, batches[-1]))
        dense.assert_holds(fisher, dense.estimate(kind, model, batches, 0.7, 3), tolerance)


def test_diagonal_forgets_by_default():
    model = dense.Tiny()
    fisher, gradient = natural.Diagonal(model), torch.randn(92)
    for _ in range(2):
        fisher.update(jac := dense.jacobian(model, dense.sample()))
    torch.testing.assert_close(fisher.solve(gradient), gradient / (jac.diag() / 12 + 0.1))


@pytest.mark.parametrize("kind", ["KFAC", "EKFAC"])
def test_exact_for_a_linear_model_on_one_input(kind):
    model = nn.Linear(5, 4)
    batch = torch.randn(5).repeat(20, 1), torch.randint(4, (20,))
    fisher = build(kind, model)
    fisher.update(dense.jacobian(model, batch))
    dense.assert_holds(fisher, dense.fisher(model, batch))


def test_ekfac_is_nearer_the_fisher_matrix_than_kfac():
    model, batch = dense.Tiny(), dense.sample(30)
    errors = []
    for kind in ("EKFAC", "KFAC"):
        fisher = build(kind, model)
        fisher.update(dense.jacobian(model, batch))
        matrix = torch.stack([fisher.matvec(column) for column in torch.eye(92)])
        errors.append((matrix - dense.fisher(model, batch)).norm())
    assert errors[0] < errors[1]


@pytest.mark.parametrize("kind", KINDS)
def test_state_dict_continues_exactly(kind):
    model, gradient = dense.Tiny(), torch.randn(92)
    jacs = [dense.jacobian(model, dense.sample()) for _ in range(5)]
    first, second = build(kind, model), build(kind, model)
    for jac in jacs[:2]:
        first.update(jac)
    state, steps = first.state_dict(), [first.solve(gradient)]
    for jac in jacs[2:]:  # must not reach into the state already taken
        first.update(jac)
        steps.append(first.solve(gradient))
    torch.save(state, file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(second.solve(gradient), steps[0])
    for jac, step in zip(jacs[2:], steps[1:], strict=True):
        second.update(jac)
        assert torch.equal(second.solve(gradient), step)


def test_a_wrong_state_changes_nothing():
    model, batch = dense.Tiny(), dense.sample()
    fisher = natural.KFAC(model)
    fisher.update(dense.jacobian(model, batch))
    state = fisher.state_dict()
    for wrong, text in [
        (natural.EKFAC(model).state_dict(), "kind 'EKFAC'"),
        (natural.KFAC(nn.Linear(2, 2)).state_dict(), "shapes"),
        (state | {"format_version": 99}, "format version 99.*upgrade"),
        (state | {"blocks": [{"positions": (0,)}]}, "damaged"),
        (state | {"blocks": [{"positions": (0,), "scales": torch.ones(1)}]}, "wrong shape"),
        (state | {"blocks": [state["blocks"][0] | {"inputs": torch.ones(1, 1)}]}, "wrong shape"),
    ]:
        with pytest.raises(ValueError, match=text):
            fisher.load_state_dict(wrong)
    dense.assert_holds(fisher, dense.estimate("KFAC", model, [batch]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1.0])
def test_a_state_that_no_update_could_make_is_refused(kind, value):
    model, batch = dense.Tiny(), dense.sample()
    fisher = build(kind, model)
    fisher.update(dense.jacobian(model, batch))
    for index, block in enumerate(fisher.state_dict()["blocks"]):
        fields = {"scales", "mass", "scales_mass", "age"} & set(block)
        for field in fields if value < 0 else set(block) - {"positions", "transposed"}:
            state = copy.deepcopy(fisher.state_dict())
            if isinstance(block[field], torch.Tensor):
                state["blocks"][index][field].view(-1)[-1] = value
            else:
                state["blocks"][index][field] = value
            with pytest.raises(ValueError, match="NaN, inf or a negative"):
                fisher.load_state_dict(state)
    dense.assert_holds(fisher, dense.estimate(kind, model, [batch]))


@pytest.mark.parametrize("kind", ["KFAC", "EKFAC"])
@pytest.mark.parametrize("largest", [255, 2000])
def test_float32_keeps_the_damping_beside_large_inputs(kind, largest):
    model, inputs, targets = nn.Linear(64, 4), torch.rand(16, 64) * largest, torch.randn(16, 4)
    single, double = build(kind, model), build(kind, wide := copy.deepcopy(model).double())
    for fisher, layer, x in ((double, wide, inputs.double()), (single, model, inputs)):
        fn = lambda x, y, layer=layer: (layer(x) * y).sum()  # noqa: E731
        fisher.update(jac := fastclip.per_sample.jacobian(fn, layer, x, targets))
    restored = build(kind, model)
    restored.load_state_dict(single.state_dict())
    for gradient in (jac.rmatvec(torch.randn(16)), torch.randn(260)):
        for fisher in (single, restored):
            step = fisher.solve(gradient)
            assert step.dtype == torch.float32
            dense.assert_near(step, double.solve(gradient), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_is_not_finite_is_left_out(kind):
    model = dense.Tiny()
    good, bad = [dense.sample(), dense.sample()], dense.sample()
    bad[0][3] = torch.nan
    fisher = build(kind, model)
    fisher.update(dense.jacobian(model, bad))
    restored, vector = build(kind, model), torch.randn(92)
    restored.load_state_dict(fisher.state_dict())
    for each in (fisher, restored):
        for result in (each.solve(vector), each.cap_kl(vector, 1e-3), each.normalize(vector)):
            assert result.isnan().all()
    for batch in (good[0], bad, good[1]):
        fisher.update(dense.jacobian(model, batch))
    dense.assert_holds(fisher, dense.estimate(kind, model, good, 0.7, 3))


def test_print_lists_the_forms():
    model = dense.Tiny()
    fisher = natural.KFAC(model)
    fisher.update(dense.jacobian(model, dense.sample()))
    assert "Kronecker  first.weight, first.bias" in repr(fisher)
    assert "diagonal   gain" in repr(fisher)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch_changes_no_average(kind):
    model, batches = dense.Tiny(), [dense.sample(), dense.sample()]
    fisher = build(kind, model)
    for batch in batches:
        fisher.update(dense.jacobian(model, dense.sample(0)))
        fisher.load_state_dict(fisher.state_dict())
        fisher.update(dense.jacobian(model, batch))
    dense.assert_holds(fisher, dense.estimate(kind, model, batches, 0.7, 3))


def test_unused_layers_keep_their_estimate_and_frozen_ones_are_skipped():
    heads = nn.ModuleList(nn.Linear(5, 4) for _ in range(4))
    heads[3].requires_grad_(False)
    fisher, blocks = natural.KFAC(heads), []
    for head in heads[:2]:
        batch = torch.randn(5).repeat(20, 1), torch.randint(4, (20,))
        fisher.update(
            fastclip.per_sample.jacobian(
                lambda x, y, head=head: dense.log_prob(head(x), y), heads, *batch
            )
        )
        blocks.append(dense.fisher(head, batch))
    dense.assert_holds(fisher, torch.block_diag(*blocks, torch.zeros(24, 24).double()))


def test_factors_that_cannot_fit_are_refused():
    model = nn.Linear(2_000_000, 1)
    jac = fastclip.per_sample.jacobian(model, model, torch.ones(1, 2_000_000))
    with pytest.raises(torch.OutOfMemoryError, match=r"Kronecker factors.*weight"):
        natural.KFAC(model).update(jac)
