"""The small examples and the benchmark command, run as a user would."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests import commands

ROOT = Path(__file__).parents[2]


def run(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_WAIT_POLICY": "passive"}
    env.pop("PYTEST_XDIST_WORKER", None)  # pytest-benchmark would turn itself off.
    return commands.run(sys.executable, *arguments, cwd=ROOT, env=env)


def test_the_demo_clips_and_its_losses_agree():
    report = run("examples/demo.py", "--steps=10")
    clipped, gap = re.search(r"(\d+) of 10 steps clipped.* at most (\S+)\.", report).groups()
    assert int(clipped) > 0
    assert float(gap) < 1e-4


def test_the_recommender_learns_as_under_torchs_two_optimizers():
    report = run("examples/recommender.py", "--rows=100", "--batch=256", "--steps=30")
    ours, theirs = (map(float, each) for each in re.findall(r"loss (\S+) to (\S+)", report))
    (first, last), expected = ours, tuple(theirs)
    assert last < 0.9 * first
    assert (first, last) == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_the_sparse_benchmark_prints_its_tables():
    report = run("-m", "bench.sparse", "--rows", "1000", "--lookups=64", "--seconds=0")
    assert len(re.findall(r"^\|.*x\*\*", report, re.MULTILINE)) == 4


@pytest.mark.slow
def test_the_spike_plot(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("examples/spike.py", "--steps=4", f"--out={tmp_path / 'spike.png'}")
    assert report.count("applied as") == 3
    assert (tmp_path / "spike.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_benchmark_command_prints_and_draws(tmp_path):
    pytest.importorskip("pytest_benchmark")
    files = (f"--json={tmp_path / 'run.json'}", f"--figure={tmp_path / 'run.png'}")
    report = run("-m", "bench", "-k", "dense and ppo", "--seconds=0", *files)
    assert len(re.findall(r"^\| ppo \| \w+ \|.*x\*\*", report, re.MULTILINE)) == 6
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_step_benchmark_prints_its_tables():
    tables = "adamw", "sgd", "thresholds"
    report = run("-m", "bench.step", *tables, "--workloads", "ppo", "--seconds=0")
    assert len(re.findall(r"^\|.*x\*\*", report, re.MULTILINE)) == len(tables)


@pytest.mark.slow
def test_the_loop_benchmark_prints_and_draws(tmp_path):
    pytest.importorskip("matplotlib")
    report = run("-m", "bench.loop", "--jobs=ppo", "--seconds=0", f"--figure={tmp_path}/loop.png")
    assert len(re.findall(r"^\|.*x\*\*", report, re.MULTILINE)) == 4
    assert (tmp_path / "loop.png").stat().st_size
