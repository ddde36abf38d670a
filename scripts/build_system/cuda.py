"""Which nvcc compiles the CUDA kernels, and for which GPUs.

As a program, it prints what pip must install first.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
from typing import NamedTuple

# NVIDIA's packages have no nvcc before CUDA 13, and 13.2 is the first to compile with glibc 2.42.
TOOLKIT = "cuda-toolkit[cccl,nvcc]==13.2.*"
# What the binaries of any CUDA 13 need.
OLDEST_DRIVER, OLDEST_GPU = 580, 75
OLDEST_NVCC = 12


class Gpu(NamedTuple):
    arch: int
    """86 for sm_86."""
    driver: int


def _output(*command: str) -> str:
    """What a program prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _switch() -> str:
    switch = os.environ.get("FASTCLIP_CUDA", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"FASTCLIP_CUDA must be 0, 1 or unset, not {switch!r}")
    return switch


def gpus() -> list[Gpu]:
    rows = _output("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
    found = re.findall(r"^(\d+)\.(\d), (\d+)", rows, re.MULTILINE)
    return [Gpu(int(major + minor), int(driver)) for major, minor, driver in found]


def find_nvcc() -> str | None:
    """The first that is new enough: the machine's own, and then the one in NVIDIA's package."""
    if named := os.environ.get("CUDACXX"):
        candidates = [shutil.which(named)]
    else:
        homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")))
        folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(), "/usr/local/cuda/bin"]
        candidates = [shutil.which("nvcc", path=folder) for folder in folders]
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        candidates += [str(file.locate()) for file in package.files or () if file.name == "nvcc"]
    for nvcc in filter(None, candidates):
        release = re.search(r"release (\d+)", _output(nvcc, "--version"))
        if release and int(release[1]) >= OLDEST_NVCC:
            return os.path.abspath(nvcc)
    return None


def requirements() -> list[str]:
    """NVIDIA's packages if there is no nvcc, and the kernels are asked for or would run here."""
    if switch := _switch():
        wanted = switch == "1"
    else:
        wanted = any(gpu.driver >= OLDEST_DRIVER and gpu.arch >= OLDEST_GPU for gpu in gpus())
    return [TOOLKIT] if wanted and find_nvcc() is None else []


def cmake_options() -> list[str]:
    # FASTCLIP_CUDA=1 builds the same on every machine, so that its wheel can go to any other.
    archs = [] if _switch() else sorted({gpu.arch for gpu in gpus()})
    return [
        f"-DFASTCLIP_CUDA={_switch()}",
        f"-DFASTCLIP_NVCC={find_nvcc() or ''}",
        f"-DFASTCLIP_GPUS={';'.join(map(str, archs))}",
    ]


if __name__ == "__main__":
    print(*requirements())
