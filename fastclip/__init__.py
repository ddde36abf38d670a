"""Fused gradient clipping, optimizers and per-sample Gram solves for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from fastclip import _migrations, optim
from fastclip._backends.choice import use_backend
from fastclip._clip.adaptive import adaptive_clip_grad_
from fastclip._clip.coalesce import coalesce_grads_
from fastclip._clip.dropins import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from fastclip._clip.flat import flat_grads, set_grads_from_flat
from fastclip._clip.patch import patch, unpatch
from fastclip._clip.stats import GradStats, grad_stats
from fastclip._info import info
from fastclip._policy.result import ClipResult
from fastclip._policy.thresholds import Percentile, Threshold, ZScore
from fastclip._version import __version__
from fastclip.optim._clipper import Clipper
from fastclip.optim._master import MasterWeights

__all__ = [
    "ClipResult",
    "Clipper",
    "GradStats",
    "MasterWeights",
    "Percentile",
    "Threshold",
    "ZScore",
    "__version__",
    "adaptive_clip_grad_",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "coalesce_grads_",
    "flat_grads",
    "get_total_norm",
    "grad_stats",
    "info",
    "natural",
    "optim",
    "patch",
    "per_sample",
    "rat",
    "set_grads_from_flat",
    "unpatch",
    "use_backend",
]

_migrations.register()

if TYPE_CHECKING:
    from fastclip import natural, per_sample, rat
else:

    def __getattr__(name: str) -> object:
        if name in ("natural", "per_sample", "rat"):  # They load on first use.
            return importlib.import_module(f"fastclip.{name}")
        raise AttributeError(f"module 'fastclip' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
