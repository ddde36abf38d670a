"""``jacobian``: one vmapped pass where that is exact, and a loop over samples where it is not."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastclip._flat import refuse_dtensor
from fastclip.per_sample import _batch_norm, _memory
from fastclip.per_sample._eager import in_compiled_code, run_compiled_code_eagerly
from fastclip.per_sample._jacobian import Jacobian
from fastclip.per_sample._matrix import LinearLayer, Matrix
from fastclip.per_sample._parts import (
    Outer,
    Part,
    Whole,
    condense,
    needs_sum,
    stack_samples,
    to_block,
)
from fastclip.per_sample._precision import plain_algebra
from fastclip.per_sample._recorder import Recorder, summarize
from fastclip.per_sample._tape import Tape
from fastclip.per_sample._uses import Uses, is_batched


def jacobian(fn: Callable[..., Tensor], model: nn.Module, *batch: Tensor) -> Jacobian:
    """Take the gradient of ``fn`` for each sample, with respect to the parameters of ``model``.

    The results are those of one backward pass a sample. Linear layers and embedding tables are kept
    as factors; other parameters are stored whole. A model that ``vmap`` cannot run goes through a
    loop over the samples, with a warning that says why. No ``.grad`` is touched.

    Args:
        fn: Takes one sample of each tensor in ``batch``, as a batch of one, calls ``model`` in any
            way, and returns one element. Means over the batch would see only that sample.
        model: The module whose trainable parameters are the columns of H, flattened in
            ``model.parameters()`` order.
        *batch: Tensors with N samples along dimension 0.

    Returns:
        The N x P matrix H, as a :class:`Jacobian`.

    Raises:
        ValueError: If ``fn`` uses no trainable parameter, or batch norm on batch statistics.
        torch.OutOfMemoryError: Before allocating, if the gradients to be stored cannot fit.

    Example:
        >>> jac = jacobian(lambda x, y: F.mse_loss(model(x), y), model, inputs, targets)
        >>> jac.backward((1.0 / jac.norms()).clamp(max=1.0) / len(inputs))
    """
    if in_compiled_code():
        return cast(Jacobian, torch.compiler.disable(jacobian)(fn, model, *batch))
    capture = _Capture(fn, model, batch)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        run_compiled_code_eagerly(),
        _batch_norm.guard(model),
    ):
        try:
            return capture.vmapped()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a fault of fn's own comes back in the loop, undisguised
            reason = summarize(error)
        for parameter in capture.parameters:  # fn may have been cut short with some frozen
            parameter.requires_grad = True
        jac = capture.looped()
    warnings.warn(
        f"jacobian fell back to a loop over the {capture.samples} samples, which is exact but "
        f"slow, because vmap could not run fn: {reason}",
        stacklevel=2,
    )
    return jac


def _one_element(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"fn must return a tensor of one element, not {type(output).__name__}")
    if output.numel() != 1 or output.is_complex():
        raise ValueError(
            "fn must return one real element for a batch of one sample, but returned "
            f"{output.dtype} of shape {tuple(output.shape)}; sum over the other dimensions"
        )
    return output.reshape(())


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


@contextlib.contextmanager
def _attributes_kept_usable(model: nn.Module) -> Iterator[None]:
    """Put back what a module replaced with one of vmap's tensors, which are dead outside it."""
    tables = [t for m in model.modules() for t in (vars(m), m._buffers) if isinstance(t, dict)]
    before = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            for name in [name for name, value in table.items() if value is not old.get(name)]:
                if isinstance(value := table[name], Tensor) and is_batched(value):
                    table[name] = old.get(name)
                    if name not in old:
                        del table[name]


class _Capture:
    """The checked arguments of one ``jacobian`` call, and the two ways to run it."""

    def __init__(self, fn: Callable[..., Tensor], model: nn.Module, batch: Sequence[Tensor]):
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, not {type(model).__name__}; the call is "
                "jacobian(fn, model, *batch), and nn.ParameterList can hold loose parameters"
            )
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError("jacobian cannot run inside vmap or grad; call it outside them")
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not named:
            raise ValueError("model has no trainable parameters; unfreeze those to differentiate")
        for name, parameter in named.items():
            refuse_dtensor(parameter, f"parameter '{name}'")
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"parameter '{name}' is not initialised; run the model once first")
            if parameter.is_complex() or parameter.layout != torch.strided:
                raise TypeError(
                    f"parameter '{name}' is {parameter.dtype} with layout {parameter.layout}; "
                    "jacobian takes real, dense parameters"
                )
        self.fn, self.model, self.batch = fn, model, batch
        self.names = list(named)
        self.parameters: list[Tensor] = list(named.values())
        self.positions = {id(p): position for position, p in enumerate(self.parameters)}
        self.samples = self._count_samples()
        self.device = self.parameters[0].device
        double = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        self.dtype = torch.float64 if double else torch.float32

    def _count_samples(self) -> int:
        for i, tensor in enumerate(self.batch):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"batch[{i}] must be a tensor, not {type(tensor).__name__}; pass each tensor "
                    "as an argument of its own, and let fn close over anything else"
                )
            if tensor.grad_fn is not None and (used := self._reached(Tape().survey(tensor).leaves)):
                raise ValueError(
                    f"batch[{i}] was computed from parameter '{self.names[used[0]]}'; detach it if "
                    "it is data, or compute it inside fn if its gradient should count"
                )
        shapes = [tuple(tensor.shape) for tensor in self.batch]
        sizes = {shape[0] if shape else 0 for shape in shapes}
        if len(sizes) != 1 or 0 in sizes:
            raise ValueError(
                "batch must be one or more tensors with the same number of samples, at least one, "
                f"along dimension 0, but has shapes {shapes}"
            )
        return sizes.pop()

    def _reached(self, leaves: Sequence[Tensor]) -> list[int]:
        trainable = [id(leaf) for leaf in leaves if leaf.requires_grad]
        return sorted(self.positions[key] for key in trainable if key in self.positions)

    def _condense(self, found: Sequence[tuple[int, Part]]) -> list[list[Part]]:
        """Each parameter's parts, merged, in the dtype and on the device of the algebra."""
        parts: list[list[Part]] = [[] for _ in self.parameters]
        for position, part in found:
            if self.parameters[position].requires_grad:  # backward skips one that is left frozen
                parts[position].append(type(part)(*map(self._place, part)))
        summed = {
            name: _memory.stored_bytes(parameter)
            for own, name, parameter in zip(parts, self.names, self.parameters, strict=True)
            if needs_sum(own, parameter.shape)
        }
        _memory.require_copies(self.device, self.samples, summed)
        with plain_algebra(self.device):
            return [
                condense(own, parameter.shape, name in summed)
                for own, name, parameter in zip(parts, self.names, self.parameters, strict=True)
            ]

    def _place(self, field: Any) -> Any:
        if not isinstance(field, Tensor):
            return field
        return field.to(self.device, self.dtype if field.is_floating_point() else None).contiguous()

    def vmapped(self) -> Jacobian:
        tapes, hooked = [], set()

        def run(*sample: Tensor) -> Tensor:
            uses = Uses(self.names, self.parameters, self.samples)
            tapes.append(uses.tape)
            with Recorder(self.model, uses) as recorder:
                output = self.fn(*sample)
            if recorder.failure is not None:  # a single sample might not have taken that branch
                raise NotImplementedError(f"it caught an error: {recorder.failure}")
            hooked.update(uses.hooked())
            return _one_element(output)

        # Copies, because fn may write to its arguments, and may have to run again in the loop.
        batch = [tensor.detach().unsqueeze(1).clone() for tensor in self.batch]
        # A fused TorchScript kernel cannot take vmap's tensors.
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with _attributes_kept_usable(self.model), unfused:
            output = torch.vmap(run, randomness="different")(*batch)
        (tape,) = tapes
        if unseen := self._reached(tape.survey(output).leaves):
            raise NotImplementedError(
                f"parameter '{self.names[unseen[0]]}' is used out of its sight (in TorchScript, an "
                "autograd.Function or a derivative, or through a tensor made before the call)"
            )
        # A graph made before the call can be part of this one, and must outlive it.
        found, _ = tape.backward(output, [], retain_graph=True)
        if hooked and (used := hooked.intersection(position for position, _ in found)):
            raise NotImplementedError(f"parameter '{self.names[min(used)]}' has a gradient hook")
        output = output.detach().clone()
        del tape, tapes[0], batch
        return self._finish(output, self._condense(found))

    def looped(self) -> Jacobian:
        outputs, by_sample = [], []
        stored: dict[str, int] = {}
        for i in range(self.samples):
            sample = [tensor[i : i + 1].detach().clone() for tensor in self.batch]
            uses = Uses(self.names, self.parameters, 1)
            with Recorder(self.model, uses) as recorder:
                output = self.fn(*sample)
            output = _one_element(output)
            outputs.append(output.detach().clone())
            by_sample.append(self._condense(self._backward_one(uses, recorder, output)))
            newly_stored = {
                name: _memory.stored_bytes(parameter)
                for name, parameter, parts in zip(
                    self.names, self.parameters, by_sample[-1], strict=True
                )
                if name not in stored and parts and isinstance(parts[0], Whole)
            }
            if newly_stored:
                stored |= newly_stored
                _memory.require_copies(self.device, self.samples, stored)
        found = [
            (position, part)
            for position, parts in enumerate(zip(*by_sample, strict=True))
            for part in stack_samples(parts)
        ]
        return self._finish(torch.stack(outputs), self._condense(found))

    def _backward_one(
        self, uses: Uses, recorder: Recorder, output: Tensor
    ) -> list[tuple[int, Part]]:
        survey, hooked = uses.tape.survey(output), uses.hooked()
        direct = sorted({*self._reached(survey.leaves), *hooked})
        leaves = [self.parameters[position] for position in direct]
        # A Function that runs layers without autograd (a reversible block) may add to their .grad
        # in its backward, which runs only if something beneath it is asked for.
        hidden = sorted(recorder.used_without_grad) if survey.has_function else []
        if hidden:
            leaves += [leaf for leaf in survey.leaves if id(leaf) not in self.positions]
        with _grads_set_aside([self.parameters[position] for position in hidden]):
            tapped, grads = uses.tape.backward(output, leaves, retain_graph=True)
            added = [self.parameters[position].grad for position in hidden]
        # The gradient of a parameter that was asked for directly includes its tapped uses.
        found = [(position, part) for position, part in tapped if position not in direct]
        for position, grad in (*zip(direct, grads, strict=False), *zip(hidden, added, strict=True)):
            if grad is not None:
                reason = (
                    "hooked" if position in hooked else "not seen in a linear or embedding layer"
                )
                found.append((position, Whole(grad.to_dense().reshape(1, -1), reason)))
        return found

    def _finish(self, output: Tensor, parts: list[list[Part]]) -> Jacobian:
        if not any(parts):
            raise ValueError(
                "the result of fn depends on no trainable parameter of model; check that fn calls "
                "this model, outside no_grad() and without detaching"
            )
        blocks = [to_block(*each) for each in zip(parts, self.parameters, strict=True)]
        layers = []
        for position, own in enumerate(parts):
            if len(own) == 1 and isinstance(outer := own[0], Outer):
                bias = parts[outer.bias] if outer.bias is not None else []
                paired = any(isinstance(part, Whole) and part.weight == position for part in bias)
                layers.append(
                    LinearLayer(
                        position,
                        outer.bias if paired else None,
                        outer.left,
                        outer.right,
                        outer.transposed,
                    )
                )
        sizes = [parameter.numel() for parameter in self.parameters]
        shape = self.samples, self.samples, self.names, sizes
        matrix = Matrix(*shape, blocks, self.dtype, self.device, self.parameters, layers)
        return Jacobian(output, matrix)
