"""Drives CMake and ninja. The build itself is described in CMakeLists.txt."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

from scripts.build_system import cuda

ROOT = Path(__file__).resolve().parent
# The folder is installed inside fastclip, since Triton has a package of that name itself.
KERNELS = "triton_kernels"


def package_dir(name: str) -> Path:
    """Finds a build requirement without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise RuntimeError(f"{name} is missing: install the build requirements in pyproject.toml")
    return Path(spec.origin).parent


class CMakeBuild(build_ext):  # type: ignore[misc, unused-ignore]
    def run(self) -> None:
        link = ROOT / "fastclip" / KERNELS
        if self.inplace and not link.exists():  # So that the checkout imports as it stands.
            link.symlink_to(Path("..", KERNELS))
        super().run()

    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        build = Path(self.build_temp).resolve()
        configure = [
            *("cmake", "-S", str(ROOT), "-B", str(build), "-G", "Ninja", "--log-level=WARNING"),
            "-DCMAKE_BUILD_TYPE=Release",
            # Each isolated build has its own ninja, and CMake would remember the last one's path.
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={module.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={package_dir('pybind11') / 'share/cmake/pybind11'}",
            f"-DDLPACK_INCLUDE_DIR={package_dir('tvm_ffi') / 'include'}",
            f"-DFASTCLIP_WERROR={os.environ.get('FASTCLIP_WERROR', '0')}",
            *cuda.cmake_options(),
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", str(build)], check=True)


setup(
    packages=[
        *find_packages(include=["fastclip*"], exclude=[f"fastclip.{KERNELS}*"]),
        *(f"fastclip.{name}" for name in find_packages(include=[f"{KERNELS}*"])),
    ],
    package_dir={f"fastclip.{KERNELS}": KERNELS},
    ext_modules=[Extension("fastclip._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
