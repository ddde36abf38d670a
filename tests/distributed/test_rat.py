"""fastclip.optim.RAT on two replicas."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fastclip
from fastclip.optim import RAT
from tests.optim.dense_rat import MEMORIES, DenseRAT, flat, minibatch, network, published, step


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize(
    "options",
    [{"max_norm": 0.05}, {"max_norm": 100.0}, {"max_norm": None, "max_kl": 1e-5}],
    ids=str,
)
def test_replicas_take_the_mean_step(ranks, memory, options):
    model, group = network(), ranks.pair.get_group()
    dense = DenseRAT(model, memory, **options)
    optimizer = published(model.parameters(), memory=memory, replica_group=group, **options)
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


def test_replicas_with_different_weights_are_refused_on_every_rank(ranks):
    model = network()
    optimizer = RAT(model.parameters(), replica_group=ranks.pair.get_group())
    start = model[2].bias.detach().clone()
    model[2].bias.detach().add_(1e-6 * ranks.side)
    before = flat(model)
    with pytest.raises(RuntimeError, match=r"ranks \[1\] .* other weights"):
        step(model, optimizer, minibatch(0))
    assert torch.equal(flat(model), before)
    model[2].bias.detach().copy_(start)
    step(model, optimizer, minibatch(0))
    assert not torch.equal(flat(model), before)


def test_replicas_stay_together_when_one_forgets_its_memory(ranks):
    model, group = network(), ranks.pair.get_group()
    optimizer = RAT(model.parameters(), replica_group=group)
    for seed in range(2):
        step(model, optimizer, minibatch(seed + 10 * ranks.side))
        if ranks.side:
            optimizer.reset()
    both = [torch.empty_like(flat(model)) for _ in range(2)]
    dist.all_gather(both, flat(model), group)
    assert torch.equal(*both)


def test_a_wrappers_replicas_must_share_their_trust_region(ranks):
    group, (inputs, advantages, _) = ranks.pair.get_group(), minibatch(ranks.side)
    model = torch.nn.parallel.DistributedDataParallel(network(), process_group=group)
    jac = fastclip.per_sample.jacobian(model.module, model, inputs)
    with pytest.raises(RuntimeError, match="own trust region"):
        RAT(model.parameters()).solve(jac, advantages)
    for options in ({"max_kl": None}, {"replica_group": group}):
        assert RAT(model.parameters(), **options).solve(jac, advantages).isfinite().all()
