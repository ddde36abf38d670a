"""``jacobian``: vmapped passes where those are exact, and a loop over samples where not."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fastclip import _torch
from fastclip._torch import in_compiled_code
from fastclip.per_sample._capture import batch_norm, visibility
from fastclip.per_sample._capture.passes import Pass, matrix_without_rows
from fastclip.per_sample._capture.problem import Model, Problem, Samples
from fastclip.per_sample._capture.state import ModelState
from fastclip.per_sample._capture.visibility import refusals, summarize
from fastclip.per_sample._jacobian import Jacobian, matrix_of
from fastclip.per_sample._matrix import precision
from fastclip.per_sample._matrix.join import Joiner
from fastclip.per_sample._matrix.matrix import Matrix
from fastclip.per_sample._matrix.precision import without_autocast
from fastclip.per_sample._rewrites.branches import SamplesDisagree
from fastclip.per_sample._rewrites.derivatives import DerivativeTaken
from fastclip.per_sample._trees import map_tensors, named_tensors

# From what stopped vmap, to a way of writing fn that it can run.
_FAST_SPELLINGS = {
    r"PackedSequence": "Pad the sequences and mask the outputs instead",
    r"may have escaped|_NoopSaveInputs|checkpoint": (
        "If it uses activation checkpointing, switch that off, and bound the memory with chunk_size"
    ),
    r"\.item\(\)|control flow|branches|dynamic shape": (
        "Compute on the tensor instead, with torch.where or a mask"
    ),
    r"setup_context|vmap staticmethod": (
        "Give the Function a setup_context and generate_vmap_rule = True"
    ),
    r"autograd\.grad|backward\(\)|requires_grad_\(\)|_dual": (
        "Take derivatives with torch.func (grad, jacrev, jvp, hessian), and freeze a parameter by "
        "assigning to its requires_grad"
    ),
    r"as_strided": "Use unfold, expand or indexing instead",
    r"inplace arithmetic|match the broadcast shape": (
        "Build the tensor out of place, or start it from the sample's new_zeros"
    ),
}


def jacobian(
    fn: Callable[..., Any],
    model: Model,
    *batch: Any,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Jacobian:
    """Take the gradient of ``fn`` for each sample, with respect to the parameters of ``model``.

    The results are those of one backward pass a sample. Linear, recurrent and convolutional layers
    and embedding tables are kept as factors where that is smaller; other parameters are stored
    whole. A model that ``vmap`` cannot run goes through a loop over the samples, with a warning
    that says why. No ``.grad`` is touched. If ``fn`` changes a module's state, it runs once more,
    on the whole batch, so that the model ends as after one ordinary forward pass.

    Args:
        fn: Takes one sample of each item of ``batch``, as a batch of one, calls ``model`` in any
            way, and returns K elements, each of which gets a row. Means over the batch would see
            only that sample.
        model: A module, or an iterable of parameters. The trainable ones are the columns of H,
            flattened in that order. A complex element has two, its real and imaginary parts.
        *batch: Tensors with N samples along dimension 0, or dicts, lists or tuples of them.
        has_aux: ``fn`` returns ``(output, aux)``, where ``aux`` is a tensor or a container of them.
        chunk_size: How many samples to run at once, which bounds the activations held.

    Returns:
        The N K x P matrix H, as a :class:`Jacobian`.

    Raises:
        ValueError: If ``fn`` uses no trainable parameter, uses batch norm on batch statistics, or
            writes to a module's tensor of over 2**18 elements.
        torch.OutOfMemoryError: Before allocating, if the gradients to be stored cannot fit.

    Example:
        >>> jac = jacobian(lambda x, y: F.mse_loss(model(x), y), model, inputs, targets)
        >>> jac.backward((1.0 / jac.norms()).clamp(max=1.0).nan_to_num(0.0) / len(inputs))
    """
    if in_compiled_code():
        eager = torch.compiler.disable(jacobian)
        return cast(Jacobian, eager(fn, model, *batch, has_aux=has_aux, chunk_size=chunk_size))
    capture = _Capture(Problem(fn, model, batch, has_aux=has_aux, chunk_size=chunk_size))
    jac = capture.run()
    for message in capture.warnings:
        warnings.warn(message, stacklevel=2)
    return jac


class _Results:
    """Gathers the passes of one call."""

    _matrix: Matrix

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._joiner: Joiner | None = None
        self.strays: dict[int, Tensor] = {}
        self.random = False

    def add(self, done: Pass, samples: Samples) -> None:
        problem, outputs = self._problem, done.output.shape[1]
        values = (done.output, done.aux)
        self.random |= done.random
        self.strays.update({id(stray): stray for stray in done.strays})
        if done.output.shape == (problem.samples, 1):  # There is nothing to join.
            self._values, (self._matrix,) = values, done.matrices()
            return
        shapes = {path: tuple(t.shape[1:]) for path, t in named_tensors(values, "result")}
        if self._joiner is None:
            done.check_memory()
            self._shapes = shapes
            self._joiner = Joiner(problem.samples, problem.samples * outputs)
            self._values = map_tensors(lambda t: t.new_empty(problem.samples, *t.shape[1:]), values)
        elif shapes != self._shapes:
            raise ValueError(
                "fn must return the same number of elements for every sample, and an aux of the "
                f"same shapes, but returned {self._shapes} and {shapes}; pad them"
            )
        wholes = dict(named_tensors(self._values, "result"))
        for path, piece in named_tensors(values, "result"):
            wholes[path][samples] = piece.to(wholes[path])
        for k, matrix in enumerate(done.matrices()):
            if isinstance(samples, slice):
                rows: Samples = slice(samples.start * outputs + k, samples.stop * outputs, outputs)
            else:
                rows = samples * outputs + k
            with without_autocast(problem.device):
                self._joiner.add(matrix, rows)

    def finish(self) -> Jacobian:
        if self._joiner is not None:
            with without_autocast(self._problem.device):
                self._matrix = self._joiner.finish()
        if not any(self._matrix.blocks):
            raise ValueError(
                "the result of fn depends on no trainable parameter of model; check that fn calls "
                "this model, outside no_grad() and without detaching"
            )
        output, aux = self._values
        return Jacobian(output.squeeze(1), self._matrix, aux)


class _Capture:
    """The ways to run one ``jacobian`` call. Every pass starts from the model's first state."""

    def __init__(self, problem: Problem) -> None:
        self.warnings: list[str] = []
        self._problem, self._state = problem, ModelState()
        self._tap_layers = True
        self._hooks: list[RemovableHandle] = []

    def run(self) -> Jacobian:
        """Ctrl-C may land in the cleaning up too, so that is done again after any exception."""
        restore_thread, outer = _torch.thread_restorer(), refusals.get()
        try:
            # Leaving inference mode also enables autograd. Its threads would not see `refusals`.
            with torch.inference_mode(mode=False), torch.autograd.set_multithreading_enabled(False):
                visibility.enter(self)
                jac = self._run()
                visibility.leave(self)
        except BaseException as error:
            restore_thread(error)
            refusals.set(outer)
            visibility.leave(self)
            self._remove_hooks()
            self._state.restore()
            raise
        return jac

    def _remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _run(self) -> Jacobian:
        problem = self._problem
        modules = None if problem.module is None else [*problem.module.named_modules()]
        batch_norm.guard(modules or (), self._hooks)
        self._state.watch(modules, self._hooks)
        results = self._passes_on_attached_or_detached_inputs() if problem.samples else None
        jac = results.finish() if results else self._empty()
        self._remove_hooks()
        for wrapper, name in self._state.wrappers.items():
            if problem.among(wrapper.parameters()):
                matrix_of(jac).replicated_by = name
        if results is None:
            return jac
        self._move_state(None if results.random else jac.output)
        if results.strays:
            shapes = [tuple(stray.shape) for stray in results.strays.values()]
            self.warnings.append(
                f"fn uses {len(shapes)} trainable parameter(s) outside model, with shapes "
                f"{shapes[:5]}, which get no columns in H; pass them too, or freeze them"
            )
        return jac

    def _passes_on_attached_or_detached_inputs(self) -> _Results:
        """One fn takes derivatives by inputs that require grad, and another writes to them."""
        problem = self._problem
        try:
            return self._passes()
        except RuntimeError:
            if problem.inputs_require_grad:
                problem.inputs_require_grad = False
                self._state.restore()
                problem.start_over()
                with contextlib.suppress(Exception):
                    return self._passes()
            raise

    def _passes(self) -> _Results:
        problem = self._problem
        if _torch.missing_for_jacobian:
            reason = f"this torch has no {_torch.missing_for_jacobian[0]}, which it needs"
        else:
            token = refusals.set([])
            try:
                return self._vmapped()
            except Exception as error:  # a fault of fn's own comes back in the loop, undisguised
                if isinstance(error, torch.OutOfMemoryError) and self._tap_layers:
                    raise
                reason = f"vmap could not run fn: {summarize(error)}"
            finally:
                refusals.reset(token)
            self._rewind()
            problem.start_over()
        results = _Results(problem)
        for i in range(problem.samples):
            sample = slice(i, i + 1)
            arguments = problem.arguments(lambda tensor: tensor[sample])  # noqa: B023
            results.add(Pass(problem, self._state).run_alone(arguments), sample)
            self._rewind()
        advice = [text for pattern, text in _FAST_SPELLINGS.items() if re.search(pattern, reason)]
        self.warnings.append(
            f"jacobian fell back to a loop over the {problem.samples} samples, which is exact but "
            f"slow, because {'. '.join([reason.rstrip('. '), *advice[:1]])}"
        )
        return results

    def _vmapped(self) -> _Results:
        problem, results = self._problem, _Results(self._problem)
        total, step = problem.samples, problem.chunk_size or problem.samples
        for start in range(0, total, step):
            chunk = slice(start, min(start + step, total))
            pending: list[Samples] = [chunk]
            splits = 8 + step // 8  # with more, the loop is faster
            while pending:
                samples = pending.pop()
                count = len(samples) if isinstance(samples, Tensor) else chunk.stop - start
                try:
                    results.add(self._one_pass(samples, count), samples)
                    if caught := refusals.get():  # one sample might not have taken that branch
                        raise NotImplementedError(f"it caught an error: {caught[0]}")
                except DerivativeTaken:
                    self._tap_layers = False
                    pending.append(samples)
                    problem.start_over()
                except SamplesDisagree as branch:
                    if (splits := splits - 1) < 0:
                        raise NotImplementedError("the samples take too many branches") from None
                    index = (
                        samples
                        if isinstance(samples, Tensor)
                        else torch.arange(start, chunk.stop, device="cpu")
                    )
                    pending += [index[branch.outcomes], index[~branch.outcomes]]
                    problem.start_over()
                self._rewind()
        return results

    def _rewind(self) -> None:
        """Puts the model back as the call found it."""
        self._state.restore()
        if self._state.lost:
            raise ValueError(
                f"{', '.join(self._state.lost)} has written to a tensor too large to put back "
                "between the passes of fn; do that outside fn, or put the module in eval mode"
            )

    def _one_pass(self, samples: Samples, count: int) -> Pass:
        fresh = Pass(self._problem, self._state)
        return fresh.run_vmapped(samples, count, tap_layers=self._tap_layers)

    def _empty(self) -> Jacobian:
        """With no sample to show what ``fn`` returns and uses, one of zeros stands in."""
        problem = self._problem
        output = torch.empty(0, dtype=problem.dtype, device=problem.device)
        aux, like = None, None
        zeros = problem.arguments(lambda tensor: tensor.new_zeros(1, *tensor.shape[1:]))
        with contextlib.suppress(Exception):  # zeros need not be a valid sample
            done = Pass(problem, self._state).run_alone(zeros)
            like = next(done.matrices())
            output = done.output[:0].squeeze(1)
            aux = map_tensors(lambda tensor: tensor[:0], done.aux)
        self._rewind()
        return Jacobian(output, matrix_without_rows(problem, like), aux)

    def _move_state(self, outputs: Tensor | None) -> None:
        """Leave the model as one ordinary pass would, which should agree with ``outputs``."""
        problem, state = self._problem, self._state
        if not state.moved:
            return
        modules = ", ".join(list(state.moved)[:3])
        # A graph that is left in a plain object would only keep the model from being copied.
        for with_graph in sorted({state.moved_its_own and problem.chunk_size is None, True}):
            try:
                with torch.set_grad_enabled(with_graph):
                    result = problem.fn(*problem.arguments(lambda tensor: tensor))
                break
            except Exception as error:
                state.restore()
                reason = summarize(error)
        else:
            problem.fn(*problem.arguments(lambda tensor: tensor[:1]))
            self.warnings.append(
                f"{modules} changes its state in a forward pass, and is left as after the first "
                f"sample alone, because fn fails on the whole batch: {reason}"
            )
            return
        whole = result[0] if problem.has_aux else result
        if state.moved_a_tensor and outputs is not None and _differ(whole.detach(), outputs):
            self.warnings.append(
                f"{modules} changes its state in a forward pass, and fn gives other results on the "
                "whole batch than on single samples; H holds each sample as if it came first, so "
                "update statistics outside fn if they should see the whole batch"
            )


def _differ(whole: Tensor, by_sample: Tensor) -> bool:
    """Whether fn's result on the batch is not that of its samples, nor their sum or mean."""
    if not by_sample.is_floating_point() or not precision.may_wait(by_sample):
        return False
    tolerance = max(1e-3, torch.finfo(by_sample.dtype).eps ** 0.5)
    rows, whole = by_sample.float(), whole.float().flatten()
    readings = (lambda x: x, lambda x: x.sum(0), lambda x: x.mean(0))
    verdicts = [
        (read(rows).flatten() - whole).norm() > tolerance * read(rows.abs()).norm()
        for read in readings
        if read(rows).numel() == len(whole)
    ]
    return bool(verdicts) and bool(torch.stack(verdicts).all())
