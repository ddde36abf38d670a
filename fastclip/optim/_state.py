"""Each parameter's state: making it, fitting it to the parameter, and loading it."""

from typing import Any

import torch
from torch import Tensor

from fastclip._arguments import is_dtensor
from fastclip._backends.gpu import is_capturing
from fastclip._backends.memory import check_readable, check_writable
from fastclip._backends.reference import check_dtype
from fastclip._backends.reference_update import MASTER, Row, Rule
from fastclip._torch import local

APPLIED = "applied_gradient"
"""RAT's memory."""
_SHAPED = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", MASTER, APPLIED)


def _count(steps: float | Tensor, weight: Tensor) -> Tensor:
    """On the weight's device, where a skip that the host never sees can hold it back."""
    if isinstance(steps, Tensor):
        return local(steps).reshape(()).to(weight.device, torch.float32, copy=True)
    return torch.full((), steps, dtype=torch.float32, device=weight.device)


def _form(tensor: Any) -> str:
    shape = f"shape {tuple(tensor.shape)}"
    return f"{shape} and placements {tensor.placements}" if is_dtensor(tensor) else shape


def _fitted(row: Row, rule: Rule, key: str) -> Tensor:
    """The state under ``key``, laid out as the weight is. Moments keep a dtype given to them."""
    weight, value = row.weight, row.state.get(key)
    dtype = torch.float32 if rule.has_master(weight) else None
    sparse = key != MASTER and rule.stays_sparse(row.group, row.grad)
    if value is None:
        if sparse:
            return torch.zeros_like(row.grad, dtype=dtype or weight.dtype)
        value = torch.zeros_like(weight, dtype=dtype)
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
    return torch.empty_like(weight, dtype=dtype).copy_(
        value.to_dense() if value.is_sparse else value
    )


@torch.no_grad()
def mended(row: Row, rule: Rule) -> dict[str, Tensor]:
    """Checks a row that no kernel took, and gives the state that it lacks or that must change."""
    weight, state = row.weight, row.state
    if weight.layout != torch.strided or weight.is_nested:
        raise NotImplementedError(
            "fastclip.optim takes only dense parameters: use torch's optimizer and a Clipper"
        )
    check_dtype(row.grad, clamps=False)
    check_writable(local(weight))
    check_readable(local(row.grad))
    with torch.inference_mode(False), torch.no_grad():
        new = {key: _fitted(row, rule, key) for key in rule.shaped(row)}
        if rule.counts(row.group):
            steps = state.get("step", int(state.get("momentum_buffer") is not None))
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


def loaded(saved: dict[str, Any], weight: Tensor, rule: Rule) -> dict[str, Any]:
    """Copies of the state that we know. torch would alias it, and round float32 to the weight's."""
    dtype = torch.float32 if rule.has_master(weight) else weight.dtype
    state = {
        key: saved[key].detach().to(weight.device, dtype, copy=True)
        for key in _SHAPED
        if isinstance(saved.get(key), Tensor) and (key != MASTER or rule.has_master(weight))
    }
    return state | ({"step": _count(saved["step"], weight)} if "step" in saved else {})
