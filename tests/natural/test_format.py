"""Files saved in format version 1, with the steps that they gave then.

format_1.pt holds each class's state_dict. pickles_1.pt holds whole objects, before and after an
update on the first of three batches, of a model with a convolution and a many-token linear layer.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from fastclip import natural
from fastclip.per_sample import jacobian

SAVED = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=True)


@pytest.mark.parametrize("kind", SAVED)
def test_format_version_1_loads(kind):
    fisher = getattr(natural, kind)(nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)))
    fisher.load_state_dict(SAVED[kind]["state"])
    if SAVED[kind]["step"] is not None:  # Conjugate gradients keep no estimate.
        torch.testing.assert_close(fisher.solve(torch.arange(15.0)), SAVED[kind]["step"])


@pytest.fixture
def pickles():
    return torch.load(Path(__file__).with_name("pickles_1.pt"), weights_only=False)


def step_after(fisher, model, batch=None):
    if batch is not None:
        fisher.update(
            jacobian(lambda x, y: model(x).log_softmax(1).gather(1, y[:, None]), model, *batch)
        )
    return fisher.solve(torch.linspace(-1, 1, 39))


@pytest.mark.parametrize(
    ("when", "kind"),
    [(when, kind) for when in ("fresh", "updated") for kind in ("Diagonal", "KFAC", "EKFAC")]
    + [("fresh", "ConjugateGradient")],
)
def test_whole_pickles_go_on_as_they_did(pickles, when, kind):
    fisher, model, batches = pickles[when][kind], pickles["model"], pickles["batches"]
    if when == "updated":
        batches[0] = None
    for batch, expected in zip(batches, pickles["steps"][kind], strict=True):
        # The first 18 elements are of the layers that had a diagonal, and now get factors.
        same = slice(18 if "KFAC" in kind and batch is not None else 0, None)
        step = step_after(fisher, model, batch)
        torch.testing.assert_close(step[same], expected[same], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["KFAC", "EKFAC"])
def test_layers_saved_with_a_diagonal_open_whole_and_then_get_factors(pickles, kind):
    model, batch = pickles["model"], pickles["batches"][1]
    loaded, fresh = (getattr(natural, kind)(model, damping=0.3) for _ in range(2))
    loaded.load_state_dict(pickles["states"][kind])
    expected = step_after(fresh, model, batch)[:18]
    for fisher in (loaded, pickles["updated"][kind]):
        assert "diagonal   0.weight" in repr(fisher)
        torch.testing.assert_close(step_after(fisher, model), pickles["steps"][kind][0])
        torch.testing.assert_close(step_after(fisher, model, batch)[:18], expected)
        assert repr(fisher).count("Kronecker") == 3


def test_a_kl_whose_graph_was_lost_in_pickling_is_not_taken_for_zero(pickles):
    with pytest.raises(RuntimeError, match=r"call update\(\) again"):
        step_after(pickles["after_kl"], pickles["model"])


def test_a_pickled_jacobian_opens(pickles):
    jac, dense = pickles["jacobian"]["jac"], pickles["jacobian"]["dense"]
    torch.testing.assert_close(jac.dense(), dense)
    torch.testing.assert_close(jac.gram(), dense @ dense.T)
    fisher = natural.KFAC(pickles["jacobian"]["model"])
    fisher.update(jac)
    assert "Kronecker  2.weight, 2.bias" in repr(fisher)
