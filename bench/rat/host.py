"""What an update asks of the host, with no GPU: ``python -m bench.rat.host``.

It is timed beside a plain gradient step on one thread, and its operators are counted on the meta
device. There torch's operations stand in for the Gram kernel, as they do without Triton.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.rat.contenders import CONTENDERS, Update
from bench.rat.problems import Problem, make_problem
from bench.timing import race


class Counter(TorchDispatchMode):
    """Counts operators, those of them that touch memory, and the bytes that these are handed."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.kernels = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.operators += 1
        if not (func.is_view or any(word in func.name() for word in ("empty", "view", "scalar_t"))):
            tensors = {id(x): x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)}
            self.kernels += 1
            self.bytes += sum(x.nbytes for x in tensors.values())
        return result


def run(problem: Problem, update: Update) -> None:
    problem.policy.zero_grad()
    collections.deque(update(), maxlen=0)


def plain_step(p: Problem) -> None:
    p.policy.zero_grad()
    (-p.ratio * p.advantages * p.policy(p.observations, p.actions)).mean().backward()


def main() -> None:
    torch.set_num_threads(1)
    print("| Problem | N | RAT update | Plain gradient step | Ratio |\n" + "|---" * 5 + "|")
    for name in ("tiny", "17/6"):
        problem = make_problem(name, torch.device("cpu"))
        calls: dict[str, Callable[[], object]] = {
            "rat": functools.partial(run, problem, CONTENDERS["fastclip"](problem)),
            "plain": functools.partial(plain_step, problem),
        }
        rat, plain = race(calls, lambda: None, 3.0).values()
        print(
            f"| {name} | {len(problem.ratio)} | {rat} | {plain} | {rat.median / plain.median:.1f} |"
        )
    print("\n| Problem | Method | Operators | Touching memory | MB |\n" + "|---" * 5 + "|")
    for name in ("17/6", "cnn"):
        for method in ("fastclip", "textbook"):
            problem = make_problem(name, torch.device("meta"))
            problem.policy.head.validates = False
            with Counter() as count:
                run(problem, CONTENDERS[method](problem))
            figures = f"{count.operators} | {count.kernels} | {count.bytes / 1e6:,.0f}"
            print(f"| {name} | {method} | {figures} |")


if __name__ == "__main__":
    main()
