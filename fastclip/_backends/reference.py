"""The `torch` back end: the semantics in plain torch operations, for any tensor on any device."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip import _torch
from fastclip._backends.batch import (
    AdaptiveLimit,
    Batch,
    Request,
    clip_factor,
    empty_norm,
    is_limit,
    scalar_like,
    widest,
    working_dtype,
)
from fastclip._backends.memory import real_pairs, writing

# Bounds the float64 temporaries, whatever the size of a tensor.
_SLICE = 1 << 22

_REAL = {
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


def norm_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """torch's promotion, but float32 for float16, whose range cannot hold a norm."""
    reals = {_REAL[dtype] for dtype in dtypes}
    if torch.float64 in reals:
        return torch.float64
    return torch.bfloat16 if reals == {torch.bfloat16} else torch.float32


def check_dtype(tensor: Tensor, clamps: bool) -> None:
    if tensor.dtype not in _REAL:
        raise RuntimeError(
            "Expected a floating point or complex tensor as input, of 16 bits or more. "
            f"Got {tensor.dtype}"
        )
    if clamps and tensor.is_mkldnn:
        raise NotImplementedError(
            "clamp is not supported for mkldnn tensors: call to_dense() first"
        )
    if clamps and tensor.is_complex():
        raise NotImplementedError(
            "clamp is not supported for complex types: clip complex gradients by norm instead"
        )


def _slices(tensor: Tensor) -> Iterator[Tensor]:
    if type(tensor) is not Tensor or torch.compiler.is_compiling() or tensor.numel() <= _SLICE:
        yield tensor
        return
    dim = max(range(tensor.dim()), key=tensor.size)
    yield from tensor.tensor_split(min(tensor.size(dim), -(-tensor.numel() // _SLICE)), dim)


def beside(scalar: Tensor, tensor: Tensor) -> Tensor:
    """Operations on any device take a 0-d CPU tensor as it is."""
    return scalar if scalar.is_cpu else scalar.to(tensor.device)


class Scaling(NamedTuple):
    """What a request does to each element. None stands for a step that is left out."""

    inv_scale: Tensor | None
    clip_value: Tensor | None
    factor: Tensor | None
    found_inf: Tensor | None

    @staticmethod
    def of(request: Request) -> "Scaling":
        scale, max_norm, found_inf = request.scale, request.max_norm, request.found_inf
        inv_scale = clip_value = factor = None
        if scale is not None:
            inv_scale = scale.reshape(()).to(widest(scale.device)).reciprocal().float()
        if is_limit(request.clip_value):  # As a product, it stays symbolic under torch.compile.
            clip_value = torch.ones((), dtype=torch.float64, device="cpu") * request.clip_value
        if found_inf is not None:
            found_inf = found_inf.reshape(()).bool()
        if request.total_norm is not None:
            assert not isinstance(max_norm, AdaptiveLimit)
            factor = clip_factor(max_norm, request.total_norm)
            if found_inf is not None:
                factor = torch.where(found_inf.to(factor.device), 1.0, factor)
        return Scaling(inv_scale, clip_value, factor, found_inf)

    def unscaled(self, real: Tensor) -> Tensor:
        real = real.to(working_dtype(real.dtype))
        return real if self.inv_scale is None else real * beside(self.inv_scale, real)

    def clamped(self, real: Tensor, dtype: torch.dtype) -> Tensor:
        if self.clip_value is None:
            return real
        bound = self.clip_value.to(dtype).to(real.dtype)
        clamped = torch.minimum(torch.maximum(real, -bound), bound)
        if self.found_inf is None:
            return clamped
        return torch.where(beside(self.found_inf, real), real, clamped)

    def __call__(self, real: Tensor, dtype: torch.dtype) -> Tensor:
        """``dtype`` is the destination's. The result is not yet rounded to it."""
        x = self.clamped(self.unscaled(real), dtype)
        return x if self.factor is None else x * beside(self.factor, x).to(x.dtype)


def _alike(tensors: list[Tensor]) -> tuple[list[list[Tensor]], list[Tensor]]:
    """The lists that torch's foreach kernels take in one call, and the other tensors."""
    if torch.compiler.is_compiling() or _torch.transforms_active():
        return [], tensors
    lists: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    others = []
    for each in tensors:
        plain = type(each) is Tensor and each.layout == torch.strided and not each.is_nested
        if plain and each.is_floating_point() and not (each.is_inference() or each.is_neg()):
            lists.setdefault((each.device, each.dtype), []).append(each)
        else:
            others.append(each)
    return list(lists.values()), others


class TorchBatch(Batch):
    def __init__(
        self, sources: list[Tensor], destinations: list[Tensor] | None = None, widens: bool = False
    ) -> None:
        self.sources, self.widens = sources, widens
        self.destinations = sources if destinations is None else destinations
        self.device = sources[0].device if sources else torch.device("cpu")
        self.dtype = norm_dtype([tensor.dtype for tensor in self.destinations])

    def _result(self, values: Tensor) -> Tensor:
        return values.to(self.device, widest(self.device))

    @torch.no_grad()
    def reduce(self, request: Request) -> Tensor:
        order, scaling = request.order, Scaling.of(Request(2.0, request.scale, request.clip_value))
        clamps = scaling.clip_value is not None
        raw: list[Tensor] = []
        clamped: list[Tensor] = []

        def norm(x: Tensor) -> Tensor:
            wide = torch.promote_types(x.dtype, widest(x.device))
            return self._result(torch.linalg.vector_norm(x, order, dtype=wide))

        pairs = [
            (x, working_dtype(destination.dtype) if self.widens else destination.dtype)
            for source, destination in zip(self.sources, self.destinations, strict=True)
            if source.numel() > 0
            for x in ([source] if order == 0 else _slices(source))
        ]
        if order in (1, 2) and not clamps:
            lists, others = _alike([x for x, _ in pairs])
            pairs = [(x, x.dtype) for x in others]
            for each in lists:
                norms = torch.stack(torch._foreach_norm(each, order, dtype=widest(each[0].device)))
                if scaling.inv_scale is not None:
                    norms = norms * beside(scaling.inv_scale, norms)
                    # Unscaling may overflow the elements' own dtype.
                    norms = norms.where(norms.to(working_dtype(each[0].dtype)) != inf, inf)
                raw.append(norm(norms))
        for x, dtype in pairs:
            if scaling.inv_scale is not None or clamps or x.dtype == torch.complex32:
                real = scaling.unscaled(real_pairs(x))
                x = torch.view_as_complex(real) if x.is_complex() else real
            raw.append(norm(x))
            if clamps:
                clamped.append(norm(scaling.clamped(x, dtype)))
        if not raw:
            return torch.full(
                (2,), empty_norm(order), dtype=widest(self.device), device=self.device
            )
        # At order 0 this counts the tensors that are not all zero, as torch does.
        before = torch.linalg.vector_norm(torch.stack(raw), order)
        after = torch.linalg.vector_norm(torch.stack(clamped), order) if clamps else before
        return torch.stack([before, after])

    @torch.no_grad()
    def stats(self) -> Tensor:
        def row(x: Tensor) -> Tensor:
            if x.numel() == 0:
                zero = torch.zeros((), dtype=widest(x.device), device=x.device)
                return torch.stack([zero, zero + inf, zero - inf, zero, zero])
            x = x.to(widest(x.device))
            counts = [(x == 0).sum(dtype=x.dtype), (~x.isfinite()).sum(dtype=x.dtype)]
            return torch.stack([x.square().sum(), x.min(), x.max(), *counts])

        rows = []
        for tensor in self.sources:
            parts = torch.stack([row(x) for x in _slices(real_pairs(tensor.resolve_conj()))])
            squares, low, high, zeros, nonfinite = parts.unbind(1)
            totals = [squares.sum(), low.min(), high.max(), zeros.sum(), nonfinite.sum()]
            rows.append(self._result(torch.stack(totals)))
        return torch.stack(rows)

    @torch.no_grad()
    def transform(self, request: Request) -> None:
        scaling = Scaling.of(request)
        multipliers = [each for each in (scaling.inv_scale, scaling.factor) if each is not None]
        only_multiplied = []
        for source, destination in zip(self.sources, self.destinations, strict=True):
            if not torch.compiler.is_compiling() and _torch.is_lazy_zero(destination):
                continue  # It is immutable, and no finite request would change it.
            # On a GPU, mul_ would round the factor itself to 16 bits.
            is_wide = _REAL[destination.dtype].itemsize >= 4
            if source is destination and scaling.clip_value is None and is_wide:
                only_multiplied.append(destination)
                continue
            with writing(destination), torch.no_grad():
                out = real_pairs(destination)
                out.copy_(scaling(real_pairs(source), out.dtype))

        lists, others = _alike(only_multiplied)
        for multiplier in multipliers:
            for each in lists:
                torch._foreach_mul_(each, scalar_like(multiplier, each[0].new_empty(())))
            for tensor in others:
                with writing(tensor), torch.no_grad():
                    real_pairs(tensor).mul_(beside(multiplier, tensor).to(_REAL[tensor.dtype]))
