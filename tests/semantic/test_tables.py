"""An optimizer's step on sparse gradients: which rows move, and how far."""

import copy
import random
from math import nan

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclip
from tests.oracle import REALS, assert_norm, assert_same, norm64, scaler_at, wide
from tests.semantic.test_optimizers import NAMES, random_options
from tests.semantic.test_sparse import coo, table_for

STORAGES = [
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.float16, {"master_weights": True}),
    (torch.float64, {}),
    (torch.float16, {}),
    (torch.bfloat16, {"master_weights": True}),
    *((dtype, {"state_bits": 8}) for dtype in REALS[:3]),
]


def lookups(rng, table, sparse_dim=1):
    """A gradient whose sums are exact in every dtype, and which of the elements it holds."""
    count = rng.choice([0, 1, 5, 12, 40])
    sizes = table.shape[:sparse_dim]
    indices = torch.stack([torch.randint(rng.choice([1, n, n, n]), (count,)) for n in sizes])
    values = torch.randint(-4, 5, (count, *table.shape[sparse_dim:])) / 4
    present = torch.zeros(table.shape, dtype=torch.bool)
    present[tuple(indices)] = True
    return coo(indices, values.to(table.dtype), table.shape, table.device), present


def saved(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"].get(0, {}))


class Oracle:
    """torch's optimizer in float64, with the rows that a gradient lacks put back."""

    def __init__(self, name, weights, options):
        self.weights = [nn.Parameter(wide(each)) for each in weights]
        self.optimizer = getattr(torch.optim, name)(self.weights, **options)
        self.moves_all = name == "SGD"

    def step(self, grads, presents, factor):
        state, before = self.optimizer.state, []
        for weight, grad in zip(self.weights, grads, strict=True):
            weight.grad = grad * factor
            before.append(copy.deepcopy(state[weight] | {"weight": weight.detach()}))
        self.optimizer.step()
        for weight, old, present in zip(self.weights, before, presents, strict=True):
            for key, new in (state[weight] | {"weight": weight.detach()}).items():
                if key != "step" and not self.moves_all:
                    new.copy_(torch.where(present, new, old.get(key, 0.0)))


@pytest.mark.parametrize("name", NAMES)
def test_random_tables_beside_a_dense_layer(target, name):
    for example in range(target.examples // 3):
        rng = random.Random(f"{name}{example}")
        dtype = rng.choice([torch.float32, torch.float64])
        shape = rng.choice([1, 7, 90]), *rng.choice([(), (1,), (3,), (16,), (2, 20), (67,)])
        # Guard cells lie around the table.
        base = torch.randn(torch.Size(shape).numel() + 6).to(target.device, dtype)
        table = nn.Parameter(base[3:-3].view(shape))
        if rng.random() < 0.15:
            table.data = table.transpose(0, -1).contiguous().transpose(0, -1)
        layer, guards = nn.Parameter(torch.randn(5).to(base)), base[[0, 1, 2, -3, -2, -1]]
        options = random_options(rng, name)
        ours = getattr(fastclip.optim, name)([table, layer], max_norm=2.0, **options)
        oracle = Oracle(name, [table, layer], options)
        for kind in ["sparse", *rng.sample(["sparse", "dense", "nan"], 3), "sparse"]:
            table.grad, present = lookups(rng, table, rng.choice([1, 1, 1, len(shape)]))
            layer.grad = torch.randn_like(layer) * (nan if kind == "nan" else 1)
            if kind == "dense":
                table.grad, present = wide(table.grad).to(base), torch.tensor(True)
            grads = [wide(table.grad), wide(layer.grad)]
            ours.step()
            assert_same(wide(table.grad), grads[0])
            if kind != "nan":
                assert_norm(ours.last_clip.total_norm, norm64(grads))
                factor = min(1, 2 / (norm64(grads) + 1e-6))
                oracle.step(grads, [present, torch.tensor(True)], factor)
            slack = 1e-11 if dtype == torch.float64 else 1e-5
            for weight, twin in zip([table, layer], oracle.weights, strict=True):
                assert_close(wide(weight), twin.detach(), rtol=slack, atol=slack)
                for key, value in oracle.optimizer.state[twin].items():
                    assert_close(wide(ours.state[weight][key]), wide(value), rtol=slack, atol=slack)
        assert_same(base[[0, 1, 2, -3, -2, -1]], guards)


@pytest.mark.parametrize(("dtype", "storage"), STORAGES, ids=str)
def test_in_every_storage_a_row_moves_as_in_a_dense_step(target, dtype, storage):
    """To the bit, random bits included. So does every row under SGD."""
    for example in range(target.examples // 3):
        rng = random.Random(f"{dtype}{storage}{example}")
        name, width = rng.choice(NAMES), rng.choice([1, 3, 8, 32, 45, 64])
        table = nn.Parameter(torch.randn(4200 // width, width).to(target.device, dtype))
        if rng.random() < 0.3 and width % 32 and target.name == "torch":  # No kernel takes this.
            table.data = table.t().contiguous().t()
        ours = getattr(fastclip.optim, name)([table], **random_options(rng, name), **storage)
        table.grad = torch.randn_like(table)
        ours.step()
        dense, before = copy.deepcopy(ours), table.detach().clone()
        (twin,), old = dense.param_groups[0]["params"], saved(ours)
        table.grad, present = lookups(rng, table)
        twin.grad = wide(table.grad).to(twin)
        ours.step()
        dense.step()
        moves = present.to(target.device) | (name == "SGD")
        assert_same(table.detach(), torch.where(moves, twin, before))
        for key, value in saved(dense).items():
            expected = torch.where(moves, value, old[key]) if key != "step" else value
            if "state_bits" in storage and width % 32 and key not in ("step", "weight_remainder"):
                # A block's scale may differ, and a value far below it has three digits or none.
                atol = expected.abs().max().item() * 2**-13
                assert_close(saved(ours)[key], expected, rtol=0.25, atol=atol)
                assert (saved(ours)[key] == expected).float().mean() > 0.97
            else:
                assert_same(saved(ours)[key], expected)


@pytest.mark.parametrize("width", [1, 5])
def test_8_bit_moments_rest_while_their_blocks_other_rows_move(target, width):
    table = nn.Parameter(torch.zeros(4100, width, device=target.device))
    optimizer = fastclip.optim.Adam([table], 0.1, state_bits=8)
    table.grad = torch.rand_like(table) + 1
    optimizer.step()
    before = saved(optimizer) | {"weight": table.detach().clone()}
    rows, rests = torch.tensor([0, 7, 4098]), [1, 6, 8, 4097, 4099]
    for size in (4.0, 4.0, 0.0, 0.0):  # The blocks' scales grow, but not past the codes' knee.
        table.grad = coo(rows[None], torch.full((3, width), size), table.shape, target.device)
        optimizer.step()
    for key, value in (saved(optimizer) | {"weight": table.detach()}).items():
        if key != "step":
            assert_same(value[rests], before[key][rests])
            assert (value[rows].abs() > 2 * before[key][rows].abs()).all()


def test_one_lookup_in_a_table_of_width_one(target):
    table = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1, device=target.device))
    optimizer = fastclip.optim.Adam(table.parameters(), 0.1)
    table(torch.tensor([0], device=target.device)).sum().backward()
    optimizer.step()
    assert table.weight.flatten().tolist() == pytest.approx([-0.1, 0, 0, 0])


def test_embeddings_train_as_under_sparse_adam(target):
    """The two differ only in where they add `eps`."""
    tables = nn.ModuleList(
        [
            nn.Embedding(30, 4, padding_idx=2, sparse=True),
            nn.EmbeddingBag(20, 4, padding_idx=0, sparse=True),
        ]
    )
    twins, tables = copy.deepcopy(tables).double(), tables.to(target.device)
    ours = fastclip.optim.Adam(tables.parameters(), 0.1, eps=1e-30)
    theirs = torch.optim.SparseAdam(twins.parameters(), 0.1, eps=1e-30)
    batches = [torch.randint(20, (n, 3)) for n in (6, 0, 4)] + [torch.full((40, 3), 7)]
    for batch in batches:
        for (words, bags), optimizer in ((tables, ours), (twins, theirs)):
            rows = batch.to(words.weight.device)
            optimizer.zero_grad()
            (words(rows).sum(1) + words(rows[:, 0] + 5) + bags(rows) - 9).square().sum().backward()
            optimizer.step()
        for weight, twin in zip(tables.parameters(), twins.parameters(), strict=True):
            assert_close(wide(weight), twin.detach(), rtol=1e-5, atol=1e-5)


def test_a_scaler_and_a_limit_for_each_group(target):
    grads = [coo([[1, 1, 3]], [8.0, 16.0, 32.0], (5,), target.device) for _ in "ab"]
    tables = [table_for(grad) for grad in grads]
    groups = [{"params": [x], "max_norm": m} for x, m in zip(tables, (1.0, 9.0), strict=True)]
    optimizer = fastclip.optim.SGD(groups, 1.0)
    scaler_at(8.0, target.device).step(optimizer)
    assert optimizer.last_clip.group_norms.tolist() == [5, 5]
    assert tables[0].tolist() == pytest.approx([0, -0.6, 0, -0.8, 0])
    assert tables[1].tolist() == [0, -3, 0, -4, 0]
    for grad in grads:
        assert wide(grad).tolist() == [0, 3, 0, 4, 0]
        assert grad.coalesce().values().tolist() == [3, 4]


@pytest.mark.parametrize("dtype", REALS[:2], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_skipped_step_touches_no_row(target, name, dtype):
    table = table_for(coo([[1, 1, 3]], torch.ones(3, 2, dtype=dtype), (5, 2), target.device))
    optimizer = getattr(fastclip.optim, name)([table], 0.1, weight_decay=0.1, skip_above=9.0)
    optimizer.step()
    before = copy.deepcopy([table.detach(), optimizer.state.get(table, {})])
    table.grad = table.grad * 100
    optimizer.step()
    assert optimizer.last_clip.skipped
    assert_same([table.detach(), optimizer.state.get(table, {})], before)


def test_torchs_sgd_keeps_a_sparse_momentum_and_can_go_on_alone(target):
    table = nn.Parameter(torch.randn(9, 3, device=target.device))
    optimizer = torch.optim.SGD([table], 0.1, momentum=0.9, nesterov=True)
    oracle = Oracle("SGD", [table], {"lr": 0.1, "momentum": 0.9, "nesterov": True})
    clipper, rng = fastclip.Clipper(optimizer, 1e9), random.Random(1)
    for stepper in (clipper, clipper, optimizer, clipper, clipper, optimizer):
        table.grad, present = lookups(rng, table)
        oracle.step([wide(table.grad)], [present], 1.0)
        stepper.step()
        assert optimizer.state[table]["momentum_buffer"].is_sparse
        assert_close(wide(table), oracle.weights[0].detach(), rtol=1e-5, atol=1e-5)

    ours = fastclip.optim.SGD([table])
    ours.load_state_dict(optimizer.state_dict())
    oracle.step([wide(table.grad)], [present], 1.0)
    ours.step()
    assert_close(wide(table), oracle.weights[0].detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("coalesced", [False, True])
@pytest.mark.parametrize("index", [[-1, 1], [1, 3]])
def test_an_index_out_of_range_is_refused_before_any_write(target, index, coalesced):
    if target.device != "cpu":
        pytest.skip("a GPU asserts instead: see tests/gpu/test_sparse.py")
    options = {"is_coalesced": coalesced, "check_invariants": False}
    tables = [
        table_for(torch.ones(2)),
        table_for(torch.sparse_coo_tensor([index], [1.0, 1.0], (3,), **options)),
    ]
    optimizer = fastclip.optim.Adam(tables)
    with pytest.raises(IndexError, match="whose size is 3"):
        optimizer.step()
    assert not optimizer.state
    assert not any(table.any() for table in tables)


def test_a_table_that_was_resized_after_backward_is_refused():
    tables = [table_for(torch.ones(2)), table_for(coo([[1]], torch.ones(1, 2), (3, 2), "cpu"))]
    tables[1].data = torch.zeros(3, 4)
    with pytest.raises(ValueError, match="resized after backward"):
        fastclip.optim.Adam(tables).step()
    assert not any(table.any() for table in tables)


@pytest.mark.parametrize("shape", [(), (4,)], ids=str)
def test_complex_tables_and_those_with_no_sparse_dimension(target, shape):
    indices = torch.ones(len(shape), 2, dtype=torch.int64)
    for value in (1.0, 1 - 2j):
        table = table_for(coo(indices, [value, value], shape, target.device))
        fastclip.optim.Adam([table], 0.5).step()
        expected = torch.zeros_like(table)
        expected[(1,) * len(shape)] = -0.5 + 0.5j if table.is_complex() else -0.5
        assert_close(table.detach(), expected)
