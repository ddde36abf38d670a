"""The diagonal blocks of a Fisher estimate, each of them diagonal in an orthonormal basis.

Blocks and their tensors are never changed, only replaced: an update that fails leaves no trace,
and a ``state_dict`` is a snapshot. ``mass`` is the sum of the weights in a running average, by
which it is divided, so that early averages are not biased towards zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.gram import SCRATCH, add_terms, mirror, plain_term
from fastclip.per_sample._matrix.matrix import LinearLayer, Matrix

# From a vector's coordinates in a block's basis and the block's eigenvalues, to the result's.
InBasis = Callable[[Tensor, Tensor], Tensor]


class DiagonalBlock(NamedTuple):
    """One parameter's mean squared gradients."""

    positions: tuple[int, ...]
    scales: Tensor
    mass: float = 1.0

    def after(self, past: FisherBlock | None, decay: float) -> DiagonalBlock:
        """This batch's block, averaged with the earlier ones."""
        if not isinstance(past, DiagonalBlock):
            return self
        mass = past.mass * decay + 1
        return self._replace(scales=_blend(past.scales, self.scales, mass), mass=mass)

    def size(self) -> Tensor:
        """The trace, which is finite only if everything in the block is."""
        return self.scales.sum()

    def fits(self, sizes: Sequence[int]) -> bool:
        return [self.scales.shape] == [(sizes[position],) for position in self.positions]

    def apply(self, in_basis: InBasis, pieces: Sequence[Tensor]) -> list[Tensor]:
        (piece,) = pieces
        return [in_basis(piece, self.scales.to(piece))]


class KroneckerBlock(NamedTuple):
    """A linear layer or a convolution: an (outputs, inputs) matrix, whose last column is the bias.

    A grouped convolution's tensors have a first dimension for the groups. All are float64 where the
    device has it: beside large inputs, float32 rounding would outweigh the damping.
    """

    positions: tuple[int, ...]  # of the weight and, if it has one to itself, the bias
    transposed: bool  # the weight is stored as (inputs, outputs)
    outputs: Tensor  # second moments of the output gradients, summed over a sample's tokens
    inputs: Tensor  # second moments of the inputs, averaged over them
    output_basis: Tensor
    input_basis: Tensor
    scales: Tensor  # (outputs, inputs)
    mass: float = 1.0
    scales_mass: float = 0.0  # only EKFAC averages the scales
    age: int = 0  # updates since the bases were computed

    @classmethod
    def of(cls, layer: LinearLayer, matrix: Matrix) -> KroneckerBlock:
        """One batch's factors, not yet decomposed."""
        groups, height, width = layer.shape
        width += layer.bias is not None
        memory.require(
            matrix.device,
            "the Kronecker factors of a layer, with room to decompose them,",
            {matrix.names[layer.weight]: 64 * groups * (height**2 + width**2)},
            "freeze that layer, or use Diagonal or ConjugateGradient",
        )
        pending = torch.empty(0, dtype=widest(matrix.device), device=matrix.device)
        outputs, inputs = (pending.new_zeros(groups, side, side) for side in (height, width))
        tokens = 0
        for grads, values in _slabs(layer):
            _add_moments(outputs, grads.flatten(1, 2))
            _add_moments(inputs, values.flatten(1, 2))
            tokens += values.shape[1] * values.shape[2]
        for moments, count in ((outputs, matrix.samples), (inputs, max(tokens, 1))):
            if groups == 1:
                mirror(moments[0])
            moments.div_(count).squeeze_(0)
        positions = (layer.weight,) if layer.bias is None else (layer.weight, layer.bias)
        return cls(positions, layer.transposed, outputs, inputs, pending, pending, pending)

    def after(self, past: FisherBlock | None, decay: float) -> KroneckerBlock:
        """This batch's factors, averaged with the earlier ones, whose bases it inherits."""
        if not isinstance(past, KroneckerBlock) or past.transposed != self.transposed:
            return self
        mass = past.mass * decay + 1
        return past._replace(
            outputs=_blend(past.outputs, self.outputs, mass),
            inputs=_blend(past.inputs, self.inputs, mass),
            mass=mass,
            age=past.age + 1,
        )

    def decomposed(self) -> KroneckerBlock:
        output_values, output_basis = _eigh(self.outputs)
        input_values, input_basis = _eigh(self.inputs)
        return self._replace(
            output_basis=output_basis,
            input_basis=input_basis,
            scales=output_values.unsqueeze(-1) * input_values.unsqueeze(-2),
            scales_mass=0.0,  # scales measured in other bases mean nothing in these
            age=0,
        )

    def corrected(self, layer: LinearLayer, matrix: Matrix, decay: float) -> KroneckerBlock:
        """With the rows' squared gradients, taken in the bases, averaged into the scales."""
        # Rounding is squared along with the gradients, so float32 is enough here.
        dtype, (groups, height, _) = matrix.working(), layer.shape
        output_basis, input_basis = (
            basis.to(matrix.device, dtype) for basis in (self.output_basis, self.input_basis)
        )
        squares = self.outputs.new_zeros(groups, height, self.scales.shape[-1])
        step = 1 + SCRATCH // squares.numel()
        for grads, inputs in _slabs(layer):
            rows = grads.shape[1:3]
            grads = grads.flatten(1, 2).to(dtype) @ output_basis
            inputs = inputs.flatten(1, 2).to(dtype) @ input_basis
            if rows[1] == 1:
                squares += grads.square_().mT @ inputs.square_()
                continue
            grads, inputs = grads.unflatten(1, rows), inputs.unflatten(1, rows)
            for left, right in zip(grads.split(step, 1), inputs.split(step, 1), strict=True):
                squares += (left.mT @ right).square_().sum(1)
        mass = self.scales_mass * decay + 1
        scales = _blend(self.scales, squares.div_(matrix.samples).squeeze(0), mass)
        return self._replace(scales=scales, scales_mass=mass)

    def size(self) -> Tensor:
        """The trace, which is finite only if everything in the block is."""
        outputs, inputs = (each.diagonal(0, -2, -1).sum(-1) for each in (self.outputs, self.inputs))
        return (outputs * inputs).sum()

    def fits(self, sizes: Sequence[int]) -> bool:
        *groups, height, width = self.scales.shape
        rows = math.prod(groups) * height
        shapes = self.outputs, self.output_basis, self.inputs, self.input_basis
        expected = [rows * width] if len(self.positions) == 1 else [rows * (width - 1), rows]
        return [sizes[position] for position in self.positions] == expected and [
            tensor.shape for tensor in shapes
        ] == [(*groups, height, height)] * 2 + [(*groups, width, width)] * 2

    def apply(self, in_basis: InBasis, pieces: Sequence[Tensor]) -> list[Tensor]:
        weight, *bias = pieces
        left, right = self.output_basis.to(weight), self.input_basis.to(weight)
        *groups, height = left.shape[:-1]
        if self.transposed:
            matrix = weight.view(*groups, -1, height).mT
        else:
            matrix = weight.view(*groups, height, -1)
        width = matrix.shape[-1]
        if bias:
            matrix = torch.cat([matrix, bias[0].view(*groups, height, 1)], -1)
        matrix = left @ in_basis(left.mT @ matrix @ right, self.scales.to(weight)) @ right.mT
        weight = matrix[..., :width].mT if self.transposed else matrix[..., :width]
        return [weight.flatten(), *(matrix[..., width].flatten() for _ in bias)]


FisherBlock = DiagonalBlock | KroneckerBlock


def is_sound(block: FisherBlock) -> bool:
    """Whether updates could have made ``block``. Averaging would never wash a NaN out."""
    tensors = [field for field in block if isinstance(field, Tensor)]
    numbers = [field for field in block if isinstance(field, int | float)]
    return (
        len(tensors) + len(numbers) == len(block) - 1
        and all(0 <= number < math.inf for number in (*numbers, *block.positions))
        and all(bool(tensor.isfinite().all()) for tensor in tensors)
        and bool((block.scales >= 0).all())
    )


def _blend(mean: Tensor, value: Tensor, mass: float) -> Tensor:
    return mean.to(value).lerp(value, 1 / mass)


def _slabs(layer: LinearLayer) -> Iterator[tuple[Tensor, Tensor]]:
    """The layer's output gradients and inputs, with a column of ones for the bias."""
    for grads, inputs in layer.slabs():
        step = 1 + SCRATCH // max(1, grads[:, :1].numel() + inputs[:, :1].numel())
        for left, right in zip(grads.split(step, 1), inputs.split(step, 1), strict=True):
            yield left, right if layer.bias is None else F.pad(right, (0, 1), value=1.0)


def _add_moments(moments: Tensor, values: Tensor) -> None:
    """Add each group's ``values.T @ values``; for a single group, only to the lower triangle."""
    if len(values) == 1:
        add_terms(moments[0], [plain_term(values[0].T)])
    else:
        values = values.to(moments.dtype)
        moments.baddbmm_(values.mT, values)


def _eigh(moments: Tensor) -> tuple[Tensor, Tensor]:
    values, basis = torch.linalg.eigh(moments)
    return values.clamp_min(0), basis.contiguous()
