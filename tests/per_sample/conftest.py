import pytest

import fastclip
from fastclip.per_sample import _jacobian
from fastclip.per_sample._matrix import precision
from fastclip.rat import _late, _solve


@pytest.fixture(params=["cpu", "torch"])
def linear_algebra(request, monkeypatch):
    """Runs a test on the native kernels, and on the torch operations that other devices get.

    Its systems count as large, so they start in float32. test_small_systems.py has the others.
    """
    monkeypatch.setattr(_solve, "_SMALL_ON_THE_HOST", 0)
    monkeypatch.setattr(_solve, "_SMALL_ON_A_DEVICE", 0)
    monkeypatch.setattr(_jacobian, "_CHEAPER_THAN_A_CHECK", 0)
    if request.param == "torch":
        monkeypatch.setattr(precision, "may_look", lambda tensor: False)
    with fastclip.use_backend(request.param):
        yield


@pytest.fixture(autouse=True)
def no_news_from_other_tests(monkeypatch):
    monkeypatch.setattr(_late, "_tallies", {})
