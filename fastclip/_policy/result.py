"""What a measured step reports."""

from typing import Any

import torch
from torch import Tensor

from fastclip._backends.batch import Findings, Report

_FIGURES = ("raw_norm", "total_norm", "max_norm", "final_norm", "found_inf", "skipped")


class ClipResult:
    """What a clip found, as tensors on the gradients' device: only reading one waits for it."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._stamp: bytes | None = None
        """Of the gradients as the clip left them. A graph takes none."""
        self._steppers: tuple[int, ...] | None = ()
        """The Clippers that have stepped with it. None if each replay of a graph renews it."""

    @property
    def _report(self) -> Report:
        if not isinstance(self._findings, Report):  # Most results are never looked at.
            self._findings = Report(*self._findings)
        return self._findings

    @property
    def raw_norm(self) -> Tensor:
        """The norm after unscaling, before any clipping."""
        return self._report.raw_norm

    @property
    def total_norm(self) -> Tensor:
        """The norm of all the gradients after the value clamp."""
        return self._report.total_norm

    @property
    def max_norm(self) -> Tensor:
        """The limit that was used, for all groups that have none of their own."""
        return self._report.max_norm

    @property
    def final_norm(self) -> Tensor:
        """The norm after clipping."""
        return self._report.final_norm

    @property
    def found_inf(self) -> Tensor:
        """Whether an unscaled element, or the norm, is NaN or infinite."""
        return self._report.found_inf

    @property
    def skipped(self) -> Tensor:
        """Whether the step is to be skipped, for ``found_inf`` or for another reason."""
        return self._report.skipped

    @property
    def group_norms(self) -> Tensor | None:
        """Each group's norm before the clip, if any group has its own ``"max_norm"``."""
        return self._report.group_norms

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """All but ``group_norms`` as floats, for a logger, in one transfer."""
        values = torch.stack([getattr(self, name) for name in _FIGURES]).tolist()
        return dict(zip([prefix + name for name in _FIGURES], values, strict=True))

    def __repr__(self) -> str:
        return f"ClipResult({', '.join(f'{n}={getattr(self, n)}' for n in _FIGURES)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ClipResult, (tuple(self._report),)
