"""What a forward pass may change in a model: attributes, caches, buffers and power iterations."""

from __future__ import annotations

import collections
import inspect
import itertools
import operator
import sys
import threading
import traceback
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from fastclip import _torch
from fastclip.per_sample._capture.batch_norm import label
from fastclip.per_sample._matrix import precision
from fastclip.per_sample._taps.tracker import is_batched, is_dense

# Larger things are data, such as a frozen table or a vocabulary, and too costly to copy each time.
_MAX_ELEMENTS = 2**18
_MAX_ITEMS = 1000
_CONTAINERS = (dict, list, set, collections.deque)
_TENSORS = frozenset({Tensor, nn.Parameter})
_LEAVES = _TENSORS | {bool, int, float, str, type(None), types.FunctionType, types.ModuleType}
# Hooks are no state of a forward pass, and jacobian itself adds some.
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_REGISTRIES = [name for name in _MODULE_FIELDS if name.startswith("_") and "hook" not in name]

Owner = tuple[str, nn.Module]


class _Slots:
    """The slots of an object, as a container that holds ``_Slots`` for one that is empty."""

    def __init__(self, of: object) -> None:
        kinds = [kind for kind in type(of).__mro__ if "__slots__" in vars(kind)]
        members = [each for kind in kinds for each in vars(kind).values()]
        self.of, self.slots = of, [*filter(inspect.ismemberdescriptor, members)]

    def __iter__(self) -> Iterator[Any]:
        for slot in self.slots:
            try:
                yield slot.__get__(self.of)
            except AttributeError:
                yield _Slots

    def clear(self) -> None:
        pass

    def extend(self, items: list[Any]) -> None:
        for slot, item in zip(self.slots, items, strict=True):
            slot.__set__(self.of, item)
            if item is _Slots:
                slot.__delete__(self.of)


def _contents(containers: Iterable[Any]) -> list[list[Any]]:
    return [[*each, *each.values()] if isinstance(each, dict) else [*each] for each in containers]


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _containers_in(
    values: Iterable[tuple[Owner, Any]], seen: set[int]
) -> Iterator[tuple[Owner, Any]]:
    """The containers at or beneath ``values``, nearest first. An object may have two."""
    pending = collections.deque(values)
    while pending:
        owner, value = pending.popleft()
        if id(value) in seen or issubclass(kind := type(value), (Tensor, type)):
            continue
        seen.add(id(value))
        if issubclass(kind, (*_CONTAINERS, tuple)):
            own = [value]
        else:
            own = [vars(value)] if kind.__dictoffset__ else []
        own = [each for each in own if len(each) <= _MAX_ITEMS]
        if hasattr(kind, "__slots__") and (slots := _Slots(value)).slots:
            own.append(slots)
        for container, items in zip(own, _contents(own), strict=True):
            yield owner, container
            pending += [(owner, item) for item in items if type(item) not in _LEAVES]


def _running_modules() -> list[nn.Module]:
    """Those with a method under way inside ``fn``, such as a policy's ``evaluate_actions``."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__") == f"{__package__}.passes":
            break
        if frame.f_code.co_varnames[:1] == ("self",):
            found.append(frame.f_locals.get("self"))
    return [each for each in found if isinstance(each, nn.Module)]


def _same(old: Any, new: Any) -> bool:
    plain = type(old) is type(new) and type(old) in (int, float, str, torch.Size, torch.device)
    return old is new or (plain and old == new)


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
        if values is None or not (precision.may_wait if compare else precision.may_look)(tensor):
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
    """The state of each module as the call found it, so that every pass can start from there.

    Deeper containers and plain objects may be anyone's, such as a logger's or a trainer's. They
    count as state only when a pass has put a tensor into them.
    """

    def __init__(self) -> None:
        self.wrappers: dict[nn.Module, str] = {}  # those that average gradients, with labels
        self.moved: dict[str, None] = {}  # labels of the modules that some pass changed
        self.lost: dict[str, None] = {}  # and of those that could not be put back
        self.moved_a_tensor = False  # rather than only added a cache or set an attribute
        self.moved_its_own = False  # rather than only a plain object under it
        self.compare = False  # look at values even where that waits for a device
        self._seen: set[int] = set()
        # These three are parallel, so that a model that has not changed is checked at C's speed.
        self._containers: list[Any] = []
        self._items: list[list[Any]] = []
        self._owners: list[Owner] = []
        self._deep: set[int] = set()
        self._refilled: set[int] = set()  # Ctrl-C may have left one of these empty.
        self._tensors: list[tuple[Owner, _SavedTensor]] = []

    def watch(self, modules: Sequence[Owner] | None, hooks: list[RemovableHandle]) -> None:
        """With no modules to walk, they are found as this thread calls them. So is a wrapper."""
        self._save(modules or ())
        thread = threading.get_ident()

        def found(module: nn.Module, _: object) -> None:
            if threading.get_ident() != thread or id(module) in self._seen:
                return
            self._note_wrapper(("", module))
            if modules is None:
                with _torch.outside_transforms():
                    for each in (*reversed(_running_modules()), module):
                        self._save([*each.named_modules()])

        if modules is None or _torch.is_distributed():
            hooks.append(nn.modules.module.register_module_forward_pre_hook(found))

    def _note_wrapper(self, owner: Owner) -> None:
        if isinstance(owner[1], DistributedDataParallel):
            self.wrappers[owner[1]] = label(*owner)

    def _save(self, modules: Sequence[Owner]) -> None:
        seen, others = self._seen, []
        for owner in modules:
            if id(module := owner[1]) in seen:
                continue
            seen.add(id(module))
            self._note_wrapper(owner)
            table = vars(module)
            added = [table[key] for key in table.keys() - _MODULE_FIELDS]
            others += [(owner, value) for value in added if type(value) not in _LEAVES]
            own = [table] + [
                value
                for value in (*map(table.get, _REGISTRIES), *added)
                if isinstance(value, _CONTAINERS) and len(value) <= _MAX_ITEMS
            ]
            self._containers += own
            self._owners += [owner] * len(own)
            self._items += (items := _contents(own))
            values = [x for each in (added, *items[1:]) for x in each if type(x) in _TENSORS]
            if any(map(is_batched, values)):  # It was found late, and fn has already written to it.
                self.moved[label(*owner)], self.moved_its_own = None, True
            if isinstance(module, torch.jit.ScriptModule):
                values += module.buffers(recurse=False)
            self._tensors += [(owner, _SavedTensor(v)) for v in values if _is_state(v)]
        saved = set(map(id, self._containers)) if others else set()
        for owner, each in itertools.islice(_containers_in(others, set(seen)), _MAX_ITEMS):
            if id(each) not in saved and not isinstance(each, tuple):
                self._deep.add(id(each))
                self._containers.append(each)
                self._owners.append(owner)
                self._items += _contents([each])

    def _holds_a_tensor(self, owner: Owner, values: list[Any]) -> bool:
        found = itertools.islice(_containers_in([(owner, values)], set(self._seen)), _MAX_ITEMS)
        contents = _contents(container for _, container in found)
        return any(isinstance(item, Tensor) for items in contents for item in items)

    def _restore_containers(self) -> None:
        before, now, flat = self._items, _contents(self._containers), itertools.chain.from_iterable
        if [*map(len, before)] == [*map(len, now)] and all(
            map(operator.is_, flat(before), flat(now))
        ):
            return
        for container, owner, old, new in zip(
            self._containers, self._owners, before, now, strict=False
        ):
            if len(old) == len(new) and all(map(_same, old, new)):
                continue
            was = set(map(id, old))
            if id(container) not in self._deep:
                self.moved_its_own = True
                gone = was - set(map(id, new))
                self.moved_a_tensor |= any(id(each.tensor) in gone for _, each in self._tensors)
            elif id(container) not in self._refilled:
                if not self._holds_a_tensor(owner, [item for item in new if id(item) not in was]):
                    continue
                self._refilled.add(id(container))
            _refill(container, old)
            self.moved[label(*owner)] = None

    def restore(self) -> None:
        self._restore_containers()
        for owner, tensor in self._tensors:
            if tensor.changed(compare=self.compare):
                tensor.restore()
                self.moved_a_tensor = self.moved_its_own = True
                (self.lost if tensor.values is None else self.moved)[label(*owner)] = None
