"""fastclip.optim against torch's clip and unfused optimizers in float64."""

from math import inf, nan

import pytest
import torch
from torch import nn

import fastclip
from fastclip._backends.batch import Request
from fastclip._backends.choice import kernels_for
from fastclip._native import C
from fastclip._rules import RULES, TORCH_STORAGE, Method, Storage
from tests.oracle import (
    NONFINITE,
    assert_norm,
    assert_same,
    norm64,
    plant,
    random_lists,
    scaler_at,
    wide,
)

HALVES = [torch.bfloat16, torch.float16]
MASTER, REMAINDER, SCALES = "master_weight", "weight_remainder", "block_scales"
NAMES = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"]
STORAGES = [Storage(state_bits=8), Storage(), Storage(master_weights=True), TORCH_STORAGE]


def random_options(rng, name):
    options = {
        "lr": rng.choice([0.01, 0.3]),
        "weight_decay": rng.choice([0, 0.1]),
        "maximize": rng.random() < 0.3,
    }
    if name == "RMSprop":
        more = {"alpha": rng.choice([0.9, 0.5]), "momentum": rng.choice([0, 0.5])}
        return options | more | {"eps": 0.5, "centered": rng.random() < 0.5}
    if name == "Adagrad":
        return options | {"eps": 0.01, "lr_decay": rng.choice([0, 0.2])}
    if name != "SGD":
        betas = rng.choice([(0.9, 0.999), (0.0, 0.5)])
        return options | {"betas": betas, "eps": 0.01, "amsgrad": rng.random() < 0.4}
    momentum = [{}, {"momentum": 0.9}, {"momentum": 0.8, "dampening": 0.3}]
    return options | rng.choice([*momentum, {"momentum": 0.9, "nesterov": True}])


def exact(optimizer, weight):
    """The number that a weight stands for, with its master copy or its remainder."""
    state, own = optimizer.state.get(weight, {}), weight.detach().cpu()
    if REMAINDER not in state:
        return wide(state.get(MASTER, weight))
    remainder = state[REMAINDER].cpu()
    goal = torch.where(remainder > 0, torch.full_like(own, inf).copysign(own), 0)
    return wide(own) + (wide(own.nextafter(goal)) - wide(own)) * remainder.double().abs() / 256


def saved(optimizer):
    """Each parameter's state as a checkpoint has it."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return {weights[i]: state for i, state in optimizer.state_dict()["state"].items()}


def assert_near(actual, expected, dtype, rounding=None, floor=0.0):
    """float32 or float64 arithmetic on numbers of order one, and one rounding to store them."""
    slack = 1e-12 if dtype == torch.float64 else 3e-6
    rtol = slack + (rounding or torch.finfo(actual.dtype).eps / 2)
    torch.testing.assert_close(wide(actual), wide(expected), rtol=rtol, atol=slack + floor)


def step_and_compare(ours, name, factor=1.0, clip_value=inf, scale=1.0):
    """Steps `ours`, and torch's optimizer from the same state. A factor of None is a skip."""
    twins, groups = {}, []
    for group in ours.param_groups:
        for weight in group["params"]:
            twin = twins[weight] = nn.Parameter(exact(ours, weight))
            if weight.grad is not None and factor is not None:
                twin.grad = wide(weight.grad) / scale
                twin.grad = twin.grad.clamp(-clip_value, clip_value) * factor
        options = {"params": [twins[each] for each in group["params"]], "lr": float(group["lr"])}
        groups.append(group | options | {"fused": False, "foreach": False, "capturable": False})
    theirs = getattr(torch.optim, name)(groups)
    for weight, state in saved(ours).items():
        if state.get("step", 1) > 0:
            theirs.state[twins[weight]] = {
                k: wide(v) for k, v in state.items() if k not in (MASTER, REMAINDER)
            }
    theirs.step()
    ours.step()
    return twins, theirs


def compare(ours, twins, theirs, precision):
    states = saved(ours)
    for weight, twin in twins.items():
        state, rounding = states.get(weight, {}), None
        if REMAINDER in state:
            assert_near(exact(ours, weight), twin, precision, torch.finfo(weight.dtype).eps / 256)
            rounding = torch.finfo(torch.bfloat16).eps  # Either way, and not to the nearest.
        else:
            assert_near(weight, twin, precision)
        if MASTER in state:
            assert_near(state[MASTER], twin, precision)
            assert_same(weight.detach(), state[MASTER].to(weight.dtype))
        for key, value in theirs.state[twin].items() if state else ():
            if key == "step":
                assert isinstance(ours, torch.optim.SGD) or state[key] == value
            elif SCALES in ours.state[weight]:  # test_storage.py looks closer at the codes.
                assert_near(state[key], value, precision, 1 / 4, float(value.abs().max()) / 2**12)
            else:
                assert_near(state[key], value, precision, rounding)


@pytest.mark.parametrize("name", NAMES)
def test_random_steps(target, name):
    for turn, (rng, tensors) in enumerate(random_lists(target, 21)):
        weights = [nn.Parameter(each) for each in tensors]
        # Guard cells lie around each weight, and between the elements of some.
        bases = [(each._base, each._base.clone(), each) for each in tensors]
        split = rng.randint(0, len(weights))
        groups = [
            {"params": part, **random_options(rng, name)}
            for part in (weights[:split], weights[split:])
        ]
        groups[1]["lr"] = rng.choice([0.1, torch.tensor(0.125, device=target.device)])
        measures, storage = rng.random() < 0.8, STORAGES[turn % len(STORAGES)]
        masters = storage.master_weights
        for group in groups if name == "RMSprop" else ():
            group["centered"] &= masters  # From 16-bit state, torch would make NaN.
        order, max_norm = rng.choice([2.0, 2.0, 1.0, inf, 3.0]), rng.choice([0.5, 1e6])
        clip_value = rng.choice([inf, inf, 0.3]) if measures else inf
        policy = {"max_norm": max_norm, "norm_type": order, "clip_value": clip_value}
        ours = getattr(fastclip.optim, name)(groups, **(policy if measures else {}))
        ours._adopt(ours._policy, storage)
        skips = 0
        for _ in range(4 if target.examples > 6 else 2):
            for weight in weights:
                dtype = weight.dtype
                if storage != TORCH_STORAGE and dtype in HALVES and rng.random() < 0.3:
                    dtype, weight.grad_dtype = torch.float32, None
                layout = rng.choice([torch.preserve_format] * 4 + [torch.contiguous_format])
                grad = torch.randn_like(weight, dtype=dtype, memory_format=layout)
                weight.grad = grad if rng.random() < 0.85 else None
            grads = [each.grad for each in weights if each.grad is not None]
            skip = measures and rng.random() < 0.2 and plant(rng, grads, rng.choice(NONFINITE))
            clamped = [wide(grad).clamp(-clip_value, clip_value) for grad in grads]
            total = norm64(clamped, order) if grads else 0.0
            factor = min(max_norm / (total + 1e-6), 1) if measures else 1
            before = [grad.clone() for grad in grads]
            twins, theirs = step_and_compare(ours, name, None if skip else factor, clip_value)
            assert_same(grads, before)
            is_wide = all(each.dtype == torch.float64 for each in weights)
            compare(ours, twins, theirs, torch.float64 if is_wide else torch.float32)
            skips += skip
            assert ours.skipped_steps == skips
            if not measures:
                assert ours.last_clip is None
            elif not skip:
                assert_norm(ours.last_clip.total_norm, total)
        for base, before, view in bases:
            before.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(view)
            assert_same(base, before)


def one(values, target, dtype=torch.float32):
    return nn.Parameter(torch.tensor(values, dtype=dtype, device=target.device))


def test_every_element_of_a_16_bit_tensor_moves(target):
    weight = one([0.0] * 70, target, torch.bfloat16)
    optimizer = fastclip.optim.SGD([weight], 1.0, fused=True)
    weight.grad = torch.ones_like(weight)
    for _ in range(2):
        optimizer.step()
    assert weight.tolist() == [-2] * 70


@pytest.mark.parametrize("dampening", [0.0, 0.5])
def test_momentum_starts_after_a_first_step_that_overflows(target, dampening):
    weight = one([0.0], target)
    optimizer = fastclip.optim.SGD([weight], 0.25, 0.9, dampening, max_norm=10.0)
    for value in (inf, 1.0):
        weight.grad = torch.full_like(weight, value)
        optimizer.step()
    assert weight.item() == -0.25


def test_master_weights_keep_a_decay_that_bfloat16_loses(target):
    steps = 1000 if target.max_numel > 10**6 else 30
    weight = one([1.0], target, torch.bfloat16)
    optimizer = fastclip.optim.AdamW([weight], 1e-3, weight_decay=0.1, master_weights=True)
    weight.grad = torch.zeros_like(weight)
    for _ in range(steps):
        optimizer.step()
    expected = torch.tensor((1 - 1e-4) ** steps)
    assert optimizer.state[weight][MASTER].item() == pytest.approx(expected.item(), abs=2e-5)
    assert weight.item() == expected.bfloat16().item() < 1


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_whatever_overwrites_a_weight_is_what_the_next_step_starts_from(target, dtype):
    weight = one([1.0, 1.0], target, dtype)
    optimizer = fastclip.optim.SGD([weight], 2**-14, master_weights=True)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.data[0] = 3
    optimizer.step()
    assert optimizer.state[weight][MASTER].tolist() == [3 - 2**-14, 1 - 2**-13]


@pytest.mark.parametrize("max_norm", [1.0, 1e-9])
def test_the_largest_loss_scale(target, max_norm):
    weight, scaler = one([0.0, 0.0], target), scaler_at(2.0**127, target.device)
    optimizer = fastclip.optim.SGD([weight], 1.0, max_norm=max_norm, fused=True)
    true = torch.tensor([3e-9, 4e-9], dtype=torch.float64)
    for _ in range(2):
        weight.grad = (true * 2.0**127).float().to(target.device)
        scaler.step(optimizer)
        scaler.update()
    expected = -2 * true * min(max_norm / (5e-9 + 1e-6), 1)
    torch.testing.assert_close(wide(weight), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0}], ids=str)
def test_a_scalers_own_finding_skips_the_step(target, options):
    weight, scaler = one([0.0, 0.0], target), scaler_at(4.0, target.device)
    optimizer = fastclip.optim.Adam([weight], 1.0, fused=True, **options)
    for values in ([nan, 1], [3, 4], [inf, 1]):
        weight.grad = torch.tensor(values, device=target.device).float()
        scaler.unscale_(optimizer)
        weight.grad.nan_to_num_(0, 0, 0)
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(weight.tolist(), [-1.0, -1.0], rtol=1e-6, atol=0)
    assert optimizer.state[weight]["step"] == 1


def test_a_backward_pass_through_an_older_graph_raises(target):
    weight = one([1.0], target)
    optimizer = fastclip.optim.Adam([weight], max_norm=1.0)
    for _ in range(2):
        loss = weight.square().sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_weights_and_gradients_that_share_memory(target):
    memory, grad = (torch.ones(4, device=target.device) for _ in range(2))
    weights = [nn.Parameter(memory), nn.Parameter(memory[2:]), one([1.0] * 4, target)]
    optimizer = fastclip.optim.SGD(weights, 1.0, max_norm=0.25, norm_type=inf)
    for _ in range(2):
        for weight in weights:
            weight.grad = grad[: len(weight)]
        optimizer.step()
    torch.testing.assert_close(memory.tolist(), [0.5, 0.5, 0.0, 0.0], rtol=0, atol=2e-6)
    torch.testing.assert_close(weights[2].tolist(), [0.5] * 4, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_adagrads_first_sum(target, dtype):
    mine, twin = one([1.0, 2.0], target, dtype), one([1.0, 2.0], target, dtype)
    ours = fastclip.optim.Adagrad([mine], 0.5, initial_accumulator_value=3.0)
    ours.state.clear()
    mine.grad, twin.grad = torch.ones_like(mine), torch.ones_like(twin)
    ours.step()
    torch.optim.Adagrad([twin], 0.5, initial_accumulator_value=3.0).step()
    torch.testing.assert_close(mine, twin)


def test_centered_rmsprop_stays_finite_under_a_steady_gradient(target):
    """Its variance is then only rounding, and torch takes the root of a negative number."""
    weight = one([0.0] * 64, target)
    optimizer = fastclip.optim.RMSprop([weight], 1e-6, alpha=0.3, centered=True)
    weight.grad = torch.linspace(0.1, 1, 64, device=target.device)
    for _ in range(18):
        optimizer.step()
    assert weight.abs().max() < 18 * 1e-6 * 2**12


@pytest.mark.parametrize("overflows", [False, True])
def test_the_kernels_unscale_gradients_in_the_same_pass(target, overflows):
    if target.name == "torch":
        pytest.skip("it has no lists for kernels")
    dtypes = [torch.float32, torch.float64, *HALVES]
    weights = [one([1.0] * n, target, dtype) for dtype in dtypes for n in (3, 4500)]
    optimizer = fastclip.optim.SGD(weights, 0.25, master_weights=True)
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    for weight in weights:
        weight.grad = torch.full_like(weight, 12.0)
    weights[0].grad[0] = inf if overflows else 12.0
    method = Method(RULES[torch.optim.SGD], Storage(master_weights=True))
    tensors = C.direct_updates(optimizer.param_groups, optimizer.state, method, True)
    versions = [weight.grad._version for weight in weights]
    scale = torch.tensor(4.0, device=target.device)
    kernels_for(tensors)(tensors).run(Request(inf, scale, clip_value=2.0, max_norm=1.0))
    for weight, version in zip(weights, versions, strict=True):
        stays = weight.dtype == torch.float16
        assert weight.grad[1:].unique().tolist() == [12 if stays else 3]
        assert (weight.grad._version == version) == stays
        assert weight.unique().tolist() == [pytest.approx(1 if overflows else 0.75, abs=1e-6)]
    weights[1].grad = weights[1].grad.as_strided((4500,), (1,))
    weights[0].grad = weights[1].grad[:3]
    assert C.direct_updates(optimizer.param_groups, optimizer.state, method, True) is None
    assert C.direct_updates(optimizer.param_groups, optimizer.state, method, False) is not None


@pytest.mark.parametrize("shape", [(4, 1), (4, 1, 1), (4,)], ids=str)
def test_a_sparse_momentum_of_one_element_meets_a_dense_gradient(target, shape):
    weight = nn.Parameter(torch.zeros(shape, device=target.device))
    optimizer = fastclip.optim.SGD([weight], 1.0, momentum=0.5)
    grad = torch.zeros_like(weight)
    grad[1] = 1
    for weight.grad in (grad.to_sparse(1), torch.zeros_like(weight)):  # noqa: B020
        optimizer.step()
    assert weight.flatten().tolist() == [0, -1.5, 0, 0]
