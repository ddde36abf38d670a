"""What each storage keeps, and how state passes from one to another."""

import copy
import pickle
from itertools import product

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclip
from fastclip._backends import reference_update
from fastclip._lists import updates
from tests.optim.test_tensors import peak_bytes
from tests.optim.twins import fill, held, ours, theirs, train, weights
from tests.oracle import assert_same, scaler_at, through_a_file, wide
from tests.semantic.test_optimizers import HALVES, NAMES, REMAINDER, SCALES, exact, saved

BFLOAT, HALF = HALVES
SHAPES = (67, 65), (5,)
MASTERS, CODED = {"master_weights": True}, {"state_bits": 8}
OPTIONS = {"default": {}, "masters": MASTERS, "coded": CODED}
every_storage = pytest.mark.parametrize("storage", OPTIONS.values(), ids=OPTIONS)


def copies(optimizer):
    return [nn.Parameter(each.detach().clone()) for each in held(optimizer)]


@pytest.mark.parametrize(
    ("dtype", "storage", "size"),
    [(BFLOAT, {}, 9), (HALF, {}, 9), (BFLOAT, CODED, 7.1), (torch.float32, CODED, 10.1)],
    ids=str,
)
def test_the_bytes_of_an_element_and_of_a_step(dtype, storage, size):
    (weight,) = weights(dtype, [(1024, 1024)])
    optimizer = ours("AdamW", [weight], max_norm=1.0, **storage)
    fill(optimizer, 0)
    first = peak_bytes(optimizer.step)
    state = sum(each.nbytes for each in optimizer.state[weight].values())
    assert (state + 2 * weight.nbytes) / weight.numel() == pytest.approx(size, abs=0.01)
    assert first < state + 1000
    assert peak_bytes(optimizer.step) < 1000


@pytest.mark.parametrize(("dtype", "wider"), [(BFLOAT, BFLOAT), (torch.float32,) * 2], ids=str)
def test_a_short_tensor_keeps_wider_moments(dtype, wider):
    optimizer = ours("Adam", weights(dtype, [(4095,), (4096,)]), **CODED)
    short, long = (optimizer.state[each] for each in train(optimizer, range(2)))
    assert (short["exp_avg"].dtype, long["exp_avg"].dtype) == (wider, torch.int8)


def test_bad_options_are_refused():
    for options in ({"state_bits": 4}, {"state_bits": 8.0}, CODED | MASTERS):
        with pytest.raises(ValueError, match="state_bits"):
            ours(**options)
    with pytest.raises(ValueError, match="differentiable"):
        ours(differentiable=True, **CODED)
    with pytest.raises(ValueError, match="for all groups"):
        ours(parameters=[{"params": weights(), **CODED}])
    assert ours(**CODED).defaults["state_bits"] == 8


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("dtype", "storage"), [(BFLOAT, {}), (HALF, CODED), (torch.float32, CODED)], ids=str
)
def test_a_resume_is_bit_for_bit(name, dtype, storage):
    parameters = weights(dtype, [*SHAPES, (20, 30, 3, 3)])
    parameters[2].data = parameters[2].data.contiguous(memory_format=torch.channels_last)
    original = ours(name, parameters, max_norm=1.0, **storage)
    train(original, range(3))
    resumed = ours(name, copies(original), max_norm=1.0, **storage)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    for mine, other in zip(resumed.state.values(), original.state.values(), strict=True):
        assert {k: v.dtype for k, v in mine.items()} == {k: v.dtype for k, v in other.items()}
    others = [resumed, pickle.loads(pickle.dumps(original)), copy.deepcopy(original)]
    expected = train(original, range(3, 6)), original.state_dict()["state"]
    for each in others:
        assert_same((train(each, range(3, 6)), each.state_dict()["state"]), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("source", "goal"), list(product([*OPTIONS, "torch"], OPTIONS)))
def test_a_state_loads_under_any_storage_and_keeps_what_that_can_hold(source, goal, dtype):
    parameters = weights(dtype, SHAPES)
    old = (
        theirs("Adam", parameters)
        if source == "torch"
        else ours("Adam", parameters, **OPTIONS[source])
    )
    train(old, range(3))
    new = ours(
        "Adam", [nn.Parameter(torch.zeros_like(each)) for each in parameters], **OPTIONS[goal]
    )
    new.load_state_dict(old.state_dict())
    for mine, other in zip(held(new), parameters, strict=True):  # The model comes second.
        mine.data.copy_(other)
        mine.grad = torch.zeros_like(mine)
    new.param_groups[0].update(lr=0.0, betas=(1 - 1e-9, 1 - 1e-9))
    new.step()
    assert_same(held(new), parameters)
    share = {"default": 2**-8, "masters": 1e-7, "coded": 1 / 8 + 2**-8}[goal]
    for mine, other in zip(held(new), parameters, strict=True):
        unit = torch.finfo(dtype).eps / 256
        assert_close(exact(new, mine), exact(old, other), rtol=unit, atol=2**-32)
        assert len(saved(new)[mine]) == 4
        for key in ("exp_avg", "exp_avg_sq"):
            expected = wide(saved(old)[other][key])
            floor = expected.abs().max() / 2**12 * (goal == "coded")
            assert_close(wide(saved(new)[mine][key]), expected, rtol=share, atol=floor)


def one_step_on(grad, weight, optimizer):
    weight.grad = torch.full_like(weight, grad)
    optimizer.step()


def test_float16_moments_from_a_master_run_do_not_underflow():
    weight = nn.Parameter(torch.ones(1, dtype=HALF))
    old, new = fastclip.optim.Adam([weight], **MASTERS), fastclip.optim.Adam([weight])
    one_step_on(2**-10, weight, old)
    new.load_state_dict(old.state_dict())
    one_step_on(0, weight, new)
    assert weight.item() == pytest.approx(0.9983, abs=5e-4)


@every_storage
@pytest.mark.parametrize("numel", [1, 4096])
def test_the_state_follows_a_change_of_dtype(storage, numel):
    model = nn.ParameterList([torch.ones(numel, dtype=HALF)])
    optimizer = fastclip.optim.Adam(model, **storage)
    one_step_on(0, model[0], optimizer)
    model.float()
    for grad in (1e-3, 0):
        one_step_on(grad, model[0], optimizer)
    assert (model[0] - 0.9987).abs().max() < 2e-4
    if numel == 1:
        assert [each.dtype for each in optimizer.state[model[0]].values()] == [torch.float32] * 3
    model.bfloat16()
    one_step_on(0, model[0], optimizer)
    assert (model[0].float() - 0.998).abs().max() < 4e-3


def edit(optimizer, change, keys=("exp_avg", "exp_avg_sq")):
    """As Gaussian splatting adds and prunes its points."""
    (old,) = held(optimizer)
    state, new = optimizer.state.pop(old), nn.Parameter(change(old.detach(), 1))
    state |= {key: change(state[key], 0) for key in keys or state.keys() - {"step"}}
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], state


@every_storage
@pytest.mark.parametrize("keys", [("exp_avg", "exp_avg_sq"), None], ids=["moments", "all"])
@pytest.mark.parametrize("rows", [10, 1500])
def test_a_parameter_that_is_grown_by_hand_keeps_training(storage, keys, rows):
    def grown(tensor, value):
        return torch.cat([tensor, torch.full((1400, *tensor.shape[1:]), value, dtype=BFLOAT)])

    def grown_wide(tensor, value):
        return grown(tensor, value).float()

    (start,) = weights(BFLOAT, [(rows, 3)])
    mine, base = ours("Adam", [start], **storage), theirs("Adam", [nn.Parameter(start.float())])
    for optimizer, change in ((mine, grown), (base, grown_wide)):
        train(optimizer, range(3))
        edit(optimizer, change, keys)
        train(optimizer, range(3, 6))
    assert (exact(mine, *held(mine)) - held(base)[0]).abs().mean() < 0.01


def test_codes_that_have_lost_their_scales_are_refused():
    def pruned_and_grown(x, _):
        return torch.cat([x[32:], torch.zeros_like(x[:64])])

    for change in (lambda x, _: x[100:], lambda x, _: x.roll(5, 0).float(), pruned_and_grown):
        optimizer = ours("Adam", weights(shapes=[(2000, 3)]), **CODED)
        train(optimizer, range(2))
        edit(optimizer, change)
        with pytest.raises(ValueError, match="removed or moved"):
            train(optimizer, [2])
    optimizer = ours("Adam", weights(shapes=[(2000, 3)]), **CODED)
    del optimizer.state[train(optimizer, [0])[0]][SCALES]
    with pytest.raises(ValueError, match="holds codes"):
        train(optimizer, [1])


def test_values_that_take_the_place_of_codes_are_values():
    optimizer = ours("SGD", weights(shapes=[(4096,)]), **CODED)
    (weight,) = train(optimizer, [0])
    optimizer.state[weight]["momentum_buffer"], before = torch.full((4096,), 1.5), weight.clone()
    one_step_on(0, weight, optimizer)
    assert_close(weight, before - 0.1 * 0.9 * 1.5)


def test_a_slot_that_is_switched_on_later_and_a_first_sum():
    mine = ours("Adagrad", weights(shapes=SHAPES), initial_accumulator_value=4.0, **CODED)
    mine.state.clear()
    base = theirs("Adagrad", weights(shapes=SHAPES), initial_accumulator_value=4.0)
    assert_close(train(mine, [0]), train(base, [0]))
    optimizer = ours("Adam", weights(shapes=SHAPES), **CODED)
    train(optimizer, [0])
    optimizer.param_groups[0]["amsgrad"] = True
    weight, _ = train(optimizer, [1])
    state = saved(optimizer)[weight]
    assert_same(state["max_exp_avg_sq"], state["exp_avg_sq"])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("storage", [{}, CODED], ids=str)
@pytest.mark.parametrize("shape", [(301, 67), (1, 3, 8224), (2, 8225)], ids=str)
def test_no_bit_depends_on_the_pieces_of_a_step(monkeypatch, backend, storage, shape):
    def stepped(limit):
        monkeypatch.setitem(reference_update._AT_ONCE, "cpu", limit)
        monkeypatch.setattr(updates, "_STAGED", limit)
        optimizer = ours("Adam", weights(BFLOAT, [shape]), **storage)
        for step in range(2):
            fill(optimizer, step)
            (weight,) = held(optimizer)
            weight.grad = weight.grad.mT.contiguous().mT
            with fastclip.use_backend(backend):
                optimizer.step()
        return weight, optimizer.state[weight]

    assert_same(stepped(8192), stepped(1 << 20))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
@pytest.mark.parametrize("storage", [{}, CODED], ids=str)
def test_sparse_gradients_train_and_resume(name, storage):
    (table,) = weights(BFLOAT, [(20, 300)])
    mine, base = ours(name, [table], **storage), theirs(name, [nn.Parameter(table.float())])
    for step in range(4):
        if step == 2:
            resumed = ours(name, copies(mine), **storage)
            resumed.load_state_dict(mine.state_dict())
        grad = torch.randn_like(table).to_sparse(1)  # With every row, so torch's rule is ours.
        for optimizer in (mine, base, resumed) if step >= 2 else (mine, base):
            (weight,) = held(optimizer)
            weight.grad = grad.to_dense().float() if optimizer is base else grad
            optimizer.step()
    assert (exact(mine, table) - held(base)[0]).abs().mean() < 0.005
    assert_same(exact(resumed, *held(resumed)), exact(mine, table))


def test_float16_weights_go_with_a_stock_scaler():
    weight, scaler = nn.Parameter(torch.ones(2, dtype=HALF)), scaler_at(1024.0)
    weight.grad = torch.full_like(weight, 256)
    scaler.step(fastclip.optim.SGD([weight], 1.0))
    assert weight.tolist() == [0.75, 0.75]


def test_a_damaged_remainder_is_refused():
    optimizer = ours(parameters=weights(BFLOAT))
    train(optimizer, [0])
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0][REMAINDER] = state["state"][0][REMAINDER][1:]
    with pytest.raises(ValueError, match=REMAINDER):
        optimizer.load_state_dict(state)
