from types import SimpleNamespace

import pytest

import fastclip
from fastclip.per_sample import _jacobian
from fastclip.per_sample._matrix import precision
from fastclip.rat import _late, _solve


@pytest.fixture(params=["cpu", "torch"])
def linear_algebra(request, monkeypatch):
    """Runs a test on the native kernels, and on the torch operations that other devices get.

    Its systems start in float32, as the CPU's large ones do. test_small_systems.py has the others.
    """
    monkeypatch.setattr(_solve, "_SMALL", 0)
    monkeypatch.setattr(_jacobian, "_CHEAPER_THAN_A_CHECK", 0)
    if request.param == "torch":
        monkeypatch.setattr(_solve, "precision", SimpleNamespace(may_look=precision.may_look))
        monkeypatch.setattr(precision, "may_look", lambda tensor: False)
    with fastclip.use_backend(request.param):
        yield


@pytest.fixture(autouse=True)
def no_news_from_other_tests(monkeypatch):
    monkeypatch.setattr(_late, "_tallies", {})
