"""Block-diagonal Fisher estimates that are averaged over batches: diagonal, K-FAC and EKFAC."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastclip._arguments import as_count, as_number
from fastclip._backends.batch import widest
from fastclip._torch import in_compiled_code
from fastclip.natural._blocks import DiagonalBlock, FisherBlock, InBasis, KroneckerBlock, is_sound
from fastclip.natural._preconditioner import Preconditioner
from fastclip.per_sample._jacobian import Jacobian
from fastclip.per_sample._matrix.blocks import Stored
from fastclip.per_sample._matrix.matrix import LinearLayer, Matrix, factor_readers
from fastclip.per_sample._matrix.precision import without_autocast

# Decomposing a wider factor, such as a vocabulary's, takes minutes and gigabytes.
_NARROW = 8192


def _is_narrow(weight: Tensor) -> bool:
    return max(weight.shape[:1].numel(), weight.shape[1:].numel()) <= _NARROW


class _Averaged(Preconditioner):
    def __init__(self, model: nn.Module, damping: float, decay: float) -> None:
        super().__init__(model, damping)
        self._decay = as_number(decay, "decay")
        if not 0 <= self._decay <= 1:
            raise ValueError(f"`decay` must be from 0 (this batch alone) to 1 (all), not {decay}")
        self._blocks: list[FisherBlock] = []  # F is zero for a parameter that is in none

    def update(self, curvature: Jacobian, /) -> None:
        """Average in one batch, given as the Jacobian of its log-probabilities.

        A batch that is not finite is left out, which takes one host sync to find; until one is
        finite, results are NaN. A parameter that the batch did not use keeps its estimate.
        """
        if in_compiled_code():
            torch.compiler.disable(_Averaged.update)(self, curvature)
            return
        matrix = self._matrix_of(curvature)
        with without_autocast(self._device):
            self._blocks = self._blocks_after(matrix)
        self._updated = True

    def _blocks_after(self, matrix: Matrix) -> list[FisherBlock]:
        if matrix.rows == 0:  # F stays as it is, or starts as a zero that no average will count
            zeros = torch.zeros(self._sizes[0], dtype=self._dtype, device=self._device)
            return self._blocks or [DiagonalBlock((0,), zeros, mass=0.0)]
        layers = {layer.weight: layer for layer in self._layers(matrix)}
        batch = self._batch_blocks(matrix, layers)
        if not bool(
            torch.stack([block.size().to(self._dtype) for block in batch]).isfinite().all()
        ):
            return self._blocks
        past = {block.positions: block for block in self._blocks}
        used = {position for block in batch for position in block.positions}
        blocks = [block.after(past.get(block.positions), self._decay) for block in batch]
        return [
            self._finish(block, layers[block.positions[0]], matrix)
            if isinstance(block, KroneckerBlock)
            else block
            for block in blocks
        ] + [block for block in self._blocks if used.isdisjoint(block.positions)]

    def state_dict(self) -> dict[str, Any]:
        blocks = [block._asdict() for block in self._blocks]
        return {**super().state_dict(), "updated": self._updated, "blocks": blocks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        try:
            blocks = [self._load_block(fields) for fields in state["blocks"]]
            updated = bool(state["updated"])
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"`state` is damaged ({error!r}); pass a whole state_dict()") from None
        self._blocks, self._updated = blocks, updated

    def __repr__(self) -> str:
        names = list(self._named)
        lines = [f"{type(self).__name__}(damping={self.damping}, decay={self._decay})"]
        for block in sorted(self._blocks, key=lambda block: block.positions):
            form = "diagonal" if isinstance(block, DiagonalBlock) else "Kronecker"
            lines.append(f"  {form:<9}  {', '.join(names[p] for p in block.positions)}")
        return "\n".join(lines)

    def _layers(self, matrix: Matrix) -> Sequence[LinearLayer]:
        return ()

    def _finish(self, block: KroneckerBlock, layer: LinearLayer, matrix: Matrix) -> KroneckerBlock:
        return block

    def _batch_blocks(self, matrix: Matrix, layers: Mapping[int, LinearLayer]) -> list[FisherBlock]:
        blocks: list[FisherBlock] = [KroneckerBlock.of(layer, matrix) for layer in layers.values()]
        covered = {position for block in blocks for position in block.positions}
        return blocks + [
            DiagonalBlock(
                (position,), columns.diag(matrix.working()).to(self._dtype) / matrix.samples
            )
            for position, columns in enumerate(matrix.blocks)
            if columns is not None and position not in covered
        ]

    def _load_block(self, fields: Mapping[str, Any]) -> FisherBlock:
        kronecker = "inputs" in fields
        dtype = widest(self._device) if kronecker else self._dtype
        own: dict[str, Any] = {
            key: value.detach().to(self._device, dtype, copy=True)
            if isinstance(value, Tensor)
            else value
            for key, value in fields.items()
        }
        own["positions"] = tuple(own["positions"])
        block = KroneckerBlock(**own) if kronecker else DiagonalBlock(**own)
        if not block.fits(self._sizes):
            raise ValueError(f"the block of parameters {block.positions} has the wrong shape")
        if not is_sound(block):
            raise ValueError(
                f"the block of parameters {block.positions} holds NaN, inf or a negative number"
            )
        return block

    def _apply(self, in_basis: InBasis, vector: Tensor) -> Tensor:
        if not self._blocks:  # no batch was finite: skip the step, as after any overflow
            return torch.full_like(vector, torch.nan)
        pieces = vector.split(self._sizes)
        results: dict[int, Tensor] = {}
        for block in self._blocks:
            own = block.apply(in_basis, [pieces[position] for position in block.positions])
            results.update(zip(block.positions, own, strict=True))
        return torch.cat(
            [
                results[position] if position in results else in_basis(piece, piece.new_zeros(()))
                for position, piece in enumerate(pieces)
            ]
        )

    def _solve(self, gradient: Tensor) -> Tensor:
        return self._apply(lambda values, scales: values / (scales + self.damping), gradient)

    def _matvec(self, vector: Tensor) -> Tensor:
        return self._apply(torch.mul, vector)


class Diagonal(_Averaged):
    """The diagonal of the Fisher matrix: ``solve`` divides by ``jac.diag() / N + damping``.

    Args:
        model: The module whose trainable parameters are preconditioned.
        damping: Added to the diagonal of F.
        decay: The weight of a batch relative to the next; 0 keeps the last batch alone.

    Example:
        >>> fisher = Diagonal(model)
        >>> fisher.update(fastclip.per_sample.jacobian(log_prob, model, states, actions))
        >>> step = fisher.solve(gradient)
    """

    def __init__(self, model: nn.Module, *, damping: float = 0.1, decay: float = 0.0) -> None:
        super().__init__(model, damping, decay)


class KFAC(_Averaged):
    """K-FAC: for each linear layer or convolution, a Kronecker product of two second moments.

    One is of the layer's output gradients and the other of its inputs, or input patches. The
    damping is added to their product, exactly. Other parameters get the diagonal; ``print`` shows
    which.

    Args:
        model: The module whose trainable parameters are preconditioned.
        damping: Added to the diagonal of F.
        decay: The weight of a batch relative to the next; 0 keeps the last batch alone.
        refresh: The factors are decomposed at the first update and every ``refresh`` updates
            after it. In between, a layer's block of F stays as it is.

    Example:
        >>> fisher = KFAC(model)
        >>> fisher.update(fastclip.per_sample.jacobian(log_prob, model, states, actions))
        >>> step = fisher.cap_kl(fisher.solve(gradient), 1e-3, lr=0.05)
    """

    def __init__(
        self, model: nn.Module, *, damping: float = 0.1, decay: float = 0.95, refresh: int = 10
    ) -> None:
        super().__init__(model, damping, decay)
        self._refresh = as_count(refresh, "refresh")
        self._ask_for_factors()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ask_for_factors()

    def _ask_for_factors(self) -> None:
        factor_readers[self] = list(filter(_is_narrow, self._parameters))

    @property
    def _working(self) -> torch.dtype:
        return widest(self._device)

    def _layers(self, matrix: Matrix) -> Sequence[LinearLayer]:
        def is_taken(layer: LinearLayer) -> bool:
            weight, block = self._parameters[layer.weight], matrix.blocks[layer.weight]
            # A linear layer that is held as factors is taken at any width, or refused for memory.
            held = weight.dim() == 2 and not isinstance(block, Stored)
            return all(layer.shape) and (held or _is_narrow(weight))

        if gaps := [p for p in matrix.dropped if _is_narrow(self._parameters[p])]:
            names = ", ".join(matrix.names[position] for position in gaps)
            raise ValueError(
                f"this Jacobian let the factors of {names} go, to save memory; make the "
                f"{type(self).__name__} before calling jacobian"
            )
        return [layer for layer in matrix.layers if is_taken(layer)]

    def _finish(self, block: KroneckerBlock, layer: LinearLayer, matrix: Matrix) -> KroneckerBlock:
        return block if 0 < block.age < self._refresh else block.decomposed()


class EKFAC(KFAC):
    """EKFAC: the eigenvectors of :class:`KFAC`, with eigenvalues measured on the samples.

    The eigenvalues are averaged at every update, starting anew whenever the eigenvectors are
    refreshed. The arguments are those of :class:`KFAC`.

    Example:
        >>> fisher = EKFAC(model, refresh=20)
        >>> fisher.update(fastclip.per_sample.jacobian(log_prob, model, states, actions))
        >>> step = fisher.solve(gradient)
    """

    def _finish(self, block: KroneckerBlock, layer: LinearLayer, matrix: Matrix) -> KroneckerBlock:
        return super()._finish(block, layer, matrix).corrected(layer, matrix, self._decay)
