import pytest


@pytest.fixture(params=["transformers", "lightning"])
def run(request, tmp_path):
    """A run of each trainer in turn."""
    from tests.integrations import runs

    return runs.RUNS[request.param](tmp_path)
