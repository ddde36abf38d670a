"""Block-diagonal Fisher estimates that are averaged over batches: diagonal, K-FAC and EKFAC."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastclip._arguments import as_count, as_number
from fastclip.natural._blocks import Block, DiagonalBlock, KroneckerBlock, Rule
from fastclip.natural._preconditioner import Preconditioner
from fastclip.per_sample._jacobian import Jacobian
from fastclip.per_sample._matrix import LinearLayer, Matrix
from fastclip.per_sample._precision import plain_algebra


class _Averaged(Preconditioner):
    def __init__(self, model: nn.Module, damping: float, decay: float) -> None:
        super().__init__(model, damping)
        self._decay = as_number(decay, "decay")
        if not 0 <= self._decay <= 1:
            raise ValueError(f"`decay` must be from 0 (this batch alone) to 1 (all), not {decay}")
        self._blocks: list[Block] = []  # F is zero for a parameter that is in none

    def update(self, curvature: Jacobian, /) -> None:
        """Average in one batch, given as the Jacobian of its log-probabilities.

        A batch that is not finite is left out, which takes one host sync to find; until one is
        finite, results are NaN. A parameter that the batch did not use keeps its estimate.
        """
        matrix = self._matrix_of(curvature)
        with plain_algebra(self._device):
            layers = {layer.weight: layer for layer in self._layers(matrix)}
            batch = self._batch_blocks(matrix, layers)
            if bool(torch.stack([block.size() for block in batch]).isfinite().all()):
                past = {block.positions: block for block in self._blocks}
                used = {position for block in batch for position in block.positions}
                self._blocks = [
                    self._finish(block.after(past.get(block.positions), self._decay), layers)
                    for block in batch
                ] + [block for block in self._blocks if used.isdisjoint(block.positions)]
        self._updated = True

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

    def _finish(self, block: Block, layers: Mapping[int, LinearLayer]) -> Block:
        return block

    def _batch_blocks(self, matrix: Matrix, layers: Mapping[int, LinearLayer]) -> list[Block]:
        names = list(self._named)
        blocks: list[Block] = [KroneckerBlock.of(layer, names[p]) for p, layer in layers.items()]
        covered = {position for block in blocks for position in block.positions}
        return blocks + [
            DiagonalBlock((position,), columns.diag(self._dtype) / matrix.samples)
            for position, columns in enumerate(matrix.blocks)
            if columns is not None and position not in covered
        ]

    def _load_block(self, fields: Mapping[str, Any]) -> Block:
        own: dict[str, Any] = {
            key: value.to(self._device, self._dtype, copy=True)
            if isinstance(value, Tensor)
            else value
            for key, value in fields.items()
        }
        own["positions"] = tuple(own["positions"])
        block = KroneckerBlock(**own) if "inputs" in own else DiagonalBlock(**own)
        if not block.fits(self._sizes):
            raise ValueError(f"the block of parameters {block.positions} has the wrong shape")
        return block

    def _apply(self, rule: Rule, vector: Tensor) -> Tensor:
        if not self._blocks:  # no batch was finite: skip the step, as after any overflow
            return torch.full_like(vector, torch.nan)
        pieces = vector.split(self._sizes)
        results: dict[int, Tensor] = {}
        for block in self._blocks:
            own = block.apply(rule, [pieces[position] for position in block.positions])
            results.update(zip(block.positions, own, strict=True))
        return torch.cat(
            [
                results[position] if position in results else rule(piece, piece.new_zeros(()))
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
    """K-FAC: for each linear layer, the Kronecker product of two matrices of second moments.

    One is of the layer's output gradients and the other of its inputs. The damping is added to
    their product, exactly. Parameters that the Jacobian does not hold as one linear layer's
    factors get the diagonal; ``print`` shows which.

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

    def _layers(self, matrix: Matrix) -> Sequence[LinearLayer]:
        return [layer for layer in matrix.layers if all(layer.shape)]

    def _finish(self, block: Block, layers: Mapping[int, LinearLayer]) -> Block:
        if isinstance(block, KroneckerBlock) and not 0 < block.age < self._refresh:
            return block.decomposed()
        return block


class EKFAC(KFAC):
    """EKFAC: the eigenvectors of :class:`KFAC`, with eigenvalues measured on the samples.

    The eigenvalues are averaged at every update, starting anew whenever the eigenvectors are
    refreshed. The arguments are those of :class:`KFAC`.

    Example:
        >>> fisher = EKFAC(model, refresh=20)
        >>> fisher.update(fastclip.per_sample.jacobian(log_prob, model, states, actions))
        >>> step = fisher.solve(gradient)
    """

    def _finish(self, block: Block, layers: Mapping[int, LinearLayer]) -> Block:
        block = super()._finish(block, layers)
        if isinstance(block, KroneckerBlock):
            return block.corrected(layers[block.positions[0]], self._decay)
        return block
