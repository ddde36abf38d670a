"""What `torch.compile` traces: one read-only operator, then torch's own elementwise operations.

Around an operator that mutates, inductor copies gradients that are views of one buffer, as DDP's
are. Eager calls never come here, since an operator call costs more than a small clip.
"""

from math import inf

import torch
from torch import Tensor

from fastclip import _torch
from fastclip._backends.batch import Batch, Findings, Request, Usage, is_limit, widest
from fastclip._backends.reference import TorchBatch, check_dtype
from fastclip._lists.local import make_batch

_library = torch.library.Library("fastclip", "DEF")
_library.define(
    "reduce(Tensor[] tensors, float order, Tensor? scale, float? clip_value) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout],
)


def _reduce(
    tensors: list[Tensor], order: float, scale: Tensor | None, clip_value: float | None
) -> Tensor:
    batch = make_batch(tensors, Usage(order, clamps=clip_value is not None))
    return batch.reduce(Request(order, scale, inf if clip_value is None else clip_value))


def _fake_reduce(
    tensors: list[Tensor], order: float, scale: Tensor | None, clip_value: float | None
) -> Tensor:
    return tensors[0].new_empty(2, dtype=widest(tensors[0].device))


torch.library.register_kernel("fastclip::reduce", None, _reduce, lib=_library)
torch.library.register_fake("fastclip::reduce", _fake_reduce, lib=_library)


class TracedBatch(TorchBatch):
    """It names its base class: dynamo cannot bind a decorated method of an object that it made."""

    def reduce(self, request: Request) -> Tensor:
        clip_value = request.clip_value if is_limit(request.clip_value) else None
        pairs = zip(self.sources, self.destinations, strict=True)  # 2.11 cannot trace `is` on lists
        # The operator has no rule for subclasses or vmap, and rounds a clamp to its input's dtype.
        if (
            not all(_is_plain(tensor) for tensor in self.sources)
            or _torch.transforms_active()
            or (clip_value is not None and not all(source is out for source, out in pairs))
        ):
            return TorchBatch.reduce(self, request)
        with torch.no_grad():
            return torch.ops.fastclip.reduce(self.sources, request.order, request.scale, clip_value)

    def transform(self, request: Request) -> None:
        # All is read before anything is written, so memory that is shared is scaled once. The
        # compiler drops these copies. They also resolve a lazy conjugate, which has no real view.
        with torch.no_grad():
            staged = [
                source.clone() if source is out else source.to(out.dtype, copy=True)
                for source, out in zip(self.sources, self.destinations, strict=True)
            ]
            reals = [torch.view_as_real(each) if each.is_complex() else each for each in staged]
            TorchBatch.transform(TorchBatch(reals), request)
            for destination, each in zip(self.destinations, staged, strict=True):
                destination.copy_(each)


class UntracedBatch(Batch):
    """An eager batch in compiled code. Dynamo would follow it into the kernels, and warn there."""

    def __init__(self, batch: Batch) -> None:
        self.parts, self.device, self.dtype = [batch], batch.device, batch.dtype

    def reduce(self, request: Request) -> Tensor:
        return torch.compiler.disable(self.parts[0].reduce)(request)

    def stats(self) -> Tensor:
        return torch.compiler.disable(self.parts[0].stats)()

    def transform(self, request: Request) -> None:
        torch.compiler.disable(self.parts[0].transform)(request)

    def decide(self, request: Request, norms: Tensor, dtype: torch.dtype) -> Findings:
        return torch.compiler.disable(self.parts[0].decide)(request, norms, dtype)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


def collect_traced(items: list[Tensor], usage: Usage) -> tuple[list[Tensor], bool]:
    """`C.collect`, in Python that dynamo can follow."""
    tensors = [item.grad for item in items if item.grad is not None] if usage.grads else items
    return tensors, all(_is_plain(each) for each in (*items, *tensors))


def make_traced_batch(
    tensors: list[Tensor], usage: Usage, outs: list[Tensor] | None = None
) -> Batch:
    """`make_batch`, while tracing, which itself refuses a tensor that cannot be written."""
    # Dynamo cannot hold a sparse tensor, so for those it breaks the graph and runs this eagerly.
    if not torch.compiler.is_compiling() or any(each.layout != torch.strided for each in tensors):
        return UntracedBatch(torch.compiler.disable(make_batch)(tensors, usage, outs))
    for tensor in tensors if outs is None else outs:
        check_dtype(tensor, usage.clamps)
    return TracedBatch(tensors, outs)
