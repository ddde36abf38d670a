"""Coalescing as a step of its own."""

from torch import Tensor

from fastclip._arguments import Tensors, as_list
from fastclip._backends.batch import Usage
from fastclip._lists import warn_if_gradients
from fastclip._lists.sparse import each_summed, trimmed
from fastclip._native import C


def coalesce_grads_(parameters: Tensors) -> None:
    """Sums the repeated indices of sparse gradients, in place. Dense ones are left alone.

    On a GPU it waits once, to learn how many rows are left.

    Args:
        parameters: a tensor or an iterable of tensors.

    Raises:
        IndexError: if an index is out of range. No gradient has been changed. On a GPU it is a
            device-side assertion.
    """
    parameters = as_list(parameters)
    grads, _ = C.collect(parameters, Usage(grads=True))
    if not grads:
        warn_if_gradients(parameters, stacklevel=2)
    coalesce_(grads)


def coalesce_(grads: list[Tensor]) -> None:
    for each in trimmed(each_summed(grads)):
        each.commit()
