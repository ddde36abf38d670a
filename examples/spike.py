"""Draws what adaptive thresholds do when two corrupt batches reach a language model."""

import argparse
from math import inf

import torch
from language_model import LanguageModel, batch
from matplotlib.figure import Figure

import fastclip

LIMITS: dict[str, float | fastclip.Threshold] = {
    "no clipping": inf,
    "Percentile(90, 50, inf)": fastclip.Percentile(90, 50, inf),
    "ZScore()": fastclip.ZScore(),
}


def train(limit: float | fastclip.Threshold, steps: int) -> torch.Tensor:
    """A row a step: the loss on held-back text, and the norm before and after clipping."""
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = fastclip.optim.SGD(model.parameters(), 0.1, momentum=0.9, max_norm=limit)
    rows = []
    for step in range(1, steps + 1):
        text = batch(step)
        if step in (steps // 2, 3 * steps // 4):
            text.fill_(0)  # A run of NUL bytes, as from a broken file.
        optimizer.zero_grad()
        model(text).backward()
        optimizer.step()
        result = optimizer.last_clip
        assert result is not None
        with torch.no_grad():
            rows.append([model(batch(0, 16)), result.total_norm, result.final_norm])
    return torch.tensor(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", default="spike.png")
    options = parser.parse_args()

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    norms, losses = figure.subplots(1, 2)
    for name, limit in LIMITS.items():
        rows = train(limit, options.steps)
        norms.semilogy(rows[:, 2], label=name, linewidth=1)
        losses.plot(rows[:, 0], linewidth=1)
        spike = rows[options.steps // 2 - 1]
        print(
            f"{name}: norm {spike[1]:.1f} applied as {spike[2]:.1f}, final loss {rows[-1, 0]:.2f}"
        )
    norms.set(xlabel="step", title="Gradient norm after clipping")
    losses.set(xlabel="step", title="Loss on a fixed batch")
    norms.legend(frameon=False)
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
