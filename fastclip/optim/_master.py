"""float32 copies of 16-bit parameters."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from fastclip._arguments import Tensors, as_list, check_tensors
from fastclip._backends.batch import Request, Usage
from fastclip._backends.memory import check_readable, overlapping
from fastclip._lists import batch_of, first_of_each
from fastclip._lists.local import make_batch
from fastclip._lists.updates import Updates
from fastclip._migrations import FORMAT_VERSION, check_format
from fastclip._rules import MASTER, RULES, Method, Row, Storage
from fastclip._torch import local
from fastclip.optim._wrappers import Held

_HALVES = (torch.float16, torch.bfloat16)
_REMEDY = "An optimizer of fastclip.optim with master_weights=True needs no MasterWeights."
# The update kernels take a copy only where it still rounds to its weight. A step of length zero is
# therefore the comparison that `_refresh` needs, in one pass.
_STANDSTILL = {"lr": 0.0, "weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0}


def _placements(tensor: Tensor) -> object:
    """A DTensor gradient need not be spread over the ranks as its parameter is."""
    return getattr(tensor, "placements", None)


class _Pair:
    """A 16-bit parameter and its copy."""

    def __init__(self, parameter: Tensor) -> None:
        check_readable(parameter)
        copy = Parameter(parameter.detach().float(), parameter.requires_grad)
        self.__setstate__({"parameter": parameter, "copy": copy})
        _mark_seen([self])

    def __getstate__(self) -> dict[str, Any]:
        return {"parameter": self.parameter, "copy": self.copy, "known": self.known}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parameter: Tensor = state["parameter"]
        self.copy: Tensor = state["copy"]
        # Kept between steps: fresh pages on the CPU cost more than the clip that fills them.
        self.grad: Tensor | None = None
        self.is_routed = False
        """Whether the parameter's gradient has gone to the copy."""
        self.known: Tensor | None = state.get("known")
        """This rank's part of the parameter, as it was when the copy last agreed with it."""

    def is_comparable(self) -> bool:
        known, own = self.known, local(self.parameter)
        return known is not None and all(
            getattr(known, name) == getattr(own, name) for name in ("dtype", "device", "shape")
        )


@torch.no_grad()
def _mark_seen(pairs: list[_Pair]) -> None:
    for pair in pairs:
        if not pair.is_comparable():
            with torch.inference_mode(False):
                pair.known = torch.empty_like(local(pair.parameter))
    if pairs:
        torch._foreach_copy_(*_known_and_present(pairs))


def _known_and_present(pairs: list[_Pair]) -> tuple[list[Tensor], list[Tensor]]:
    known = [pair.known for pair in pairs if pair.known is not None]
    return known, [local(pair.parameter) for pair in pairs]


def _equal(known: Tensor, present: Tensor) -> bool:
    """torch compares one element at a time, so words of four take a quarter as long."""
    in_words = present.numel() % 4 == present.storage_offset() % 4 == 0 < present.numel()
    if in_words and known.is_contiguous() and present.is_contiguous():
        known, present = (each.view(-1).view(torch.int64) for each in (known, present))
    return torch.equal(known, present)


@torch.no_grad()
def _refresh(pairs: list[_Pair]) -> None:
    """If the model has been written to, each element of a copy that no longer rounds to its
    parameter takes the parameter's value.

    Version counters miss a broadcast, ``.data`` and a sharded checkpoint, so values are compared.
    """
    unwritten = None
    for pair in pairs:
        check_readable(local(pair.parameter))
    if pairs and all(pair.is_comparable() for pair in pairs):
        known, present = _known_and_present(pairs)
        if all(each.is_cpu for each in known):
            if all(map(_equal, known, present)):
                return
        else:  # The host does not learn the answer.
            torch._foreach_sub_(known, present)
            unwritten = make_batch(known, Usage(inf)).clip(inf, inf) == 0
    weights = [pair.parameter.data for pair in pairs]  # These have version counters of their own.
    rows = [Row(_STANDSTILL, w, w, {MASTER: p.copy}) for w, p in zip(weights, pairs, strict=True)]
    halves = [i for i, weight in enumerate(weights) if weight.dtype in _HALVES]
    method = Method(RULES[torch.optim.SGD], Storage(master_weights=True))
    updates = Updates([rows[i] for i in halves], method)
    others = set(range(len(pairs))).difference(halves).union(halves[i] for i in updates.rest)
    for batch in updates.batches:
        batch.transform(Request(clip_value=0.0, found_inf=unwritten))
    for i in sorted(others):
        copy = local(pairs[i].copy)
        weight = local(weights[i]).to(copy.device)
        stays = copy.to(weight.dtype) == weight
        if unwritten is not None:
            stays |= unwritten.to(copy.device)
        copy.copy_(torch.where(stays, copy, weight))
    _mark_seen(pairs)


def _write_back(pairs: list[_Pair]) -> None:
    copies, parameters = [pair.copy for pair in pairs], [pair.parameter for pair in pairs]
    batch = batch_of(copies, Usage(writes=True), outs=parameters)
    if batch is not None:
        batch.transform(Request())
    _mark_seen(pairs)


def _zero(parameters: list[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.detach().zero_()


def _held_by(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class MasterWeights:
    """Keeps float32 copies of float16 and bfloat16 parameters, for the optimizer to update.

    :meth:`Clipper.clip_` fills the copies' gradients, and the optimizer's step writes the weights
    back. Whatever overwrites a parameter meanwhile, such as a checkpoint or a broadcast, is what
    the next step starts from. For Adam, AdamW and SGD, ``fastclip.optim`` with
    ``master_weights=True`` is simpler and faster.

    Args:
        parameters: a module, or an iterable of parameters.

    Example:
        >>> master = fastclip.MasterWeights(model.parameters())
        >>> optimizer = torch.optim.AdamW(master.parameters())
        >>> clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler, master=master)
    """

    _clipper_steps = False
    _uncopied: frozenset[Tensor] = frozenset()
    """The 16-bit parameters that an optimizer held as they are, from the start."""

    def __init__(self, parameters: Tensors | Module) -> None:
        self._model = list(
            as_list(parameters.parameters() if isinstance(parameters, Module) else parameters)
        )
        check_tensors(self._model, "parameters")
        pairs = {p: _Pair(p) for p in first_of_each(self._model)[0] if p.dtype in _HALVES}
        if overlapping(list(pairs)):
            raise ValueError(
                "two 16-bit parameters share memory, so one's update would overwrite the other's: "
                "tie weights by using one Parameter in both places"
            )
        self._parameters = [pairs[each].copy if each in pairs else each for each in self._model]
        self._pairs: dict[Tensor, _Pair] = {pair.copy: pair for pair in pairs.values()}

    def parameters(self) -> list[Tensor]:
        """Returns a float32 copy for each 16-bit parameter, and any other parameter itself."""
        return list(self._parameters)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of the model and of the copies."""
        _zero([*self._model, *self._pairs], set_to_none)
        for pair in self._pairs.values():
            pair.is_routed = False

    def write_back(self) -> None:
        """Rounds the copies into the model. Call it after changing them outside a step."""
        _write_back(list(self._pairs.values()))

    def state_dict(self) -> dict[str, Any]:
        """The tensors of :meth:`parameters`, which share their memory as in a module's."""
        _refresh(list(self._pairs.values()))
        return {
            "format_version": FORMAT_VERSION,
            "parameters": [parameter.detach() for parameter in self._parameters],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the copies, and writes the model too."""
        check_format(state, "MasterWeights", "parameters")
        saved = state["parameters"]
        if len(saved) != len(self._parameters):
            raise ValueError(f"`state` has {len(saved)} parameters, not {len(self._parameters)}")
        for i, (parameter, value) in enumerate(zip(self._parameters, saved, strict=True)):
            if not isinstance(value, Tensor) or value.shape != parameter.shape:
                raise ValueError(
                    f"parameter {i} of `state` must have shape {tuple(parameter.shape)}"
                )
        with torch.no_grad():
            for parameter, value in zip(self._parameters, saved, strict=True):
                parameter.copy_(value)
        self.write_back()

    def _attach(self, optimizers: list[Held]) -> None:
        """Makes the optimizers' own `step` and `zero_grad` reach the model."""
        holds = {parameter for held in optimizers for parameter in _held_by(held.inner)}
        originals = any(pair.parameter in holds for pair in self._pairs.values())
        if originals or holds.isdisjoint(self._parameters):
            raise ValueError(
                "the optimizer lacks the copies of `master`: make it from master.parameters()"
            )
        if uncopied := {each for each in holds if each.dtype in _HALVES and each.requires_grad}:
            self._uncopied |= uncopied
            warnings.warn(
                "the optimizer has 16-bit parameters that `master` has no copy of, so they will "
                f"lose small updates. {_REMEDY}",
                stacklevel=4,
            )
        for held in optimizers:
            # accelerate's wrapper calls the inner zero_grad, and only when a sum is complete.
            for layer in (each for each in held.layers if each is not held.accelerated):
                known = getattr(vars(layer).get("zero_grad"), "args", ())
                if self in known[:1] or not hasattr(layer, "zero_grad"):
                    continue
                layer.zero_grad = partial(MasterWeights._zero_both, self, layer, layer.zero_grad)
                if layer is held.inner and hasattr(layer, "_optimizer_step_pre_hooks"):
                    layer.register_step_pre_hook(self._before_step)
                    layer.register_step_post_hook(self._after_step)

    def _zero_both(
        self, optimizer: Any, zero_grad: Callable[..., None], set_to_none: bool = True
    ) -> None:
        zero_grad() if set_to_none else zero_grad(set_to_none=False)
        for pair in self._pairs_of(_held_by(optimizer)):
            _zero([pair.parameter], set_to_none)
            pair.is_routed = False

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._before_step)(optimizer)
        if self._clipper_steps:
            return
        pairs = self._pairs_of(_held_by(optimizer))
        if any(pair.parameter.grad is not None and not pair.is_routed for pair in pairs):
            raise RuntimeError(
                "the gradients have not reached the master weights: call the Clipper's clip_() "
                f"before optimizer.step(), or its step() instead. {_REMEDY}"
            )
        _refresh(pairs)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._after_step)(optimizer)
        if not self._clipper_steps:
            self._finish_step(self._pairs_of(_held_by(optimizer)))

    @contextmanager
    def _stepping(self, held: list[Tensor], refreshed: bool) -> Iterator[None]:
        """Around a Clipper's step, which may be skipped, or be of an optimizer with no hooks."""
        pairs = self._pairs_of(held)
        if not refreshed:
            _refresh(pairs)
        self._clipper_steps = True
        try:
            yield
        finally:
            self._clipper_steps = False
        self._finish_step(pairs)

    def _pairs_of(self, held: list[Tensor]) -> list[_Pair]:
        once = first_of_each(held)[0]
        return [pair for each in once if (pair := self._pairs.get(each)) is not None]

    def _route(self, held: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters to take gradients from, and a destination for each gradient."""
        held = first_of_each(held)[0]
        if not torch.compiler.is_compiling():
            if {p for p in held if p.dtype in _HALVES and p.grad is not None} - self._uncopied:
                raise ValueError(
                    "the optimizer has gained a 16-bit parameter that `master` has no copy of, so "
                    f"it would lose small updates. {_REMEDY}"
                )
            _refresh(self._pairs_of(held))
        sources, outs = [], []
        for parameter in held:
            source, pair = parameter, self._pairs.get(parameter)
            if pair is not None:
                grad, pair.is_routed = pair.parameter.grad, True
                if parameter.requires_grad != pair.parameter.requires_grad:
                    parameter.requires_grad_(pair.parameter.requires_grad)
                if grad is not None and (
                    grad.layout != torch.strided
                    or (type(grad) is not Tensor and _placements(grad) != _placements(parameter))
                ):
                    parameter.grad = grad.float()  # Before duplicates or ranks are summed.
                else:
                    if grad is not None and pair.grad is None:
                        # Laid out as the copy is, since a fused optimizer walks raw memory.
                        pair.grad = torch.zeros_like(parameter)
                    parameter.grad = None if grad is None else pair.grad
                    source = pair.parameter
            sources.append(source)
            if (out := parameter.grad) is not None:
                outs.append(out)
        return sources, outs

    def _finish_step(self, pairs: list[_Pair]) -> None:
        _write_back([p for p in pairs if p.parameter.requires_grad or p.copy.grad is not None])
        for pair in pairs:
            if pair.is_routed:
                pair.parameter.grad, pair.is_routed = None, False
