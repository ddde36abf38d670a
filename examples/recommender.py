"""Trains a recommender with two large tables and a dense tower, on one optimizer and one clip.

The same run is repeated as plain torch has it: `SparseAdam`, `Adam`, and a clip by hand.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fastclip

LR, MAX_NORM, WIDTH = 0.02, 0.1, 32
# The two rules add it in different places. This small, they agree.
EPS = 1e-15
Step = Callable[[], object]


class Recommender(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, WIDTH, sparse=True) for _ in range(2))
        self.tower = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
        for table in self.tables.parameters():
            table.data.mul_(0.01)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.tower(torch.cat([self.tables[0](users), self.tables[1](items)], 1))[:, 0]


def with_fastclip(model: Recommender) -> Step:
    return fastclip.optim.Adam(model.parameters(), LR, eps=EPS, max_norm=MAX_NORM).step


def with_torch(model: Recommender) -> Step:
    sparse = torch.optim.SparseAdam(model.tables.parameters(), LR, eps=EPS)
    dense = torch.optim.Adam(model.tower.parameters(), LR, eps=EPS, fused=True)

    def step() -> None:
        grads = []
        for weight in model.parameters():
            assert weight.grad is not None
            if weight.grad.is_sparse:  # torch's clip refuses these.
                weight.grad = weight.grad.coalesce()
            grads.append(weight.grad.values() if weight.grad.is_sparse else weight.grad)
        norm = nn.utils.get_total_norm(grads)
        torch._foreach_mul_(grads, (MAX_NORM / (norm + 1e-6)).clamp(max=1.0))
        sparse.step()
        dense.step()

    return step


def train(make_step: Callable[[Recommender], Step], rows: int, batch: int, steps: int) -> str:
    torch.manual_seed(0)
    model = Recommender(rows)
    step, losses, times = make_step(model), [], []
    for _ in range(steps):
        # Popularity follows Zipf's law, and a user likes the items of their own genre.
        users, items = (rows ** torch.rand(2, batch)).long() - 1
        likes = (users % 3 == items % 3).float()
        model.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(users, items), likes)
        loss.backward()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    return (
        f"{statistics.median(times) * 1e3:.2f} ms a step, loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each table")
    parser.add_argument("--batch", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=100)
    options = vars(parser.parse_args())
    print("fastclip.optim.Adam:        ", train(with_fastclip, **options))
    print("SparseAdam, Adam and a clip:", train(with_torch, **options))


if __name__ == "__main__":
    main()
