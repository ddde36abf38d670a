"""A forward and a backward pass over some of the samples, under vmap or on one alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastclip import _torch
from fastclip._backends.memory import densified
from fastclip.per_sample._capture.problem import Problem, Samples
from fastclip.per_sample._capture.recorder import Recorder
from fastclip.per_sample._capture.state import ModelState
from fastclip.per_sample._matrix.blocks import Stored
from fastclip.per_sample._matrix.matrix import LinearLayer, Matrix, factors_wanted
from fastclip.per_sample._matrix.patches import Factors
from fastclip.per_sample._taps.tracker import Tracker
from fastclip.per_sample._taps.uses import OtherUse, ParameterSum, Use
from fastclip.per_sample._trees import map_tensors

# Stored layers keep their factors too if all take no more, for a K-FAC that is made afterwards.
_SPARE_FACTOR_BYTES = 16 * 2**20


@contextlib.contextmanager
def _grads_set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, grad in zip(parameters, kept, strict=True):
            parameter.grad = grad


class Pass:
    """Runs ``fn``, and then gives H's rows for each of its outputs.

    Attributes:
        output: (samples, K).
        aux: The auxiliary values, with the samples along dimension 0.
        random: Whether ``fn`` may have drawn random numbers.
        strays: Trainable parameters that ``fn`` used, though they are not the model's.
    """

    output: Tensor
    aux: Any
    _direct: list[int]  # parameters whose gradients autograd must give whole

    def __init__(self, problem: Problem, state: ModelState) -> None:
        self._problem, self._state = problem, state

    def run_vmapped(self, samples: Samples, count: int, *, tap_layers: bool) -> Pass:
        problem = self._problem
        whole = count == problem.samples and isinstance(samples, slice)
        batch = problem.arguments(lambda x: (x if whole else x[samples]).unsqueeze(1))
        with _torch.under_vmap(count):
            tracker = self._new_tracker(count, tap_layers=tap_layers)
            output, aux = self._call(tracker, map_tensors(tracker.lift, batch))
            output = tracker.lower(output, "fn, as its result")
            aux = map_tensors(lambda tensor: tracker.lower(tensor, "fn, as its result"), aux)
        self._hooked |= problem.node_hooked.keys()
        self._survey(output, aux)
        if self._direct:
            raise NotImplementedError(
                f"parameter '{problem.names[self._direct[0]]}' is used out of its sight (in "
                "TorchScript, an autograd.Function or a derivative, or through a tensor made "
                "before the call)"
            )
        return self

    def run_alone(self, sample: tuple[Any, ...]) -> Pass:
        output, aux = self._call(self._new_tracker(1), sample)
        self._problem.node_hooked = self._problem.find_node_hooks()  # fn may have added some
        self._hooked |= self._problem.node_hooked.keys()
        self._survey(output.unsqueeze(0), map_tensors(lambda tensor: tensor.unsqueeze(0), aux))
        self._direct = sorted({*self._direct, *self._hooked})
        return self

    def _new_tracker(self, samples: int, *, tap_layers: bool = True) -> Tracker:
        problem = self._problem
        return Tracker(
            problem.parameters, problem.dtype, problem.reserve, samples, tap_layers=tap_layers
        )

    def _call(self, tracker: Tracker, sample: tuple[Any, ...]) -> tuple[Tensor, Any]:
        self._tracker, self._recorder = tracker, Recorder(self._problem.module, tracker)
        try:
            with self._recorder:
                result = self._problem.fn(*sample)
        finally:
            self._state.compare |= self._recorder.touched_data
        self._hooked, self.random = tracker.hooked(), self._recorder.branches.drawn
        return self._problem.split_result(result)

    def _survey(self, output: Tensor, aux: Any) -> None:
        problem, self._attached = self._problem, output
        self.output = output.detach().reshape(self._tracker.samples, -1).clone()
        self.aux = map_tensors(lambda tensor: tensor.detach().clone(), aux)
        self._found = self._tracker.tape.survey(output)
        self._direct = problem.among(self._found.leaves)
        self._others = [leaf for leaf in self._found.leaves if id(leaf) not in problem.positions]
        self.strays = [leaf for leaf in self._others if isinstance(leaf, nn.Parameter)]

    def check_memory(self) -> None:
        """Before the first of several backward passes, whose rows must all be held."""
        tracker, parameters = self._tracker, self._problem.parameters
        sizes = {
            at: tracker.source_sizes[at]
            for at, size in tracker.factor_sizes.items()
            if self._problem.worth_factoring(size, parameters[at].shape)
        }
        self._problem.reserve_outputs(self.output.shape[1], sizes)

    def matrices(self) -> Iterator[Matrix]:
        """For each output in turn, its row of each sample."""
        problem, tracker = self._problem, self._tracker
        outputs = self.output.shape[1]
        stored = [
            position
            for position, size in tracker.factor_sizes.items()
            if not problem.worth_factoring(size, problem.parameters[position].shape)
        ]
        problem.reserve([*stored, *self._direct])
        spare = sum(tracker.source_sizes[position] for position in stored) * problem.dtype.itemsize
        dropped = set()
        if spare * problem.samples * outputs > _SPARE_FACTOR_BYTES:
            dropped = {at for at in stored if not factors_wanted(problem.parameters[at])}
        for k in range(outputs):
            column = self._attached
            if outputs > 1:
                column = column.reshape(self.output.shape)[:, k]
            yield self._matrix(self._backward(column.sum(), dropped, last=k == outputs - 1))

    def _backward(self, total: Tensor, dropped: set[int], *, last: bool) -> dict[int, ParameterSum]:
        problem, tracker = self._problem, self._tracker
        sums: dict[int, ParameterSum] = {}

        def add(position: int, use: Use) -> None:
            if position not in sums:
                sums[position] = ParameterSum(
                    problem.parameters[position].shape,
                    tracker.samples,
                    problem.worth_factoring,
                    keep_factors=position not in dropped,
                )
            sums[position].add(use)

        def take(position: int, use: Use) -> None:
            # Backward skips a parameter that is left frozen, and a direct gradient has every use.
            if problem.parameters[position].requires_grad and position not in direct:
                add(position, use)

        direct = set(self._direct)
        if tracker.vmapped:
            # Only what lies above a tap runs and is freed, so a graph from before the call is safe.
            tracker.tape.backward(total, self._found, take, retain_graph=not last)
            if hooked := self._hooked.intersection(sums):
                name = problem.names[min(hooked)]
                raise NotImplementedError(f"parameter '{name}' has a gradient hook")
            return sums
        leaves = [problem.parameters[position] for position in self._direct]
        # A Function that runs layers without autograd (a reversible block) may add to their .grad
        # in its backward, which runs only if something beneath it is asked for.
        hidden = sorted(self._recorder.used_without_grad) if self._found.has_function else []
        leaves = [*leaves, *(self._others if hidden else [])] if total.requires_grad else []
        with _grads_set_aside([problem.parameters[position] for position in hidden]):
            grads = tracker.tape.backward(total, self._found, take, leaves, retain_graph=True)
            added = [problem.parameters[position].grad for position in hidden]
        for at, grad in (*zip(self._direct, grads, strict=False), *zip(hidden, added, strict=True)):
            if grad is not None:
                for hook in problem.node_hooked.get(at, ()):
                    (grad,) = hook((grad,)) or (grad,)
                reason = (
                    "hooked" if at in self._hooked else "not seen in a linear or embedding layer"
                )
                values = tracker.place(densified(grad)).view(1, -1)
                add(at, OtherUse(values, reason, sparse=grad.is_sparse))
        return sums

    def _matrix(self, sums: dict[int, ParameterSum]) -> Matrix:
        problem, count = self._problem, self._tracker.samples
        blocks = [sums[at].block() if at in sums else None for at in range(len(problem.names))]
        layers, dropped = [], []
        for at, own in sorted(sums.items()):
            if not own.only_products:
                continue
            uses = [block] if isinstance(block := blocks[at], Factors) else own.kept
            if uses is None:
                dropped.append(at)
            elif len({use.groups for use in uses}) == 1:
                bias = next(iter(own.biases)) if len(own.biases) == 1 else None
                paired = bias in sums and sums[bias].weights == {at}
                layers.append(LinearLayer(at, bias if paired else None, own.transposed, [uses]))
        sparse = {at for at, own in sums.items() if own.sparse}
        return _matrix_for(problem, count, blocks, layers=layers, dropped=dropped, sparse=sparse)


def _matrix_for(problem: Problem, count: int, blocks: Any, **fields: Any) -> Matrix:
    names, sizes, parameters = problem.names, problem.sizes, problem.parameters
    return Matrix(
        count, count, names, sizes, blocks, problem.dtype, problem.device, parameters, **fields
    )


def matrix_without_rows(problem: Problem, like: Matrix | None) -> Matrix:
    """An H of no samples, which uses the parameters that ``like`` does, or else all."""
    blocks = [
        Stored(torch.empty(0, size, dtype=problem.dtype, device=problem.device), "no samples")
        if like is None or like.blocks[at]
        else None
        for at, size in enumerate(problem.sizes)
    ]
    return _matrix_for(problem, 0, blocks, sparse=like.sparse if like else ())
