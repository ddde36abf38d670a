"""The one function that takes a step: for the optimizers, for `Clipper` and for the callbacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastclip import _torch
from fastclip._arguments import is_dtensor
from fastclip._backends.batch import Limits, Report, Request, Usage
from fastclip._backends.choice import kernels_for
from fastclip._backends.cpu import CpuBatch
from fastclip._lists import batch_of
from fastclip._lists.sparse import summed_in_place
from fastclip._lists.updates import Updates, check_masters
from fastclip._native import C
from fastclip._policy.groups import Groups, has_limit, limits_of, parameters_in, parts_of
from fastclip._policy.policy import Policy
from fastclip._rules import TORCH_STORAGE, Method, Row
from fastclip.optim._state import mended
from fastclip.optim._subclasses import is_opaque, step_by_torchs_class

State = dict[Tensor, dict[str, Any]]


def step(
    groups: Groups,
    state: State,
    method: Method,
    policy: Policy,
    scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Measures the gradients, and then updates the weights and the state in one pass, or skips.

    It leaves ``.grad`` unscaled and not clipped, and what it found in ``policy.findings``.

    Args:
        scale: the loss scale that the gradients carry.
        found_inf: true if whoever looked at them before wants the step skipped.
    """
    limits = limits_of(groups)
    measures = policy.measures or (limits is not None and has_limit(groups))
    if measures and policy.groups_checked != len(groups):
        policy.check(groups)
        policy.groups_checked = len(groups)
    tensors = kernels = None
    if policy.is_local or not measures:
        tensors = C.direct_updates(groups, state, method, scale is not None)
        kernels = None if tensors is None else kernels_for(tensors)
    # Only the CPU's kernels take a factor for each group in one call.
    if tensors is None or kernels is None or (measures and limits and kernels is not CpuBatch):
        # Only ranks with no state take that step, so they must not wait for the others in it.
        measures = measures and bool(state or not _torch.is_making_state())
        with summed_in_place(_sparse_grads(groups, method)):
            _step_by_rows(
                groups, state, method, policy, limits, scale, found_inf, measures=measures
            )
    elif not measures:
        policy.findings = None
        kernels(tensors).transform(Request(scale=scale, found_inf=found_inf))
    elif kernels is not CpuBatch:
        batch = kernels(tensors)
        policy.findings = batch.run(policy.request_on(batch.device, scale, found_inf))
    else:  # With no Batch around it: from cold caches, each Python call counts.
        request = policy.request_on(CpuBatch.device, scale, found_inf)
        if limits is None:
            policy.findings = C.cpu_run(tensors, request)
        else:
            policy.findings = C.cpu_run_groups(tensors, request, groups, limits)


def _sparse_grads(groups: Groups, method: Method) -> list[Tensor]:
    grads = []
    for weight in parameters_in(groups):
        if (grad := weight.grad) is None or not grad.is_sparse or is_opaque(weight, method):
            continue
        if grad.shape != weight.shape:
            raise ValueError(
                f"a parameter of shape {tuple(weight.shape)} has a sparse gradient of shape "
                f"{tuple(grad.shape)}. Was it resized after backward()?"
            )
        grads.append(grad)
    return grads


def _rows(groups: Groups, state: State) -> dict[Tensor, Row]:
    rows: dict[Tensor, Row] = {}
    for place, (group, weight) in enumerate((g, each) for g in groups for each in g["params"]):
        if (grad := weight.grad) is None or weight in rows:
            continue
        if is_dtensor(grad) and grad.placements != weight.placements:
            grad = grad.redistribute(placements=weight.placements)
        rows[weight] = Row(group, weight, grad, state.get(weight) or {}, place)
    return rows


def unscaler(groups: Groups, scale: Tensor | None) -> Callable[[], None]:
    """Checks the gradients, and gives the function that unscales them. float16 would underflow."""
    scaled = [] if scale is None else parameters_in(groups)
    scaled = [p for p in scaled if p.grad is not None and p.grad.dtype is not torch.float16]
    batch = batch_of(scaled, Usage(grads=True, writes=True, once=True)) if scaled else None
    return (lambda: None) if batch is None else partial(batch.transform, Request(scale=scale))


@torch.no_grad()
def _step_by_rows(
    groups: Groups,
    state: State,
    method: Method,
    policy: Policy,
    limits: Limits | None,
    scale: Tensor | None,
    found_inf: Tensor | None,
    *,
    measures: bool,
) -> None:
    """The step for any tensors on any devices. It also makes the state."""
    if measures:
        policy.check(groups)
    rows, parts = _rows(groups, state), parts_of(groups, limits if measures else None)
    opaque = {weight: rows.pop(weight) for weight in list(rows) if is_opaque(weight, method)}
    listed = [[rows[p] for p in dict.fromkeys(part) if p in rows] for part in parts]
    updates = [Updates(each, method) for each in listed]
    check_masters(updates, method)
    rest = [each[i] for each, own in zip(listed, updates, strict=True) for i in own.rest]
    mends = [(row, new) for row in rest if (new := mended(row, method))]
    usage = policy.usage._replace(writes=False, widens=True)
    batches = [policy.batch(part, usage) for part in parts] if measures else []
    unscale = unscaler(groups, scale)

    # Everything has been checked.
    created = [row.weight for row, _ in mends if not row.state]
    for row, new in mends:
        row.state.update(new)
        for key in [key for key in new if new[key] is None]:
            del row.state[key]
        state[row.weight] = row.state
    if mends:  # The kernels may now take those rows.
        updates = [Updates(each, method) for each in listed]

    def update(at: int, request: Request) -> None:
        own = [opaque[p] for p in dict.fromkeys(parts[at]) if p in opaque]
        step_by_torchs_class(own, state, method, request)
        updates[at](request)

    if not measures:
        if not policy.measures:
            policy.findings = None
        update(0, Request(scale=scale, found_inf=found_inf))
    else:
        each = [partial(update, at) for at in range(len(parts))]
        findings = policy.run(batches, limits, scale, found_inf, each)
        policy.findings = report = Report(*findings or policy.nothing(groups, limits))
        found_inf = report.skipped
    unscale()

    # On a device a skipped first step leaves state that is as good as none, so we need not wait.
    # torch's SGD has no count by which to tell that, and must not gain one.
    is_torchs = method.storage == TORCH_STORAGE
    if created and found_inf is not None and (is_torchs or found_inf.is_cpu) and found_inf:
        for weight in created:
            del state[weight]
    elif is_torchs:
        for row, _ in mends:
            if not method.rule.counts(row.group):
                row.state.pop("step", None)
