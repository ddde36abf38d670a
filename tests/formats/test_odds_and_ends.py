"""Whole pickles of commits 4bdb593 (0.1.0) and 12139e5 (0.2.0) give what they gave then."""

from operator import attrgetter
from pathlib import Path

import pytest
import torch

import fastclip
from tests.formats.odds_and_ends import FUNCTIONS, clipped


@pytest.fixture(params=["odds_and_ends_1.pt", "odds_and_ends_2.pt"])
def saved(request):
    return torch.load(Path(__file__).with_name(request.param), weights_only=False)


def test_clippers(saved):
    ends = {name: clipped(saved["model"], each) for name, each in saved["clippers"].items()}
    torch.testing.assert_close(ends, saved["ends"])
    assert [bool(each.skipped_steps) for each in saved["clippers"].values()] == [
        name == "skip_above=0" for name in ends
    ]


def test_statistics(saved):
    assert saved["stats"].to_dict() == saved["stats_dict"]
    assert saved["stats"].total_norm == 5


def test_an_object_may_hold_one_of_the_functions(saved):
    assert saved["functions"] == attrgetter(*FUNCTIONS)(fastclip)
