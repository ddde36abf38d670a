"""Counts skipped steps, and speaks up when too many come in a row."""

import sys
import warnings
from array import array
from collections.abc import Callable, Iterable
from itertools import takewhile
from math import inf
from traceback import walk_stack

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastclip import _torch
from fastclip._backends.batch import SkipCounts, Usage
from fastclip._backends.gpu import is_capturing
from fastclip._lists.local import make_batch

Named = Iterable[tuple[str, Tensor]]

_WARNS_AT = 50
# A device's counts are fetched once in this many steps, and read at the next fetch.
_PERIOD = 8
_NAMED = 3


def at_fault(parameters: Named) -> tuple[list[str], bool]:
    """The names whose gradients on this rank are not finite, and True; or else the largest."""
    grads = {name: _torch.local(p.grad) for name, p in parameters if p.grad is not None}
    if not grads:
        return [], False
    squares = make_batch(list(grads.values()), Usage(signs=True)).stats()[:, 0].tolist()
    sizes = dict(zip(grads, squares, strict=True))
    broken = [name for name, size in sizes.items() if not size < inf]
    return (broken or sorted(sizes, key=lambda name: -sizes[name]))[:_NAMED], bool(broken)


def _outside() -> int:
    """The ``stacklevel`` of the first caller that is not fastclip's or torch's."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in walk_stack(sys._getframe(1))
    )
    return 1 + len(list(takewhile({"fastclip", "torch"}.__contains__, packages)))


class Skips(SkipCounts):
    def __init__(self) -> None:
        self._start(array("q", [0, 0, _WARNS_AT - 1, 0]), torch.int64)
        self.max_skips: int | None = None
        self.alarms = self.calls = 0
        self.fetched: tuple[Tensor, torch.Event | None] | None = None
        self.told: set[bool] = set()
        """For each warning about this run of skips, whether the loss scale was 0."""

    def allow(self, max_skips: int | None) -> None:
        if max_skips != self.max_skips:
            self.max_skips = max_skips
            self.state[2].fill_(_WARNS_AT - 1 if max_skips is None else min(max_skips, sys.maxsize))

    def total(self) -> Tensor:
        return self.state[0].clone()

    def save(self) -> list[int]:
        return self.state[:2].tolist()

    def checked(self, saved: object) -> Tensor:
        """The state to load."""
        counts = saved if isinstance(saved, list) else []
        if list(map(type, counts)) == [int, int] and 0 <= counts[1] <= counts[0] <= sys.maxsize:
            return torch.tensor([*counts, *self.state[2:].tolist()], device="cpu")
        raise ValueError(f"no run could have skipped {saved!r} steps, in all and in a row")

    def _alarms_on_device(self) -> int | None:
        """The count of some steps ago, or None if there is no news."""
        self.calls += 1
        if self.calls % _PERIOD:
            return None
        alarms = None
        if self.fetched is not None:
            counts, arrived = self.fetched
            if arrived is not None and not arrived.query():
                if not _torch.is_distributed():
                    return None
                arrived.synchronize()  # Ranks must all raise in the same step.
            alarms = int(counts[3])
        device, accelerator = self.state.device, torch.accelerator.current_accelerator()
        if accelerator is not None and device.type == accelerator.type:
            counts = self.state.to("cpu", non_blocking=True)
            self.fetched = counts, torch.accelerator.current_stream(device).record_event()
        else:
            self.fetched = self.state.to("cpu", copy=True), None
        return alarms

    def watch(self, parameters: Callable[[], Named], scale: Tensor | None) -> None:
        """Call this after each step."""
        on_host = self.state is self.host
        if is_compiling() or (not on_host and is_capturing(self.state.device)):
            if self.max_skips is not None:  # No Python runs when the graph does.
                message = "more steps in a row were skipped than `max_skips` allows"
                torch._assert_async(self.state[1] <= self.max_skips, message)
            return
        alarms = self.numbers[3] if on_host else self._alarms_on_device()
        if alarms == self.alarms:
            self.told.clear()
        elif alarms is not None:
            self.alarms = alarms
            self._speak(parameters, scale)

    def _speak(self, parameters: Callable[[], Named], scale: Tensor | None) -> None:
        collapsed = scale is not None and float(scale) == 0
        if self.max_skips is None and collapsed in self.told:
            return
        self.told.add(collapsed)
        names, broken = at_fault(parameters())
        if collapsed:
            cause = "The loss scale has fallen to 0, so every step will be: make a new scaler."
        else:
            kind = "gradients that are not finite" if broken else "the largest gradients"
            cause = f"These now have {kind}: {', '.join(names) or 'none'}."
            if scale is not None:
                cause += f" The loss scale is {float(scale):g}."
        if self.max_skips is not None:
            raise RuntimeError(
                f"more than max_skips={self.max_skips} steps in a row were skipped. {cause}"
            )
        warnings.warn(
            f"{_WARNS_AT} steps in a row were skipped. {cause}",
            RuntimeWarning,
            stacklevel=_outside(),
        )
