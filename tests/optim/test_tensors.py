"""Tensors that no kernel takes, the torch back end's cost, and the number of threads."""

import copy
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastclip
from fastclip._backends import reference_update
from fastclip._backends.memory import densified
from fastclip._lists import updates
from tests.optim.twins import NAMES, fill, held, ours, theirs, train, weights
from tests.oracle import REALS, assert_same, scaler_at


@pytest.mark.parametrize("lazy", ["", "weight", "grad"])
@pytest.mark.parametrize("name", NAMES)
def test_complex_parameters(name, lazy):
    def conjugated(tensor, role):
        return tensor.conj().resolve_conj().conj() if lazy == role else tensor.clone()

    start = torch.randn(5, dtype=torch.complex64)
    options = {"weight_decay": 0.1} | ({} if name == "SGD" else {"amsgrad": True})
    mine = ours(name, [nn.Parameter(conjugated(start, "weight"))], max_norm=1.0, **options)
    base = theirs(name, [nn.Parameter(start)], **options)
    for grad in torch.randn(3, 5, dtype=torch.complex64):
        held(mine)[0].grad, held(base)[0].grad = conjugated(grad, "grad"), grad
        nn.utils.clip_grad_norm_(held(base), 1.0)
        mine.step(), base.step()
    assert_close(held(mine), held(base))


@pytest.mark.parametrize("name", NAMES)
def test_a_contiguous_checkpoint_in_a_channels_last_model(name):
    base = theirs(name, weights(shapes=[(4, 3, 2, 2)]))
    (weight,) = train(base, range(2))
    weight = nn.Parameter(weight.detach().contiguous(memory_format=torch.channels_last))
    mine = ours(name, [weight], fused=True)
    mine.load_state_dict(base.state_dict())
    assert_close(train(mine, range(2, 5)), train(base, range(2, 5)))
    assert all(each.stride() in (weight.stride(), ()) for each in mine.state[weight].values())


def test_bfloat16_moments_that_the_user_put_on_float32_weights():
    """Under a Clipper, torch's optimizer keeps its layout."""
    mine, base = theirs(), theirs()
    for optimizer, dtype in ((mine, torch.bfloat16), (base, torch.float32)):
        train(optimizer, range(2))
        for state in optimizer.state.values():
            state.update({key: state[key].bfloat16().to(dtype) for key in state if key != "step"})
    fill(mine, 2)
    fastclip.Clipper(mine, 1e9).step()
    assert_close(held(mine), train(base, [2]))
    for own, expected in zip(mine.state.values(), base.state.values(), strict=True):
        assert_close(own["exp_avg"], expected["exp_avg"].bfloat16())


def test_replaced_data_and_cleared_state_are_followed():
    pair = ours(), theirs()
    for optimizer in pair:
        first, second = train(optimizer, range(2))
        first.data = torch.ones(3, 4).t()
        del optimizer.state[second]
        train(optimizer, range(2, 4))
    assert_close(*map(held, pair))


def test_state_of_another_shape_is_refused_before_any_write():
    optimizer = ours(max_norm=1.0)
    before = copy.deepcopy(train(optimizer, range(2)))
    optimizer.state[held(optimizer)[1]]["exp_avg"] = torch.zeros(1)
    with pytest.raises(ValueError, match=r"'exp_avg' .* shape \(5,\) has shape \(1,\)"):
        optimizer.step()
    assert_same(held(optimizer), before)


def test_master_weights_take_12_bytes_an_element():
    optimizer = ours(parameters=weights(torch.bfloat16), master_weights=True)
    for weight in train(optimizer, range(2)):
        assert sum(each.nbytes for each in optimizer.state[weight].values()) == (
            12 * weight.numel() + 4
        )
        assert weight.grad.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("storage", [{"master_weights": True}, {}, {"state_bits": 8}], ids=str)
def test_no_bit_depends_on_the_number_of_threads(name, dtype, storage):
    shapes, before, results = [(70_001,), (33,), (300, 171), (5, 7)], torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            optimizer = ours(name, weights(dtype, shapes), max_norm=1.0, **storage)
            results.append((train(optimizer, range(2)), optimizer.state_dict()["state"]))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("storage", [{"master_weights": True}, {"state_bits": 8}], ids=str)
def test_the_torch_back_end_never_looks_at_a_value(name, dtype, storage):
    """On the meta device, any look raises."""
    parameters = [nn.Parameter(each.to("meta")) for each in weights(dtype, [(70, 60), (5,)])]
    optimizer = ours(name, parameters, max_norm=fastclip.ZScore(), clip_value=1.0, **storage)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device="meta")
    train(optimizer, range(2))
    assert optimizer.last_clip.total_norm.is_meta
    assert [each._version for each in parameters] == [2, 2]


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(str(operator))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"dampening": 0.5})], ids=str)
@pytest.mark.parametrize("masters", [False, True])
def test_the_torch_back_ends_launches_do_not_grow_with_the_list(
    name, options, dtype, layout, masters
):
    def launches(count):
        parameters = [nn.Parameter(torch.ones(2, 3, 2, 2).to(dtype, memory_format=layout))]
        parameters += [copy.deepcopy(parameters[0]) for _ in range(count)]
        optimizer = ours(name, parameters, max_norm=1.0, master_weights=masters, **options)
        train(optimizer, [0])
        optimizer.grad_scale, optimizer.found_inf = scaler_at(4.0)._scale, torch.zeros(())
        if dtype == torch.bfloat16:  # It needs no scale, and no foreach call could unscale it.
            del optimizer.grad_scale
        with Launches() as seen:
            optimizer.step()
        return seen.names

    assert launches(2) == launches(9) != []


def test_the_torch_back_end_joins_no_more_than_its_bound(monkeypatch):
    monkeypatch.setitem(reference_update._AT_ONCE, "cpu", 40)
    shapes = [(3, 3)] * 9 + [(50,), (0,), ()]
    mine, base = (make("Adam", weights(torch.float64, shapes)) for make in (ours, theirs))
    for step in range(3):
        for optimizer in (mine, base):
            fill(optimizer, step)
            held(optimizer)[step].grad = None  # The counts then differ within one vector.
        with Launches() as seen:
            mine.step()
        base.step()
    assert seen.names.count("aten.sqrt.default") == 4
    assert_close(held(mine), held(base))


def peak_bytes(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(
        accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), default=0
    )


ODD_ONES = {
    "transposed gradient": lambda w: (w, torch.randn(w.shape[::-1]).t()),
    "expanded gradient": lambda w: (w, torch.randn(1, w.shape[1]).expand(w.shape)),
    "weight with gaps": lambda w: (w.repeat(1, 2)[:, ::2], torch.randn_like(w)),
}


@pytest.mark.parametrize("odd", ODD_ONES)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_an_odd_tensor_is_stepped_in_small_pieces(name, odd):
    weight, grad = ODD_ONES[odd](torch.randn(2001, 1500))
    mine, base = ours(name, [nn.Parameter(weight)]), theirs(name, [nn.Parameter(weight.clone())])
    held(mine)[0].grad = held(base)[0].grad = grad
    mine.step()
    assert peak_bytes(mine.step) < weight.nbytes / 4
    base.step(), base.step()
    assert_close(held(mine), held(base))


def test_pieces_of_rows_that_are_longer_than_the_bound(monkeypatch):
    monkeypatch.setitem(reference_update._AT_ONCE, "cpu", 40)
    with fastclip.use_backend("torch"):
        mine, base = (make("Adam", weights(shapes=[(2, 3, 50)])) for make in (ours, theirs))
        assert_close(train(mine, range(2)), train(base, range(2)))


def test_odd_gradients_and_tied_weights_stay_on_the_kernels(monkeypatch):
    left = []
    monkeypatch.setattr(updates, "update_in_torch", lambda rows, *_: left.extend(rows))
    memory = torch.ones(4, 6)
    parameters = [nn.Parameter(each) for each in (memory, memory[2:], *torch.ones(2, 4, 6))]
    parameters.append(nn.Parameter(torch.ones(4, 12)[:, ::2]))
    for each in parameters:
        each.grad = torch.ones(each.shape)
    parameters[2].grad = torch.ones(6, 4).t()
    fastclip.optim.SGD(parameters, 1.0).step()
    assert [row.weight is parameters[4] for row in left] == [True]
    assert memory[:, 0].tolist() == [0, 0, -1, -1]
    assert not parameters[2].any() and not parameters[3].any()


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})], ids=str)
def test_a_sparse_gradient_costs_only_its_rows(name, options):
    (table,) = weights(shapes=[(100_000, 8)])
    optimizer = ours(name, [table], max_norm=1.0, **options)
    table.grad = torch.sparse_coo_tensor(
        [[5, 9, 5]], torch.ones(3, 8), table.shape, check_invariants=True
    )
    optimizer.step()
    assert peak_bytes(optimizer.step) < table.nbytes / 100


def test_one_sparse_value_with_odd_strides_is_read_where_it_lies():
    values = torch.arange(1.0, 9.0).as_strided((1, 1), (2, 2))
    sparse = torch.sparse_coo_tensor([[1]], values, (4, 1), check_invariants=True)
    assert densified(sparse).flatten().tolist() == [0, 1, 0, 0]
    (weight,) = weights(shapes=[(4, 1)])
    weight.grad = sparse
    assert fastclip.flat_grads([weight]).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize("rows", [[2, 2, 4000], [4000, 2, 7]], ids=["repeated", "unsorted"])
def test_a_false_mark_of_coalesced_is_not_believed(rows, momentum):
    table, values = torch.zeros(4001, 1, requires_grad=True), torch.tensor([[1.0], [2.0], [4.0]])
    table.grad = torch.sparse_coo_tensor(
        [rows], values, table.shape, is_coalesced=True, check_invariants=False
    )
    dense = torch.zeros(4001, 1).index_add_(0, torch.tensor(rows), values)
    fastclip.optim.SGD([table], 1.0, momentum, max_norm=1.0).step()
    assert_close(table.detach(), -dense / dense.norm())


def test_master_weights_that_overlap_are_refused_across_groups():
    memory = torch.zeros(4, dtype=torch.bfloat16)
    groups = [{"params": [nn.Parameter(memory)], "max_norm": 1.0} for _ in range(2)]
    optimizer = fastclip.optim.SGD(groups, 1.0, master_weights=True)
    fill(optimizer, 0)
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    assert not memory.any()
