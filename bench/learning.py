"""The runs, timings and figures of docs/training-agents.md. Needs the rl extra.

python bench/learning.py train runs [NAME ...]   # trains what is unfinished, resuming if it can
python bench/learning.py report runs             # prints the tables, and draws the figures
python bench/learning.py updates                 # times one update of each method
python bench/learning.py ranks                   # steps a second, on one rank and on two
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = str(ROOT / "examples/train_policy.py")
sys.path.insert(0, str(ROOT / "examples"))

from policy import checkpoint  # noqa: E402
from policy.environments import Environments  # noqa: E402
from policy.rollout import collect  # noqa: E402
from policy.settings import Settings, parse  # noqa: E402
from policy.trainer import Trainer  # noqa: E402

METHODS_SHOWN = {
    "rat": ("RAT", ""),
    "none": ("RAT, no memory", "--memory=none"),
    "kaczmarz": ("RAT, Kaczmarz memory", "--memory=kaczmarz"),
    "shared-rat": ("Shared RAT", "--shared"),
    "ppo": ("PPO", "--algo=ppo"),
    "shared-ppo": ("Shared PPO", "--algo=ppo --shared"),
    "fvp": ("Conjugate gradients", "--algo=fvp"),
    "kfac": ("K-FAC", "--algo=kfac"),
    "ekfac": ("EKFAC", "--algo=ekfac"),
    "diag": ("Diagonal Fisher", "--algo=diag"),
}
MEMORIES = ("rat", "none", "kaczmarz")
CHEETAH, ANT, BREAKOUT = "HalfCheetah-v5", "Ant-v4", "MinAtar/Breakout-v1"
TASKS = {CHEETAH: "halfcheetah", ANT: "ant", BREAKOUT: "breakout"}
MILLION = 1_000_000


class Run(NamedTuple):
    method: str
    seed: int = 0
    env: str = CHEETAH
    steps: int = MILLION
    tuning: str = ""

    def flags(self) -> list[str]:
        # One thread a run makes its CPU time what its wall time would be on an idle core.
        given = f"--published --threads=1 --env={self.env} --seed={self.seed} --steps={self.steps}"
        return f"{given} {METHODS_SHOWN[self.method][1]} {self.tuning}".split()


RUNS = {
    "ant": Run("shared-rat", env=ANT, steps=10 * MILLION),
    **{f"{method}-0": Run(method) for method in METHODS_SHOWN},
    "shared-rat-0": Run("shared-rat", steps=10 * MILLION),
    **{f"{method}-{seed}": Run(method, seed) for method in (*MEMORIES, "ppo") for seed in (1, 2)},
    **{f"breakout-{method}": Run(method, env=BREAKOUT) for method in ("rat", "ppo")},
    "breakout-tuned-rat": Run("rat", env=BREAKOUT, tuning="--damping=0.001 --lr=0.5"),
}

Curve = dict[str, NDArray[np.float64]]


def train(directory: Path, names: list[str]) -> None:
    for name in names or RUNS:
        resume = ["--resume"] if (directory / name / checkpoint.NAME).exists() else []
        flags = [*RUNS[name].flags(), *resume, f"--out={directory / name}"]
        subprocess.run([sys.executable, EXAMPLE, *flags], check=True)


def read(directory: Path) -> Curve:
    with (directory / "progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {key: np.array([float(row[key]) for row in rows]) for key in rows[0]}


def until(curve: Curve, steps: int) -> Curve:
    """Up to the first rollout that reaches ``steps``."""
    count = np.searchsorted(curve["step"], steps) + 1
    return {key: column[:count] for key, column in curve.items()}


def random_return(env: str, episodes: int = 1000) -> float:
    envs, returns = Environments(env, 1, 0), list[float]()
    envs.action_space.seed(0)
    while len(returns) < episodes:
        if envs.step(np.array([envs.action_space.sample()])).ended[0]:
            returns.append(envs.finished[-1])
    return statistics.fmean(returns)


def draw(axes: Axes, curve: Curve, x: str, run: Run) -> None:
    # The mean moves only when episodes end, which on HalfCheetah is every fourth rollout.
    moved = np.diff(curve["mean_return"], prepend=np.nan) != 0
    moved[-1] = True
    unit, text = (1e6, "environment steps (millions)") if x == "step" else (60, "minutes, one core")
    axes.plot(
        curve[x][moved] / unit,
        curve["mean_return"][moved],
        color=f"C{[*METHODS_SHOWN].index(run.method)}",
        label=f"{METHODS_SHOWN[run.method][0]} {run.tuning}" if run.seed == 0 else None,
        linestyle="--" if run.tuning else "-",
        linewidth=1.3,
    )
    axes.set(xlabel=text, ylabel="mean return", title=run.env)
    axes.grid(alpha=0.3)


def report(directory: Path, images: Path) -> None:
    curves = {n: read(directory / n) for n in RUNS if (directory / n / "progress.csv").exists()}
    if not curves:
        sys.exit(f"{directory} holds no runs; start with `learning.py train {directory}`")
    print("| Run | Steps | Return | Best | Steps to 1,500 | CPU minutes | CPU ms an update |")
    print("|---" * 7 + "|")
    for name, whole in curves.items():
        for curve in (until(whole, steps) for steps in sorted({MILLION, RUNS[name].steps})):
            passed = curve["step"][curve["mean_return"] >= 1500]
            print(
                f"| {name} | {curve['step'][-1]:,.0f} | {curve['mean_return'][-1]:,.1f} "
                f"| {np.nanmax(curve['mean_return']):,.1f} "
                f"| {f'{passed[0]:,.0f}' if len(passed) else '-'} "
                f"| {curve['cpu_s'][-1] / 60:.1f} | {np.median(curve['update_cpu_ms']):.1f} |"
            )
    plot(curves, images)


def plot(curves: dict[str, Curve], images: Path) -> None:
    """Draws each figure that has a run, and leaves the others' files alone."""
    figures: dict[str, Figure] = {}

    def panels(name: str, count: int = 1) -> list[Axes]:
        if name not in figures:
            figures[name] = Figure(figsize=(4 * count, 3.8), layout="constrained")
            figures[name].subplots(1, count, sharey=True)
        return figures[name].axes

    for name, curve in curves.items():
        run = RUNS[name]
        if run.steps > MILLION or run.env != CHEETAH:
            draw(panels(TASKS[run.env])[0], curve, "step", run)
        if run.env == CHEETAH and run.method in MEMORIES:
            draw(panels("memories")[0], curve, "step", run)
        if run.env == CHEETAH and run.method not in MEMORIES[1:] and run.seed == 0:
            for axes, x in zip(panels("methods", 2), ("step", "cpu_s"), strict=True):
                draw(axes, until(curve, MILLION), x, run)
    if "breakout" in figures:
        chance = random_return(BREAKOUT)
        print(f"\nA random policy gets {chance:.2f} on {BREAKOUT}.")
        panels("breakout")[0].axhline(chance, color="black", linestyle=":", label="Random")
    images.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.axes[0].legend(fontsize="small")
        figure.savefig(images / f"learning-{name}.png", dpi=90)


def time_updates(rounds: int) -> None:
    """Alternate the methods, each on minibatches of a real rollout of its own."""
    cases = {}
    for name in METHODS_SHOWN:
        with tempfile.TemporaryDirectory() as out:
            settings, _, _ = parse([*Run(name).flags(), "--threads=0", f"--out={out}"])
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
        flags = Run("rat", steps=rollouts * count * Settings().batch_size).flags()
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
    training.add_argument("directory", type=Path)
    training.add_argument("names", nargs="*", help=f"of {', '.join(RUNS)} (default: all)")
    reporting.add_argument("directory", type=Path)
    reporting.add_argument("--images", type=Path, default=ROOT / "docs/images")
    commands.add_parser("updates").add_argument("--rounds", type=int, default=7)
    commands.add_parser("ranks").add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command == "train":
        if unknown := set(arguments.names) - set(RUNS):
            parser.error(f"no run is named {', '.join(sorted(unknown))}; see train --help")
        train(arguments.directory, arguments.names)
    elif arguments.command == "report":
        report(arguments.directory, arguments.images)
    elif arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    else:
        (time_updates if arguments.command == "updates" else time_ranks)(arguments.rounds)


if __name__ == "__main__":
    main()
