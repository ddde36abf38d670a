"""The build finds a toolkit, fetches one, or does without and says why.

scripts/check-packages runs whole builds, with and without the CUDA kernels.
"""

import importlib.metadata
import os
import shutil

import pytest

from scripts.build_system import cuda
from tests.commands import run
from tests.cuda.toolkit import SOURCES, nvcc

KNOWN = "52;70;75;80;86;89;90;100;103;120;121"
DEFAULT = "sm_75;sm_80;sm_90;sm_100;sm_120;compute_120"
SWITCHES = ("CUDACXX", "CUDAHOSTCXX", "FASTCLIP_CUDA", "TORCH_CUDA_ARCH_LIST")


def environment(**switches):
    return {name: value for name, value in os.environ.items() if name not in SWITCHES} | switches


def executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def cmake():
    return shutil.which("cmake") or pytest.skip("cmake is not installed")


@pytest.fixture
def evaluate(cmake, tmp_path):
    """Runs CMake code after toolkit.cmake, and returns a variable's value."""

    def evaluate(code, variable, **switches):
        (tmp_path / "script.cmake").write_text(
            f"cmake_minimum_required(VERSION 3.24)\ninclude({SOURCES}/cuda/toolkit.cmake)\n"
            f'set(CMAKE_CXX_COMPILER c++)\n{code}\nfile(WRITE value "${{{variable}}}")\n'
        )
        run(cmake, "-P", "script.cmake", cwd=tmp_path, env=environment(**switches))
        return (tmp_path / "value").read_text()

    return evaluate


def test_the_default_architectures_cover_every_family(evaluate):
    assert evaluate(f'default_archs("{KNOWN}")', "archs") == DEFAULT


@pytest.mark.parametrize(
    ("request_", "archs"),
    [
        ("9.0", "sm_90"),
        ("8.0;8.6 9.0a 12.0+PTX", "sm_80;sm_86;sm_90a;sm_120;compute_120"),
        ("Ampere;8.0;Hopper", "sm_80;sm_86;compute_86;sm_90;compute_90"),
        ("5.2 6.1 nonsense 7.0", "sm_70"),
    ],
)
def test_torch_cuda_arch_list(evaluate, request_, archs):
    assert evaluate(f'requested_archs("{KNOWN}" "{request_}")', "archs") == archs


@pytest.mark.parametrize(
    ("gpus", "archs"),
    [
        ("86", "sm_86;compute_86"),
        ("52;89;90", "sm_89;sm_90;compute_90"),
        ("90;130", DEFAULT),
        ("52", DEFAULT),
        ("", DEFAULT),
    ],
)
def test_the_architectures_of_this_machine(evaluate, gpus, archs):
    assert evaluate(f'local_archs("{KNOWN}" "{gpus}")', "archs") == archs


def test_the_switch(evaluate):
    code = "set(FASTCLIP_CUDA 0)\nfind_cuda_toolkit()"
    assert evaluate(code, "cuda_problem") == "built with FASTCLIP_CUDA=0"


def test_no_nvcc(evaluate):
    assert evaluate("find_cuda_toolkit()", "cuda_problem").startswith("built without nvcc")


def with_nvcc():
    return f'set(FASTCLIP_NVCC "{nvcc()}")\nfind_cuda_toolkit()'


@pytest.mark.slow
def test_a_real_toolkit_builds_for_the_gpus_present(evaluate):
    code = f"set(FASTCLIP_GPUS 89)\n{with_nvcc()}"
    assert evaluate(code, "cuda_archs") == "sm_89;compute_89"


def test_a_host_compiler_that_nvcc_rejects(evaluate, tmp_path):
    host = executable(tmp_path / "g++", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    assert "unsupported GNU version" in evaluate(with_nvcc(), "cuda_problem", CUDAHOSTCXX=host)


def test_no_architecture_left(evaluate):
    assert "none of the GPUs" in evaluate(with_nvcc(), "cuda_problem", TORCH_CUDA_ARCH_LIST="3.5")


def banner(version):
    return f"echo 'Cuda compilation tools, release {version}, V{version}.1'"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up stand-ins for nvidia-smi, the machine's nvcc and NVIDIA's package."""
    site = tmp_path / "site"
    find = importlib.metadata.distributions
    monkeypatch.setattr(
        importlib.metadata, "distributions", lambda name: find(name=name, path=[site])
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDACXX", "nvcc")

    def machine(*, switch="", gpus=None, nvcc=None, package=False):
        monkeypatch.setenv("FASTCLIP_CUDA", switch)
        if gpus is not None:
            executable(tmp_path / "nvidia-smi", f"printf '{gpus}'")
        if nvcc is not None:
            executable(tmp_path / "nvcc", nvcc)
        if package:
            executable(site / "nvidia/cu13/bin/nvcc", banner("13.2"))
            (site / "nvidia_cuda_nvcc-13.2.dist-info").mkdir()
            (site / "nvidia_cuda_nvcc-13.2.dist-info/RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")

    return machine


H100 = "9.0, 580.65.06\n"


@pytest.mark.parametrize(
    ("setup", "fetches"),
    [
        ({}, False),
        ({"gpus": "No devices were found\n"}, False),
        ({"gpus": H100}, True),
        ({"gpus": "6.1, 580.65.06\n" + H100}, True),
        ({"gpus": "9.0, 575.57.08\n"}, False),
        ({"gpus": "7.0, 580.65.06\n"}, False),
        ({"gpus": H100, "switch": "0"}, False),
        ({"gpus": H100, "nvcc": banner("12.0")}, False),
        ({"gpus": H100, "nvcc": banner("11.5")}, True),
        ({"gpus": H100, "nvcc": "exit 1"}, True),
        ({"switch": "1"}, True),
        ({"switch": "1", "nvcc": banner("12.8")}, False),
        ({"switch": "1", "package": True}, False),
    ],
)
def test_nvidias_packages_are_fetched_only_when_needed(machine, setup, fetches):
    machine(**setup)
    assert cuda.requirements() == ([cuda.TOOLKIT] if fetches else [])


@pytest.mark.parametrize(
    ("own", "found"), [("12.8", "nvcc"), ("11.8", "site/nvidia/cu13/bin/nvcc")]
)
def test_the_machines_nvcc_comes_first_if_it_is_new_enough(machine, tmp_path, own, found):
    machine(nvcc=banner(own), package=True)
    assert cuda.find_nvcc() == str(tmp_path / found)


def test_cuda_home_comes_before_the_path(machine, monkeypatch, tmp_path):
    machine(nvcc=banner("13.0"))
    monkeypatch.delenv("CUDACXX")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    assert executable(tmp_path / "home/bin/nvcc", banner("12.4")) == cuda.find_nvcc()


@pytest.mark.parametrize(("switch", "archs"), [("", "90;120"), ("1", "")])
def test_a_build_that_insists_ignores_the_gpus_present(machine, switch, archs):
    machine(switch=switch, gpus="12.0, 580.65.06\n" + 2 * H100)
    assert f"-DFASTCLIP_GPUS={archs}" in cuda.cmake_options()


def test_a_misspelt_switch(machine):
    machine(switch="yes")
    with pytest.raises(ValueError, match="FASTCLIP_CUDA must be 0, 1 or unset, not 'yes'"):
        cuda.requirements()
