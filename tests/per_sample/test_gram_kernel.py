"""Triton's Gram kernel with no GPU: run in the interpreter, and compiled and read."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if pytest.importorskip("triton").knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET turns the compiler off", allow_module_level=True)

from fastclip.triton_kernels import gram
from tests.triton_backend.recording_driver import recording


@pytest.mark.slow
def test_in_the_interpreter():
    cases = Path(__file__).with_name("gram_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--targets=triton_interpreter", str(cases)]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_80", torch.float32), ("sm_90", torch.float64), ("gfx942", torch.float32)],
)
def test_one_binary_serves_every_model_and_has_no_tf32(arch, dtype, monkeypatch):
    monkeypatch.setattr(gram, "_launcher", gram._launcher.__wrapped__)
    with recording(arch) as launches:
        for rows, terms in ((1, 1), (256, 9)):
            side = torch.empty(rows, rows)
            gram.add_terms(side.to(dtype), [(side, side, 1.0)] * terms, None, overwrite=rows == 1)
    first, second = launches
    assert first.binary is second.binary
    assert not re.search(r"tf32|xf32|\b(atom|red)\.|_atomic_|ScratchSize: [^0]", first.assembly)
