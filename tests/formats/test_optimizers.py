"""What the optimizers saved in format 1 goes on to where they went themselves."""

from pathlib import Path

import pytest
import torch

from tests.formats import optimizer_runs as runs
from tests.oracle import through_a_file

pytestmark = pytest.mark.parametrize("name", runs.OPTIONS)


@pytest.fixture
def saved(name):
    return torch.load(Path(__file__).with_name("optimizers_1.pt"), weights_only=False)[name]


def test_a_whole_pickle(saved):
    torch.testing.assert_close(runs.train(saved["whole"], range(6, 9)), saved["end"])


def test_a_state_dict(name, saved):
    optimizer = runs.start(name)
    optimizer.load_state_dict(through_a_file(saved["state_dict"]))
    for weight, value in zip(optimizer.param_groups[0]["params"], saved["weights"], strict=True):
        weight.data.copy_(value)
    torch.testing.assert_close(runs.train(optimizer, range(6, 9)), saved["end"])
