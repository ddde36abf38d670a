"""fastclip.optim.RAT on two replicas."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fastclip
from fastclip.optim import RAT
from tests.optim.dense_rat import MEMORIES, DenseRAT, flat, minibatch, network, step


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("max_norm", [0.05, 100.0])
def test_replicas_take_the_mean_step(ranks, memory, max_norm):
    model, group = network(), ranks.pair.get_group()
    dense = DenseRAT(model, memory, max_norm=max_norm)
    optimizer = RAT(model.parameters(), memory=memory, max_norm=max_norm, replica_group=group)
    for seed, trouble in enumerate([None, "NaN", None, "no gradient", None]):
        batches = [minibatch(seed), None if trouble == "no gradient" else minibatch(10 + seed)]
        if trouble == "NaN":
            batches[1][1][0] = torch.nan
        else:
            dense.step(*batches)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            if batches[ranks.side] is None:
                optimizer.zero_grad()
                optimizer.step()
            else:
                step(model, optimizer, batches[ranks.side])
        assert all_reduce.call_count == 1
        dense.check(model)
    both = [torch.empty_like(flat(model)) for _ in range(2)]
    dist.all_gather(both, flat(model), group)
    assert torch.equal(*both)
    assert optimizer.skipped_steps == 1


def test_what_would_decide_on_one_rank_is_refused(ranks):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = RAT(model.parameters(), replica_group=ranks.pair.get_group())
    with pytest.raises(ValueError, match="too late for a Clipper"):
        fastclip.Clipper(optimizer, 1.0)
    scaler.scale(model(torch.ones(3)).sum() * (torch.inf if ranks.side else 1)).backward()
    with pytest.raises(RuntimeError, match="replica_group"):
        scaler.step(optimizer)
