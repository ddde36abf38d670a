"""The order of the GPU back ends and their self-check. The CPU plays the GPU."""

import pytest
import torch

import fastclip
from fastclip._backends import cuda, gpu, self_check, triton
from fastclip._backends.batch import DTYPES, Usage
from fastclip._backends.cpu import CpuBatch
from fastclip._native import C
from tests.cuda import emulator

pytestmark = pytest.mark.filterwarnings("error")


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


def choose(forced=None):
    (tensors,), _ = C.split([torch.ones(3)], None, Usage())
    return gpu.choose(tensors, forced)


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
        assert self_check.failure(cuda.CudaBatch, torch.device("cpu")) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_check_passes_in_each_dtype_alone(dtype):
    assert self_check.failure(cuda.CudaBatch, torch.device("cpu"), [dtype]) is None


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


class WrongNorm(CpuBatch):
    def clip(self, order, max_norm):
        return super().clip(order, max_norm) * 1.00001


class NoWrite(CpuBatch):
    def clip(self, order, max_norm):
        return super().clip(order, torch.inf)


class WrongStats(CpuBatch):
    def stats(self):
        return super().stats() + 1


@pytest.mark.parametrize(
    ("kernels", "reason"), [(WrongNorm, "norm"), (NoWrite, "values"), (WrongStats, "statistics")]
)
def test_the_check_notices_wrong_answers(kernels, reason):
    assert reason in self_check.failure(kernels, torch.device("cpu"))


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
