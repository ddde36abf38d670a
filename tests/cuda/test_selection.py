"""The order of the GPU back ends and their self-check. The CPU plays the GPU."""

import pytest
import torch

import fastclip
from fastclip._backends import cuda, gpu, self_check, triton
from fastclip._backends.batch import Request, Usage
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.kinds import EVERY_CLIP, MASTER, STORAGES, Kinds, all_like
from fastclip._native import C
from fastclip._rules import ALL_RULES, RULES, Method, Row, Storage
from tests.cuda import emulator

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

CPU = torch.device("cpu")
EVERY_STEP = [Kinds.of(bits, rule) for rule in range(len(ALL_RULES)) for bits in STORAGES]


class Second(CpuBatch):
    """Stands in for Triton's kernels."""


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    for record in ("_choices", "_failures", "_settled"):
        monkeypatch.setattr(gpu, record, {})
    monkeypatch.setitem(gpu._KERNELS, "triton", Second)
    monkeypatch.setattr(triton, "problem", lambda: None)
    monkeypatch.setattr(triton, "takes", lambda tensors: True)
    with emulator.emulated() as state:
        yield state


def choose(forced=None, dtype=torch.float32):
    (tensors,), _ = C.split([torch.ones(3, dtype=dtype)], None, Usage())
    return gpu.choose(tensors, forced)


def choose_for_a_step():
    row = Row(self_check._OPTIONS | {"momentum": 0}, *torch.ones(2, 3), {})
    (tensors,), _ = C.split_updates([row], Method(RULES[torch.optim.SGD], Storage()))
    return gpu.choose(tensors, None)


@pytest.fixture
def checks(monkeypatch):
    """The kinds of each self-check that has run."""
    seen, failure = [], self_check.failure
    monkeypatch.setattr(self_check, "failure", lambda *all: seen.append(all[2]) or failure(*all))
    return seen


def test_cuda_comes_first_and_is_checked_once(machine):
    random_state, before = torch.get_rng_state(), machine.launches
    assert choose() is cuda.CudaBatch
    checked = machine.launches
    assert choose() is cuda.CudaBatch
    assert machine.launches == checked > before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert fastclip.info()["gpus"] == {"cpu": {"backend": "cuda", "passed_over": {}}}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_check_passes_in_any_mode(mode):
    with mode(), torch.device("meta"):
        for kinds in (Kinds.of(1 << 10), Kinds.of(1 << MASTER, 1)):
            assert self_check.failure(cuda.CudaBatch, CPU, kinds) is None


@pytest.mark.parametrize("kinds", [EVERY_CLIP, *EVERY_STEP])
def test_the_check_passes_on_lists_of_the_very_kinds_asked_for(kinds):
    def kernels(tensors):
        assert Kinds.of(*tensors.kinds) == kinds
        return cuda.CudaBatch(tensors)

    assert self_check.failure(kernels, CPU, kinds) is None


@pytest.mark.parametrize("code", [0, 5, 15, 2, 9])
def test_the_check_passes_in_each_kind_alone(code):
    assert self_check.failure(cuda.CudaBatch, CPU, Kinds.of(1 << code)) is None


def test_an_optimizers_kernels_are_checked_when_it_first_needs_them(checks):
    assert choose() is choose(dtype=torch.float16) is cuda.CudaBatch
    assert checks == [EVERY_CLIP]
    assert choose_for_a_step() is choose_for_a_step() is cuda.CudaBatch
    assert checks == [EVERY_CLIP, all_like(1 << 10, 0)]


def test_triton_is_checked_on_each_mix_of_dtypes_that_it_compiles_for(checks, monkeypatch):
    monkeypatch.setattr(cuda, "problem", lambda: "built without nvcc")
    for dtype in [torch.float32, torch.float16] * 2:
        assert choose(dtype=dtype) is Second
    assert [kinds.codes for kinds in checks] == [(10,), (0,)]


def test_a_later_failure_takes_the_back_end_off_the_device(machine):
    assert choose() is cuda.CudaBatch
    machine.launch_error = 209
    with pytest.warns(RuntimeWarning, match="slower triton back end"):
        assert choose_for_a_step() is Second
    assert choose() is Second


def test_a_build_without_cuda_takes_triton_quietly(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "problem", lambda: "built without nvcc")
        assert choose() is Second
    assert fastclip.info()["gpus"]["cpu"]["passed_over"] == {"cuda": "built without nvcc"}


def test_a_failure_warns_once_and_moves_down(machine):
    machine.launch_error = 209
    with pytest.warns(RuntimeWarning, match="triton back end.*CUDA error while launching"):
        assert choose() is Second
    assert choose() is Second
    assert "failed its self-check" in fastclip.info()["backends"]["cuda"]
    with pytest.raises(RuntimeError, match=r"forced.*failed its self-check"):
        choose("cuda")


def test_torch_is_the_last_resort(machine, monkeypatch):
    machine.launch_error = 209
    monkeypatch.setattr(triton, "problem", lambda: "triton is not installed")
    with pytest.warns(RuntimeWarning, match="torch back end.*triton is not installed"):
        assert choose() is None
    assert choose() is None


def spoiled(method, spoil):
    def call(self, *arguments):
        return spoil(getattr(super(kernels, self), method), *arguments)

    kernels = type("Spoiled", (CpuBatch,), {method: call})
    return kernels


@pytest.mark.parametrize(
    ("method", "kinds"),
    [(method, EVERY_CLIP) for method in ("reduce", "stats", "transform", "decide", "run", "clip")]
    + [(method, EVERY_STEP[0]) for method in ("reduce", "transform", "decide", "run")],
)
def test_the_check_notices_any_kernel_that_raises(method, kinds):
    assert "ZeroDivisionError" in self_check.failure(spoiled(method, lambda *_: 1 / 0), CPU, kinds)


def changed(**fields):
    return lambda call, request, *rest: call(request._replace(**fields), *rest)


@pytest.mark.parametrize(
    ("method", "spoil", "kinds", "reason"),
    [
        ("clip", lambda call, *all: call(*all) * 1.00001, EVERY_CLIP, "norm from clip"),
        ("clip", lambda call, order, _: call(order, torch.inf), EVERY_CLIP, "after clip"),
        ("stats", lambda call: call() + 1, EVERY_CLIP, "statistics"),
        ("reduce", changed(order=2.0), EVERY_CLIP, "norms of order 1"),
        ("reduce", changed(clip_value=torch.inf), EVERY_CLIP, "norms of order 2"),
        ("transform", changed(scale=None), EVERY_CLIP, "after transform"),
        ("decide", changed(skips=None), EVERY_CLIP, "skip count"),
        ("decide", changed(max_norm=1.0), EVERY_CLIP, "max_norm from decide"),
        ("decide", changed(skip_above=1.0), EVERY_CLIP, "percentile"),
        ("run", changed(writes=False), EVERY_CLIP, "after run"),
        *[("run", changed(writes=False), kinds, "weights") for kinds in EVERY_STEP],
        *[("transform", changed(max_norm=900.0), kinds, "after transform") for kinds in EVERY_STEP],
    ],
)
def test_the_check_notices_wrong_answers(method, spoil, kinds, reason):
    assert reason in self_check.failure(spoiled(method, spoil), CPU, kinds)


def test_the_message_gives_the_numbers():
    kernels = spoiled("reduce", lambda call, request: call(Request(torch.inf)))
    message = self_check.failure(kernels, CPU, Kinds.of(1 << 10))
    assert "order 2: 2 of 2 numbers, the first at 0, 74.0 instead of 1" in message


def test_a_full_gpu_is_not_held_against_the_kernels(monkeypatch):
    def full(self):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(cuda.CudaBatch, "stats", full)
        with pytest.raises(torch.OutOfMemoryError):
            choose()
    assert choose() is cuda.CudaBatch


def test_nothing_is_checked_or_settled_during_capture(machine, monkeypatch):
    before = machine.launches
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "is_capturing", lambda device: True)
        assert choose() is None
        assert choose("cuda") is cuda.CudaBatch
    assert machine.launches == before
    assert choose() is cuda.CudaBatch


def test_a_forced_back_end_refuses_another_device(monkeypatch):
    monkeypatch.setattr(triton, "takes", lambda tensors: False)
    with pytest.raises(RuntimeError, match="does not take tensors on cpu"):
        choose("triton")
