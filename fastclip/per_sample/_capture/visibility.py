"""What would hide from the recorder: compiled code, and errors raised where it is switched off.

``fn`` may catch a refusal of vmap's, and go on along a branch that no sample takes. torch has no
hook for those of TorchScript, or of an ``autograd.Function`` and its methods, so they are wrapped.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from fastclip import _torch

refusals: ContextVar[list[str] | None] = ContextVar("fastclip_refusals", default=None)
"""Where the passes under vmap collect them."""

# These changes are the whole process's: the first call in makes them, and the last undoes them.
_lock = threading.Lock()
_calls: set[object] = set()
_undo: list[Callable[[], object]] = []


def summarize(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if "TorchScript interpreter" in lines[0]:  # a traceback follows, and ends with the cause
        return f"in TorchScript, {lines[-1]}"
    return lines[0]


def note_refusal(reason: str) -> None:
    if (seen := refusals.get()) is not None:
        seen.append(reason)


class Witness(torch.overrides.TorchFunctionMode):
    """Notes the errors of torch's functions, which their callers may catch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, types, args, kwargs or {})
        except (AttributeError, TypeError):  # Python's own protocols, which no value decides
            raise
        except Exception as error:
            note_refusal(summarize(error))
            raise

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        if self in _torch.function_modes():  # Ctrl-C can land while torch has taken it off.
            super().__exit__(*details)


class _WatchedSetupContext:
    """Stands for torch's default, which `apply` looks up only to refuse. It may do so in C++."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def __get__(self, instance: Any, owner: type) -> Any:
        if issubclass(owner, torch.autograd.Function):
            note_refusal("an autograd.Function has no setup_context")
        return self.default.__get__(instance, owner)


def _watched_method(restore_vmap: Any, method: Any, *options: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        with Witness():
            return method(*args, **kwargs)

    return restore_vmap(method if refusals.get() is None else run, *options)


def _watched_script(call: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return call.__get__(script)(*args, **kwargs)
    except Exception as error:
        note_refusal(summarize(error))
        raise


def _replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    _undo.append(functools.partial(setattr, owner, name, original))
    setattr(owner, name, make(original))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    _replace(owner, name, lambda own: lambda *args, **kwargs: wrapper(own, *args, **kwargs))


def enter(call: object) -> None:
    with _lock:
        _calls.add(call)
        if len(_calls) == 1 and "torch._dynamo" in sys.modules:  # or else nothing is compiled
            earlier = torch.compiler.set_stance("default")  # Know the way back before going.
            _undo.append(functools.partial(earlier.__exit__, None, None, None))
            torch.compiler.set_stance("force_eager")
        if len(_calls) == 1 and not _torch.missing_for_jacobian:
            _replace(_torch.FunctionBase, "setup_context", _WatchedSetupContext)
            _wrap(*_torch.RUNS_A_FUNCTIONS_METHOD, _watched_method)
            _wrap(torch.ScriptFunction, "__call__", _watched_script)
            _wrap(torch.ScriptMethod, "__call__", _watched_script)


def leave(call: object) -> None:
    """It may be called again, or after only a part of ``enter``."""
    with _lock:
        _calls.discard(call)
        while _undo and not _calls:
            _undo[-1]()
            _undo.pop()
