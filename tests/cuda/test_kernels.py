"""The places where the CUDA kernels' own geometry could go wrong: vectors, chunks and tables."""

import itertools
from math import inf, nan

import pytest
import torch

import fastclip
from fastclip._backends.batch import DTYPES, Report, Request
from fastclip._backends.reference import TorchBatch
from fastclip._rules import TORCH_STORAGE, Storage
from tests.batches import make_batch
from tests.oracle import parameters_for
from tests.semantic.test_optimizers import compare, step_and_compare

CHUNK_BYTES = 16384
SMALL_TABLE, LARGE_TABLE = 128, 1024
HALVES = (torch.float16, torch.bfloat16)
COPIES = [pair for half in HALVES for pair in ((half, torch.float32), (torch.float32, half))]


def assert_same(got, want, rtol=0.0):
    torch.testing.assert_close(got.cpu(), want, rtol=rtol, atol=0, equal_nan=True)


def lay_out(spans, dtype, device):
    """Returns (a buffer, its views). A span is (elements past a 32-byte boundary, length)."""
    strides = [-(-(offset + length + 1) // 16) * 16 for offset, length in spans]
    starts = itertools.accumulate(strides, initial=0)
    slices = [slice(at + o, at + o + n) for at, (o, n) in zip(starts, spans, strict=False)]
    values = torch.randn(sum(strides), generator=torch.Generator().manual_seed(0))
    buffer = values.to(device, dtype)
    return buffer, [buffer[each] for each in slices]


def check(spans, dtype, device, order=2.0, into=None, into_spans=None):
    """Every primitive against torch's operations. The gaps between the views must not change."""
    sides = []
    for where in (device, "cpu"):
        buffer, sources = lay_out(spans, dtype, where)
        out, outs = lay_out(into_spans or spans, into, where) if into else (buffer, None)
        sides.append(([buffer, out], sources, outs))
    (got, sources, outs), (want, *plain) = sides
    batch, reference = make_batch(sources, order, outs), TorchBatch(*plain)
    assert type(batch).__name__ == "CudaBatch"

    scale = torch.tensor(3.0)
    assert_same(batch.stats(), reference.stats(), 1e-6)
    assert_same(batch.reduce(Request(order)), reference.reduce(Request(order)), 1e-6)
    report = Report(*batch.run(Request(order, scale.to(device), 0.3, 0.01)))
    assert_same(
        torch.stack(report[:2]).double(), reference.reduce(Request(order, scale, 0.3)), 1e-6
    )
    reference.transform(Request(order, scale, 0.3, 0.01, total_norm=report.total_norm.cpu()))
    for pair in zip(got, want, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_head_and_tail(device, dtype):
    sector = 32 // dtype.itemsize
    check(list(itertools.product(range(sector), range(2 * sector + 2))), dtype, device)


@pytest.mark.parametrize("order", [1.0, 2.0, inf])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lengths_around_a_chunk(device, dtype, order):
    chunk, vector = CHUNK_BYTES // dtype.itemsize, 16 // dtype.itemsize
    lengths = [chunk // 4 + vector, chunk - 1, chunk, chunk + 1, chunk + vector, 3 * chunk - vector]
    check(list(itertools.product((0, 1), lengths)), dtype, device, order)


@pytest.mark.parametrize(("dtype", "into"), COPIES, ids=str)
def test_copies_at_every_pair_of_alignments(device, dtype, into):
    cases = [(a, b, 41) for a in range(8) for b in range(8)]
    cases += [(0, 0, 20_000), (3, 3, 9_001), (1, 0, 9_001), (0, 2, 9_001), (0, 0, 0)]
    spans, into_spans = [(a, n) for a, _, n in cases], [(b, n) for _, b, n in cases]
    check(spans, dtype, device, 2.0, into, into_spans)


@pytest.mark.parametrize(
    "count", [SMALL_TABLE, SMALL_TABLE + 1, LARGE_TABLE, LARGE_TABLE + 1, 2 * LARGE_TABLE + 200]
)
def test_full_tables_with_empty_tensors_at_their_ends(device, count):
    empty = {0, count - 1, SMALL_TABLE - 1, SMALL_TABLE, LARGE_TABLE - 1, LARGE_TABLE}
    lengths = [0 if i in empty else 9000 if i % 500 == 1 else 1 + i % 7 for i in range(count)]
    check([(0, length) for length in lengths], torch.float32, device)


@pytest.mark.parametrize("count", [SMALL_TABLE + 1, LARGE_TABLE + 1])
@pytest.mark.parametrize("order", [1.0, inf])
def test_the_one_tensor_over_a_table_counts(device, count, order):
    tensors = list(torch.ones(count, 1, device=device))
    tensors[-1].fill_(5000)
    assert fastclip.get_total_norm(tensors, order) == (5000 if order == inf else count + 4999)


def test_only_empty_tensors(device):
    check([(0, 0), (0, 0)], torch.float16, device)
    assert fastclip.get_total_norm([torch.empty(0, device=device)]) == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_allocations(device, dtype):
    """With nothing around the tensors, a sanitizer sees any access past their ends."""
    tensors = [torch.ones(n, dtype=dtype, device=device) for n in (*range(1, 18), 8191, 8200)]
    batch = make_batch(tensors)
    assert batch.stats()[:, 0].tolist() == [len(tensor) for tensor in tensors]
    assert batch.reduce(Request(1.0))[0] == sum(map(len, tensors))
    batch.transform(Request(clip_value=0.5))
    assert all((tensor == 0.5).all() for tensor in tensors)


@pytest.mark.parametrize("order", [1.0, 2.0])
@pytest.mark.parametrize("value", [0.1, 1 / 3, 1.0000001, 1.9999999, 3e-23, 1e-42, 7e18, 3e38])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_constant_input_at_any_magnitude(device, dtype, value, order):
    tensor = torch.full((50_003,), value, dtype=dtype)
    want = tensor.double().norm(order)
    assert_same(make_batch([tensor.to(device)]).reduce(Request(order))[0], want, 1e-6)


def test_a_clamp_that_makes_the_squares_underflow(device):
    norms = make_batch([torch.ones(10_000, device=device)]).reduce(Request(clip_value=2.0**-100))
    assert norms.tolist() == [100, 100 * 2.0**-100]


@pytest.mark.parametrize("bad", [nan, inf, -inf])
@pytest.mark.parametrize("position", [0, 100, 9_000, -1], ids=["head", "body", "later", "tail"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_nonfinite_element(device, dtype, position, bad):
    _, (tensor,) = lay_out([(1, 10_002)], dtype, device)
    tensor[position] = bad
    batch, reference = make_batch([tensor]), TorchBatch([tensor.cpu()])
    assert_same(batch.stats(), reference.stats())
    for order in (1.0, 2.0, inf):
        assert_same(
            batch.reduce(Request(order, None, 0.5)),
            reference.reduce(Request(order, None, 0.5)),
            1e-6,
        )


def test_measuring_clipping_and_repeating_give_the_same_bits(device):
    tensors = [torch.randn(n, dtype=torch.float64, device=device) for n in (70_001, 3, 9_000)]
    norms = [make_batch(tensors).clip(2.0, inf) for _ in range(3)]
    norms += [make_batch(tensors).reduce(Request())[0], make_batch(tensors).clip(2.0, 1.0)]
    assert len({norm.item() for norm in norms}) == 1


def test_overlapping_tensors_are_scaled_once(device):
    buffer = torch.randn(30_000, device=device)
    views = [buffer[:9000], buffer[20_000:], buffer[8999:20_000], buffer, buffer[5:5], buffer]
    total, before = torch.cat(views).double().norm().cpu(), buffer.cpu().clone()
    assert_same(fastclip.clip_grad_norm_(parameters_for(views), 1.0).double(), total, 1e-6)
    assert_same(buffer, (before / total).float(), 1e-6)


SCALARS = {
    **{str(dtype): lambda device, t=dtype: torch.tensor(2).to(device, t) for dtype in DTYPES},
    "int": lambda device: 2,
    "int64": lambda device: torch.tensor(2, device=device),
    "uint8": lambda device: torch.tensor(2, dtype=torch.uint8, device=device),
    "on the CPU": lambda device: torch.tensor(2.0),
    "negated lazily": lambda device: torch.tensor(-2.0, device=device)._neg_view(),
    "inside a tensor": lambda device: torch.arange(4.0, device=device)[2],
    "parameter": lambda device: torch.nn.Parameter(torch.tensor(2.0, device=device), False),
}


@pytest.mark.parametrize("kind", SCALARS)
def test_every_kind_of_scalar(device, kind):
    tensor = torch.full((16,), 1024.0, device=device)
    report = make_batch([tensor]).run(Request(max_norm=SCALARS[kind](device)))
    assert [value.item() for value in report] == [4096, 4096, 2, 2, False, False, 0]
    assert (tensor == 0.5).all()


def test_a_scalar_among_the_gradients_is_read_before_it_is_scaled(device):
    tensor = torch.full((250_000,), 8.0, device=device)
    make_batch([tensor]).clip(2.0, tensor[-1])
    assert_same(tensor, torch.full((250_000,), 8 * 8 / 4000), 1e-6)


def test_a_copy_is_made_even_if_nothing_is_clipped(device):
    half, plain = torch.randn(5000, device=device).half(), torch.randn(5000, device=device)
    before, master = plain.cpu().clone(), torch.zeros_like(plain)
    make_batch([plain, half], outs=[plain, master]).run(Request())
    assert_same(master, half.float().cpu())
    assert_same(plain, before)


UPDATE_CHUNK = 2048
EVERY_SLOT = {
    "Adam": {"amsgrad": True, "eps": 0.01},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True, "eps": 0.5},
    "Adagrad": {"eps": 0.01},
}
STEPS = [(dtype, dtype, TORCH_STORAGE) for dtype in DTYPES]
STEPS += [(torch.float32, torch.float32, Storage(state_bits=8))]
STEPS += [
    (half, grad, storage)
    for half in HALVES
    for grad in (half, torch.float32)
    for storage in (Storage(master_weights=True), Storage(), Storage(state_bits=8))
]


@pytest.mark.parametrize("name", EVERY_SLOT)
@pytest.mark.parametrize(("dtype", "grad_dtype", "storage"), STEPS, ids=str)
def test_updates_around_a_chunk_in_exact_allocations(device, dtype, grad_dtype, storage, name):
    """Each weight starts on a vector or one element past it, and ends where its memory does."""
    lengths = [
        0,
        1,
        7,
        8,
        9,
        UPDATE_CHUNK - 1,
        UPDATE_CHUNK,
        UPDATE_CHUNK + 1,
        2 * UPDATE_CHUNK,
        2 * UPDATE_CHUNK + 8,
        2 * UPDATE_CHUNK + 256 + 33,
    ]
    weights = [
        torch.nn.Parameter(torch.randn(offset + n).to(device, dtype)[offset:])
        for offset, n in itertools.product((0, 1), lengths)
    ]
    kind = getattr(fastclip.optim, name)
    optimizer = kind(weights, 0.1, max_norm=inf, **EVERY_SLOT[name])
    optimizer._adopt(optimizer._policy, storage)
    for _ in range(2):
        for weight in weights:
            weight.grad_dtype = grad_dtype
            weight.grad = torch.randn_like(weight, dtype=grad_dtype)
        precision = torch.promote_types(dtype, torch.float32)
        compare(optimizer, *step_and_compare(optimizer, name), precision)
