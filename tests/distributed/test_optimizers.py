"""fastclip.optim on several ranks, against torch's clip and optimizer in one process."""

import copy
from functools import partial
from math import inf

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import fastclip
from fastclip._lists import updates
from tests.distributed.shards import agreed, from_shards, whole
from tests.distributed.test_training import LAYOUTS, Layout, assert_same_weights, network
from tests.oracle import assert_same, scaler_at, through_a_file

SETTINGS = {"lr": 0.1, "eps": 1e-2}
MAX_NORM = 0.1
ADAPTIVE = {"max_norm": fastclip.Percentile(30, 2, MAX_NORM), "master_weights": True}


def data(step, dtype=torch.float32):
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(8, width, generator=generator).to(dtype) for width in (6, 3))


def step_alone(model, optimizer, step):
    x, y = data(step)
    optimizer.zero_grad()
    mse_loss(model(x), y).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    assert norm > MAX_NORM
    optimizer.step()
    return norm


def train(ranks, model, optimizer, steps, overflow=None):
    for step in steps:
        x, y = (each.chunk(4)[ranks.rank] for each in data(step, next(model.parameters()).dtype))
        (mse_loss(model(x), y) * (inf if step == overflow else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(each.detach()).clone() for each in model.parameters()]


@pytest.mark.parametrize("name", LAYOUTS)
def test_they_train_and_skip_as_one_process_would(ranks, name):
    alone = network()
    layout = Layout(name, ranks, copy.deepcopy(alone))
    reference = torch.optim.AdamW(alone.parameters(), **SETTINGS)
    parameters = list(layout.held.parameters())
    optimizer = fastclip.optim.AdamW(
        parameters, **SETTINGS, max_norm=MAX_NORM, process_group=layout.process_group
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(updates, "update_in_torch")  # The kernels must take every shard.
        for step in range(5):
            layout.backward(*data(step), lambda loss: loss)
            overflows = step in (0, 2)
            if overflows and (name == "ddp" or ranks.side == 0):
                grad = parameters[0].grad
                getattr(grad, "to_local", grad.detach)().fill_(inf)
            optimizer.step()
            optimizer.zero_grad()
            assert agreed(optimizer.last_clip.skipped) == overflows
            if not overflows:
                expected = step_alone(alone, reference, step)
                torch.testing.assert_close(agreed(optimizer.last_clip.total_norm), expected)
    assert optimizer.skipped_steps == 2
    assert_same_weights(layout.held, alone)


def sharded(ranks, dtype):
    model = network().to(dtype)
    fully_shard(model[0], mesh=ranks.line)
    fully_shard(model, mesh=ranks.line)
    return model, fastclip.optim.AdamW(model.parameters(), **SETTINGS, **ADAPTIVE)


@pytest.mark.parametrize("form", ["sharded", "flattened", "full", "broadcast"])
def test_fsdp2_resumes_bit_for_bit(ranks, form, tmp_path):
    options = StateDictOptions(
        flatten_optimizer_state_dict=form == "flattened",
        full_state_dict=form in ("full", "broadcast"),
        broadcast_from_rank0=form == "broadcast",
    )
    original, resumed = (sharded(ranks, torch.bfloat16) for _ in range(2))
    train(ranks, *original, range(4), overflow=2)
    keys = "model", "optimizer"
    state = dict(zip(keys, get_state_dict(*original, options=options), strict=True))
    if form == "broadcast" and ranks.rank > 0:
        state = {key: {} for key in keys}
    elif options.full_state_dict:
        state = through_a_file(state)
    else:
        dcp.save(state, checkpoint_id=tmp_path)
        state = dict(zip(keys, get_state_dict(*resumed, options=options), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(resumed[0], state["model"], options=options)
    set_optimizer_state_dict(*resumed, state["optimizer"], options=options)

    assert_same(train(ranks, *resumed, range(4, 6)), train(ranks, *original, range(4, 6)))
    assert resumed[1].last_clip.to_dict() == original[1].last_clip.to_dict()
    assert resumed[1].skipped_steps == 1
    copies = [
        [whole(state["master_weight"]) for state in optimizer.state.values()]
        for _, optimizer in (resumed, original)
    ]
    assert_same(*copies)


def test_whole_state_is_refused_for_a_sharded_parameter(ranks):
    model, optimizer = sharded(ranks, torch.float32)
    train(ranks, model, optimizer, [0])
    for state in optimizer.state.values():
        state["exp_avg"] = whole(state["exp_avg"])
    with pytest.raises(ValueError, match="placements"):
        train(ranks, model, optimizer, [1])


def zero_over(model, **options):
    bound = partial(fastclip.optim.AdamW, process_group=dist.group.WORLD, **options)
    return ZeroRedundancyOptimizer(model.parameters(), bound, **SETTINGS)


# With one layer, two of the ranks have no parameter.
@pytest.mark.parametrize("layers", [5, 1])
def test_zero_trains_as_one_process_would(ranks, layers):
    alone = network() if layers == 5 else nn.Linear(6, 3)
    model = DistributedDataParallel(copy.deepcopy(alone))
    optimizer = zero_over(model, max_norm=MAX_NORM)
    reference = torch.optim.AdamW(alone.parameters(), **SETTINGS)
    train(ranks, model, optimizer, range(4), overflow=1)
    for step in (0, 2, 3):
        norm = step_alone(alone, reference, step)
    torch.testing.assert_close(agreed(optimizer.optim.last_clip.total_norm), norm)
    assert_same_weights(model.module, alone)


@pytest.mark.parametrize("into", ["a new one", "itself", "a plain optimizer"])
def test_zeros_checkpoint_has_the_histories(ranks, into):
    model = DistributedDataParallel(network().bfloat16())
    optimizer = zero_over(model, **ADAPTIVE)
    train(ranks, model, optimizer, range(4), overflow=2)
    for rank in range(4):
        optimizer.consolidate_state_dict(rank)
        if rank == ranks.rank:
            state = optimizer.state_dict()
    state["state"] = copy.deepcopy(state["state"])  # This rank's tensors are the live ones.
    weights = copy.deepcopy(model.state_dict())
    expected = train(ranks, model, optimizer, range(4, 7), overflow=5)
    limit = optimizer.optim.last_clip.max_norm

    if into == "a new one":
        optimizer, state = zero_over(model, **ADAPTIVE), through_a_file(state)
    elif into == "a plain optimizer":
        optimizer = fastclip.optim.AdamW(model.parameters(), **ADAPTIVE)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    inner = getattr(optimizer, "optim", optimizer)
    assert inner.skipped_steps == 1
    assert_same(train(ranks, model, optimizer, range(4, 7), overflow=5), expected)
    torch.testing.assert_close(inner.last_clip.max_norm, limit)
    assert inner.skipped_steps == 2


def test_zero_without_a_bound_group_is_refused(ranks):
    make, ours = partial(ZeroRedundancyOptimizer, list(network().parameters())), fastclip.optim.SGD
    for build in (
        lambda: make(ours, max_norm=1.0, process_group=dist.group.WORLD),
        lambda: make(partial(ours, max_norm=1.0)),
        lambda: make(ours, max_skips=3),
        lambda: setattr(make(ours, master_weights=True).optim, "max_norm", 1.0),
    ):
        with pytest.raises(ValueError, match=r"functools\.partial"):
            build()
    optimizer = make(partial(ours, process_group=dist.group.WORLD), max_norm=1.0)
    optimizer.add_param_group({"params": list(network().parameters())})
    assert optimizer.optim.max_norm == 1.0
    with pytest.raises(ValueError, match="for all groups"):
        optimizer.add_param_group({"params": list(network().parameters()), "clip_value": 2.0})


def test_zero_keeps_a_groups_limit_apart_from_the_constructors(ranks):
    weights = [nn.Parameter(torch.zeros(2)) for _ in range(4)]
    groups = [{"params": [each]} for each in weights[:3]]
    groups[0]["max_norm"] = 2.0
    bound = partial(fastclip.optim.SGD, process_group=dist.group.WORLD)
    optimizer = ZeroRedundancyOptimizer(groups, bound, lr=1.0, max_norm=3**0.5, max_skips=5)
    optimizer.add_param_group({"params": weights[3:]})
    for weight in weights:
        weight.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert [each.norm().item() for each in weights] == pytest.approx([2, 1, 1, 1])
    with pytest.raises(ValueError, match="measures its own steps"):
        fastclip.Clipper(optimizer, 1.0)
    del optimizer.param_groups[0]["max_norm"]
    optimizer.step()
    assert weights[0].norm().item() == pytest.approx(2 + 3**0.5 / 2)


def test_zero_passes_a_scalers_overflows_on(ranks):
    weights, scaler = [nn.Parameter(torch.zeros(1)) for _ in range(2)], scaler_at(1024.0)
    bound = partial(fastclip.optim.SGD, process_group=dist.group.WORLD, max_norm=1, max_skips=1)
    optimizer = ZeroRedundancyOptimizer(weights, bound, lr=1.0)

    def step(first):
        optimizer.zero_grad()
        scaler.scale(first * weights[0] + 4 * weights[1]).backward()
        scaler.step(optimizer)
        scaler.update()

    step(inf)
    with pytest.raises(RuntimeError, match="max_skips=1"):
        step(inf)
    step(3)
    assert [each.item() for each in weights] == pytest.approx([-0.6, -0.8])
    assert ([each.grad.item() for each in weights], scaler.get_scale()) == ([3, 4], 512)


def test_a_gradient_that_is_a_pending_sum(ranks):
    weight = nn.Parameter(from_shards(ranks.pair, [0.0], [0.0]))
    weight.grad = DTensor.from_local(torch.tensor([1.5, 2.0]), ranks.pair, [Partial()])
    fastclip.optim.SGD([weight], 1.0, max_norm=1.0).step()
    assert whole(weight).tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("layout", ["DTensor", "stages"])
def test_a_limit_for_each_group_across_ranks(ranks, layout):
    def gradient():
        if layout == "DTensor":
            return from_shards(ranks.pair, [3.0], [4.0])
        return torch.tensor([3.0 + ranks.side])

    weights = [nn.Parameter(torch.zeros_like(gradient())) for _ in range(2)]
    groups = [{"params": [w], "max_norm": limit} for w, limit in zip(weights, [1, 2], strict=True)]
    group = None if layout == "DTensor" else ranks.pair.get_group()
    optimizer = fastclip.optim.SGD(groups, 1.0, process_group=group)
    for weight in weights:
        weight.grad = gradient()
    optimizer.step()
    assert optimizer.last_clip.group_norms.tolist() == [5, 5]
    found = [getattr(each, "_local_tensor", each).item() for each in weights]
    assert found == pytest.approx([-(3 + ranks.side) / 5 * limit for limit in (1, 2)])
    if layout == "stages":
        if ranks.side:
            optimizer.add_param_group({"params": [torch.zeros(1)]})
        with pytest.raises(RuntimeError, match="same number of groups"):
            optimizer.step()
