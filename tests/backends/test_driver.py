"""A GPU user without the `cuda` back end learns why, and what to run. The GPU is a stand-in."""

import pytest
import torch

import fastclip
from fastclip import _diagnose
from fastclip._backends import cuda, gpu, triton
from fastclip._backends.batch import Usage
from fastclip._backends.cpu import CpuBatch
from fastclip._native import C
from tests.commands import run

pytestmark = pytest.mark.filterwarnings("error")

DRIVER = """
#include <stdlib.h>
int cuDriverGetVersion(int* version) { return *version = atoi(getenv("DRIVER_CUDA")), 0; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, input=DRIVER)
    return str(path)


@pytest.fixture
def machine(monkeypatch, library):
    """Has an NVIDIA GPU, and CPU kernels in place of Triton's."""
    for record in ("_choices", "_failures", "_settled"):
        monkeypatch.setattr(gpu, record, {})
    monkeypatch.setitem(gpu._KERNELS, "triton", CpuBatch)
    monkeypatch.setattr(triton, "problem", lambda: None)
    monkeypatch.setattr(triton, "takes", lambda tensors: True)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda, "_DRIVER", library)
    monkeypatch.setattr(_diagnose, "_check", lambda device: None)
    monkeypatch.setattr(_diagnose, "_microseconds", lambda device: [1.0, 1.0])

    def machine(*, toolkit, driver, capability=(8, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(C.cuda, "toolkit", toolkit)
        monkeypatch.setattr(C.cuda, "problem", "" if toolkit else "built without nvcc")
        monkeypatch.setenv("DRIVER_CUDA", str(driver))

    cuda.driver_cuda.cache_clear()
    yield machine
    cuda.driver_cuda.cache_clear()


def choose(dtype=torch.float32):
    (tensors,), _ = C.split([torch.ones(3, dtype=dtype)], None, Usage())
    return gpu.choose(tensors, None)


def test_an_old_driver_gets_triton_and_one_warning(machine):
    machine(toolkit="13.2", driver=12080)
    numbers = r"supports CUDA 12\.8, but .* built with CUDA 13\.2 and need driver 580 or later"
    with pytest.warns(RuntimeWarning, match=f"slower triton back end.*{numbers}") as caught:
        assert choose() is choose(torch.float64) is choose() is CpuBatch
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=numbers), fastclip.use_backend("cuda"):
        pass


@pytest.mark.parametrize(("toolkit", "driver"), [("13.2", 13000), ("12.4", 13010), ("12.9", 12000)])
def test_a_driver_needs_only_the_major_version(machine, capsys, toolkit, driver):
    machine(toolkit=toolkit, driver=driver)
    assert _diagnose.diagnose() == 0
    report = capsys.readouterr().out
    assert "cuda: available" in report
    assert "pip install" not in report


@pytest.mark.parametrize(
    ("toolkit", "driver", "capability", "remedy"),
    [
        ("", 13000, (7, 5), "\n  FASTCLIP_CUDA=1 pip install .\n"),
        ("", 12080, (8, 0), "update the NVIDIA driver"),
        ("13.2", 12080, (8, 0), "update the NVIDIA driver"),
        ("", 13000, (7, 0), "back end, install a CUDA 12 toolkit"),
    ],
)
def test_the_command_says_what_to_run(machine, capsys, toolkit, driver, capability, remedy):
    machine(toolkit=toolkit, driver=driver, capability=capability)
    assert _diagnose.diagnose() == 0
    assert remedy in capsys.readouterr().out


def test_an_amd_gpu_gets_triton_and_no_word_of_nvidia(machine, monkeypatch, capsys):
    machine(toolkit="13.2", driver=0)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert choose() is CpuBatch
    assert _diagnose.diagnose() == 0
    assert "pip install" not in capsys.readouterr().out
