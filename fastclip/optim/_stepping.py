"""Steps an optimizer, or leaves it exactly as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from fastclip import _torch
from fastclip._backends.batch import Batch, Request, Update
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.reference import Scaling
from fastclip.optim import _optimizers as optim

# Below this many elements the gradients are still in cache, and writing them costs no more than
# handing the factor over.
_HANDOVER_FROM = 1 << 22

_OURS = (optim.Adam, optim.AdamW, optim.SGD)
_guarded: WeakSet[Optimizer] = WeakSet()


@contextmanager
def shadowing(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives ``owner`` these attributes for the length of a block."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def is_fused(optimizer: Any) -> bool:
    """Whether the optimizer reads a ``found_inf`` attribute on the device, as under GradScaler.

    The flag must be its own: a wrapper that forwards reads would not forward that attribute.
    """
    return (
        isinstance(optimizer, Optimizer)
        and vars(optimizer).get("_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
    )


def guard_state(optimizer: Optimizer) -> None:
    """Makes a fused optimizer forget the state that a skipped step created.

    Fused SGD would otherwise go on with an uninitialised momentum. Hooks also cover the users who
    step through ``scaler.step``. They wait for the device only on a step that creates state.
    """
    if not is_fused(optimizer) or isinstance(optimizer, _OURS) or optimizer in _guarded:
        return
    _guarded.add(optimizer)
    stateless: list[Tensor] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        if getattr(optimizer, "found_inf", None) is not None:
            stateless[:] = [
                parameter
                for group in optimizer.param_groups
                for parameter in group["params"]
                if parameter.grad is not None and not optimizer.state.get(parameter)
            ]

    def after(optimizer: Optimizer, *_: Any) -> None:
        created = [parameter for parameter in stateless if optimizer.state.get(parameter)]
        stateless.clear()
        if created and getattr(optimizer, "found_inf", False):
            for parameter in created:
                del optimizer.state[parameter]

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)


def _is_unwatched(optimizer: Optimizer) -> bool:
    """Whether no hook of the user's would see the gradients before they are clipped."""
    return _torch.pre_hooks(optimizer) == (optimizer in _guarded)


def lends_to(optimizer: Any) -> bool:
    """Whether this is an optimizer of ours that can run a Clipper's policy for want of its own."""
    return type(optimizer) in _OURS and not (
        optimizer._policy.measures
        or optimizer.defaults["differentiable"]
        or not _is_unwatched(optimizer)
    )


class Handover:
    """Leaves a clip's multiplication to a fused optimizer, which reads the gradients anyway."""

    divisor: Tensor | None = None
    """What the optimizer must divide the gradients by, once they have been left as they were."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def update_for(self, batch: Batch) -> Update | None:
        """None unless handing over has been measured to pay. A CpuBatch has no overlaps."""
        optimizer = self.optimizer
        if not (
            type(batch) is CpuBatch
            and batch.tensors.numel >= _HANDOVER_FROM
            and type(optimizer) in (Adam, AdamW)
            and is_fused(optimizer)
            and _is_unwatched(optimizer)
            and all(grad.dtype is torch.float32 for grad in batch.tensors.sources)
        ):
            return None

        def update(request: Request) -> None:
            factor = Scaling.of(request).factor
            assert factor is not None
            divisor = ((1.0 if request.scale is None else request.scale) / factor).float()
            if request.clip_value == inf and 0 < float(divisor) < inf and divisor != 1:
                self.divisor = divisor
            else:
                batch.transform(request)

        return update


def step_unless(
    skipped: Tensor, optimizer: Any, step: Callable[[], object], divisor: Tensor | None
) -> None:
    """``step`` is the optimizer's. ``divisor`` is a `Handover`'s."""
    # Reading `skipped` would wait for the device.
    if not skipped.is_cpu and (isinstance(optimizer, _OURS) or is_fused(optimizer)):
        guard_state(optimizer)
        with shadowing(optimizer, found_inf=skipped.float()):
            step()
    elif skipped:
        return
    elif divisor is None:
        step()
    else:
        with shadowing(optimizer, grad_scale=divisor):
            step()
