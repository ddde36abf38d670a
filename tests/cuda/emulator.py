"""Builds the shipped CUDA source for the CPU, against shim/, and puts it behind the back end.

All but the CUDA runtime is then the real thing: the binding, the tables and the kernels.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch

import fastclip
from fastclip._backends import cuda
from fastclip._native import C
from tests.commands import run
from tests.cuda.toolkit import ROOT, SOURCES, include_dirs

SHIM = Path(__file__).parent / "shim"
SHIPPED = [*SOURCES.glob("*.h"), *SOURCES.glob("rules/*"), *(SOURCES / "cuda").iterdir()]
CXX = os.environ.get("CXX", "g++")
FLAGS = ("-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-fcf-protection=none")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# Set in the environment of a process that has the sanitizers' runtime loaded.
SANITIZE = "FASTCLIP_TEST_SANITIZE"


class State(ctypes.Structure):
    """``shim_state`` of shim/runtime.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            "multiprocessors",
            "driver_version",
            "current_device",
            "launch_error",
            "outer_blocks_only",
            "launches",
            "parameter_bytes",
        )
    )


def cached(name, inputs, flags, make):
    """A file under build/ that one process has ``make`` write, for each content of ``inputs``."""
    content = b"".join(path.read_bytes() for path in sorted(inputs))
    digest = hashlib.sha256(content + repr((flags, CXX, include_dirs())).encode()).hexdigest()
    folder = ROOT / "build" / "cuda-shim" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            make(folder / "unfinished")
            (folder / "unfinished").rename(folder / name)
    return folder / name


def _compile(*arguments):
    toolkit = [f"-isystem{folder}" for folder in include_dirs()]
    run(CXX, *FLAGS, f"-I{SHIM}", *toolkit, *arguments)


@cache
def build(sanitize=False, plant=None):
    """The library's path. ``plant`` is (file, old text, new text), for a faulty copy."""
    shim = list(SHIM.iterdir())
    # The sanitizers cannot follow a switch of stacks, so the scheduler is built without them.
    runtime = cached(
        "runtime.o", shim, FLAGS, lambda out: _compile("-O2", "-c", SHIM / "runtime.cpp", "-o", out)
    )
    flags = ["-O0" if plant else "-O1", *(SANITIZERS if sanitize else ())]

    def make(out):
        sources = SOURCES
        if plant:
            sources = shutil.copytree(SOURCES, out.parent / "csrc", dirs_exist_ok=True)
            file, old, new = plant
            text = (sources / "cuda" / file).read_text()
            assert text.count(old) == 1, f"{file} no longer has one {old!r}"
            (sources / "cuda" / file).write_text(text.replace(old, new))
            # No planted fault is in the updates, which take most of the compiler's time.
            rules = sources / "rules" / "all.h"
            rules.write_text(re.sub(r"RuleList<Sgd,.*>", "RuleList<Sgd>", rules.read_text()))
        source = ("-x", "c++", sources / "cuda" / "gpu.cu", f"-I{sources}")
        # Without these two flags, copies of the library in one process would share their symbols.
        private = ("-fno-gnu-unique", "-Wl,-Bsymbolic")
        _compile(*flags, *private, "-shared", runtime, *source, "-o", out)

    return cached("emulator.so", shim + SHIPPED, (FLAGS, flags, plant), make)


@contextmanager
def emulated(library=None, **settings):
    """Lets the ``cuda`` back end take CPU tensors, and yields the emulated GPU's `State`."""
    shim = ctypes.CDLL(str(library or build(SANITIZE in os.environ)))
    state = State.in_dll(shim, "shim_state")
    before = bytes(state)
    try:
        for name, value in settings.items():
            setattr(state, name, value)
        opener = ctypes.cast(shim.fastclip_open_gpu, ctypes.c_void_p).value
        with (
            mock.patch.dict(cuda.opened, {-1: C.cuda.Kernels(torch.device("cpu"), opener)}),
            mock.patch.multiple(cuda, problem=lambda: None, takes=lambda tensors: tensors.gpu < 0),
        ):
            yield state
    finally:
        ctypes.memmove(ctypes.byref(state), before, len(before))


@contextmanager
def forced(library=None, **settings):
    with emulated(library, **settings) as state, fastclip.use_backend("cuda"):
        yield state
