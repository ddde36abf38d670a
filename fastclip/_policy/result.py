"""What a measured step reports."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import Report


class _Fields(NamedTuple):
    raw_norm: Tensor
    """The norm after unscaling, before any clipping."""
    total_norm: Tensor
    """The norm after the value clamp."""
    max_norm: Tensor
    """The limit that was used."""
    final_norm: Tensor
    """The norm after clipping."""
    found_inf: Tensor
    """Whether an unscaled element, or the norm, is NaN or infinite."""


class ClipResult(_Fields):
    """What a clip found, as 0-d tensors on the gradients' device: only reading one waits for it.

    It unpacks as ``raw_norm``, ``total_norm``, ``max_norm``, ``final_norm`` and ``found_inf``.
    """

    _skipped: Tensor | None = None
    _stamp: bytes | None = None
    """Of the gradients as the clip left them. A graph takes none."""
    _steppers: tuple[int, ...] | None = ()
    """The Clippers that have stepped with it. None if each replay of a graph renews it."""

    @property
    def skipped(self) -> Tensor:
        """Whether the step is to be skipped: ``found_inf``, or a norm over ``skip_above``."""
        return self.found_inf if self._skipped is None else self._skipped

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """The five fields and ``skipped`` as floats, for a logger, in one transfer."""
        values = torch.stack([*self, self.skipped]).tolist()
        return dict(zip([prefix + key for key in (*self._fields, "skipped")], values, strict=True))

    def _replace(self, **fields: Any) -> "ClipResult":
        result = super()._replace(**fields)
        result._skipped = None if "found_inf" in fields else self._skipped
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {"_skipped": self._skipped}


def result_of(report: Report) -> ClipResult:
    result = ClipResult(*report[:5])
    result._skipped = report.skipped
    return result
