"""Choosing a back end, and the command that reports on them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastclip
from fastclip import _diagnose
from fastclip._backends.cpu import CpuBatch
from tests.batches import make_batch


def python(*args, cwd=None, **env):
    command = [sys.executable, *args]
    return subprocess.run(command, env=os.environ | env, cwd=cwd, capture_output=True, text=True)


def chosen():
    return type(make_batch([torch.ones(1)])).__name__


def test_info():
    info = fastclip.info()
    assert info["version"] == fastclip.__version__
    assert list(info["backends"]) == ["cpu", "cuda", "triton", "torch"]
    assert info["backends"]["cpu"] == info["backends"]["torch"] == "available"
    assert info["cpu_isa"] in ("generic", "avx2", "avx512")
    assert isinstance(info["cuda_archs"], list)


def test_use_backend_nests_and_stays_in_its_thread():
    with fastclip.use_backend("torch"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), fastclip.use_backend("cpu"):
            assert chosen() == "CpuBatch"
            raise KeyError
        assert chosen() == "TorchBatch"
        assert pool.submit(chosen).result() == "CpuBatch"
    assert chosen() == "CpuBatch"


def test_a_back_end_that_cannot_run_raises():
    with (
        pytest.raises(ValueError, match="one of cpu, cuda, triton, torch"),
        fastclip.use_backend("gpu"),
    ):
        pass
    with pytest.raises(RuntimeError, match="cuda back end"), fastclip.use_backend("cuda"):
        fastclip.get_total_norm(torch.ones(1))


def test_the_command_and_the_variables():
    done = python("-m", "fastclip", FASTCLIP_ISA="generic", FASTCLIP_BACKEND="cpu")
    assert done.returncode == 0, done.stderr
    for line in ("cpu_isa: generic", "forced_backend: cpu", "cpu: available, agrees", "torch "):
        assert line in done.stdout


@pytest.mark.parametrize("variable", ["FASTCLIP_ISA", "FASTCLIP_BACKEND"])
def test_a_misspelt_variable(variable):
    assert (
        f"{variable} must be one of" in python("-c", "import fastclip", **{variable: "sse"}).stderr
    )


def test_the_command_reports_a_wrong_back_end(monkeypatch, capsys):
    monkeypatch.setattr(CpuBatch, "reduce", lambda *_: torch.ones(2).double())
    assert _diagnose.diagnose() == 1
    assert "cpu: FAILED" in capsys.readouterr().out


def test_a_missing_native_module_says_how_to_build_it(tmp_path):
    (tmp_path / "fastclip").mkdir()
    shutil.copy(Path(fastclip.__file__).with_name("_native.py"), tmp_path / "fastclip")
    (tmp_path / "fastclip/__init__.py").write_text("import fastclip._native")
    # -S keeps an editable install's finder out of the way.
    assert "pip install ." in python("-S", "-c", "import fastclip", cwd=tmp_path).stderr


def test_import_loads_nothing_heavy():
    heavy = "{'triton', 'torch._dynamo', 'torch.distributed.tensor', 'fastclip.per_sample'}"
    code = "import sys, torch; old = set(sys.modules); import fastclip; "
    code += f"print({heavy} & (set(sys.modules) - old))"
    assert python("-c", code).stdout.strip() == "set()"
