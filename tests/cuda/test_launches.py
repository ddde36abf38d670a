"""What the host code asks of the CUDA runtime, as the emulated one sees it."""

import mmap
from contextlib import contextmanager
from math import inf

import pytest
import torch

import fastclip
from fastclip._backends.batch import DTYPES, Request
from tests.batches import make_batch
from tests.cuda import emulator
from tests.oracle import parameters_for

pytestmark = pytest.mark.slow


def mixed(count):
    return [torch.ones(3, dtype=DTYPES[i % 4]) for i in range(count)]


def launches(shim, call):
    before = shim.launches
    call()
    return shim.launches - before


@pytest.mark.parametrize(("count", "expected"), [(1, 2), (128, 2), (1024, 2), (1025, 4)])
def test_two_launches_a_table(shim, count, expected):
    batch, scale = make_batch(mixed(count)), torch.tensor(2.0)
    assert launches(shim, lambda: batch.clip(2.0, 1.0)) == expected
    assert launches(shim, lambda: batch.run(Request(2.0, scale, 0.5, 1.0))) == expected
    assert launches(shim, lambda: batch.clip(2.0, inf)) == expected // 2 + 1
    assert launches(shim, lambda: batch.transform(Request(clip_value=0.1))) == expected // 2


def test_short_lists_get_the_small_table(shim):
    make_batch(mixed(128)).clip(2.0, 1.0)
    assert shim.parameter_bytes <= 4096
    make_batch(mixed(129)).clip(2.0, 1.0)
    assert shim.parameter_bytes > 4096


def test_an_old_driver_gets_small_tables_only():
    with emulator.forced(driver_version=12000) as shim:
        batch = make_batch(mixed(300))
        assert launches(shim, lambda: batch.clip(2.0, 15.0)) == 6
        assert batch.reduce(Request())[0].item() == pytest.approx(15)


def optimizer_of(count, kind=fastclip.optim.AdamW, groups=2, **options):
    """It has its state, and a gradient of ones."""
    weights = [torch.nn.Parameter(each) for each in mixed(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = kind([{"params": weights[i::groups]} for i in range(groups)], 0.25, **options)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (4, {}, 2),
        (4, {"kind": fastclip.optim.SGD, "momentum": 0.9, "master_weights": True}, 1),
        (4, {"kind": fastclip.optim.SGD, "momentum": 0.9}, 2),  # Remainders need a count of steps.
        (4, {"max_norm": 1.0, "clip_value": 0.5, "skip_above": 1e3, "master_weights": True}, 2),
        (500, {"max_norm": torch.ones(()), "groups": 16}, 2),
        (500, {"max_norm": fastclip.ZScore(), "skip_above": fastclip.Percentile(9, 2, 1e3)}, 3),
        (17, {"max_norm": 1.0, "groups": 17}, 3),
        (1100, {"max_norm": 1.0}, 5),
    ],
)
def test_launches_of_a_whole_step(shim, count, options, expected):
    optimizer = optimizer_of(count, **options)
    assert launches(shim, optimizer.step) == expected
    assert {float(state.get("step", 2)) for state in optimizer.state.values()} == {2}


@pytest.mark.parametrize("driver", [12000, 13000])
def test_a_skip_over_several_tables_counts_once(driver):
    with emulator.forced(driver_version=driver):
        optimizer = optimizer_of(600, max_norm=1.0)
        optimizer.param_groups[1]["params"][-1].grad[0] = inf
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert {float(state["step"]) for state in optimizer.state.values()} == {1}


@pytest.mark.parametrize("rule", [fastclip.ZScore(), fastclip.Percentile(50, 3, 1.0)], ids=repr)
def test_a_threshold_adds_one_launch(shim, rule):
    assert launches(shim, fastclip.Clipper(parameters_for(mixed(4)), rule).clip_) == 3


def test_nothing_is_written_under_the_limit(shim):
    # Any arithmetic turns a signalling NaN into a quiet one.
    bits = torch.full((10_001,), 0x7F800001, dtype=torch.int32)
    batch = make_batch([bits.view(torch.float32)])
    batch.transform(Request(max_norm=2.0, total_norm=torch.tensor(1.0)))
    assert (bits == 0x7F800001).all()
    batch.transform(Request(max_norm=0.5, total_norm=torch.tensor(1.0)))
    assert (bits != 0x7F800001).all()


def test_more_blocks_than_a_block_has_threads():
    tensors = [torch.randn(2_300_000), torch.randn(5)]
    squares = torch.stack([tensor.double().square().sum() for tensor in tensors])
    with emulator.forced(multiprocessors=132):
        batch = make_batch(tensors)
        torch.testing.assert_close(batch.stats()[:, 0], squares, rtol=1e-6, atol=0)
        assert batch.clip(2.0, 1.0).item() == pytest.approx(squares.sum().sqrt().item(), 1e-6)
    assert torch.cat(tensors).double().norm().item() == pytest.approx(1, 1e-6)


def test_offsets_past_2_to_the_31(shim):
    # Pages that are only read take no memory.
    numel = 2**31 + 20_003
    memory = mmap.mmap(-1, 2 * numel, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(memory, dtype=torch.bfloat16)
    marked = [0, numel - 100, numel - 1]
    tensor[marked] = torch.tensor([2.0, 3.0, 6.0], dtype=torch.bfloat16)
    assert fastclip.get_total_norm([tensor]) == 7

    # With a block for each chunk, the outer blocks write the two ends and leave 4 GB untouched.
    with emulator.forced(multiprocessors=2**17, outer_blocks_only=2):
        make_batch([tensor]).transform(Request(scale=torch.tensor(2.0)))
    assert tensor[marked].tolist() == [1, 1.5, 3]


def test_a_failed_launch_raises(shim):
    tensor = torch.ones(4)
    shim.launch_error = 209
    with pytest.raises(RuntimeError, match="CUDA error while launching"):
        make_batch([tensor]).clip(2.0, 1.0)
    assert (tensor == 1).all()


@pytest.mark.parametrize("fails", [False, True])
def test_another_current_gpu_is_left_current(shim, monkeypatch, fails):
    @contextmanager
    def guard(index):
        before, shim.current_device = shim.current_device, index
        yield
        shim.current_device = before

    monkeypatch.setattr(torch.cuda, "device", guard)
    shim.current_device, shim.launch_error = 3, fails
    if fails:
        with pytest.raises(RuntimeError, match="launching"):
            fastclip.get_total_norm([torch.ones(4)])
    else:
        assert fastclip.get_total_norm([torch.ones(4)]) == 2
    assert shim.current_device == 3
