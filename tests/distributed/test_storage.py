"""Remainders and 8-bit moments on several ranks, and in their checkpoints."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fastclip
from tests.distributed.shards import agreed, whole
from tests.oracle import assert_same, through_a_file

every_form = pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.bfloat16, None), (torch.bfloat16, 8), (torch.float32, 8)], ids=str
)


def network(dtype):
    """No shard starts on a block. Of the last weight's two, only one is long enough for codes."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(91, 101), nn.Linear(101, 81)).to(dtype)


def adamw(parameters, bits, **options):
    return fastclip.optim.AdamW(parameters, 1e-3, max_norm=1.0, state_bits=bits, **options)


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(4 * step + dist.get_rank())
        x = torch.randn(2, 91, generator=generator).to(next(model.parameters()).dtype)
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(each.detach()).clone() for each in model.parameters()]


def checkpoint(model, optimizer, **options):
    return dict(
        zip(
            ("model", "optimizer"),
            get_state_dict(model, optimizer, options=StateDictOptions(**options)),
            strict=True,
        )
    )


def restore(model, optimizer, state, **options):
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**options),
    )


@every_form
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")  # It means `no_dist`.
def test_fsdp2_resumes_on_the_same_two_ranks_and_on_one(ranks, dtype, bits, tmp_path):
    def sharded():
        model = fully_shard(network(dtype), mesh=ranks.pair)
        return model, adamw(model.parameters(), bits)

    def loaded(model, optimizer, **where):
        dcp.load(state := checkpoint(model, optimizer), checkpoint_id=folder, **where)
        restore(model, optimizer, state)
        return model, optimizer

    folder, group = tmp_path / str(ranks.rank // 2), ranks.pair.get_group()
    original = sharded()
    train(*original, range(3))
    dcp.save(state := checkpoint(*original), checkpoint_id=folder, process_group=group)

    alone = network(dtype)
    alone = loaded(alone, adamw(alone.parameters(), bits), no_dist=True)
    for name, own in checkpoint(*alone)["optimizer"]["state"].items():
        for key, value in state["optimizer"]["state"][name].items():
            torch.testing.assert_close(own[key].float(), whole(value).float(), rtol=2**-8, atol=0)
    assert all(each.isfinite().all() for each in train(*alone, [3]))
    assert alone[1].state[alone[0][0].weight]["exp_avg"].itemsize == (1 if bits else 2)

    resumed = loaded(*sharded(), process_group=group)
    assert_same(train(*resumed, range(3, 5)), train(*original, range(3, 5)))


@every_form
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_resumes_bit_for_bit(ranks, dtype, bits, use_orig_params):
    def sharded():
        model = FullyShardedDataParallel(
            network(dtype), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        return model, adamw(model.parameters(), bits, process_group=model.process_group)

    original, resumed = sharded(), sharded()
    train(*original, range(3))
    restore(
        *resumed, copy.deepcopy(checkpoint(*original, full_state_dict=True)), full_state_dict=True
    )
    assert_same(train(*resumed, range(3, 5)), train(*original, range(3, 5)))


@every_form
def test_ddp_replicas_stay_equal(ranks, dtype, bits):
    model = DistributedDataParallel(network(dtype))
    torch.manual_seed(ranks.rank)
    for weight in train(model, adamw(model.parameters(), bits), range(3)):
        agreed(weight)


@every_form
def test_zero_resumes_bit_for_bit(ranks, dtype, bits):
    def zero():
        bound = partial(fastclip.optim.AdamW, process_group=dist.group.WORLD)
        return ZeroRedundancyOptimizer(model.parameters(), bound, max_norm=1.0, state_bits=bits)

    model = DistributedDataParallel(network(dtype))
    optimizer = zero()
    train(model, optimizer, range(3))
    for rank in range(4):
        optimizer.consolidate_state_dict(rank)
        if rank == ranks.rank:
            state = through_a_file(optimizer.state_dict())
    weights = copy.deepcopy(model.state_dict())
    expected = train(model, optimizer, range(3, 5))
    model.load_state_dict(weights)
    (optimizer := zero()).load_state_dict(state)
    assert_same(train(model, optimizer, range(3, 5)), expected)
