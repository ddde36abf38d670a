"""Ranks that hold disjoint parts of the gradient."""

from math import inf, nan
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import fastclip
from fastclip._distributed.exchange import device_of
from tests.distributed.shards import agreed, parameters_for, spread
from tests.oracle import assert_norm, norm64


@pytest.mark.parametrize("order", [2.0, 1.0, inf, 3.0, -2.0, 0.0])
def test_parts_combine_and_an_empty_list_joins(ranks, order):
    parts = [[torch.randn(3), torch.randn(2, 2)], [], [torch.randn(5).bfloat16()], [torch.randn(1)]]
    everything = [grad for part in parts for grad in part]
    expected = norm64(everything, order) if order else len(everything)
    own = [grad.clone() for grad in parts[ranks.rank]]
    options = {"norm_type": order, "process_group": dist.group.WORLD}
    assert_norm(agreed(fastclip.get_total_norm(own, **options)), expected)
    norm = fastclip.clip_grad_norm_(parameters_for(own), expected / 2, **options)
    assert_norm(agreed(norm), expected)
    for grad, before in zip(own, parts[ranks.rank], strict=True):
        torch.testing.assert_close(grad, before * (expected / 2 / (expected + 1e-6)))


@pytest.mark.parametrize("order", [2.0, inf, 0.0, -1.0])
@pytest.mark.parametrize("bad", [nan, inf])
def test_every_rank_finds_one_ranks_overflow(ranks, bad, order):
    grad = torch.tensor([bad if ranks.rank == 2 else 5.0, 5.0])
    clipper = fastclip.Clipper(
        parameters_for([grad]), 1.0, norm_type=order, clip_value=2.0, process_group=dist.group.WORLD
    )
    assert agreed(clipper.clip_().found_inf)
    assert grad[1] == 5


def test_stages_with_meshes_of_their_own(ranks):
    stages = [[torch.randn(5, 2), torch.randn(3)], [torch.randn(3, 3), torch.randn(2)]]
    sharded, plain = stages[ranks.across.get_local_rank()]
    parameters = parameters_for([spread(sharded, ranks.pair, Shard(0)), plain])
    norm = fastclip.clip_grad_norm_(parameters, inf, process_group=ranks.across.get_group())
    assert_norm(agreed(norm), norm64(stages[0] + stages[1]))


def test_a_group_that_would_count_twice_is_refused(ranks):
    grad = spread(torch.ones(4), ranks.pair, Shard(0))
    with pytest.raises(ValueError, match="more than once"):
        fastclip.get_total_norm(grad, process_group=dist.group.WORLD)


@pytest.mark.parametrize("group", ["world", dist.GroupMember.NON_GROUP_MEMBER])
def test_anything_but_a_group_is_refused(group):
    with pytest.raises(TypeError, match="`process_group` must be a ProcessGroup"):
        fastclip.clip_grad_norm_([], 1.0, process_group=group)


@pytest.mark.parametrize(
    ("config", "gradients", "bound", "device"),
    [
        ("cuda:nccl", "cuda:3", None, "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cuda:3", None, "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:2", "cuda:2"),
        ("cuda:nccl", "cpu", None, "cuda:1"),
        ("cpu:gloo,cuda:gloo", "cuda:3", None, "cpu"),
    ],
)
def test_norms_travel_on_the_gradients_gpu_or_else_the_groups(
    monkeypatch, config, gradients, bound, device
):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    group = SimpleNamespace(bound_device_id=bound and torch.device(bound))
    assert device_of(group, torch.device(gradients)) == torch.device(device)
