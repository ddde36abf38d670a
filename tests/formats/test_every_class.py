"""What commit 12139e5 saved opens, and goes on to where that commit went itself."""

from math import nan
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fastclip
from tests.formats import every_class as runs
from tests.oracle import through_a_file


@pytest.fixture
def saved():
    return torch.load(Path(__file__).with_name("every_class.pt"), weights_only=False)


def restored(run, states):
    for key, each in run.items():
        each.load_state_dict(through_a_file(states[key]))
    return run


@pytest.fixture(params=["whole pickle", "state_dicts"])
def run(request, saved, name):
    if request.param == "whole pickle":
        return saved["runs"][name]["whole"]
    return restored(runs.RUNS[name](), saved["runs"][name]["states"])


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_goes_on(saved, name, run):
    assert_close(runs.train(run, runs.factors_for(name, runs.SECOND)), saved["runs"][name]["end"])


@pytest.mark.parametrize("name", ["clipper over torch's", "Adam", "RAT gradient"])
def test_the_skips_in_a_row_go_on(run):
    with pytest.raises(RuntimeError, match="max_skips=2"):
        runs.train(run, [nan])


def test_zeros_groups_still_share_one_limit(saved):
    with runs.under_zero() as run:
        end = runs.train_under_zero(restored(run, saved["zero"]["states"]), runs.SECOND)
    assert_close(end, saved["zero"]["end"])


@pytest.mark.parametrize("name", runs.THRESHOLDS)
def test_a_threshold_keeps_its_settings(saved, name):
    stored, new = saved["thresholds"][name], runs.THRESHOLDS[name]
    assert repr(stored) == repr(new)
    ends = [
        runs.train(runs.clipped(torch.optim.SGD, max_norm=each), runs.FIRST + runs.SECOND)
        for each in (stored, new)
    ]
    assert_close(*ends)


def test_a_result_that_was_skipped_though_finite(saved):
    result = saved["result"]
    assert isinstance(result, fastclip.ClipResult)
    assert result.skipped
    assert not result.found_inf
    assert result.to_dict() == saved["result_dict"]
    for name, value in saved["result_dict"].items():
        assert float(getattr(result, name)) == value


def test_statistics(saved):
    stats = saved["stats"]
    assert stats.to_dict() == saved["stats_dict"]
    assert stats.exploding(2.0) == ["weight"]
    assert_close(stats.total_norm, torch.tensor(59.0).sqrt())


@pytest.mark.parametrize(("name", "limit"), [("max_norm=0", 0.0), ("measures", 1.0)])
def test_a_clipper_that_could_not_be_made_today_opens(saved, name, limit):
    clipper = saved["refused"][name]["clipper"]
    assert (clipper.max_norm, clipper.skipped_steps) == (limit, 0)
