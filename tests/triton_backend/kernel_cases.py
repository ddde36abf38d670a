"""What can go wrong in the Triton kernels alone. test_interpreter.py runs these."""

from array import array
from math import inf, nan

import pytest
import torch

import fastclip
from fastclip._backends import self_check
from fastclip._backends.batch import DTYPES, Report, Request, Usage, decide_in_torch
from fastclip._backends.kinds import Kinds
from fastclip._backends.triton import TritonBatch
from fastclip._lists.local import make_batch
from fastclip._policy.skips import Skips
from fastclip._policy.thresholds import History
from fastclip.triton_kernels import header, launch, table

CHUNK, EDGE = table.CHUNK.value, table.EDGE.value
HALF, BFLOAT, FLOAT, DOUBLE = DTYPES


@pytest.fixture
def device(target):
    return target.device


def batch_of(tensors, outs=None):
    batch = make_batch(tensors, Usage(writes=True, signs=True), outs)
    assert type(batch) is TritonBatch
    return batch


class Arena:
    """Views at chosen distances from a 16-byte boundary, with NaN all around them."""

    def __init__(self, layout, dtype, device):
        size = sum(numel + 32 for _, numel in layout)
        self.memory = torch.full((size,), nan, dtype=dtype, device=device)
        self.views, at = [], 8
        for shift, numel in layout:
            self.views.append(self.memory[at + shift : at + shift + numel].normal_())
            at += (numel + 24) // 8 * 8
        self.outside = self.memory.isnan()

    def untouched_outside(self):
        # A scaled NaN would still be NaN, so for writes the surroundings hold a number.
        self.memory[self.outside] = 7.0
        return lambda: bool((self.memory[self.outside] == 7.0).all())


def norm64(tensors, order=2.0):
    return torch.linalg.vector_norm(torch.cat([x.double() for x in tensors]), order)


def stats64(tensors):
    def row(x):
        if x.numel() == 0:
            return [0, inf, -inf, 0, 0]
        return [x.square().sum(), x.min(), x.max(), (x == 0).sum(), (~x.isfinite()).sum()]

    rows = [[float(value) for value in row(x.double())] for x in tensors]
    return torch.tensor(rows, dtype=torch.float64, device=tensors[0].device)


def assert_close(actual, expected, rtol=1e-6):
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=0, equal_nan=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_all_kernels(layout, dtype, device):
    arena = Arena(layout, dtype, device)
    views, expected = arena.views, norm64(arena.views)
    assert_close(batch_of(views).stats(), stats64(views))
    untouched = arena.untouched_outside()
    halves = [view / 2 for view in views]
    report = Report(*batch_of(views).run(Request(scale=torch.tensor(2.0, device=device))))
    assert_close(report.raw_norm, expected / 2)
    assert_same(views, halves)
    assert untouched()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_head_with_every_tail(device, dtype):
    vector = 16 // dtype.itemsize
    # Heads and tails are handled apart, so each needs to meet only one of the other.
    layout = [(shift, CHUNK + shift) for shift in range(vector)]
    layout += [(0, CHUNK + tail) for tail in range(1, vector)]
    layout += [(1, numel) for numel in range(1, vector + 2)]
    check_all_kernels(layout, dtype, device)


@pytest.mark.parametrize("programs", [1, 3, 1024])
def test_lengths_around_edges_and_chunks(device, programs, monkeypatch):
    monkeypatch.setattr(launch, "PROGRAMS", programs)
    lengths = [0, 0, EDGE - 1, EDGE + 1, 0, CHUNK - 1, 3 * CHUNK, 0, 0, CHUNK + 1, 2 * CHUNK + 5, 0]
    check_all_kernels([(i % 4, n) for i, n in enumerate(lengths)], FLOAT, device)


def test_nothing_but_empty_tensors(device):
    check_all_kernels([(0, 0), (1, 0)], FLOAT, device)


@pytest.mark.parametrize("order", [1.0, 2.0, inf])
def test_four_dtypes_in_one_list(device, order):
    tensors = [torch.randn(CHUNK + 9, dtype=dtype, device=device) for dtype in DTYPES]
    unscaled = [x.double() / 4 for x in tensors]
    limits = [torch.tensor(0.3, dtype=dtype).item() for dtype in DTYPES]
    clamped = [x.clamp(-limit, limit) for x, limit in zip(unscaled, limits, strict=True)]
    norms = batch_of(tensors).reduce(Request(order, torch.tensor(4.0, device=device), 0.3))
    assert_close(norms, torch.stack([norm64(unscaled, order), norm64(clamped, order)]))


@pytest.mark.parametrize("dtypes", [(HALF, FLOAT), (BFLOAT, FLOAT), (FLOAT, HALF), (FLOAT, BFLOAT)])
def test_copies_whose_sides_align_together_or_not(device, dtypes):
    shifts = [(0, 0), (3, 3), (5, 1), (1, 5), (0, 1), (2, 0)]
    sources, outs = (
        Arena([(pair[side], CHUNK + 20) for pair in shifts], dtypes[side], device)
        for side in (0, 1)
    )
    untouched, before = outs.untouched_outside(), sources.memory.clone()
    batch_of(sources.views, outs.views).transform(Request())
    assert_same(outs.views, [view.to(dtypes[1]) for view in sources.views])
    assert_same(sources.memory, before)
    assert untouched()


def test_bfloat16_rounds_as_torch_does(device):
    upper = torch.tensor([0, 1, 0x7F, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FFF], dtype=torch.int32)
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    bits = (upper[:, None] << 16 | lower).flatten()
    source = torch.cat([bits, bits | -(2**31)]).view(FLOAT).to(device)
    out = torch.empty_like(source, dtype=BFLOAT)
    batch_of([source], [out]).transform(Request())
    assert_same(out, source.to(BFLOAT))


@pytest.mark.parametrize("order", [1.0, 2.0])
def test_constants_over_the_whole_range_of_float32(device, order):
    thresholds = [2.0**power * near for power in (-50, 50) for near in (0.999, 1.001)]
    for value in [1.4e-45, 1e-38, 1e-23, 0.1, 1.0000001, 1.9999999, 2e19, 3.4e38, *thresholds]:
        x = torch.full((CHUNK + 1,), value, device=device)
        assert_close(batch_of([x]).reduce(Request(order))[0], norm64([x], order))


def test_a_clamp_far_below_the_elements(device):
    x = torch.full((CHUNK,), 1e30, device=device)
    expected = torch.stack([norm64([x]), norm64([x.clamp(max=1e-30)])])
    assert_close(batch_of([x]).reduce(Request(2.0, None, 1e-30)), expected)


@pytest.mark.parametrize("bad", [nan, -inf])
@pytest.mark.parametrize("at", [0, 100, CHUNK + 10], ids=["head", "body", "tail"])
def test_a_nonfinite_element_is_never_dropped(device, bad, at):
    x = Arena([(1, CHUNK + 20)], FLOAT, device).views[0]
    x[at] = bad
    assert_close(batch_of([x]).stats(), stats64([x]))
    for order in (2.0, inf):
        assert_close(batch_of([x]).reduce(Request(order))[0], norm64([x], order))


def test_a_loss_scale_of_zero_overflows_without_nan_from_the_padding(device):
    norms = batch_of([torch.ones(5, device=device)]).reduce(
        Request(2.0, torch.zeros((), device=device))
    )
    assert norms.tolist() == [inf, inf]


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
def test_the_factor_has_torchs_bits(device, dtype):
    for norm in [*(torch.rand(6, dtype=dtype) * 100 + 1), torch.tensor(3e38, dtype=dtype)]:
        x = torch.ones(1, dtype=dtype, device=device)
        batch_of([x]).transform(Request(max_norm=0.7, total_norm=norm.to(device)))
        assert_same(x.cpu()[0], 0.7 / (norm + 1e-6))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, *DTYPES])
def test_max_norm_of_any_real_dtype(device, dtype):
    x = torch.full((4,), 8.0, device=device)
    batch_of([x]).clip(2.0, torch.ones(3, dtype=dtype, device=device)[1])
    assert_close(norm64([x]), torch.ones((), dtype=DOUBLE, device=device))


def test_a_lazily_negated_max_norm(device):
    x = torch.full((4,), 8.0, device=device)
    batch_of([x]).clip(2.0, torch.tensor(-1j, device=device).conj().imag)
    assert_close(x, torch.full((4,), 0.5, dtype=DOUBLE, device=device))


def test_nothing_is_written_under_the_limit(device):
    signalling_nans = torch.full((CHUNK + 3,), 0x7F81, dtype=torch.int16, device=device)
    gradient = signalling_nans.clone().view(BFLOAT)  # Any write would make them quiet.
    copied = torch.ones(3, dtype=HALF, device=device)
    step = Request(max_norm=2.0, total_norm=torch.ones((), device=device))
    batch_of([gradient]).transform(step)
    batch_of([gradient, copied], [gradient, copied.float()]).transform(step)
    assert torch.equal(gradient.view(torch.int16), signalling_nans)


def test_measuring_gives_the_bits_of_clipping(device):
    tensors = [torch.randn(CHUNK + 7, dtype=dtype, device=device) for dtype in (DOUBLE, HALF)]
    measured = batch_of(tensors).clip(2.0, inf)
    assert_same(batch_of(tensors).reduce(Request(2.0))[0], measured)
    assert_same(Report(*batch_of(tensors).run(Request())).total_norm, measured)
    assert_same(batch_of(tensors).clip(2.0, 1.0), measured)


def test_offsets_past_32_bits(device, monkeypatch):
    """Only the end of a tensor of 2^33 elements exists, and the table starts the programs there."""
    x = torch.randn(CHUNK + 5, device=device)
    skipped = 2**33
    upload, row = launch.upload, header.HEADER_WORDS.value

    def lengthened(words, *rest):
        words[row] = words[row + 1] = x.data_ptr() - 4 * skipped
        words[row + 2] += skipped
        words[row + table.ENTRY_WORDS.value] = -skipped // CHUNK
        return upload(words, *rest)

    monkeypatch.setattr(launch, "upload", lengthened)
    norm, expected = norm64([x]), x / 2
    report = Report(*batch_of([x]).run(Request(scale=torch.tensor(2.0, device=device))))
    assert_close(report.raw_norm, norm / 2)
    assert_same(x, expected)


def test_a_table_written_from_kernel_arguments(device):
    big = 2**32 if launch.INTERPRETED else 2**31  # The interpreter misreads a uint32 in a tuple.
    words = array("q", [0, 1, 16, big, 2**63 - 1, -(2**63), -1, *range(launch.WORDS_BY_VALUE)])
    written = launch.upload_by_value(words, torch.empty(0, device=device).device)
    assert written[: len(words)].tolist() == list(words)


def test_a_clip_as_under_capture(device, monkeypatch):
    monkeypatch.setattr(launch, "is_capturing", lambda: True)
    monkeypatch.setattr(launch, "upload", None)
    tensors = [torch.randn(9, device=device) for _ in range(3)]
    assert_close(fastclip.get_total_norm(tensors), norm64(tensors))


def test_found_inf_leaves_gradients_unscaled_and_no_more(device):
    scale, norm = torch.tensor([2.0, 4.0], device=device)
    for found, expected in [(True, 4.0), (False, 0.5)]:
        x = torch.full((3,), 8.0, device=device)
        found_inf = torch.tensor(found, device=device)
        batch_of([x]).transform(Request(2.0, scale, 1.0, 2.0, inf, found_inf, norm))
        assert x.tolist() == pytest.approx([expected] * 3)


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
@pytest.mark.parametrize(
    "limits",
    [
        (fastclip.ZScore(warmup=3, z=1.0), fastclip.Percentile(70, 4, 5.0, low=2.5)),
        (fastclip.Percentile(100, 1, inf, high=7.0), fastclip.ZScore(warmup=2, high=20.0)),
    ],
    ids=["zscore", "percentile"],
)
def test_decisions_have_the_bits_of_torchs(device, limits, dtype):
    batch = batch_of([torch.ones(1, device=device)])
    ours, theirs = ([*map(History, limits), Skips()] for _ in range(2))
    ours[2].allow(1), theirs[2].allow(1)
    for each in ours:
        each.follow(batch.device)
    for norm in [1.1, 0.0, 2.3, 2.3, inf, nan, 1.7, 90.0, 1e300, 2.3, 0.4, 3.1, *[80.0] * 12]:
        norms = torch.tensor([norm * 2, norm], dtype=DOUBLE)
        request, twin = (
            Request(max_norm=each[0], skip_above=each[1], skips=each[2]) for each in (ours, theirs)
        )
        report = [each.cpu() for each in batch.decide(request, norms.to(device), dtype)]
        assert_same(report, list(decide_in_torch(twin, norms, dtype))[:-1])
        assert_same([each.state.cpu() for each in ours], [each.state for each in theirs])
    assert theirs[2].state[3] > 0


def test_a_window_longer_than_a_program_is_wide(device):
    window = 2 * table.THREADS.value + 3
    before, history = torch.rand(window, dtype=DOUBLE), History(fastclip.Percentile(37, window, 1))
    history.state.copy_(before)
    batch = batch_of([torch.ones(1, dtype=DOUBLE, device=device)])
    history.follow(batch.device)
    report = Report(*batch.run(Request(max_norm=history)))
    assert_close(report.max_norm.cpu(), before.quantile(0.37), 1e-15)
    assert history.state.tolist() == [*before[1:].tolist(), 1.0]


@pytest.mark.parametrize("max_norm", [None, 1e9])
def test_a_step_of_every_alignment_with_empty_tensors_and_many_counts(device, max_norm):
    """All of a tensor's programs must see its old step count, which one of them moves."""
    layout = [(0, 2 * CHUNK + EDGE + 5), (1, EDGE + 1), (0, EDGE), (0, 1)]
    layout += [(0, 0)] * (table.THREADS.value if max_norm is None else 1)
    weights, grads = Arena(layout, FLOAT, device), Arena(layout, FLOAT, device)
    untouched = weights.untouched_outside()
    parameters = [torch.nn.Parameter(view) for view in weights.views]
    twins = [torch.nn.Parameter(view.double()) for view in weights.views]
    for parameter, twin, grad in zip(parameters, twins, grads.views, strict=True):
        parameter.grad, twin.grad = grad, grad.double()
    ours = fastclip.optim.Adam(parameters, 0.1, max_norm=max_norm)
    ours.step()
    torch.optim.Adam(twins, 0.1).step()
    torch.testing.assert_close([each.double() for each in parameters], twins, rtol=0, atol=1e-6)
    assert {state["step"].item() for state in ours.state.values()} == {1}
    assert untouched()


@pytest.mark.parametrize(("code", "rule"), [(21, 1), (53, 2)], ids=["master", "coded"])
def test_the_self_check_passes(device, code, rule):
    where = torch.empty(0, device=device).device
    assert self_check.failure(TritonBatch, where, Kinds.of(1 << code, rule)) is None
