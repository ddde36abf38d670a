"""A limit for each group, against float64."""

from math import inf, nan

import pytest
import torch
from torch import nn

import fastclip
from tests.oracle import assert_norm, assert_same, norm64, random_lists, scaler_at, wide

SHARED = object()


class Other(torch.optim.SGD):
    """A Clipper has no rule for it, and so clips in place."""


def stepper(front, groups, scaler=None, **options):
    if front == "optimizer":
        optimizer = fastclip.optim.SGD(groups, 1.0, **options)
        step = optimizer.step if scaler is None else lambda: scaler.step(optimizer)
        return optimizer, lambda: step() or optimizer.last_clip
    optimizer = (torch.optim.SGD if front == "clipper" else Other)(groups, 1.0)
    return optimizer, fastclip.Clipper(optimizer, scaler=scaler, **options).step


fronts = pytest.mark.parametrize("front", ["optimizer", "clipper", "in place"])


@fronts
def test_random_groups(target, front):
    for rng, tensors in list(random_lists(target, 31, [torch.float32, torch.float64]))[:20]:
        order, shared = rng.choice([2.0, 2.0, 1.0, inf, 3.0]), rng.choice([None, 0.5, 1e6])
        bound, scale = rng.choice([inf, 0.25]), rng.choice([None, 4.0])
        as_tensor = torch.tensor(0.25, device=target.device)
        limits = [0.125, *rng.choices([SHARED, SHARED, None, 1e6, as_tensor], k=rng.randrange(4))]
        rng.shuffle(limits)
        groups = [{"params": []} | ({} if x is SHARED else {"max_norm": x}) for x in limits]
        for tensor in tensors:
            rng.choice(groups)["params"].append(nn.Parameter(torch.zeros_like(tensor)))
        scaler = scale and scaler_at(scale, target.device)
        options = {"max_norm": shared, "norm_type": order, "clip_value": bound}
        _, step = stepper(front, groups, scaler, **options)
        for _ in range(2):  # The first step makes no state, but is the one that is checked.
            grads = []
            for group in groups:
                for weight in group["params"]:
                    weight.data.zero_()
                    weight.grad = torch.randn_like(weight)
                unscaled = [wide(each.grad) / (scale or 1) for each in group["params"]]
                grads.append([each.clamp(-bound, bound) for each in unscaled])
            result = step()
            scaler and scaler.update()

            def norm(tensors, order=order):
                return norm64(tensors, order) if tensors else 0.0

            pairs = list(zip(limits, grads, strict=True))
            together = norm([x for limit, each in pairs if limit is SHARED for x in each])
            applied = []
            for i, (limit, each) in enumerate(pairs):
                assert_norm(result.group_norms[i], norm(each))
                limit, size = (shared, together) if limit is SHARED else (limit, norm(each))
                factor = 1 if limit is None else min(float(limit) / (size + 1e-6), 1)
                applied += [x * factor for x in each]
            moved = [-wide(each) for group in groups for each in group["params"]]
            torch.testing.assert_close(moved, applied, rtol=3e-6, atol=0)
            assert_norm(result.total_norm, norm([x for each in grads for x in each]))
            assert result.final_norm.item() == pytest.approx(norm(applied), rel=3e-6)


def three(target, *limits):
    weights = [nn.Parameter(torch.zeros(2, device=target.device)) for _ in limits]
    for weight in weights:
        weight.grad = torch.tensor([3.0, 4.0], device=target.device)
    keys = [{} if each is SHARED else {"max_norm": each} for each in limits]
    return weights, [{"params": [w], **key} for w, key in zip(weights, keys, strict=True)]


@fronts
@pytest.mark.parametrize("fault", ["nan", "spike", "limit", "square"])
def test_there_is_one_skip_for_all(target, front, fault):
    limit = torch.tensor(nan if fault == "limit" else 1.0, device=target.device)
    weights, groups = three(target, limit, None, SHARED)
    weights[1].grad[0] = {"nan": nan, "square": 1e20}.get(fault, 3)
    # Each group's norm is under 6, and the norm of all is not.
    _, step = stepper(front, groups, max_norm=1.0, skip_above=6 if fault == "spike" else None)
    result = step()
    assert (result.skipped, result.found_inf) == (True, fault == "nan")
    assert_same([each.tolist() for each in weights], [[0.0, 0.0]] * 3)


@fronts
def test_a_threshold_follows_the_groups_that_share_it(target, front):
    weights, groups = three(target, 1.0, SHARED)
    _, step = stepper(front, groups, max_norm=fastclip.Percentile(50, 1, 9.0))
    step()
    weights[1].grad = torch.tensor([30.0, 40.0], device=target.device)
    assert step().max_norm == 5
    torch.testing.assert_close(weights[1].tolist(), [-6.0, -8.0])


@fronts
def test_the_key_may_be_assigned_between_steps(target, front):
    weights, groups = three(target, SHARED, SHARED)
    optimizer, step = stepper(front, groups, max_norm=2**0.5)
    for limit, sizes in [
        (SHARED, [1, 1]),
        (2.0, [2, 2**0.5]),
        (None, [5, 2**0.5]),
        (SHARED, [1, 1]),
    ]:
        optimizer.param_groups[0].pop("max_norm", None)
        optimizer.param_groups[0].update({} if limit is SHARED else {"max_norm": limit})
        for weight in weights:
            weight.data.zero_()
            weight.grad = torch.tensor([3.0, 4.0], device=target.device)
        assert (step().group_norms is None) == (limit is SHARED)
        assert [each.norm().item() for each in weights] == pytest.approx(sizes, rel=1e-5)


@fronts
def test_groups_whose_gradients_share_memory(target, front):
    weights, groups = three(target, 1.0, 2.0)
    weights[1].grad = weights[0].grad.view(2)
    stepper(front, groups, scaler_at(0.5, target.device))[1]()
    torch.testing.assert_close([each.tolist() for each in weights], [[-0.6, -0.8], [-1.2, -1.6]])
    assert front == "in place" or weights[0].grad.tolist() == [6, 8]


@fronts
def test_a_shared_norm_whose_square_float32_cannot_hold(target, front):
    weights, groups = three(target, 1.0, SHARED, SHARED)
    weights[1].grad *= 1e19
    result = stepper(front, groups, max_norm=1.0)[1]()
    assert (result.skipped, result.final_norm.item()) == (False, pytest.approx(2**0.5))
    torch.testing.assert_close(weights[1].tolist(), [-0.6, -0.8])
