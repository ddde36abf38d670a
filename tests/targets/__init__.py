"""Where the semantic suite can run: `pytest tests/semantic --targets=NAME,...`.

A target is a context manager that forces a back end and yields a `Target`, or skips with a reason.
Those that are not in `BUILT_IN` are the function `activate` of the module `tests.targets.NAME`.
"""

import importlib
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import fastclip
from fastclip._backends import cpu


@dataclass
class Target:
    name: str
    device: str = "cpu"
    # Emulated back ends are slow: they skip larger cases, and take fewer random ones.
    max_numel: int = 10**8
    examples: int = 60


@contextmanager
def cpu_kernels(isa, threads):
    before = cpu.active_isa(), torch.get_num_threads()
    try:
        if cpu.cap_isa(isa) != isa:
            pytest.skip(f"this CPU has no {isa}")
        torch.set_num_threads(threads)
        with fastclip.use_backend("cpu"):
            yield Target(isa)
    finally:
        cpu.cap_isa(before[0])
        torch.set_num_threads(before[1])


@contextmanager
def reference():
    with fastclip.use_backend("torch"):
        yield Target("torch")


BUILT_IN = {"torch": reference} | {
    f"{isa}-{threads}": lambda isa=isa, threads=threads: cpu_kernels(isa, threads)
    for isa in cpu.ISAS
    for threads in (1, 2)
}
# The quick tests take what a user of this machine gets, and the slow ones take the others.
DEFAULT = [
    pytest.param(name, marks=() if name in ("torch", f"{cpu.active_isa()}-2") else pytest.mark.slow)
    for name in BUILT_IN
]


def activate(name):
    if name in BUILT_IN:
        return BUILT_IN[name]()
    return importlib.import_module(f"tests.targets.{name}").activate()
