"""The checked arguments of one ``jacobian`` call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastclip import _torch
from fastclip._arguments import as_count
from fastclip._clip.flat import columns, refuse_dtensor
from fastclip.per_sample._matrix import memory
from fastclip.per_sample._matrix.forms import worth_factoring
from fastclip.per_sample._taps.tape import Tape, accumulator_hooks
from fastclip.per_sample._trees import map_tensors, named_tensors

Model = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]]
Samples = slice | Tensor  # a range of the batch, or indices on the CPU


def _named_parameters(model: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(model, nn.Module):
        return model.named_parameters()
    if isinstance(model, Mapping):
        return model.items()
    if isinstance(model, nn.Parameter) or (isinstance(model, Tensor) and model.requires_grad):
        return [("model", model)]
    if isinstance(model, Tensor) or not isinstance(model, Iterable):
        raise TypeError(
            f"model must be an nn.Module or an iterable of parameters, not {type(model).__name__}; "
            "the call is jacobian(fn, model, *batch)"
        )
    return [
        item if isinstance(item, tuple) and len(item) == 2 else (f"model[{i}]", item)
        for i, item in enumerate(model)
    ]


def _trainable(model: Model) -> list[tuple[str, Tensor]]:
    found: dict[int, tuple[str, Tensor]] = {}
    for name, parameter in _named_parameters(model):
        if not isinstance(parameter, Tensor):
            raise TypeError(
                f"{name} must be a parameter, not {type(parameter).__name__}; pass a module, or "
                "the parameters of several in one list"
            )
        if not parameter.requires_grad:
            continue
        if type(parameter) is not nn.Parameter:
            refuse_dtensor(parameter, f"parameter '{name}'")
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"parameter '{name}' is not initialised; run the model once first")
        if parameter.layout != torch.strided:
            raise TypeError(
                f"parameter '{name}' has layout {parameter.layout}; jacobian takes dense parameters"
            )
        if not parameter.is_leaf:
            raise ValueError(f"'{name}' was computed from other tensors; pass those instead")
        found.setdefault(id(parameter), (str(name), parameter))
    if not found:
        raise ValueError(
            "model has no trainable parameters; unfreeze those to differentiate, and pass no "
            "generator that has been read before"
        )
    return list(found.values())


class Problem:
    """What to differentiate, by which parameters, on which samples."""

    def __init__(
        self,
        fn: Callable[..., Any],
        model: Model,
        batch: Sequence[Any],
        *,
        has_aux: bool,
        chunk_size: int | None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        if _torch.transform_level() is not None:
            raise RuntimeError("jacobian cannot run inside vmap or grad; call it outside them")
        named = _trainable(model)
        self.fn, self.batch, self.has_aux = fn, tuple(batch), has_aux
        self.module = model if isinstance(model, nn.Module) else None
        self.chunk_size = None if chunk_size is None else as_count(chunk_size, "chunk_size")
        self.names = [name for name, _ in named]
        self.parameters = [parameter for _, parameter in named]
        self.positions = {id(p): position for position, p in enumerate(self.parameters)}
        self.sizes = [*map(columns, self.parameters)]
        tensors = dict(named_tensors(self.batch, "batch"))
        self.samples = self._count_samples(tensors)
        self.device = self.parameters[0].device
        double = {torch.float64, torch.complex128} & {p.dtype for p in self.parameters}
        self.dtype = torch.float64 if double else torch.float32
        self.inputs_require_grad = any(tensor.requires_grad for tensor in tensors.values())
        self.node_hooked = self.find_node_hooks()  # now, while it is cheap: no graph holds them yet
        self.outputs = 1  # elements that fn returns for a sample, once it has run
        self._reserved: set[int] = set()

    def _count_samples(self, tensors: Mapping[str, Tensor]) -> int:
        shapes = []
        for path, tensor in tensors.items():
            if tensor.grad_fn is not None and (used := self.among(Tape().survey(tensor).leaves)):
                raise ValueError(
                    f"{path} was computed from parameter '{self.names[used[0]]}'; detach it if "
                    "it is data, or compute it inside fn if its gradient should count"
                )
            shapes.append(tuple(tensor.shape))
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(
                "batch must be one or more tensors with the same number of samples along "
                f"dimension 0, but has shapes {shapes}"
            )
        return shapes[0][0]

    def find_node_hooks(self) -> dict[int, list[Callable[..., Any]]]:
        found = enumerate(map(accumulator_hooks, self.parameters))
        return {position: hooks for position, hooks in found if hooks}

    def worth_factoring(self, held: int, shape: Sequence[int]) -> bool:
        return worth_factoring(held, shape, self.samples * self.outputs, self.device)

    def among(self, leaves: Iterable[Tensor]) -> list[int]:
        """The positions of the parameters among ``leaves`` that are trainable now."""
        trainable = [id(leaf) for leaf in leaves if leaf.requires_grad]
        return sorted(self.positions[key] for key in trainable if key in self.positions)

    def arguments(self, take: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        """Copies of ``take`` of each tensor, since fn may write to them and then run again."""

        def copied(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return take(tensor).clone()
            copy = take(tensor.detach()).clone()
            if not self.inputs_require_grad:
                return copy
            return copy.requires_grad_() if tensor.is_leaf else copy.requires_grad_().clone()

        return map_tensors(copied, self.batch)

    def split_result(self, result: Any) -> tuple[Tensor, Any]:
        """What ``fn`` returned for one sample, as the output and the auxiliary values."""
        output, aux = result, None
        if self.has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(
                    f"with has_aux, fn must return (output, aux), not this {type(result).__name__}"
                )
            output, aux = result
            dict(named_tensors(aux, "aux"))  # raises for anything but tensors
        if not isinstance(output, Tensor):
            advice = "; stack several outputs, or pass has_aux=True" * isinstance(output, tuple)
            raise TypeError(f"fn must return a tensor, not {type(output).__name__}{advice}")
        if output.is_complex():
            raise ValueError(
                f"fn returned {output.dtype}, and the rows of H are real; return "
                "torch.view_as_real(output), which gives a row to each of the two parts"
            )
        if output.numel() == 0:
            raise ValueError(f"fn must return some elements, not shape {tuple(output.shape)}")
        return output, aux

    def reserve(self, positions: Iterable[int]) -> None:
        """Refuse now if these parameters cannot be stored beside the others that will be."""
        if self._reserved.issuperset(positions := set(positions)):
            return
        self._reserved |= positions
        needs = {self.names[at]: self.sizes[at] * self.dtype.itemsize for at in self._reserved}
        in_flight = min(self.chunk_size or self.samples, self.samples)
        memory.require_stored(self.device, self.samples * self.outputs, in_flight, needs)

    def reserve_outputs(self, outputs: int, factor_sizes: Mapping[int, int]) -> None:
        """Refuse now if ``outputs`` rows a sample cannot be held, with factors of these sizes."""
        self.outputs, rows = outputs, self.samples * outputs
        stored, self._reserved = self._reserved, set()
        self.reserve(stored)
        needs = {self.names[at]: rows * n * self.dtype.itemsize for at, n in factor_sizes.items()}
        job = f"keeping the factors of {rows} per-sample gradients"
        memory.require(self.device, job, needs, "use fewer samples or outputs")

    def start_over(self) -> None:
        """Forget a pass that was cut short, perhaps while ``fn`` had some parameters frozen."""
        self._reserved.clear()
        for parameter in self.parameters:
            parameter.requires_grad = True
