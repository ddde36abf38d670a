"""A step on an embedding table: `python -m bench.sparse [--rows N...] [--device cuda]`.

Each call follows a real forward and backward pass on new rows, and really clips.
"""

import argparse
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import fastclip
from bench.timing import Timing, beside, print_table, race

MAX_NORM = 1e-3
Step = Callable[[], object]
DRAWS: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda u: u,
    "cubed": lambda u: u**3,
    "one row": torch.zeros_like,
}


class Table:
    def __init__(self, rows: int, width: int, options: argparse.Namespace) -> None:
        self.weight = nn.Parameter(torch.full((rows, width), 0.5, device=options.device))
        self.options = options

    def race(self, steps: list[Step], lookups: int, draw: str = "uniform") -> list[Timing]:
        weight = self.weight

        def finished(step: Step) -> Step:
            def call() -> None:
                step()
                if not weight.is_cpu:
                    torch.accelerator.synchronize()

            return call

        def backward() -> None:
            draws = DRAWS[draw](torch.rand(lookups, dtype=torch.float64, device=weight.device))
            # A prime, which spreads the popular rows over the table.
            rows = (draws * len(weight)).long() * 15_485_863 % len(weight)
            weight.grad = None
            nn.functional.embedding(rows, weight, sparse=True).square().sum().backward()

        contenders = {str(i): finished(step) for i, step in enumerate(steps)}
        return list(race(contenders, finished(backward), self.options.seconds).values())

    def clip_by_hand(self) -> None:
        assert self.weight.grad is not None
        self.weight.grad = self.weight.grad.coalesce()
        values = self.weight.grad.values()
        values.mul_((MAX_NORM / (torch.linalg.vector_norm(values) + 1e-6)).clamp(max=1.0))


def adam(rows: int, options: argparse.Namespace) -> dict[str, str]:
    table = Table(rows, options.width, options)
    sparse_adam = torch.optim.SparseAdam([table.weight])
    own = fastclip.optim.Adam([table.weight], max_norm=MAX_NORM)

    def by_hand() -> None:
        table.clip_by_hand()
        sparse_adam.step()

    theirs, ours = table.race([by_hand, own.step], options.lookups)
    return {"Rows": f"{rows:,}", "fastclip": str(ours), "torch": beside(theirs, ours)}


def momentum(rows: int, options: argparse.Namespace) -> dict[str, str]:
    table, dense = Table(rows, options.width, options), Table(rows, options.width, options).weight
    dense.grad = torch.ones_like(dense)
    steps: list[Step] = [
        fastclip.optim.SGD([weight], momentum=0.9, max_norm=MAX_NORM).step
        for weight in (dense, table.weight)
    ]
    theirs, ours = table.race(steps, options.lookups)
    return {"Rows": f"{rows:,}", "Sparse": str(ours), "Dense": beside(theirs, ours)}


def clips(rows: int, options: argparse.Namespace) -> Iterator[dict[str, str]]:
    table = Table(rows, 2 * options.width, options)
    steps: list[Step] = [
        table.clip_by_hand,
        lambda: fastclip.clip_grad_norm_(table.weight, MAX_NORM),
    ]
    for draw in ("cubed", "one row"):
        theirs, ours = table.race(steps, 4 * options.lookups, draw)
        yield {"Lookups": draw, "fastclip": str(ours), "torch": beside(theirs, ours)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 1_000_000, 10_000_000])
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--lookups", type=int, default=16_384)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="to spend on each row")
    options = parser.parse_args()
    middle = options.rows[len(options.rows) // 2]
    print_table("A clip and Adam", (adam(rows, options) for rows in options.rows))
    print_table("A clip and our SGD with momentum", [momentum(middle, options)])
    print_table(f"The clip alone, on {middle:,} rows", clips(middle, options))


if __name__ == "__main__":
    main()
