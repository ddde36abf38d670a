"""Refusing batch norm on batch statistics, under which a sample has no gradient of its own."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastclip import _torch


def _refuse(name: str) -> NoReturn:
    raise ValueError(
        f"{name} normalises by batch statistics, which ties each sample's gradient to the other "
        "samples; call .eval() on a batch norm that tracks running statistics, or use LayerNorm or "
        "GroupNorm"
    )


def _refuse_in_thread(thread: int, name: str, *_: object) -> None:
    if threading.get_ident() == thread:
        _refuse(name)


def label(name: str, module: nn.Module) -> str:
    return f"module '{name or 'model'}' ({getattr(module, 'original_name', type(module).__name__)})"


def guard(modules: Iterable[tuple[str, nn.Module]], hooks: list[RemovableHandle]) -> None:
    """Raise when such a module is called, before it counts the batch or moves its statistics."""
    for name, module in modules:
        if isinstance(module, torch.jit.ScriptModule):  # takes no hooks, and hides its calls
            if "BatchNorm" in module.original_name and _uses_batch(module):
                _refuse(label(name, module))
        elif isinstance(module, _torch.BatchNorm) and _uses_batch(module):
            refuse = functools.partial(
                _refuse_in_thread, threading.get_ident(), label(name, module)
            )
            hooks.append(module.register_forward_pre_hook(refuse))


def _uses_batch(module: nn.Module) -> bool:
    return module.training or getattr(module, "running_mean", None) is None


def check_call(model: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise for a call of ``F.batch_norm`` or ``torch.batch_norm`` with ``training`` true."""
    if not (args[5] if len(args) > 5 else kwargs.get("training")):
        return
    passed = {id(value) for value in (*args, *kwargs.values())}
    for name, module in model.named_modules() if model is not None else ():
        if any(
            id(own) in passed
            for own in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        ):
            _refuse(label(name, module))
    _refuse("a call of batch_norm(training=True) in fn")
