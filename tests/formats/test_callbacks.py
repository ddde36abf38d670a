"""What the callbacks of commit 12139e5 saved goes on to where they went themselves."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.formats.callback_runs import OPTIONS, go_on
from tests.integrations.runs import RUNS

pytestmark = pytest.mark.parametrize("name", RUNS)


@pytest.fixture
def saved(name):
    return torch.load(Path(__file__).with_name("callbacks.pt"), weights_only=False)[name]


def test_a_whole_pickle(name, saved, tmp_path):
    callback = saved["whole"]
    assert (callback.skipped_steps, callback.last_clip.raw_norm) == (2, 450)
    assert callback.last_clip.skipped
    assert_close(go_on(RUNS[name](tmp_path), callback, callback.state_dict()), saved["end"])


def test_a_state_dict(name, saved, tmp_path):
    run = RUNS[name](tmp_path)
    assert_close(go_on(run, run.ClipCallback(**OPTIONS), saved["state"]), saved["end"])
