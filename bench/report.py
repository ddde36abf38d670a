"""The clipping benchmarks as Markdown tables and as a figure."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.timing import Timing

OTHER_WORK = {
    "module": "`clip_grad_norm_(model.parameters())`",
    "scaler": "`Clipper.clip_` with a scaler",
    "percentile": "`Clipper.clip_`, `clip_value` and `Percentile`",
    "stats": "`grad_stats`",
    "logged": "`grad_stats(...).to_dict()`",
}


class Row:
    def __init__(self, info: dict[str, Any]) -> None:
        self.info = info
        self.workload, self.dtype, self.case = str(info["workload"]), info["dtype"], info["case"]
        self.timings = {name: Timing(*values) for name, values in info["timings"].items()}
        self.ours = self.timings["fastclip"]
        self.theirs = self.best("torch")
        self.speedup = self.theirs.median / self.ours.median

    def best(self, prefix: str) -> Timing:
        named = [timing for name, timing in self.timings.items() if name.startswith(prefix)]
        return min(named, key=lambda timing: timing.median)

    def ratio(self) -> str:
        return f"{self.speedup:.1f}x" if self.speedup >= 3 else f"{self.speedup:.2f}x"

    def times(self) -> list[object]:
        return [self.theirs, self.ours, f"**{self.ratio()}**"]

    def bandwidth(self) -> str:
        """A clip moves each byte three times: it reads, reads again and writes."""
        if "limit 1" not in self.timings:
            return ""
        rate = self.info["bytes"] * (3 if self.case == "clipping" else 1) / self.ours.median / 1e9
        return f"{rate:.0f} GB/s, {self.best('limit').median / self.ours.median:.0%}"


def _table(title: str, header: list[str], lines: Iterable[Iterable[object]]) -> str:
    body = [[str(cell) for cell in line] for line in lines]
    text = "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])
    return f"{title}\n\n{text}\n" if body else ""


def _grid(title: str, rows: list[Row], label: Callable[[Row], str]) -> str:
    cells = {(label(row), row.workload): row.ratio() for row in rows}
    labels, workloads = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    lines = [[each, *(cells.get((each, w), "") for w in workloads)] for each in labels]
    return _table(title, ["", *workloads], lines)


def tables(rows: list[Row]) -> str:
    def of(*cases: str) -> list[Row]:
        return [row for row in rows if row.case in cases]

    times = ["torch", "fastclip", "Faster"]
    parts = [
        _table(
            title,
            ["Workload", "dtype", *times, "Bandwidth, share of the limit"],
            ([row.workload, row.dtype, *row.times(), row.bandwidth()] for row in of(case)),
        )
        for case, title in (("clipping", "Clipping"), ("under", "Under the limit"))
    ]
    clamped = {"value": "32% clamped", "outliers": "0.006% clamped"}
    parts += [
        _grid("clip_grad_value_", of(*clamped), lambda row: f"{row.dtype}, {clamped[row.case]}"),
        _grid("Other work", of(*OTHER_WORK), lambda row: OTHER_WORK[row.case]),
        _table("Sparse", ["Gradient", *times], ([r.workload, *r.times()] for r in of("sparse"))),
        _table(
            "Against torch.compile of torch's clip",
            ["Workload", "torch", "torch, compiled", "fastclip"],
            ([r.workload, r.theirs, r.timings["compiled"], r.ours] for r in of("compiled")),
        ),
        _table(
            "Many tensors of 64x64",
            ["Tensors", "fastclip, a tensor", "Faster", "Extra memory"],
            (
                [
                    f"{int(r.workload):,}",
                    f"{r.ours.median / int(r.workload) * 1e6:.2f} µs",
                    r.ratio(),
                    f"{r.info['extra'] / r.info['bytes']:.2%}",
                ]
                for r in of("many")
            ),
        ),
    ]
    return "".join(parts)


def draw(rows: list[Row], path: Path) -> bool:
    """Returns whether there was anything to draw."""
    speedups = {
        (r.case, r.dtype, r.workload): r.speedup for r in rows if r.case in ("clipping", "under")
    }
    if not speedups:
        return False
    dtypes, workloads = (list(dict.fromkeys(key[i] for key in speedups)) for i in (1, 2))
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, case, title in zip(
        panels, ("clipping", "under"), ("Clipping", "Under the limit"), strict=True
    ):
        for i, dtype in enumerate(dtypes):
            places = [x + (i - (len(dtypes) - 1) / 2) * 0.29 for x in range(len(workloads))]
            heights = [speedups.get((case, dtype, workload), 0) for workload in workloads]
            axes.bar_label(axes.bar(places, heights, 0.27, label=dtype), fmt="%.1f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=title, xticks=range(len(workloads)), xticklabels=workloads)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("times faster than torch")
    panels[0].legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True
