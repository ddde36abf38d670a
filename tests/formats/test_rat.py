"""The distributed checkpoints of 0.2.0's optim.RAT open whole."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.formats import rat_runs as runs


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("name", "flatten"), runs.CASES)
def test_a_run_goes_on_through_its_old_checkpoint_and_a_new_one(name, flatten, tmp_path):
    saved = torch.load(Path(__file__).with_name("rat_1.pt"))[name, flatten]
    state, weights, layout = saved["state"], saved["weights"], runs.layout(flatten)
    for steps in (range(3, 4), range(4, 6)):
        dcp.save(state, checkpoint_id=tmp_path / str(steps.start))
        model, optimizer = runs.start(runs.OPTIONS[name])
        state = get_optimizer_state_dict(model, optimizer, options=layout)
        dcp.load(state, checkpoint_id=tmp_path / str(steps.start))
        set_optimizer_state_dict(model, optimizer, state, options=layout)
        model.load_state_dict(weights)
        end = runs.train(model, optimizer, steps)
        state, weights = get_optimizer_state_dict(model, optimizer, options=layout), end["weights"]
    torch.testing.assert_close(end, saved["end"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_partial_load_lacks_only_the_skip_counts_of_a_run_that_had_no_limit(tmp_path):
    saved = torch.load(Path(__file__).with_name("rat_1.pt"))["no limit", False]
    dcp.save(saved["state"], checkpoint_id=tmp_path)
    model, optimizer = runs.start({"max_norm": None})
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizer, state)
    model.load_state_dict(saved["weights"])
    torch.testing.assert_close(runs.train(model, optimizer, range(3, 6)), saved["end"])
