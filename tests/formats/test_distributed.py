"""The distributed checkpoints of commit 12139e5 open with torch's default planner."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict
from torch.testing import assert_close

from fastclip import optim
from tests.formats.distributed_runs import RUNS, SECOND, own, state_of, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
SAVED = Path(__file__).with_name("distributed_2.pt")


def resumed(run, saved, folder, *, flatten=False):
    dcp.save({"optimizer": saved}, checkpoint_id=folder)
    dcp.load(state := {"optimizer": state_of(run, flatten=flatten)}, checkpoint_id=folder)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    set_optimizer_state_dict(run["model"], run["optimizer"], state["optimizer"], options=options)
    return run


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on(name, flatten, tmp_path):
    saved = torch.load(SAVED)[name]
    run = resumed(RUNS[name](), saved["states"][flatten], tmp_path, flatten=flatten)
    run["model"].load_state_dict(saved["model"])
    # 16-bit weights are now rounded otherwise, by a unit in the last place.
    assert_close(train(run, SECOND), saved["end"], rtol=0, atol=2**-8)


@pytest.mark.parametrize("lost", ["exp_avg", "step"])
def test_any_other_key_is_still_missed(lost, tmp_path):
    saved = state_of(RUNS["AdamW"](), flatten=False)
    saved["state"]["bias"] = {k: x for k, x in saved["state"]["bias"].items() if k != lost}
    with pytest.raises(dcp.CheckpointException, match=f"Missing key.*bias.{lost}"):
        resumed(RUNS["AdamW"](), saved, tmp_path)


def test_master_weights_are_not_dropped_in_silence(tmp_path):
    mastered = own(optim.AdamW, torch.bfloat16, max_norm=1.0, master_weights=True)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*weight_remainder"):
        resumed(RUNS["AdamW"](), state_of(mastered, flatten=False), tmp_path)
