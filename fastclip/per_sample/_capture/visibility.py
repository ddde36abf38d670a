"""What would hide from the recorder: compiled code, and errors that no torch function raises.

``fn`` may catch vmap's refusal of an ``autograd.Function`` or of TorchScript, and go on along a
branch that no sample takes. torch has no hook for either, so both are wrapped while a call runs.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fastclip import _torch

refusals: ContextVar[list[str] | None] = ContextVar("fastclip_refusals", default=None)
"""Where the pass that is running under vmap collects them."""

# These changes are the whole process's: the first thread in makes them, and the last undoes them.
_lock = threading.Lock()
_changes = contextlib.ExitStack()
_holders = 0


def summarize(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if "TorchScript interpreter" in lines[0]:  # a traceback follows, and ends with the cause
        return f"in TorchScript, {lines[-1]}"
    return lines[0]


def _watched_function(has_setup_context: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def ask(function: Any) -> bool:
        if not (answer := has_setup_context(function)) and (seen := refusals.get()) is not None:
            seen.append("an autograd.Function has no setup_context")
        return answer

    return ask


def _watched_script(call: Any) -> Callable[..., Any]:
    def run(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call.__get__(script)(*args, **kwargs)
        except Exception as error:
            if (seen := refusals.get()) is not None:
                seen.append(summarize(error))
            raise

    return run


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    _changes.callback(setattr, owner, name, original)
    setattr(owner, name, wrapper(original))


@contextlib.contextmanager
def everything_in_sight() -> Iterator[None]:
    global _holders
    try:
        with _lock:
            _holders += 1
            if _holders == 1 and "torch._dynamo" in sys.modules:  # or else nothing is compiled
                _changes.enter_context(torch.compiler.set_stance("force_eager"))
            if _holders == 1 and not _torch.missing_for_jacobian:
                _wrap(torch.autograd.function, _torch.has_setup_context.__name__, _watched_function)
                _wrap(torch.ScriptFunction, "__call__", _watched_script)
                _wrap(torch.ScriptMethod, "__call__", _watched_script)
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _changes.close()
