import random
from math import inf, nan

import pytest
import torch

import fastclip
from tests.oracle import (
    ORDERS,
    REALS,
    assert_norm,
    assert_rounded,
    assert_same,
    norm64,
    parameters_for,
    scaler_at,
    wide,
)

# A kernel that fails its self-check must not hide behind torch's operations.
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def coo(indices, values, shape, device):
    indices, values = torch.as_tensor(indices), torch.as_tensor(values)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).to(device)


def table_for(grad):
    table = torch.nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    table.grad = grad
    return table


def random_coo(rng, dtype, device):
    sizes = [rng.choice([1, 3, 50, 3000][: 4 - dim]) for dim in range(rng.randint(1, 3))]
    dense = rng.choice([[], [1], [5], [2, 16], [300]]) if len(sizes) == 1 else rng.choice([[], [3]])
    count = rng.choice([0, 1, 2, 30, 200]) if sum(dense) < 100 else 12
    indices = torch.stack([torch.randint(size, (count,)) for size in sizes])
    values = torch.randn(
        count, *dense, dtype=torch.complex128 if dtype.is_complex else torch.float64
    )
    return coo(indices, values.to(dtype), sizes + dense, device)


@pytest.mark.parametrize("order", ORDERS)
def test_random_coo_beside_dense(target, order):
    for example in range(target.examples // 3 + 1):
        rng, dtype = random.Random(example), [*REALS, torch.complex64][example % 5]
        grads = [random_coo(rng, dtype, target.device), torch.randn(5, device=target.device)]
        before = [wide(wide(grads[0]).to(dtype)), wide(grads[1])]
        stored, norm = grads[0]._nnz(), norm64(before, order)
        assert_norm(fastclip.get_total_norm(grads, order), norm)
        assert grads[0]._nnz() == stored

        parameters, version = parameters_for(grads), grads[0]._version
        assert_norm(fastclip.clip_grad_norm_(parameters, norm / 2, order), norm)
        assert parameters[0].grad is grads[0]
        assert grads[0]._version > version
        assert grads[0].is_coalesced() or target.name.startswith(("cuda", "triton"))
        for grad, old in zip(grads, before, strict=True):
            assert_rounded(grad, old * (norm / 2 / (norm + 1e-6)))
        fastclip.coalesce_grads_(parameters)
        torch.sparse_coo_tensor(
            grads[0].indices(),
            grads[0].values(),
            grads[0].shape,
            is_coalesced=True,
            check_invariants=True,
        )
        assert_rounded(grads[0], before[0] * (norm / 2 / (norm + 1e-6)))


@pytest.mark.parametrize(
    ("dtype", "width"), list(zip(REALS * 2, [1, 3, 5, 33, 36, 16, 8, 2], strict=True))
)
def test_runs_that_start_and_end_anywhere_in_a_tile(target, dtype, width):
    """Small whole numbers, so that the sums are exact. The kernels' tiles have 32 rows here."""
    lengths = torch.tensor([32, 1, 31, 64, 33, 2, 100, 25, 1, 1, 62, 32][: 13 - width % 3])
    rows = (torch.arange(len(lengths)) * 3).repeat_interleave(lengths)
    rows = rows[torch.randperm(len(rows))]
    values = torch.randint(-4, 5, (len(rows), width)).to(dtype)
    grad = coo(rows[None], values, (40, width), target.device)
    fastclip.coalesce_grads_(parameters_for([grad]))
    assert grad.indices().tolist() == [rows.unique().tolist()]
    assert_same(wide(grad), torch.zeros(40, width).double().index_add_(0, rows, values.double()))


def test_a_gradient_that_covers_its_table_has_no_zeros(target):
    grad = coo([[1, 0, 1, 0, 1]], [1.0, 2.0, 3.0, 4.0, 5.0], (2,), target.device)
    stats = fastclip.grad_stats({"table": parameters_for([grad])[0]})
    assert (stats.min.item(), stats.max.item(), stats.zeros.item()) == (6, 9, 0)
    assert fastclip.get_total_norm(grad, -inf) == 6


@pytest.mark.parametrize(
    ("values", "overflows"),
    [([4e4, 4e4], True), ([4e4, 4e4, -4e4], False), ([inf, -inf], True), ([1.0, nan], True)],
)
def test_loss_scaled_float16(target, values, overflows):
    grad = coo([[1] * len(values)], torch.tensor(values).half(), (3,), target.device)
    optimizer = fastclip.optim.SGD([table := table_for(grad)], 1.0, master_weights=True)
    clipper = fastclip.Clipper(optimizer, 1e3, scaler=scaler_at(1024.0, target.device))
    assert clipper.step().found_inf == overflows
    assert table.tolist() == [0, 0 if overflows else -4e4 / 1024, 0]


def test_embedding_with_a_repeated_row(target):
    embedding = torch.nn.Embedding(10, 4, sparse=True, device=target.device)
    embedding(torch.tensor([1, 1, 7], device=target.device)).sum().backward()
    assert_norm(fastclip.clip_grad_norm_(embedding.parameters(), 1.5), 20**0.5)
    assert norm64([embedding.weight.grad]) == pytest.approx(1.5, rel=1e-6)


def test_duplicates_are_summed_before_the_clamp(target):
    grad = coo([[0, 0]], [0.8, 0.8], (3,), target.device)
    fastclip.clip_grad_value_(parameters_for([grad]), 1)
    assert grad.to_dense().tolist() == [1, 0, 0]
    grad = coo([[0, 0]], [0.8, 0.8], (3,), target.device)
    fastclip.Clipper(parameters_for([grad]), inf, clip_value=1).clip_()
    assert grad.to_dense().tolist() == [1, 0, 0]


def test_overflow_in_the_sum_is_found(target):
    optimizer = torch.optim.SGD([table_for(coo([[1, 1]], [3e38, 3e38], (3,), target.device))])
    scaler = scaler_at(1.0, target.device)
    assert fastclip.Clipper(optimizer, 1, scaler=scaler).step().found_inf
    scaler.update()
    assert scaler.get_scale() == 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_long_runs_of_duplicates_keep_their_digits(target, dtype):
    values = torch.full((10_000,), 0.1, dtype=dtype)
    grad = coo(torch.zeros(1, 10_000, dtype=torch.int64), values, (2,), target.device)
    fastclip.coalesce_grads_(parameters_for([grad]))
    assert_same(grad.values().cpu(), values.double().sum(0, keepdim=True).to(dtype))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("plain", [[0, 1, 1], [1, 1, 0]], ids=["distinct", "repeated"])
def test_compressed_layouts(target, layout, plain):
    grad = torch.sparse_compressed_tensor(
        [0, 2, 3],
        plain,
        [1.0, 2.0, 4.0],
        (2, 2),
        layout=layout,
        device=target.device,
        check_invariants=False,
    )
    dense = torch.tensor([[1, 2], [0, 4]] if plain[0] == 0 else [[0, 3], [4, 0]]).double()
    dense = dense if layout == torch.sparse_csr else dense.t()
    norm = dense.norm().item()
    assert_norm(fastclip.clip_grad_norm_(parameters_for([grad]), 1), norm)
    assert grad.layout == layout
    assert_rounded(grad, dense / (norm + 1e-6))


def test_orders_that_see_the_implicit_zeros(target):
    grad = coo([[0, 2, 0]], [1.0, 5.0, 2.0], (3,), target.device)
    for order in (-inf, -1, 0, 3):
        expected = torch.nn.utils.get_total_norm(wide(grad), order)
        assert_norm(fastclip.get_total_norm(grad, order), expected.item())


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range_is_an_error(target, index):
    if target.device != "cpu":
        pytest.skip("a GPU asserts instead: see tests/gpu/test_sparse.py")
    dense, sparse = (
        torch.full((2,), 9.0, device=target.device),
        coo([[0, 0]], [9.0, 9.0], (3,), target.device),
    )
    bad = coo([[0, index]], [1.0, 1.0], (3,), target.device)
    parameters = parameters_for([dense, sparse, bad])
    for call in (
        lambda: fastclip.clip_grad_norm_(parameters, 1),
        lambda: fastclip.coalesce_grads_(parameters),
        lambda: fastclip.adaptive_clip_grad_(parameters),
    ):
        with pytest.raises(IndexError, match=f"index {index} in dimension 0, whose size is 3"):
            call()
    assert dense.tolist() == sparse._values().tolist() == [9, 9]


def test_memory_follows_the_stored_rows_and_not_the_table(target):
    rows = torch.tensor([[2**61, 5, 2**61, 7, 5, 0, 9, 9, 9]])
    grad = coo(rows, torch.ones(9), (2**62,), target.device)
    assert_norm(fastclip.clip_grad_norm_(parameters_for([grad]), 100), 19**0.5)
    fastclip.coalesce_grads_(parameters_for([grad]))
    assert grad.indices().tolist() == [[0, 5, 7, 9, 2**61]]
    assert grad.values().tolist() == [1, 2, 1, 3, 2]


def test_a_device_is_never_read():
    """Reading a tensor on the meta device raises."""
    grads = [coo([[0, 1, 0], [2, 2, 2]], torch.ones(3, 4), (5, 6, 4), "cpu") for _ in "ab"]
    parts = [(g._indices().to("meta"), g._values().to("meta"), g.shape) for g in grads]
    grads = [torch.sparse_coo_tensor(*each, check_invariants=False) for each in parts]
    assert fastclip.clip_grad_norm_(parameters_for(grads[:1]), 1.0).is_meta
    fastclip.clip_grad_value_(parameters_for(grads[1:]), 1.0)
    assert grads[1]._values().shape == (3, 4)
    fastclip.optim.Adam([table_for(grads[0])], max_norm=1.0).step()


def test_inference_mode_gradient(target):
    with torch.inference_mode():
        grad = coo([[0, 0]], [1.0, 3.0], (3,), target.device)
    assert fastclip.clip_grad_norm_(parameters_for([grad]), 1) == 4
    assert_rounded(grad, torch.tensor([4, 0, 0]).double() / (4 + 1e-6))


@pytest.mark.parametrize("order", [1.0, 2.0, 3.0])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
def test_complex_compressed_beside_dense(target, layout, order):
    dense = [torch.randn(3), torch.randn(3, 4, dtype=torch.complex64)]
    grads = [dense[0].clone(), dense[1].to_sparse(layout=layout)]
    grads, norm = [grad.to(target.device) for grad in grads], norm64(dense, order)
    assert_norm(fastclip.clip_grad_norm_(parameters_for(grads), norm / 2, order), norm)
    for grad, before in zip(grads, dense, strict=True):
        assert_rounded(grad, wide(before) * (norm / 2 / (norm + 1e-6)))


def test_batched_matrices_that_repeat_indices():
    def matrices(*columns):
        values = torch.tensor([[1.0, 2.0], [1.0, 3.0]])
        return torch.sparse_csr_tensor([[0, 2]] * 2, columns, values, check_invariants=False)

    grad = matrices([1, 1], [0, 0])
    assert fastclip.clip_grad_norm_(parameters_for([grad]), 2.5) == 5
    torch.testing.assert_close(grad.to_dense(), torch.tensor([[[0, 1.5]], [[2.0, 0]]]))
    with pytest.raises(ValueError, match="only some of its matrices"):
        fastclip.clip_grad_norm_(parameters_for([matrices([1, 1], [0, 1])]), 2.5)


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        ("coo", "_values"),
        ("coo", "_indices"),
        ("csr", "values"),
        ("csr", "crow_indices"),
        ("csr", "col_indices"),
        ("csc", "ccol_indices"),
        ("csc", "row_indices"),
    ],
)
def test_freed_storage_raises_before_any_write(layout, part):
    sparse = torch.ones(2, 2).to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    parameters = parameters_for([torch.ones(3), sparse])
    getattr(sparse, part)().untyped_storage().resize_(0)
    for call in (
        lambda: fastclip.clip_grad_norm_(parameters, 0.1),
        lambda: fastclip.clip_grad_value_(parameters, 0.1),
        lambda: fastclip.adaptive_clip_grad_(parameters),
        lambda: fastclip.coalesce_grads_(parameters),
        lambda: fastclip.grad_stats({"sparse": parameters[1]}),
    ):
        with pytest.raises(RuntimeError, match="has been freed"):
            call()
    assert parameters[0].grad.tolist() == [1, 1, 1]
