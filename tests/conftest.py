import os

import pytest
import torch

from tests import targets


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        help="where the semantic suite runs, separated by commas: see tests/targets",
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("targets")
        metafunc.parametrize(
            "target", chosen.split(",") if chosen else targets.DEFAULT, indirect=True
        )


@pytest.fixture
def target(request):
    with targets.activate(request.param) as active:
        yield active


@pytest.fixture(autouse=True, scope="session")
def sb3_log_folder(tmp_path_factory):
    """Otherwise each logger of Stable-Baselines3 leaves a folder in the system's temporary one."""
    os.environ["SB3_LOGDIR"] = str(tmp_path_factory.mktemp("sb3"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
