"""grad_stats across ranks, against grad_stats of the whole tensors in one process."""

from math import inf, nan

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import fastclip
from tests.distributed.shards import agreed, from_shards, parameters_for, spread
from tests.distributed.test_dtensor import medley


def named(grads, prefix="p"):
    return {f"{prefix}{i % 3}.{i}": each for i, each in enumerate(parameters_for(grads))}


def assert_alike(stats, expected):
    assert stats.names == expected.names
    for field in ("norm", "min", "max", "zeros", "nonfinite", "numel", "total_norm"):
        got = agreed(getattr(stats, field))
        torch.testing.assert_close(got, getattr(expected, field), equal_nan=True)


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, None), (torch.complex64, 1)], ids=str)
def test_every_placement(ranks, dtype, depth):
    wholes, grads = medley(ranks, dtype)
    stats = fastclip.grad_stats(named(grads), depth=depth)
    assert_alike(stats, fastclip.grad_stats(named(wholes), depth=depth))


def test_zeros_and_overflows_count_once(ranks):
    wholes = torch.tensor([[0, 1, nan, 2], [0, -inf, 0, 3], [-1, -2, -3, -4]]).repeat(2, 1)
    layouts = [(Replicate(), Shard(0))] * 3 + [(Replicate(), Replicate())] * 3
    grads = [spread(x, ranks.grid, *each) for x, each in zip(wholes, layouts, strict=True)]
    assert_alike(fastclip.grad_stats(named(grads)), fastclip.grad_stats(named(list(wholes))))


def test_gradients_that_some_ranks_lack(ranks):
    wholes = [torch.tensor([3.0, -4.0]) for _ in range(4)]
    parameters = named([spread(each, ranks.grid, Shard(0), Replicate()) for each in wholes])
    _, on_one_replica, nowhere, moved = parameters.values()
    nowhere.grad, moved.grad = None, spread(wholes[3], ranks.grid, Replicate(), Replicate())
    if ranks.side:
        on_one_replica.grad = moved.grad = None
    expected = named(wholes)
    expected["p2.2"].grad = None
    assert_alike(fastclip.grad_stats(parameters), fastclip.grad_stats(expected))


def test_meshes_that_leave_ranks_out(ranks):
    wholes = [torch.randn(3), torch.randn(2)]
    grads = [spread(wholes[0], ranks.low, Shard(0)), spread(wholes[1], ranks.high, Replicate())]
    assert_alike(fastclip.grad_stats(named(grads)), fastclip.grad_stats(named(wholes)))


@pytest.mark.parametrize("stages", [False, True])
def test_a_partial_gradient_that_a_rank_lacks_is_refused_by_all(ranks, stages):
    parameter = torch.nn.Parameter(spread(torch.zeros(2), ranks.pair, Replicate()))
    if ranks.rank != 1 if stages else ranks.side == 0:
        parameter.grad = DTensor.from_local(torch.ones(2), ranks.pair, [Partial()])
    group = ranks.across.get_group() if stages else None
    with pytest.raises(RuntimeError, match="disagree on which gradients are None"):
        fastclip.grad_stats({"weight": parameter}, process_group=group)


def test_collectives_do_not_grow_with_the_list(ranks):
    for count in (1, 20):
        parameters = named([from_shards(ranks.pair, [1], [2]) for _ in range(count)])
        with CommDebugMode() as mode:
            fastclip.grad_stats(parameters)
        assert mode.get_total_counts() == 2


def test_every_rank_gets_the_rows_of_all_stages(ranks):
    stages = [[torch.randn(3), torch.tensor([nan, inf])], [], [torch.randn(2).double()], []]
    everything = {k: v for i, each in enumerate(stages) for k, v in named(each, f"é{i}").items()}
    own = named(stages[ranks.rank], f"é{ranks.rank}")
    stats = fastclip.grad_stats(own, process_group=dist.group.WORLD)
    assert_alike(stats, fastclip.grad_stats(everything))


def test_sharded_stages_with_a_scaler(ranks):
    scaler, stage = torch.amp.GradScaler("cpu", 4.0), ranks.across.get_local_rank()
    scaler.scale(torch.zeros(()))
    grad = from_shards(ranks.pair, *[([12], [16]), ([20], [48])][stage])
    stats = fastclip.grad_stats(
        named([grad], f"s{stage}"), scaler=scaler, process_group=ranks.across.get_group()
    )
    assert stats.to_dict(fields="norm") == {"s00.0/norm": 5, "s10.0/norm": 13}
    with pytest.raises(ValueError, match="more than once"):
        fastclip.grad_stats(named([grad]), process_group=dist.group.WORLD)
