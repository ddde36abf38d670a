"""What commit 12139e5 saved gives the steps that it gave then. tests/natural covers 4bdb593."""

import sys
from pathlib import Path

import pytest
import torch

from fastclip import natural
from tests.commands import run
from tests.formats.natural_runs import KINDS, jacobian_of, step_of

FILE = Path(__file__).with_name("natural_2.pt")


@pytest.fixture
def saved():
    return torch.load(FILE, weights_only=False)


def assert_step(fisher, model, expected):
    torch.testing.assert_close(step_of(fisher, model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_pickle_and_a_state_dict(saved, kind):
    model, own = saved["model"], saved[kind]
    assert_step(own["whole"], model, own["steps"][0])
    loaded = getattr(natural, kind)(model)
    loaded.load_state_dict(own["state"])
    for fisher in (own["whole"], loaded):
        fisher.update(jacobian_of(model, saved["next"]))
        assert_step(fisher, model, own["steps"][1])


def test_a_pickled_jacobian(saved):
    jac, dense = saved["jacobian"].values()
    torch.testing.assert_close(jac.dense(), dense)
    torch.testing.assert_close(jac.gram(), dense @ dense.T)
    fisher = natural.KFAC(saved["model"])
    fisher.update(jac)
    assert_step(fisher, saved["model"], saved["KFAC"]["steps"][0])


def test_it_opens_before_fastclip_is_imported():
    run(sys.executable, "-c", f"import torch; torch.load({str(FILE)!r}, weights_only=False)")
