"""The drop-ins on DTensor gradients."""

from itertools import chain
from math import inf, nan
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.profiler import ProfilerActivity, profile

import fastclip
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.reference import TorchBatch
from tests.distributed.shards import agreed, from_shards, parameters_for, spread, whole
from tests.oracle import assert_norm, assert_same, norm64


def clip(grads, max_norm=1.0, order=2.0):
    return agreed(fastclip.clip_grad_norm_(parameters_for(grads), max_norm, order))


def medley(ranks, dtype=torch.float32):
    """Whole gradients, and the same under every kind of placement."""
    layouts = [
        ((7, 3), ranks.line, Shard(0)),
        ((1, 5), ranks.line, Shard(0)),
        ((3, 6), ranks.line, Shard(1)),
        ((4,), ranks.line, Replicate()),
        ((5, 3), ranks.grid, Shard(0), Shard(1)),
        ((5, 3), ranks.grid, Replicate(), Shard(0)),
        ((5, 3), ranks.grid, Shard(1), Replicate()),
        ((8, 3), ranks.grid, _StridedShard(0, split_factor=2), Shard(0)),
        ((), ranks.grid, Replicate(), Replicate()),
        ((5,), ranks.grid, Shard(0), Partial()),
        ((3,), ranks.grid, Partial(), Partial()),
        ((3,), ranks.pair, Partial()),
        ((2, 2), ranks.pair, Partial("avg" if dtype.is_complex else "max")),
        ((3,), ranks.pair, Shard(0)),
        ((3,), ranks.across, Shard(0)),
    ]
    wholes = [torch.randn(shape).to(dtype) for shape, *_ in layouts]
    grads = [spread(each, *layout[1:]) for each, layout in zip(wholes, layouts, strict=True)]
    plain = torch.randn(6).to(dtype)
    return [*wholes, plain], [*grads, plain.clone()]


@pytest.mark.parametrize(
    ("order", "dtype"),
    [(order, torch.float32) for order in (2.0, 1.0, inf, 3.0, 0.5, -1.0, -inf)]
    + [(2.0, dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64)],
    ids=str,
)
def test_each_element_counts_once(ranks, order, dtype):
    wholes, grads = medley(ranks, dtype)
    expected = norm64(wholes, order)
    assert_norm(agreed(fastclip.get_total_norm(grads, order)), expected)
    assert_norm(clip(grads, expected / 4, order), expected)
    factor = expected / 4 / (expected + 1e-6)
    for grad, before in zip(grads, wholes, strict=True):
        torch.testing.assert_close(whole(grad), before * factor)


def test_order_zero_counts_tensors(ranks):
    _, grads = medley(ranks)
    one_nonzero_shard = from_shards(ranks.line, [0], [0], [5], [0])
    zeros = from_shards(ranks.line, [0], [0], [0], [0])
    assert clip([*grads, one_nonzero_shard, zeros], inf, 0) == len(grads) + 1


def test_float16_shards_do_not_overflow(ranks):
    grad = from_shards(ranks.pair, [300], [400], dtype=torch.float16)
    assert_same(clip([grad], 5.0), torch.tensor(500.0))
    assert grad.full_tensor().tolist() == [3, 4]


def test_inf_norm_is_the_same_on_both_ranks(ranks):
    norm = fastclip.clip_grad_norm_(parameters_for([from_shards(ranks.pair, [1], [2])]), 1, inf)
    assert isinstance(norm, DTensor)
    assert norm.device_mesh == ranks.pair
    assert norm.item() == 2


@pytest.mark.parametrize("order", [2.0, 1.0, inf, -inf])
@pytest.mark.parametrize("shards", [([2], [nan]), ([nan], [2])])
def test_nan_reaches_every_rank(ranks, shards, order):
    grad = from_shards(ranks.pair, *shards)
    assert clip([grad], 1.0, order).isnan()
    assert grad.to_local().isnan().all()


def test_every_rank_raises_on_a_nonfinite_norm(ranks):
    grad = from_shards(ranks.line, [1], [1], [inf], [1])
    with pytest.raises(RuntimeError, match="non-finite"):
        fastclip.clip_grad_norm_(parameters_for([grad]), 0.1, error_if_nonfinite=True)
    assert grad.full_tensor().tolist() == [1, 1, inf, 1]


def test_one_row_over_two_ranks(ranks):
    assert clip([spread(torch.tensor([[3.0, -4.0]]), ranks.pair, Shard(0))], 1.0, inf) == 4


@pytest.mark.parametrize("order", [2.0, inf, 0.0, -inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rank_without_gradients_joins(ranks, dtype, order):
    parameters = parameters_for(
        [
            from_shards(ranks.pair, [3], [9], dtype=dtype),
            spread(torch.tensor([4], dtype=dtype), ranks.pair, Replicate()),
        ]
    )
    for parameter in parameters if ranks.side else []:
        parameter.grad = None
    frozen = torch.zeros(1, dtype=torch.float64)
    norm = agreed(fastclip.clip_grad_norm_([*parameters, frozen], 1.0, order))
    assert_same(norm, torch.tensor({2: 5, inf: 4, 0: 2, -inf: 3}[order], dtype=dtype))


@pytest.mark.parametrize("order", [2.0, 0.0, -1.0])
@pytest.mark.parametrize("stages", [False, True])
def test_a_partial_gradient_that_a_rank_lacks_is_refused_by_all(ranks, stages, order):
    parameter = torch.nn.Parameter(spread(torch.zeros(2), ranks.pair, Replicate()))
    if ranks.rank != 1 if stages else ranks.side == 0:
        parameter.grad = DTensor.from_local(torch.tensor([3.0, 4.0]), ranks.pair, [Partial()])
    group = ranks.across.get_group() if stages else None
    with pytest.raises(RuntimeError, match="disagree on which gradients are None"):
        fastclip.clip_grad_norm_([parameter], 1.0, order, process_group=group)
    assert parameter.grad is None or parameter.grad.to_local().tolist() == [3, 4]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["plain", "replicated", "parameter sharded"])
def test_replicas_that_lack_different_gradients_are_refused_by_all(ranks, kind, compiled):
    def make(placement):
        return torch.ones(2) if kind == "plain" else spread(torch.ones(2), ranks.pair, placement)

    layout = Shard(0) if kind == "parameter sharded" else Replicate()
    parameters = [torch.nn.Parameter(make(layout)) for _ in range(2)]
    parameters[ranks.side].grad = make(Replicate())
    parameters += parameters_for([from_shards(ranks.pair, [0], [0])])

    def step():
        return fastclip.clip_grad_norm_(parameters, 1.0)

    with pytest.raises(RuntimeError, match="disagree on which gradients are None"):
        (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)()


@pytest.mark.parametrize("order", [2.0, -1.0, 0.0])
@pytest.mark.parametrize("first", [Shard(0), Replicate()], ids=["shard", "replicate"])
@pytest.mark.slow
def test_any_pattern_of_missing_gradients_is_right_or_refused(ranks, first, order):
    layouts = [(first, Shard(0) if first.is_replicate() else Replicate())] * 2
    layouts += [(Shard(0), Shard(0)), (Replicate(), Replicate())]
    wholes, refusals = torch.rand(4, 4) + 1, 0
    patterns = torch.rand(40, 4, 4) < 0.7  # by trial, tensor and rank
    patterns[0] = torch.tensor([True, False, True, False]).unsqueeze(1)  # unused on every rank
    patterns[1] = torch.tensor([True, True, True, False])  # one rank has nothing
    for trial, has in enumerate(patterns):
        grads = [spread(x, ranks.grid, *each) for x, each in zip(wholes, layouts, strict=True)]
        parameters, seen = parameters_for(grads), []
        for parameter, x, own in zip(parameters, wholes, has, strict=True):
            held = parameter.grad.to_local() if own[ranks.rank] else x[:0]
            copies = [None] * 4
            dist.all_gather_object(copies, held.tolist())
            seen += [torch.tensor(sorted(values))] if (values := set(chain(*copies))) else []
            parameter.grad = parameter.grad if own[ranks.rank] else None
        try:
            norm = fastclip.clip_grad_norm_(parameters, inf, order)
        except RuntimeError as error:
            assert "disagree" in str(error) and trial > 1
            assert agreed(torch.tensor(-1.0)) == -1
            refusals += 1
        else:
            assert_norm(agreed(norm), norm64(seen, order) if order else len(seen))
    assert refusals < 20


@pytest.mark.parametrize("order", [2.0, -1.0])
def test_no_gradients_anywhere(ranks, order):
    parameter = torch.nn.Parameter(from_shards(ranks.pair, [1], [2]))
    assert agreed(fastclip.clip_grad_norm_(parameter, 1.0, order)) == 0


def test_two_meshes_or_a_plain_tensor(ranks):
    def three():
        return from_shards(ranks.pair, [3], [0])

    assert clip([three(), from_shards(ranks.across, [0], [4])]) == 5
    assert clip([three(), torch.tensor([4.0])]) == 5
    assert clip([torch.tensor([4.0]), three()]) == 5


def test_meshes_that_leave_ranks_out(ranks):
    def apart():
        return [
            spread(torch.tensor([3.0, 0.0]), ranks.low, Shard(0)),
            spread(torch.tensor([4.0]), ranks.high, Replicate()),
        ]

    assert clip(apart()) == 5
    assert clip([*apart(), from_shards(ranks.line, [6], [6], [6], [6])]) == 13
    stages = ranks.across.get_group()
    assert agreed(fastclip.get_total_norm(apart(), process_group=stages)) == 5


def test_meshes_that_no_group_links_are_refused(ranks):
    lone = DeviceMesh("cpu", [2])
    grads = [spread(torch.ones(2), mesh, Shard(0)) for mesh in (ranks.low, lone)]
    with pytest.raises(ValueError, match="no process group links"):
        fastclip.get_total_norm(grads)


def test_two_calls_give_the_bits_of_one(ranks):
    _, grads = medley(ranks)
    torch.manual_seed(0)
    _, again = medley(ranks)
    clip(grads)
    versions = [grad._version for grad in again]
    fastclip.clip_grads_with_norm_(parameters_for(again), 1.0, fastclip.get_total_norm(again))
    for a, b, version in zip(grads, again, versions, strict=True):
        assert b._version > version
        assert_same(whole(a), whole(b))


def test_a_norm_from_torch_is_taken(ranks):
    grad = from_shards(ranks.pair, [3], [4])
    norm = torch.nn.utils.get_total_norm([grad])
    fastclip.clip_grads_with_norm_(parameters_for([grad]), 2.5, norm)
    torch.testing.assert_close(grad.full_tensor(), torch.tensor([1.5, 2.0]))


def test_clamps_the_whole_value(ranks):
    wholes, grads = medley(ranks)
    fastclip.clip_grad_value_(parameters_for(grads), 0.5)
    for grad, before in zip(grads, wholes, strict=True):
        assert_same(whole(grad), before.clamp(-0.5, 0.5))


def test_a_pending_product_is_refused_before_any_write(ranks):
    grads = [torch.ones(2), spread(torch.ones(2), ranks.pair, Partial("product"))]
    with pytest.raises(NotImplementedError, match="product"):
        clip(grads)
    assert grads[0].tolist() == [1, 1]


@pytest.mark.parametrize("count", [1, 30])
def test_one_collective_a_mesh_dimension(ranks, count):
    def collectives(mesh, *layouts, **options):
        grads = [spread(torch.ones(4, 4), mesh, *each) for each in layouts * count]
        parameters = parameters_for([*grads, torch.ones(3)])
        with CommDebugMode() as mode:
            fastclip.clip_grad_norm_(parameters, 1.0, **options)
        return mode.get_total_counts()

    assert collectives(ranks.line, [Shard(0)], [Replicate()]) == 1
    assert collectives(ranks.line, [Shard(0)], norm_type=0) == 1
    assert collectives(ranks.grid, [Shard(0), Shard(1)], [Replicate(), Shard(0)]) == 2
    assert collectives(ranks.pair, [Shard(0)], process_group=ranks.across.get_group()) == 2
    assert collectives(ranks.pair, [Shard(0)], [Partial()]) == 3


def test_one_copy_and_the_collectives_are_all_that_torch_does(ranks):
    grads = [spread(torch.ones(4, 4), ranks.grid, Replicate(), Shard(0)), torch.ones(3)]
    parameters = parameters_for(grads)
    fastclip.clip_grad_norm_(parameters, 1.0)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        fastclip.clip_grad_norm_(parameters, 0.5)
    events = trace.events()  # gloo's own threads copy too.
    names = [e.name for e in events if e.cpu_parent is None and e.thread == events[0].thread]
    free = (
        "aten::to",
        "aten::new_empty",
        "aten::select",
        "aten::slice",
        "aten::view",
        "aten::item",
    )
    work = [name for name in names if name.startswith(("aten::", "c10d::")) and name not in free]
    assert work == ["aten::cat", "c10d::_allgather_base_", "c10d::_allgather_base_"], work


def test_a_joining_kernel_that_is_wrong_is_not_used(ranks):
    def wrong(self, grid, asserts):
        return torch.zeros(grid.rows + 1, 4, dtype=torch.float64), torch.zeros(())

    with (
        mock.patch.object(CpuBatch, "join_ranks", wrong),
        mock.patch.dict("fastclip._distributed.exchange._passed", clear=True),
        pytest.warns(RuntimeWarning, match="wrong norms of the ranks"),
    ):
        assert clip([from_shards(ranks.pair, [3], [4])]) == 5


def test_shards_go_to_the_kernels(ranks):
    wholes, grads = medley(ranks)
    with mock.patch.multiple(TorchBatch, reduce=None, transform=None):
        assert_norm(clip(grads), norm64(wholes))


def test_what_has_no_global_answer_refuses(ranks):
    (parameter,) = parameters_for([from_shards(ranks.pair, [3], [4])])
    with pytest.raises(NotImplementedError, match="adaptive_clip_grad_ does not take DTensor"):
        fastclip.adaptive_clip_grad_([parameter])
    assert parameter.grad.full_tensor().tolist() == [3, 4]


@pytest.mark.slow
def test_compiles_to_one_graph(ranks):
    def grads():
        return [from_shards(ranks.pair, [3], [0]), torch.tensor([4.0])]

    parameters, stages = parameters_for(grads()), ranks.across.get_group()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step():
        return fastclip.clip_grad_norm_(parameters, 5.0, 1, process_group=stages)

    for stance in ("default", "fail_on_recompile"):
        for parameter, grad in zip(parameters, grads(), strict=True):
            parameter.grad = grad
        with torch.compiler.set_stance(stance):
            assert agreed(step()) == 14
        clipped = torch.cat([whole(parameter.grad) for parameter in parameters])
        torch.testing.assert_close(clipped, torch.tensor([3, 0, 4]) * 5 / 14)
