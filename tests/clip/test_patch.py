"""`patch`, `unpatch` and `python -m fastclip run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import utils

import fastclip
from fastclip.__main__ import _main
from tests.oracle import parameters_for

NAMES = [name for name in utils.__all__ if name.startswith("clip_") and name.endswith("_")]
NAMES.append("get_total_norm")


def namespaces():
    return dict(vars(utils)), dict(vars(utils.clip_grad))


def is_patched():
    return all(getattr(utils, name) is getattr(fastclip, name) for name in NAMES)


@pytest.fixture(autouse=True)
def leaves_torch_as_it_was():
    before = namespaces()
    yield
    after = namespaces()
    fastclip.unpatch()
    assert after == before


def test_every_public_name_is_replaced_until_unpatch():
    assert len(NAMES) == 4
    fastclip.patch()
    fastclip.patch()
    assert is_patched()
    assert utils.clip_grad.clip_grad_norm_ is fastclip.clip_grad_norm_
    fastclip.unpatch()


def test_unpatch_alone_does_nothing():
    before = namespaces()
    fastclip.unpatch()
    assert namespaces() == before


def test_a_block_restores_what_it_found():
    with fastclip.patch():
        with fastclip.patch():
            assert is_patched()
        assert is_patched()
        with fastclip.patch():
            fastclip.unpatch()
            assert not is_patched()
        assert is_patched()
        fastclip.unpatch()
        assert not is_patched()


def test_a_block_restores_after_an_error():
    with pytest.raises(ZeroDivisionError), fastclip.patch():
        raise ZeroDivisionError
    assert not is_patched()


def test_another_librarys_patch_comes_back():
    def theirs():
        pass

    with pytest.MonkeyPatch.context() as other:
        other.setattr(utils, "clip_grad_norm_", theirs)
        with fastclip.patch():
            assert is_patched()
        assert utils.clip_grad_norm_ is theirs
        fastclip.patch()
        fastclip.unpatch()
        assert utils.clip_grad_norm_ is theirs


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_fallbacks_do_not_recurse(backend):
    class Subclass(torch.Tensor):
        pass

    grads = [torch.tensor([3.0]).as_subclass(Subclass), torch.tensor([8.0, 0.0, 0.0])[::2]]
    parameters = parameters_for(grads)
    with fastclip.patch(), fastclip.use_backend(backend):
        utils.clip_grad_value_(parameters, 4.0)
        assert utils.get_total_norm(grads, 3).item() == pytest.approx(91 ** (1 / 3))
        assert utils.clip_grad_norm_(parameters, 2.5) == 5
        utils.clip_grads_with_norm_(parameters, 1.0, torch.tensor(2.0))
        with pytest.warns(FutureWarning):  # torch's alias, which cannot take a sparse gradient.
            assert utils.clip_grad_norm(parameters, 9.0).item() == pytest.approx(1.25)
            assert utils.clip_grad_norm(parameters_for([torch.ones(1).to_sparse()]), 9.0) == 1


SCRIPT = """
import atexit, json, multiprocessing, pickle, sys
import sibling
from torch.nn.utils import clip_grad_norm_

class Config:
    pass

def work():
    print(clip_grad_norm_.__module__)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Config()))).__name__))
    print(json.dumps([clip_grad_norm_.__module__, __name__, __file__, sys.argv]))
    sys.exit(3)
"""


ROOT = Path(fastclip.__file__).parents[1]


def python(*arguments, cwd, path=(ROOT,)):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize("as_module", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_run_is_python_with_the_patch_in_the_processes_it_spawns_too(tmp_path, as_module):
    script = tmp_path.resolve() / "project" / "train.py"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    (tmp_path if as_module else script.parent).joinpath("sibling.py").touch()
    target = ["-m", "project.train"] if as_module else ["project/train.py"]
    rest = ["--help", "--", "-m", "a b"]
    done = python("-m", "fastclip", "run", *target, *rest, cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    in_child, seen, at_exit = done.stdout.splitlines()
    ours, argv = fastclip.clip_grad_norm_.__module__, [str(script) if as_module else target[0]]
    assert json.loads(seen) == [ours, "__main__", str(script), argv + rest]
    assert (in_child, at_exit) == (ours, "Config")


STARTUP = ROOT / "fastclip" / "_startup"


def test_a_new_process_keeps_its_own_sitecustomize_and_imports_torch_only_if_asked(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = """
import importlib.util, sys, sitecustomize
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import fastclip, torch
print(sitecustomize.MARK, torch.nn.utils.clip_grad_norm_ is fastclip.clip_grad_norm_)
"""
    done = python("-c", code, cwd=tmp_path, path=(STARTUP, tmp_path, ROOT))
    assert (done.stdout, done.stderr) == ("theirs True\n", "")


def test_a_new_process_that_cannot_import_fastclip_warns_and_goes_on(tmp_path):
    (tmp_path / "torch.py").write_text("VERSION = 'too old'")
    done = python("-c", "import torch; print(torch.VERSION)", cwd=tmp_path, path=(STARTUP,))
    assert done.stdout == "too old\n"
    assert "cannot import fastclip, so it clips with torch's functions" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required: script"), (["-m"], "required: script"), (["absent.py"], "no such script")],
)
def test_run_needs_a_script(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["fastclip", "run", *arguments])
    with pytest.raises(SystemExit, match="2"):
        _main()
    assert message in capsys.readouterr().err
