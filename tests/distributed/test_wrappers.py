"""FSDP1, its scaler, skips and checkpoints, on real ranks."""

import copy
import tempfile
import warnings
from math import inf

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import fastclip
from tests.distributed.shards import agreed, from_shards, parameters_for, whole
from tests.oracle import assert_same

both_kinds = pytest.mark.parametrize("use_orig_params", [False, True])


def fsdp1(ranks, model, use_orig_params, strategy="FULL_SHARD"):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `NO_SHARD` sharding strategy is deprecated")
        return FullyShardedDataParallel(
            model,
            process_group=ranks.pair.get_group(),
            sharding_strategy=ShardingStrategy[strategy],
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )


def zero_layer():
    layer = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def backward(model, scale=lambda loss: loss):
    """The gradient is [3, 4]."""
    scale(model(torch.tensor([3.0, 4.0])).sum()).backward()


@both_kinds
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
def test_fsdp1_needs_its_group(ranks, use_orig_params, strategy):
    model = fsdp1(ranks, zero_layer(), use_orig_params, strategy)
    for _ in ("before the first forward pass", "after it"):
        with pytest.raises(ValueError, match="process_group"):
            fastclip.Clipper(torch.optim.SGD(model.parameters()), 1.0)
        with pytest.raises(ValueError, match="process_group"):
            fastclip.optim.SGD(model.parameters(), max_norm=1.0)
        model.zero_grad()
        backward(model)
    with pytest.raises(ValueError, match="norm would be one rank's"):
        fastclip.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="one rank's statistics"):
        fastclip.grad_stats(model)

    group = {"process_group": model.process_group}
    stats = fastclip.grad_stats(model, **group)
    assert stats.names == ["weight" if use_orig_params else "_flat_param"]
    assert stats.total_norm == 5
    assert fastclip.Clipper(model, **group).clip_().total_norm == 5
    fastclip.optim.SGD(model.parameters(), 1.0, max_norm=1.0, **group).step()
    assert model(torch.eye(2)).flatten().tolist() == pytest.approx([-0.6, -0.8])


@both_kinds
@pytest.mark.parametrize("module", ["Linear", "LayerNorm"])
def test_fsdp1_that_shards_nothing_is_taken(ranks, use_orig_params, module):
    alone = zero_layer() if module == "Linear" else nn.LayerNorm(2)
    model = fsdp1(ranks, copy.deepcopy(alone), use_orig_params, "NO_SHARD")
    clipper = fastclip.Clipper(model)
    for each in (alone, model):
        backward(each)
    expected = nn.utils.clip_grad_norm_(alone.parameters(), inf)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(fastclip.clip_grad_norm_(model.parameters(), inf), expected)
    torch.testing.assert_close(clipper.clip_().total_norm, expected)
    fastclip.optim.SGD(model.parameters(), max_norm=1.0).step()


def test_fsdp1_is_taken_while_it_shows_the_whole_gradients(ranks):
    model = fsdp1(ranks, nn.Sequential(nn.LayerNorm(2), zero_layer()), True)
    backward(model)
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        assert agreed(fastclip.Clipper(model).clip_().total_norm) > 0


@both_kinds
def test_fsdp1_around_only_a_part_is_seen(ranks, use_orig_params):
    whole_part = fsdp1(ranks, nn.Linear(2, 2), use_orig_params, "NO_SHARD")
    model = nn.Sequential(nn.Linear(2, 2), whole_part, fsdp1(ranks, zero_layer(), use_orig_params))
    with pytest.raises(ValueError, match="process_group"):
        fastclip.Clipper(model, 1.0)


@both_kinds
@pytest.mark.parametrize("front", ["Clipper", "optim", "optim, unscaled first", "optim, stock"])
def test_an_overflow_on_one_rank_lowers_every_scale(ranks, use_orig_params, front):
    model = fsdp1(ranks, zero_layer(), use_orig_params)
    group = {"process_group": model.process_group}
    scaler = ShardedGradScaler("cpu", init_scale=1024.0, **group)
    if front == "optim, stock":
        scaler = torch.amp.GradScaler("cpu", 1024.0)
    if front == "Clipper":
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        step = fastclip.Clipper(optimizer, 1.0, scaler=scaler, **group).step
    else:
        optimizer = fastclip.optim.SGD(model.parameters(), 1.0, max_norm=1.0, **group)

        def step():
            if front == "optim, unscaled first":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)

    for overflows, expected in ((True, [0, 0]), (False, [-0.6, -0.8])):
        optimizer.zero_grad()
        backward(model, scaler.scale)
        if overflows and ranks.side:
            next(model.parameters()).grad.fill_(inf)
        step()
        scaler.update()
        assert scaler.get_scale() == 512
        with torch.no_grad():
            assert model(torch.eye(2)).flatten().tolist() == pytest.approx(expected)


def test_a_group_of_fsdp1_shards_that_is_added_later_is_refused(ranks):
    optimizer = fastclip.optim.SGD(parameters_for([torch.ones(1)]), max_norm=1.0)
    optimizer.step()
    backward(model := fsdp1(ranks, zero_layer(), False))
    optimizer.add_param_group({"params": model.parameters()})
    with pytest.raises(ValueError, match="process_group"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:Please use DTensor instead")  # FSDP1 makes a ShardedTensor.
def test_a_checkpoint_where_one_shard_is_all_frozen(ranks):
    layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    layers[0].requires_grad_(False)
    model = fsdp1(ranks, layers, True)
    optimizer = fastclip.optim.Adam(
        model.parameters(), max_norm=1.0, process_group=model.process_group
    )
    backward(model)
    optimizer.step()
    optimizer.zero_grad()
    norm = optimizer.last_clip.total_norm
    assert bool(optimizer.state) == (ranks.side == 1)
    assert list(get_state_dict(model, optimizer)[1]["state"]) == ["1.weight"]
    assert optimizer.last_clip.total_norm == norm


def test_the_sharded_scaler_is_refused_with_a_norm_of_one_rank(ranks):
    optimizer = torch.optim.SGD(parameters_for([torch.ones(1)]))
    with pytest.raises(ValueError, match="process_group"):
        fastclip.Clipper(optimizer, 1.0, scaler=ShardedGradScaler("cpu"))


@pytest.mark.parametrize("front", ["Clipper", "optim"])
@pytest.mark.parametrize("layout", ["DTensor", "stages"])
def test_ranks_skip_a_spike_and_give_up_together(ranks, front, layout):
    def gradient(*shards):
        if layout == "DTensor":
            return from_shards(ranks.pair, *([x] for x in shards))
        return torch.tensor([float(shards[ranks.side])])

    (weight,) = parameters_for([gradient(0, 0)])
    options = {"skip_above": 10.0, "max_skips": 2}
    options["process_group"] = None if layout == "DTensor" else ranks.pair.get_group()
    if front == "Clipper":
        stepper = fastclip.Clipper(torch.optim.SGD([weight], 1.0), **options)
    else:
        stepper = fastclip.optim.SGD([weight], 1.0, **options)
    # No shard of the first is a spike by itself.
    for shards in ((8, 8), (3, 4), (1, 50), (inf, 1)):
        weight.grad = gradient(*shards)
        stepper.step()
    assert agreed(stepper.skipped_steps) == 3
    weight.grad = gradient(1, 50) if ranks.side or layout == "DTensor" else None
    with pytest.raises(RuntimeError, match="in a row"):
        stepper.step()
    assert getattr(weight, "_local_tensor", weight).item() == -3 - ranks.side


def master_step(model):
    master = fastclip.MasterWeights(model)
    return fastclip.Clipper(torch.optim.SGD(master.parameters(), 1.0), master=master).step


def test_master_weights_keep_a_broadcast(ranks):
    model = zero_layer().bfloat16()
    nn.init.constant_(model.weight, 10 + ranks.rank)
    step = master_step(model)
    dist.broadcast(model.weight.detach(), 0)
    model.weight.grad = torch.tensor([[3.0, 4.0]]).bfloat16()
    step()
    assert model.weight.tolist() == [[7, 6]]


def test_master_weights_keep_a_checkpoint_loaded_in_place(ranks):
    model = nn.Linear(2, 4, bias=False).bfloat16()
    nn.init.constant_(model.weight, 10)
    fully_shard(model, mesh=ranks.line)
    step = master_step(model)
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        checkpoint.save(model.state_dict(), checkpoint_id=folder[0])
        for _ in range(2):
            model(torch.tensor([3.0, 4.0]).bfloat16()).sum().backward()
            step()
            assert_same(whole(model.weight), torch.tensor([[7, 6]] * 4).bfloat16())
            checkpoint.load(model.state_dict(), checkpoint_id=folder[0])
        dist.barrier()
