"""The parameters of one forward pass, and the passage between ``vmap`` and what lies beneath it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from fastclip import _torch
from fastclip._clip.flat import as_real, columns
from fastclip.per_sample._taps.tape import Tape
from fastclip.per_sample._taps.uses import OtherUse, Use


class ParameterRef(NamedTuple):
    """A tensor that is a trainable parameter, or the transpose of one."""

    position: int
    transposed: bool


def is_dense(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


is_batched: Callable[[Tensor], bool] = _torch.is_batched


def unwrapped(value: Tensor) -> Tensor:
    """What autograd sees of ``value``."""
    return _torch.get_unwrapped(value) if is_batched(value) else value


def _place(device: torch.device, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """``tensor`` as H holds it. A complex number becomes a pair."""
    if tensor.dtype is not dtype or tensor.device != device:
        tensor = as_real(tensor)
        tensor = tensor.to(device, dtype if tensor.is_floating_point() else None)
    return tensor.contiguous()


class Tracker:
    """Recognises parameters by identity, and holds the taps on their uses.

    Taps are made beneath ``vmap``, on tensors that have the sample dimension first. In the loop
    over single samples there is no ``vmap``: ``lower`` and ``lift`` do nothing, and N is 1.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        dtype: torch.dtype,
        reserve: Callable[[Iterable[int]], None],
        samples: int,
        *,
        tap_layers: bool = True,
    ) -> None:
        """``reserve`` raises unless the gradients of the parameters at some positions fit."""
        self.tape = Tape()
        self.samples = samples
        # A reader must not hold the tracker, which holds it: memory would wait for the GC.
        self.place = functools.partial(_place, parameters[0].device, dtype)
        self.tap_layers = tap_layers  # or else every weight but a table gets a copy a sample
        self.tapped_a_layer = False
        # For each parameter, elements a sample: of its factors, and of what they are cut from.
        self.factor_sizes: dict[int, int] = collections.defaultdict(int)
        self.source_sizes: dict[int, int] = collections.defaultdict(int)
        self._parameters, self._reserve = parameters, reserve
        self._level = _torch.transform_level()
        self.vmapped = self._level is not None
        self._refs = {  # a subclass may redefine any operation, so it is left to autograd
            id(parameter): ParameterRef(position, transposed=False)
            for position, parameter in enumerate(self._parameters)
            if type(parameter) in (nn.Parameter, Tensor)
        }
        self._transposes: list[Tensor] = []  # kept alive, so that their ids stay theirs
        self._exposed: set[int] = set()
        self._copies: dict[int, Tensor] = {}

    def inside_another_transform(self) -> bool:
        return _torch.transform_level() != self._level

    def find(self, value: Any) -> ParameterRef | None:
        """None for a parameter too, while ``fn`` has it frozen."""
        ref = self._refs.get(id(value))
        return ref if ref is not None and value.requires_grad else None

    def find_matrix(self, value: object) -> ParameterRef | None:
        ref = self.find(value)
        if ref is None:
            return None
        parameter = self._parameters[ref.position]
        is_real_matrix = parameter.dim() == 2 and not parameter.is_complex()
        return ref if is_real_matrix and parameter.numel() else None

    def positions(self, values: Iterable[Any]) -> list[int]:
        """The parameters among ``values``, nested lists included, frozen or not."""
        found, refs = [], self._refs
        for value in values:
            if id(value) in refs:
                found.append(refs[id(value)].position)
            elif isinstance(value, (list, tuple)):
                found += self.positions(value)
        return found

    def add_transpose(self, view: Tensor, of: ParameterRef) -> Tensor:
        self._transposes.append(view)
        self._refs[id(view)] = ParameterRef(of.position, transposed=not of.transposed)
        return view

    def expose(self, tensor: Tensor) -> None:
        """``fn`` is taking ``tensor.grad_fn``, from which it can hang hooks that no tap sees."""
        if (node := unwrapped(tensor).grad_fn) is None:
            return
        if self.vmapped:
            raise NotImplementedError("it reads grad_fn, as a module's backward hook does")
        self.tape.untap(node)
        if (ref := self.find(tensor)) is not None:  # a transpose, whose uses are yet to be tapped
            self._exposed.add(ref.position)

    def hooked(self) -> set[int]:
        """The parameters whose gradients may meet a hook after they have passed the taps."""
        return self._exposed | {
            ref.position
            for tensor in (*self._parameters, *self._transposes)
            if _torch.gradient_hooks(tensor) and (ref := self.find(tensor)) is not None
        }

    def lower(self, tensor: Tensor, use: str) -> Tensor:
        """``tensor`` beneath vmap, with the sample dimension first."""
        if self._level is None:
            return tensor
        if id(tensor) in self._refs:
            tensor = self.swap(tensor, use)
        return _torch.remove_batch_dim(tensor, self._level, self.samples, 0)

    def lift(self, tensor: Tensor) -> Tensor:
        return tensor if self._level is None else _torch.add_batch_dim(tensor, 0, self._level)

    def save(self, lowered: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
        """A getter for the present values of ``lowered``, in the ``dtype`` that it is used in."""
        # Memory that differs by sample was allocated under vmap, and nothing outside can write it.
        private = self.vmapped and self.samples > 1 and lowered.stride(0) != 0
        saved = lowered.detach()
        saved = (
            saved if private and saved.dtype is dtype else saved.to(dtype, copy=True)
        ).contiguous()
        version = _torch.version_of(saved)

        def get() -> Tensor:
            if _torch.version_of(saved) != version:
                raise RuntimeError("the input of a layer was later modified in place")
            return saved

        return get

    def expect_factors(self, position: int, size: int, source_size: int | None = None) -> None:
        """Note what a tap will read, so that memory can be checked before the backward pass."""
        self.factor_sizes[position] += size
        self.source_sizes[position] += size if source_size is None else source_size

    def swap(self, value: Any, use: str) -> Any:
        """``value``, with each parameter in it replaced by a view that vmap takes as per-sample."""
        if self._level is None or not torch.is_grad_enabled():
            return value
        if (ref := self.find(value)) is None:
            if type(value) in (list, tuple):
                return type(value)(self.swap(item, use) for item in value)
            return value
        if ref.position not in self._copies:
            self._copies[ref.position] = self._copy(ref.position, use)
        copy = self._copies[ref.position]
        return copy.T if ref.transposed else copy

    def _copy(self, position: int, use: str) -> Tensor:
        self._reserve([position])
        parameter, place = self._parameters[position], self.place

        def read(grad: Tensor) -> Iterator[tuple[int, Use]]:
            values = place(grad).view(len(grad), columns(parameter))
            yield position, OtherUse(values, f"used by {use}")

        with _torch.outside_transforms():  # or one that fn has started would claim the copies
            copies = parameter.expand(self.samples, *parameter.shape)
            self.tape.tap_node(copies, copies.shape, (), read)
            return self.lift(copies)
