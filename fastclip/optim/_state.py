"""Each parameter's state: making it, fitting it to the parameter, and loading it."""

from typing import Any

import torch
from torch import Tensor

from fastclip._arguments import is_dtensor
from fastclip._backends.gpu import is_capturing
from fastclip._backends.memory import check_readable, check_writable, densified
from fastclip._backends.reference import check_dtype
from fastclip._rules import MASTER, Method, Row, Slot
from fastclip._torch import local

APPLIED = "applied_gradient"
"""RAT's memory."""


def _count(steps: float | Tensor, weight: Tensor) -> Tensor:
    """On the weight's device, where a skip that the host never sees can hold it back."""
    if isinstance(steps, Tensor):
        return local(steps).reshape(()).to(weight.device, torch.float32, copy=True)
    return torch.full((), steps, dtype=torch.float32, device=weight.device)


def _form(tensor: Any) -> str:
    shape = f"shape {tuple(tensor.shape)}"
    return f"{shape} and placements {tensor.placements}" if is_dtensor(tensor) else shape


def _fitted(row: Row, method: Method, key: str) -> Tensor:
    """The state under ``key``, laid out as the weight is. Moments keep a dtype given to them."""
    weight, value = row.weight, row.state.get(key)
    dtype = torch.float32 if method.has_master(weight) else None
    slot = next((slot for slot in method.rule.slots if slot.key == key), Slot(key))
    sparse = slot.sparse and method.stays_sparse(row)
    if value is None:
        if sparse:
            return torch.zeros_like(row.grad, dtype=dtype or weight.dtype)
        start = row.group[slot.starts_at] if slot.starts_at else 0
        value = torch.full_like(weight, start * (1 + 1j if weight.is_complex() else 1), dtype=dtype)
        return value.copy_(weight) if key == MASTER else value
    if not isinstance(value, Tensor) or _form(value) != _form(weight):
        found = _form(value) if isinstance(value, Tensor) else f"type {type(value).__name__}"
        raise ValueError(
            f"the optimizer's {key!r} for a parameter of {_form(weight)} has {found}. "
            "Was the state saved for another model?"
        )
    dtype = dtype or value.dtype
    if sparse and value.is_sparse:
        return value.to(weight.device, dtype)
    check_readable(local(value))
    is_alike = (value.layout, value.device, value.dtype) == (torch.strided, weight.device, dtype)
    if is_alike and (
        value.stride() == weight.stride()
        or value.stride() == torch.empty_like(local(weight), device="meta").stride()
    ):
        return value
    return torch.empty_like(weight, dtype=dtype).copy_(densified(value))


@torch.no_grad()
def mended(row: Row, method: Method) -> dict[str, Tensor]:
    """Checks a row that no kernel took, and gives the state that it lacks or that must change."""
    weight, state = row.weight, row.state
    check_dtype(row.grad, clamps=False)
    check_writable(local(weight))
    check_readable(local(row.grad))
    with torch.inference_mode(False), torch.no_grad():
        new = {key: _fitted(row, method, key) for key in method.shaped(row)}
        rule, group = method.rule, row.group
        fresh = [state.get(key) is None for key in rule.moments(group)]
        marks_first = any(fresh) and rule.first_step_needs and group[rule.first_step_needs]
        if rule.counts(group) or marks_first or "step" in state:
            steps: Any = 0 if marks_first else state.get("step", int(not all(fresh)))
            here = type(steps) is Tensor and (steps.device, steps.shape) == (weight.device, ())
            new = {
                "step": steps if here and steps.dtype == torch.float32 else _count(steps, weight)
            } | new
    changed = {key: value for key, value in new.items() if value is not state.get(key)}
    if changed and is_capturing(weight.device):
        raise RuntimeError(
            "the optimizer must make its state, which each replay of a CUDA graph would reset: "
            "take one step before the capture"
        )
    return changed


def loaded(saved: dict[str, Any], weight: Tensor, method: Method) -> dict[str, Any]:
    """Copies of the state that we know. torch would alias it, and round float32 to the weight's."""
    dtype = torch.float32 if method.has_master(weight) else weight.dtype
    state = {
        key: saved[key].detach().to(weight.device, dtype, copy=True)
        for key in (*(slot.key for slot in method.rule.slots), MASTER, APPLIED)
        if isinstance(saved.get(key), Tensor) and (key != MASTER or method.has_master(weight))
    }
    return state | ({"step": _count(saved["step"], weight)} if "step" in saved else {})
