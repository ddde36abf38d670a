"""What a run writes for people: its settings, progress.csv, the plot and TensorBoard's logs."""

import csv
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from policy.errors import writing
from policy.settings import Settings

Rows = Sequence[Mapping[str, float]]


def write_settings(path: Path, settings: Settings) -> None:
    """JSON has no infinity, so that is the text which its flag takes."""
    values = {k: "inf" if v == math.inf else v for k, v in dataclasses.asdict(settings).items()}
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values, indent=2, allow_nan=False) + "\n")


def write(path: Path, rows: Rows, start: int) -> None:
    """Append the rows from ``start`` on; from 0, replace the file."""
    with writing(path), path.open("a" if start else "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        if not start:
            writer.writeheader()
        writer.writerows(rows[start:])


def write_events(directory: Path, rows: Rows, start: int) -> None:
    """The rows from ``start`` on. TensorBoard drops what it had for those steps."""
    from torch.utils.tensorboard import SummaryWriter  # slow to import

    with writing(directory), SummaryWriter(directory, purge_step=rows[start]["step"]) as writer:
        for row in rows[start:]:
            for name in row.keys() - {"step"}:
                writer.add_scalar(name, row[name], row["step"])


def plot(path: Path, rows: Rows, title: str) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    columns = ("mean_return", "kl", "entropy", "grad_norm", "lr", "update_ms")
    for axes, column in zip(figure.subplots(2, 3, sharex=True).flat, columns, strict=True):
        axes.plot([row["step"] for row in rows], [row[column] for row in rows])
        axes.set_title(column)
        axes.grid(alpha=0.3)
    figure.supxlabel("environment steps")
    with writing(path):
        figure.savefig(path)
