"""float32 copies of 16-bit parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from fastclip._arguments import Tensors, as_list, check_tensors
from fastclip._backends.batch import Request, Usage
from fastclip._backends.memory import check_readable, overlapping
from fastclip._lists import batch_of, first_of_each
from fastclip._migrations import FORMAT_VERSION, check_format
from fastclip._policy.groups import parameters_in
from fastclip._torch import local
from fastclip.optim._wrappers import Held

_HALVES = (torch.float16, torch.bfloat16)
_REMEDY = "An optimizer of fastclip.optim with master_weights=True needs no MasterWeights."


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
        self.reached: set[bool] = set()
        """Not empty once backward() has given the copy a gradient that no step has used."""
        reached, is_trained = self.reached, self.copy.requires_grad
        self.copy.requires_grad_().register_post_accumulate_grad_hook(lambda _: reached.add(True))
        self.copy.requires_grad_(is_trained)

    def forget_gradient(self) -> None:
        self.is_routed = False
        self.reached.clear()

    def comparable(self) -> Tensor | None:
        """`known`, unless the parameter has since been converted."""
        known, own = self.known, local(self.parameter)
        names = "dtype", "device", "shape"
        return known if all(getattr(known, n, None) == getattr(own, n) for n in names) else None


@torch.no_grad()
def _mark_seen(pairs: list[_Pair]) -> None:
    known: list[Any] = []
    for pair in pairs:
        if pair.comparable() is None:
            with torch.inference_mode(False):
                pair.known = torch.empty_like(local(pair.parameter))
        known.append(pair.known)
    if pairs:
        torch._foreach_copy_(known, [local(pair.parameter) for pair in pairs])


def _equal(known: Tensor, present: Tensor) -> bool:
    """torch compares one element at a time, so words of four take a quarter as long."""
    in_words = present.numel() % 4 == present.storage_offset() % 4 == 0 < present.numel()
    if in_words and known.is_contiguous() and present.is_contiguous():
        known, present = (each.view(-1).view(torch.int64) for each in (known, present))
    return torch.equal(known, present)


@torch.no_grad()
def _refresh(pairs: list[_Pair]) -> None:
    """Each element of a copy takes its parameter's value, if that has been overwritten by one that
    the copy does not round to.

    Version counters miss a broadcast, ``.data`` and a sharded checkpoint, so values are compared.
    """
    for pair in pairs:
        weight, copy, known = local(pair.parameter), local(pair.copy), pair.comparable()
        check_readable(weight)
        if known is not None and weight.is_cpu and _equal(known, weight):
            continue
        stays = copy.to(weight) == weight
        if known is not None:
            stays |= known == weight
        torch.where(stays.to(copy.device), copy, weight.to(copy), out=copy)
        _mark_seen([pair])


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


class MasterWeights:
    """Keeps float32 copies of float16 and bfloat16 parameters, for the optimizer to update.

    :meth:`Clipper.clip_` fills the copies' gradients, and the optimizer's step writes the weights
    back. Whatever overwrites a parameter meanwhile, such as a checkpoint or a broadcast, is what
    the next step starts from. For the rules that it has, ``fastclip.optim`` with
    ``master_weights=True`` is simpler and faster.

    Args:
        parameters: a module, or an iterable of parameters.

    Example:
        >>> master = fastclip.MasterWeights(model.parameters())
        >>> optimizer = torch.optim.AdamW(master.parameters())
        >>> clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler, master=master)
    """

    _clipper_steps = False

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
            pair.forget_gradient()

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
            if local(value).isnan().any():
                raise ValueError(f"parameter {i} of `state` holds NaN")
        before = [each.clone() for each in self.state_dict()["parameters"]]
        try:
            self._write(saved)
        except BaseException:
            self._write(before)
            raise

    @torch.no_grad()
    def _write(self, values: list[Tensor]) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.copy_(value)
        self.write_back()

    def _check(self, held: list[Tensor]) -> None:
        if any(each.dtype in _HALVES and each.requires_grad for each in held):
            raise ValueError(
                "the optimizer has a 16-bit parameter that `master` has no copy of, so it would "
                f"lose small updates. {_REMEDY}"
            )

    def _attach(self, optimizers: list[Held]) -> None:
        """Makes the optimizers' own `step` and `zero_grad` reach the model."""
        holds = {parameter for held in optimizers for parameter in parameters_in(held.groups())}
        originals = any(pair.parameter in holds for pair in self._pairs.values())
        if originals or holds.isdisjoint(self._parameters):
            raise ValueError(
                "the optimizer lacks the copies of `master`: make it from master.parameters()"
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
        for pair in self._pairs_of(parameters_in(optimizer.param_groups)):
            _zero([pair.parameter], set_to_none)
            pair.forget_gradient()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._before_step)(optimizer)
        if self._clipper_steps:
            return
        pairs = self._pairs_of(parameters_in(optimizer.param_groups))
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
            self._finish_step(self._pairs_of(parameters_in(optimizer.param_groups)))

    @contextmanager
    def _stepping(self, held: list[Tensor]) -> Iterator[None]:
        """Around a Clipper's step, which may be skipped, or be of an optimizer with no hooks."""
        _refresh(pairs := self._pairs_of(held))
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
        self._check(held)
        if any(pair.reached for pair in self._pairs.values()):
            raise RuntimeError(
                "backward() has reached a copy of `master`, whose gradient the clip would "
                "overwrite: compute any penalty from the model's parameters instead"
            )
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
                pair.parameter.grad = None
            pair.forget_gradient()
