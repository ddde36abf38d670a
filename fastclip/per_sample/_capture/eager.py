"""Staying out of ``torch.compile``, without importing Dynamo."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch

# The stance is the whole process's: the first thread in sets it, and the last one out resets it.
_lock = threading.Lock()
_stance = contextlib.ExitStack()
_holders = 0


@contextlib.contextmanager
def run_compiled_code_eagerly() -> Iterator[None]:
    """Compiled code would hide its operations. Nothing is compiled until Dynamo is imported."""
    global _holders
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _lock:
        if not _holders:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _stance.close()
