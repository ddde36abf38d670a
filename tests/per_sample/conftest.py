import pytest

import fastclip
from fastclip.per_sample._matrix import precision


@pytest.fixture(params=["cpu", "torch"])
def linear_algebra(request, monkeypatch):
    """Runs a test on the native kernels, and on the torch operations that other devices get."""
    if request.param == "torch":
        monkeypatch.setattr(precision, "may_look", lambda tensor: False)
    with fastclip.use_backend(request.param):
        yield
