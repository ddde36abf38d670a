"""What a forward pass may change in a model: attributes, caches, buffers and power iterations."""

from __future__ import annotations

import collections
import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastclip import _torch
from fastclip.per_sample._capture.batch_norm import label
from fastclip.per_sample._matrix import precision
from fastclip.per_sample._taps.tracker import is_batched, is_dense

# Larger things are data, such as a frozen table or a vocabulary, and too costly to copy each time.
_MAX_ELEMENTS = 2**18
_MAX_ITEMS = 1000
_CONTAINERS = (dict, list, set, collections.deque)
_TENSORS = frozenset({Tensor, nn.Parameter})
# Hooks are no state of a forward pass, and jacobian itself adds some.
_NOT_STATE = frozenset(name for name in vars(nn.Module()) if "hook" in name)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same(old: Any, new: Any) -> bool:
    plain = type(old) is type(new) and type(old) in (int, float, str, torch.Size, torch.device)
    return old is new or (plain and old == new)


class _SavedContainer:
    def __init__(self, container: Any) -> None:
        self.container, self.items = container, _items(container)

    def changed(self) -> bool:
        if not (self.items or self.container):
            return False
        now = _items(self.container)
        if len(now) != len(self.items):
            return True
        return not (all(map(operator.is_, self.items, now)) or all(map(_same, self.items, now)))

    def restore(self) -> None:
        container, items = self.container, self.items
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.memory, self.version = tensor, tensor.detach(), _torch.version_of(tensor)
        self.values = tensor.clone() if tensor.numel() <= _MAX_ELEMENTS else None

    def changed(self, *, compare: bool) -> bool:
        tensor, values = self.tensor, self.values
        if _torch.version_of(tensor) != self.version:
            return True
        if tensor.is_meta:
            return False
        if tensor.data_ptr() != self.memory.data_ptr() or tensor.shape != self.memory.shape:
            return True
        if values is None or not (compare or precision.may_look(tensor)):
            return False
        return not torch.equal(tensor, values) and not bool(
            ((tensor == values) | (tensor.isnan() & values.isnan())).all()
        )

    def restore(self) -> None:
        if self.values is not None:
            self.tensor.data = self.memory.copy_(self.values)
        self.version = _torch.version_of(self.tensor)


def _is_state(value: Any) -> bool:
    """Buffers and the like. Of frozen parameters only vectors, as power iterations keep."""
    if type(value) is not Tensor and not (type(value) is nn.Parameter and value.dim() <= 1):
        return False
    if value.requires_grad or is_batched(value):
        return False
    return is_dense(value) and not value.is_inference() and not value.is_quantized


class ModelState:
    """The state of each module as the call found it, so that every pass can start from there."""

    def __init__(self) -> None:
        self.moved: dict[str, None] = {}  # labels of the modules that some pass changed
        self.lost: dict[str, None] = {}  # and of those that could not be put back
        self.moved_a_tensor = False  # rather than only added a cache or set an attribute
        self.compare = False  # look at values even where that waits for a device
        self._seen: set[int] = set()
        self._containers: list[tuple[str, nn.Module, _SavedContainer]] = []
        self._tensors: list[tuple[str, nn.Module, _SavedTensor]] = []

    @contextlib.contextmanager
    def watching(self, model: nn.Module | None) -> Iterator[None]:
        """With no model to walk, modules are found as this thread calls them."""
        if model is not None:
            self._save(model)
            yield
            return
        thread = threading.get_ident()

        def found(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread and id(module) not in self._seen:
                with _torch.outside_transforms():
                    self._save(module)

        with nn.modules.module.register_module_forward_pre_hook(found):
            yield

    def _save(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            table = vars(module)
            saved = [_SavedContainer(table)]
            for key in table.keys() - _NOT_STATE:
                if isinstance(value := table[key], _CONTAINERS) and len(value) <= _MAX_ITEMS:
                    saved.append(_SavedContainer(value))
            self._containers += [(name, module, each) for each in saved]
            values = [item for each in saved for item in each.items if type(item) in _TENSORS]
            if isinstance(module, torch.jit.ScriptModule):
                values += module.buffers(recurse=False)
            self._tensors += [(name, module, _SavedTensor(v)) for v in values if _is_state(v)]

    def restore(self) -> None:
        for name, module, container in self._containers:
            if container.changed():
                gone = set(map(id, container.items)) - set(map(id, _items(container.container)))
                self.moved_a_tensor |= any(id(each.tensor) in gone for _, _, each in self._tensors)
                container.restore()
                self.moved[label(name, module)] = None
        for name, module, tensor in self._tensors:
            if tensor.changed(compare=self.compare):
                tensor.restore()
                self.moved_a_tensor = True
                (self.lost if tensor.values is None else self.moved)[label(name, module)] = None
