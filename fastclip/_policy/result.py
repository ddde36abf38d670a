"""What a measured step reports."""

from typing import Any, cast

import torch
from torch import Tensor

from fastclip._backends.batch import Findings, Report

_FIGURES = ("raw_norm", "total_norm", "max_norm", "final_norm", "found_inf", "skipped")


def _figure(name: str, doc: str) -> Tensor:
    return cast(Tensor, property(lambda result: getattr(result._report, name), doc=doc))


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

    raw_norm = _figure("raw_norm", "The norm after unscaling, before any clipping.")
    total_norm = _figure("total_norm", "The norm of all the gradients after the value clamp.")
    max_norm = _figure("max_norm", "The limit that was used, where a group has none of its own.")
    final_norm = _figure("final_norm", "The norm after clipping.")
    found_inf = _figure("found_inf", "Whether an unscaled element, or the norm, is NaN or inf.")
    skipped = _figure("skipped", "Whether the step is skipped, for `found_inf` or another reason.")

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
