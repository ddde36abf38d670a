"""What commit 4bdb593 saved goes on to the weights that it reached itself."""

from pathlib import Path

import pytest
import torch

from tests.formats import runs


@pytest.fixture(params=runs.LIMITS)
def saved(request):
    everything = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=False)
    return everything[request.param] | {"limit": runs.LIMITS[request.param]}


def test_a_whole_pickle(saved):
    torch.testing.assert_close(runs.train(saved["whole"], range(5, 12))[0], saved["end"])
    assert saved["result"].raw_norm > 0
    assert not saved["result"].skipped


def test_state_dicts(saved):
    run = runs.start(saved["limit"])
    for name, each in run.items():
        each.load_state_dict(saved["states"][name])
    torch.testing.assert_close(runs.train(run, range(5, 12))[0], saved["end"])
