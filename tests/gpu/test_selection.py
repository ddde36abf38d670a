"""The self-check and the choice of a back end, on a real GPU."""

import sys

import pytest
import torch

import fastclip
from fastclip._backends import cuda, gpu, self_check, triton
from fastclip._backends.kinds import EVERY_CLIP, STORAGES, Kinds
from fastclip._rules import ALL_RULES
from tests.commands import run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    for record in ("_choices", "_failures", "_settled"):
        monkeypatch.setattr(gpu, record, {})


def needs(*modules):
    for module in modules:
        if reason := module.problem():
            pytest.skip(reason)


def chosen():
    assert fastclip.get_total_norm([torch.ones(4, device="cuda")]) == 2
    return fastclip.info()["gpus"][f"cuda:{torch.cuda.current_device()}"]


# Triton compiles for each, so every rule and every storage is here once.
STEPS = [Kinds.of(STORAGES[i % len(STORAGES)], i) for i in range(len(ALL_RULES))]


@pytest.mark.parametrize("kinds", [EVERY_CLIP, *STEPS])
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_the_self_check_passes(name, kinds):
    needs(gpu._MODULES[name])
    assert self_check.failure(gpu._KERNELS[name], torch.device("cuda", 0), kinds) is None


def test_the_first_back_end_that_is_installed_is_chosen():
    random_states = torch.get_rng_state(), torch.cuda.get_rng_state()
    installed = [name for name, module in gpu._MODULES.items() if module.problem() is None]
    assert chosen()["backend"] == [*installed, "torch"][0]
    assert torch.equal(torch.get_rng_state(), random_states[0])
    assert torch.equal(torch.cuda.get_rng_state(), random_states[1])


def test_kernels_that_fail_give_way_to_the_next(monkeypatch):
    needs(cuda, triton)
    monkeypatch.setattr(cuda.CudaBatch, "__init__", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="slower triton back end.*ZeroDivisionError"):
        assert chosen()["backend"] == "triton"


def test_capture_as_the_very_first_use():
    needs(cuda)
    code = """
import torch, fastclip
tensor, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    chosen = fastclip.get_total_norm([tensor])
    with fastclip.use_backend("cuda"):
        forced = fastclip.get_total_norm([tensor])
tensor.fill_(3)
graph.replay()
assert chosen == forced == 6
"""
    run(sys.executable, "-c", code)
