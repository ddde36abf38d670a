"""bench/learning.py, on runs of a few steps."""

# ruff: noqa: E402

import math
import sys
from types import SimpleNamespace

import pytest
import torch

for module in ("stable_baselines3", "matplotlib", "mujoco"):
    pytest.importorskip(module, reason=f"the runs need {module}: pip install '.[rl,sb3]'")

import numpy as np
from policy.settings import parse

import fastclip
from bench import agents, learning


class Tiny(agents.RAT):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs | {"n_steps": 8}, n_epochs=1, vf_epochs=1)


def test_the_example_takes_every_runs_flags(tmp_path):
    for run in (run for run in learning.RUNS.values() if run.example is not None):
        assert parse([*run.flags(), f"--out={tmp_path}"])[0].steps == run.steps


def test_a_stopped_run_goes_on_and_is_reported(tmp_path, monkeypatch, capsys):
    name = "sb3-hopper-rat-101"
    options = {"decay": 0.6, "policy_kwargs": {"net_arch": [4]}}
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(fastclip, "patch", lambda: None)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # To restore it.
    monkeypatch.setitem(agents.ALGORITHMS, "rat", Tiny)
    run = learning.RUNS[name]._replace(steps=192, options=options)
    monkeypatch.setitem(learning.RUNS, name, run)
    with monkeypatch.context() as late:
        late.setattr(agents, "time", SimpleNamespace(monotonic=lambda: math.inf, process_time=int))
        learning.train(tmp_path, [name], seconds=1e6)
    assert learning.read(tmp_path / name)["step"].tolist() == [64]
    arguments = ["train", str(tmp_path), "sb3-hopper-r*1", f"--images={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["learning.py", *arguments])
    learning.main()
    assert learning.read(tmp_path / name)["step"].tolist() == [64, 128, 192]
    model = Tiny.load(tmp_path / name / "model.zip")
    assert model.normaliser.obs_rms.count > 192
    assert (model.decay, model.policy_kwargs) == (0.6, agents.ADAM | {"net_arch": [4]})
    assert "| sb3-hopper-rat | 192 |" in capsys.readouterr().out
    assert (tmp_path / "learning-sb3.png").exists()


def test_the_worst_fall_is_from_an_earlier_best():
    assert learning.worst_fall(np.array([math.nan, 0, 8, 5, 10, 9])) == 0.3
    assert learning.worst_fall(np.array([math.nan, 8])) == 0
