"""Per-sample gradients, held in factored form wherever that is exact."""

from fastclip import _migrations
from fastclip.per_sample._capture.attempts import jacobian
from fastclip.per_sample._jacobian import Jacobian, cat

__all__ = ["Jacobian", "cat", "jacobian"]

_migrations.register_per_sample()
