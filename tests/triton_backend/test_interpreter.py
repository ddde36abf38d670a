"""Triton chooses between compiling and interpreting at import, so these get a process each."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        importlib.util.find_spec("triton") is None, reason="triton is not installed"
    ),
]


@pytest.mark.parametrize("tests", ["tests/semantic", "tests/triton_backend/kernel_cases.py"])
def test_in_the_interpreter(tests):
    command = [sys.executable, "-m", "pytest", "-q", "--targets=triton_interpreter"]
    # The tests that take no target have already run outside.
    command += ["-k", "triton_interpreter", "-p", "no:cacheprovider", tests]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert " passed" in result.stdout.splitlines()[-1]
