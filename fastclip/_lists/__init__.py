"""From a user's list to one batch, whether the call is eager, compiled or distributed."""

import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from fastclip._arguments import is_dtensor
from fastclip._backends.batch import Batch, Request, Usage
from fastclip._backends.choice import batch_for
from fastclip._lists.local import make_batch
from fastclip._lists.traced import collect_traced, make_traced_batch
from fastclip._native import C

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def warn_if_gradients(parameters: list[Any], stacklevel: int) -> None:
    """Call this if none of ``parameters`` has a gradient. ``stacklevel`` is the caller's."""
    if is_compiling() or not parameters:
        return
    if not any(isinstance(p, Parameter) or getattr(p, "requires_grad", True) for p in parameters):
        warnings.warn(
            "no tensor in `parameters` requires grad or has a `.grad`, so nothing is done. If "
            "these are the gradients, pass their parameters instead.",
            stacklevel=stacklevel + 1,
        )


def first_of_each(items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The first mention of each item, and the later ones."""
    # Asking for `id` would tie a graph to these very tensors.
    keys = items if is_dynamo_compiling() else list(map(id, items))
    if len(set(keys)) == len(keys):
        return items, []
    seen: set[object] = set()
    first: list[Tensor] = []
    later: list[Tensor] = []
    for key, item in zip(keys, items, strict=True):
        (later if key in seen else first).append(item)
        seen.add(key)
    return first, later


class RepeatingBatch(Batch):
    """As in torch, a parameter's gradient is scaled as often as the parameter is listed."""

    def __init__(self, batch: Batch, again: list[Tensor], usage: Usage) -> None:
        self.parts, self.again, self.usage = [batch], again, usage
        self.device, self.dtype = batch.device, batch.dtype

    def reduce(self, request: Request) -> Tensor:
        return self.parts[0].reduce(request)

    def transform(self, request: Request) -> None:
        self.parts[0].transform(request)
        if (again := batch_of(self.again, self.usage)) is not None:
            again.transform(request)

    def publish(self, norm: Tensor) -> Tensor:
        return self.parts[0].publish(norm)


def batch_of(
    items: list[Tensor],
    usage: Usage,
    process_group: "ProcessGroup | None" = None,
    outs: list[Tensor] | None = None,
) -> Batch | None:
    """The batch of ``items`` or of their gradients, or None if there is nothing to do.

    ``outs`` has a destination for each tensor of the batch, and comes with no item listed twice.
    """
    if process_group is None and outs is None and not is_dynamo_compiling():
        direct = C.direct_list(items, usage)
        if direct is not None:
            return batch_for(direct, usage.widens)
    again: list[Tensor] = []
    if usage.once:
        items = first_of_each(items)[0]
    elif usage.writes:
        again = first_of_each(items)[1]
    if is_compiling():
        tensors, plain = collect_traced(items, usage)
        make = make_traced_batch
    else:
        tensors, plain = C.collect(items, usage)
        make = make_batch
    sharded = not plain and any(is_dtensor(each) for group in (items, tensors) for each in group)
    batch: Batch
    if sharded or process_group is not None:
        from fastclip._distributed.sharded import ShardedBatch

        grads = tensors if len(tensors) == len(items) else [item.grad for item in items]
        batch = ShardedBatch(items, grads, outs, make, usage, process_group)
    elif tensors:
        batch = make(tensors, usage, outs)
    else:
        if usage.grads:
            warn_if_gradients(items, stacklevel=3)
        return None
    return RepeatingBatch(batch, again, usage) if again else batch
