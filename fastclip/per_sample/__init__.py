"""Per-sample gradients, held in factored form wherever that is exact."""

from fastclip.per_sample._capture import jacobian
from fastclip.per_sample._jacobian import Jacobian, cat

__all__ = ["Jacobian", "cat", "jacobian"]
