"""The diagonal blocks of a Fisher estimate, each of them diagonal in an orthonormal basis.

Blocks and their tensors are never changed, only replaced: an update that fails leaves no trace,
and a ``state_dict`` is a snapshot. ``mass`` is the sum of the weights in a running average, by
which it is divided, so that early averages are not biased towards zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastclip._backends.batch import widest
from fastclip.per_sample import _memory
from fastclip.per_sample._gram import SCRATCH
from fastclip.per_sample._matrix import LinearLayer

# From a vector's coordinates in a block's basis and the block's eigenvalues, to the result's.
Rule = Callable[[Tensor, Tensor], Tensor]


class DiagonalBlock(NamedTuple):
    """One parameter's mean squared gradients."""

    positions: tuple[int, ...]
    scales: Tensor
    mass: float = 1.0

    def after(self, past: Block | None, decay: float) -> DiagonalBlock:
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

    def apply(self, rule: Rule, pieces: Sequence[Tensor]) -> list[Tensor]:
        (piece,) = pieces
        return [rule(piece, self.scales.to(piece))]


class KroneckerBlock(NamedTuple):
    """One linear layer, with the bias as a last column of its (outputs, inputs) weight."""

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
    def of(cls, layer: LinearLayer, name: str) -> KroneckerBlock:
        """One batch's factors, not yet decomposed."""
        grads, inputs = _sides(layer)
        _memory.require(
            grads.device,
            "the Kronecker factors of a layer, with room to decompose them,",
            {name: 48 * (grads.shape[2] ** 2 + inputs.shape[2] ** 2)},
            "freeze that layer, or use Diagonal or ConjugateGradient",
        )
        samples, grads, inputs = len(grads), grads.flatten(0, 1), inputs.flatten(0, 1)
        positions = (layer.weight,) if layer.bias is None else (layer.weight, layer.bias)
        moments = (grads.T @ grads).div_(samples), (inputs.T @ inputs).div_(len(inputs))
        pending = grads.new_empty(0)
        return cls(positions, layer.transposed, *moments, pending, pending, pending)

    def after(self, past: Block | None, decay: float) -> KroneckerBlock:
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
            scales=torch.outer(output_values, input_values),
            scales_mass=0.0,  # scales measured in other bases mean nothing in these
            age=0,
        )

    def corrected(self, layer: LinearLayer, decay: float) -> KroneckerBlock:
        """With the samples' squared gradients, taken in the bases, averaged into the scales."""
        grads, inputs = _sides(layer)
        grads, inputs = grads @ self.output_basis.to(grads), inputs @ self.input_basis.to(inputs)
        if grads.shape[1] == 1:
            squares = grads[:, 0].square_().T @ inputs[:, 0].square_()
        else:
            squares, step = grads.new_zeros(self.scales.shape), 1 + SCRATCH // self.scales.numel()
            for left, right in zip(grads.split(step), inputs.split(step), strict=True):
                squares += (left.mT @ right).square_().sum(0)
        mass = self.scales_mass * decay + 1
        scales = _blend(self.scales, squares.div_(len(grads)), mass)
        return self._replace(scales=scales, scales_mass=mass)

    def size(self) -> Tensor:
        """The trace, which is finite only if everything in the block is."""
        return self.outputs.diagonal().sum() * self.inputs.diagonal().sum()

    def fits(self, sizes: Sequence[int]) -> bool:
        height, width = self.scales.shape
        shapes = self.outputs, self.output_basis, self.inputs, self.input_basis
        expected = [height * width] if len(self.positions) == 1 else [height * (width - 1), height]
        return [sizes[position] for position in self.positions] == expected and [
            tensor.shape for tensor in shapes
        ] == [(height, height)] * 2 + [(width, width)] * 2

    def apply(self, rule: Rule, pieces: Sequence[Tensor]) -> list[Tensor]:
        weight, *bias = pieces
        left, right = self.output_basis.to(weight), self.input_basis.to(weight)
        matrix = weight.view(-1, len(left)).T if self.transposed else weight.view(len(left), -1)
        width = matrix.shape[1]
        if bias:
            matrix = torch.cat([matrix, bias[0].unsqueeze(1)], 1)
        matrix = left @ rule(left.T @ matrix @ right, self.scales.to(weight)) @ right.T
        weight = matrix[:, :width].T if self.transposed else matrix[:, :width]
        return [weight.flatten(), *matrix[:, width:].unbind(1)]


Block = DiagonalBlock | KroneckerBlock


def _blend(mean: Tensor, value: Tensor, mass: float) -> Tensor:
    return mean.to(value).lerp(value, 1 / mass)


def _sides(layer: LinearLayer) -> tuple[Tensor, Tensor]:
    """The output gradients and the inputs, (N, T, width), with a column of ones for the bias."""
    grads, inputs = (layer.right, layer.left) if layer.transposed else (layer.left, layer.right)
    if layer.bias is not None:
        inputs = torch.cat([inputs, inputs.new_ones(*inputs.shape[:2], 1)], 2)
    return grads, inputs


def _eigh(moments: Tensor) -> tuple[Tensor, Tensor]:
    # In float32, LAPACK can fail to converge on the many equal eigenvalues of dead ReLU units.
    values, basis = torch.linalg.eigh(moments.to(widest(moments.device)))
    return values.clamp_min(0).to(moments.dtype), basis.to(moments.dtype).contiguous()
