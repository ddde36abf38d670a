"""The runs, timings and figures of docs/training-agents.md. Needs minatar, and the extras rl, sb3.

python bench/learning.py train runs [NAME ...]   # trains what is unfinished, and then reports
python bench/learning.py report runs             # prints the tables, and draws the figures
python bench/learning.py updates                 # times one update of each method
python bench/learning.py ranks                   # steps a second, on one rank and on two
"""

import argparse
import csv
import fnmatch
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = str(ROOT / "examples/train_policy.py")
sys.path[:0] = [str(ROOT / "examples"), str(ROOT)]

from policy import checkpoint  # noqa: E402
from policy.rollout import collect  # noqa: E402
from policy.settings import Settings, parse  # noqa: E402
from policy.trainer import Trainer  # noqa: E402

from bench import agents  # noqa: E402

METHODS_SHOWN = {
    "rat": ("RAT", ""),
    "shared-rat": ("Shared RAT", "--shared"),
    "ppo": ("PPO", "--algo=ppo"),
    "shared-ppo": ("Shared PPO", "--algo=ppo --shared"),
    "fvp": ("Conjugate gradients", "--algo=fvp"),
    "kfac": ("K-FAC", "--algo=kfac"),
    "ekfac": ("EKFAC", "--algo=ekfac"),
    "diag": ("Diagonal Fisher", "--algo=diag"),
}
CHEETAH, ANT, MILLION = "HalfCheetah-v5", "Ant-v4", 1_000_000
TASKS = {
    "cartpole": ("CartPole-v1", 60_000),
    "acrobot": ("Acrobot-v1", 100_000),
    "pendulum": ("Pendulum-v1", 100_000),
    "hopper": ("Hopper-v5", 250_000),
    "halfcheetah": (CHEETAH, MILLION),
    "ant": ("Ant-v5", 300_000),
    "breakout": ("MinAtar/Breakout-v1", MILLION),
}
SEEDS = 101, 102, 103  # The defaults were chosen on others.
NARROW = {"policy_kwargs": {"log_std_init": math.log(0.5)}}  # RAT's first deviation on these tasks
TUNED: dict[tuple[str, str], dict[str, Any]] = {
    ("hopper", "rat"): {"vf_learning_rate": 3e-3, "vf_epochs": 10, "decay": 0.6},
    ("halfcheetah", "ppo"): NARROW,
    ("ant", "ppo"): NARROW,
}


class Run(NamedTuple):
    """It is the example's if it has flags, and otherwise Stable-Baselines3's."""

    method: str
    env: str = CHEETAH
    steps: int = MILLION
    seed: int = 0
    example: str | None = None
    options: dict[str, Any] | None = None

    def flags(self) -> list[str]:
        # One thread a run makes its CPU time what its wall time would be on an idle core.
        given = f"--threads=1 --env={self.env} --seed={self.seed} --steps={self.steps}"
        return f"{given} --episodes=100 {METHODS_SHOWN[self.method][1]} {self.example}".split()


def published(method: str, steps: int = MILLION) -> Run:
    return Run(method, steps=steps, example="--published")


# Runs that differ only in the seed share a name up to its last hyphen.
RUNS = {
    **{
        f"sb3-{task}-{method}-{seed}": Run(method, env, steps, seed)
        for task, (env, steps) in TASKS.items()
        for seed in SEEDS
        for method in agents.ALGORITHMS
    },
    **{
        f"tuned-{task}-{method}-{seed}": Run(method, *TASKS[task], seed, options=options)
        for (task, method), options in TUNED.items()
        for seed in SEEDS
    },
    **{
        f"shared-{loss}-{seed}": Run("shared-rat", seed=seed, example=f"--value-loss={loss}")
        for seed in SEEDS
        for loss in ("adam", "joint")
    },
    "shared-ant-101": Run("shared-rat", ANT, MILLION, SEEDS[0], example="--value-loss=joint"),
    "long-ant-101": Run("shared-rat", ANT, 10 * MILLION, SEEDS[0], example="--value-loss=adam"),
    **{f"published-{method}-0": published(method) for method in METHODS_SHOWN},
    "published-ant-0": published("shared-rat", 10 * MILLION)._replace(env=ANT),
    "published-cheetah-0": published("shared-rat", 10 * MILLION),
}
DEFAULT_RUNS = ["sb3-*", "tuned-*", "shared-*", "long-*"]

Curve = dict[str, NDArray[np.float64]]


def read(directory: Path) -> Curve:
    with (directory / "progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {key: np.array([float(row[key]) for row in rows]) for key in rows[0]}


def is_finished(directory: Path, name: str) -> bool:
    out = directory / name
    return (out / "progress.csv").exists() and read(out)["step"][-1] >= RUNS[name].steps


def train_example(run: Run, out: Path, deadline: float) -> None:
    resume = ["--resume"] if (out / checkpoint.NAME).exists() else []
    command = [sys.executable, EXAMPLE, *run.flags(), *resume, f"--out={out}"]
    with subprocess.Popen(command) as process:
        try:
            if process.wait(None if deadline == math.inf else deadline - time.monotonic()):
                sys.exit(f"The run in {out} failed.")
        except subprocess.TimeoutExpired:
            process.terminate()  # It finishes its rollout, and saves.


def train(directory: Path, names: list[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for name in names:
        if time.monotonic() < deadline and not is_finished(directory, name):
            print(f"Training {name}", flush=True)
            run, out = RUNS[name], directory / name
            if run.example is None:
                options = run.options or {}
                agents.train(run.method, run.env, run.seed, run.steps, out, deadline, **options)
            else:
                train_example(run, out, deadline)
    print(f"{sum(not is_finished(directory, name) for name in names)} runs are unfinished.")


def worst_fall(returns: NDArray[np.float64]) -> float:
    """The deepest fall from an earlier best, as a share of the run's whole range."""
    returns = returns[~np.isnan(returns)]
    fall = (np.maximum.accumulate(returns) - returns).max(initial=0)
    return fall and fall / np.ptp(returns)


def report(directory: Path, images: Path) -> None:
    """Of the finished runs. It leaves alone the file of a figure that has none."""
    groups: dict[str, list[Curve]] = {}
    for name in RUNS:
        if is_finished(directory, name):
            groups.setdefault(name.rpartition("-")[0], []).append(read(directory / name))
    print("| Runs | Steps | Return, by seed | Mean | Last tenth | Worst fall | CPU minutes |")
    print("|---" * 7 + "|")
    for name, curves in groups.items():
        returns = np.array([curve["mean_return"] for curve in curves])
        ends, late = returns[:, -1], returns[:, -math.ceil(returns.shape[1] / 10) :]
        print(
            f"| {name} | {curves[0]['step'][-1]:,.0f} | {'; '.join(f'{x:,.1f}' for x in ends)} "
            f"| {ends.mean():,.1f} | {late.mean():,.1f} | {max(map(worst_fall, returns)):.0%} "
            f"| {np.mean([curve['cpu_s'][-1] for curve in curves]) / 60:.1f} |"
        )
    figures = {
        "sb3": {
            env: {method.upper(): f"sb3-{task}-{method}" for method in agents.ALGORITHMS}
            for task, (env, _) in TASKS.items()
        },
        "shared": {
            CHEETAH: {"Own Adam": "shared-adam", "Joint": "shared-joint"},
            ANT: {"Own Adam": "long-ant", "Joint": "shared-ant"},
        },
    }
    for name, tasks in figures.items():
        found = {
            task: {label: groups[group] for label, group in lines.items() if group in groups}
            for task, lines in tasks.items()
        }
        if found := {task: lines for task, lines in found.items() if lines}:
            images.mkdir(parents=True, exist_ok=True)
            plot(found).savefig(images / f"learning-{name}.png", dpi=90)


def plot(tasks: dict[str, dict[str, list[Curve]]]) -> Figure:
    """A row for each task, by steps and by time: the seeds' mean, from the worst to the best."""
    figure = Figure(figsize=(9, 0.6 + 1.8 * len(tasks)), layout="constrained")
    rows = figure.subplots(len(tasks), 2, sharey="row", squeeze=False)
    units = [("step", 1e3, "thousands of steps"), ("cpu_s", 60, "minutes of one core")]
    for row, (task, lines) in zip(rows, tasks.items(), strict=True):
        for axes, (x, unit, text) in zip(row, units, strict=True):
            for label, curves in lines.items():
                at = np.mean([curve[x] for curve in curves], 0) / unit
                returns = np.array([curve["mean_return"] for curve in curves])
                axes.plot(at, returns.mean(0), label=label)
                axes.fill_between(at, returns.min(0), returns.max(0), alpha=0.2)
            axes.set(xlabel=text, title=task)
            axes.grid(alpha=0.3)
        row[0].set_ylabel("mean return")
        row[0].legend(fontsize="small")
    return figure


def time_updates(rounds: int) -> None:
    """Alternate the methods, each on minibatches of a real rollout of its own."""
    cases = {}
    for name in METHODS_SHOWN:
        with tempfile.TemporaryDirectory() as out:
            settings, _, _ = parse([*published(name).flags(), "--threads=0", f"--out={out}"])
        trainer = Trainer(settings)
        trainer.iterate()  # so that the observations are normalised
        batch = collect(trainer.envs, trainer.actor, trainer.critic, trainer.moments, settings)
        weights = {key: each.clone() for key, each in trainer.method.network.state_dict().items()}
        cases[name] = trainer.method, batch, weights
    times: dict[str, list[float]] = {name: [] for name in cases}
    size = settings.batch_size // settings.minibatches
    for _ in range(1 + rounds):
        for name, (method, batch, weights) in cases.items():
            # A round spans one refresh of K-FAC, so that its cost is counted.
            draws = (torch.randperm(settings.batch_size)[:size] for _ in range(settings.refresh))
            minibatches = [batch.take(indices) for indices in draws]
            method.network.load_state_dict(weights)
            start = time.perf_counter()
            for minibatch in minibatches:
                method.update(minibatch)
            times[name].append(1000 * (time.perf_counter() - start) / len(minibatches))
    print(f"{torch.get_num_threads()} threads, {size} samples, {rounds} rounds")
    print("| Method | ms an update | Range | Times RAT's |\n|---|---|---|---|")
    for name, (_, *warm) in times.items():
        median, rat = statistics.median(warm), statistics.median(times["rat"][1:])
        spread = f"{min(warm):.1f} to {max(warm):.1f}"
        print(f"| {METHODS_SHOWN[name][0]} | {median:.1f} | {spread} | {median / rat:.2f} |")


def time_ranks(rounds: int, rollouts: int = 8) -> None:
    """Alternate short runs of RAT on one rank and on two. The first rollout is not counted."""
    rates: dict[int, list[float]] = {1: [], 2: []}
    for count in [*rates] * rounds:
        launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        flags = published("rat", rollouts * count * Settings().batch_size).flags()
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, *launch[: 4 * (count > 1)], EXAMPLE, *flags, f"--out={out}"]
            subprocess.run(command, check=True)
            curve = read(Path(out))
        rates[count].append(np.ptp(curve["step"]) / np.ptp(curve["wall_s"]))
    one, two = map(statistics.median, rates.values())
    print(f"Steps a second: {one:,.0f} on one rank, {two:,.0f} on two, {two / one:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    training, reporting = commands.add_parser("train"), commands.add_parser("report")
    for each in (training, reporting):
        each.add_argument("directory", type=Path)
        each.add_argument("--images", type=Path, default=ROOT / "docs/images")
    training.add_argument(
        "names",
        nargs="*",
        default=DEFAULT_RUNS,
        help=f"names or patterns (default: {' '.join(DEFAULT_RUNS)}) of {', '.join(RUNS)}",
    )
    training.add_argument("--seconds", type=float, default=math.inf, help="then save, and stop")
    commands.add_parser("updates").add_argument("--rounds", type=int, default=7)
    commands.add_parser("ranks").add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command == "train":
        names = {pattern: fnmatch.filter(RUNS, pattern) for pattern in arguments.names}
        if unknown := [pattern for pattern, found in names.items() if not found]:
            parser.error(f"no run is named {', '.join(unknown)}; see train --help")
        chosen = [*dict.fromkeys(name for found in names.values() for name in found)]
        train(arguments.directory, chosen, arguments.seconds)
        if all(is_finished(arguments.directory, name) for name in chosen):
            report(arguments.directory, arguments.images)
    elif arguments.command == "report":
        report(arguments.directory, arguments.images)
    elif arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    else:
        (time_updates if arguments.command == "updates" else time_ranks)(arguments.rounds)


if __name__ == "__main__":
    main()
