"""A batch for each of an optimizer's groups, where groups have limits of their own."""

from collections.abc import Sequence

import torch

from fastclip._backends.batch import (
    Batch,
    Limits,
    Report,
    Request,
    Update,
    decide_in_torch,
    empty_norm,
    group_requests,
    to_device,
    widest,
    working_dtype,
)
from fastclip._backends.reference import norm_dtype


def run_groups(
    batches: Sequence[Batch | None],
    limits: Limits,
    request: Request,
    updates: Sequence[Update] | None,
) -> Report:
    """`Batch.run` with one skip for all, and a factor for each. None stands for no gradients."""
    present = [batch for batch in batches if batch is not None]
    device = present[0].device
    nothing = torch.full((2,), empty_norm(request.order), dtype=widest(device), device=device)
    for batch in present:
        batch.groups = len(batches)
    norms = [
        nothing if batch is None else to_device(batch.measure(request).to(nothing.dtype), device)
        for batch in batches
    ]
    dtype = working_dtype(norm_dtype([batch.dtype for batch in present]))
    report = decide_in_torch(request, torch.stack(norms), dtype, limits)
    for i, each in enumerate(group_requests(request, report, limits, steps=updates is not None)):
        if updates is not None:
            updates[i](each)
        elif (own := batches[i]) is not None:
            own.transform(each)
    return report
