"""Puts the drop-ins in torch's place. Nothing in fastclip calls the names that this replaces."""

from contextlib import AbstractContextManager
from types import ModuleType

import torch.nn.utils

from fastclip._clip import dropins

_Bindings = dict[tuple[ModuleType, str], object]

_REPLACEMENTS: _Bindings = {
    (module, name): getattr(dropins, name)
    for module in (torch.nn.utils, torch.nn.utils.clip_grad)
    for name in (
        "clip_grad_norm_",
        "clip_grad_value_",
        "clip_grads_with_norm_",
        "get_total_norm",
    )
    if hasattr(module, name)
}
_displaced: _Bindings = {}


def _bind(bindings: _Bindings) -> None:
    for (module, name), function in bindings.items():
        setattr(module, name, function)


class _Restore(AbstractContextManager[None]):
    def __init__(self) -> None:
        self.found = {key: getattr(*key) for key in _REPLACEMENTS}
        self.displaced = dict(_displaced)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _bind(self.found)
        _displaced.clear()
        _displaced.update(self.displaced)


def patch() -> AbstractContextManager[None]:
    """Replaces the clipping functions of ``torch.nn.utils`` with fastclip's, for the whole process.

    It takes effect at once, and a second call changes nothing. As a ``with`` block, it restores on
    exit whatever it found. A name that was imported from torch beforehand stays torch's.

    Example:
        >>> with fastclip.patch():
        ...     trainer.train()
    """
    restore = _Restore()
    for key, function in restore.found.items():
        if function is not _REPLACEMENTS[key]:
            _displaced[key] = function
    _bind(_REPLACEMENTS)
    return restore


def unpatch() -> None:
    """Undoes :func:`patch`, however many times it was called."""
    _bind(_displaced)
    _displaced.clear()
