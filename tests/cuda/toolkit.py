"""Finds the CUDA toolkit as the build does, or skips."""

import os
import re
from functools import cache
from pathlib import Path

import pytest

from scripts.build_system.cuda import find_nvcc
from tests.commands import run

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "csrc"


def nvcc():
    found = find_nvcc()
    assert found or os.environ.get("FASTCLIP_CUDA") != "1", "FASTCLIP_CUDA=1, but there is no nvcc"
    return found or pytest.skip("there is no CUDA toolkit: `make toolkit` fetches one")


@cache
def include_dirs():
    """nvcc's own, since the one on PATH may be a wrapper script."""
    log = run(nvcc(), "--dryrun", "-c", "any.cu")
    return re.findall(r'"-I([^"]+)"', re.search(r"\$ INCLUDES=.*", log)[0])
