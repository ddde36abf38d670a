"""examples/train_policy.py with --device cuda."""

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

import tests.examples.conftest  # noqa: F401
from tests.examples.test_train_policy import METHODS, SMALL, run  # noqa: F401

AGENTS = [*(f"--algo={algo}" for algo in METHODS), "--algo=rat --shared", "--algo=ppo --shared"]


@pytest.mark.parametrize("env", ["Pendulum-v1", "Lamp-v0"])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_run_moves_between_the_gpu_and_the_cpu(run, tmp_path, agent, env):  # noqa: F811
    run(tmp_path, *SMALL, *agent.split(), f"--env={env}", "--steps=144", "--device=cuda")
    run(tmp_path, "--resume", "--steps=216", "--device=cpu")
    rows = run(tmp_path, "--resume", "--steps=288", "--device=cuda")
    assert [0 < float(row["kl"]) < 1 for row in rows] == [True] * 4
    assert run(tmp_path, "--evaluate=1") == rows


@pytest.mark.parametrize("agent", ["--algo=rat", "--shared", "--algo=kfac --max-kl=0.01"])
def test_it_learns_from_pixels(run, tmp_path, agent):  # noqa: F811
    sizes = ["--hidden=8", "--envs=8", "--horizon=8", "--minibatches=2", "--steps=3000"]
    rows = run(tmp_path, *sizes, *agent.split(), "--env=Lamp-v0", "--device=cuda")
    assert float(rows[-1]["mean_return"]) > 0.8
