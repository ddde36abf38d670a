"""The options, histories and skips that `Clipper` and the optimizers share."""

import warnings
from collections.abc import Callable, Mapping
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastclip import _torch
from fastclip._arguments import as_bound, as_count, as_limit, as_number
from fastclip._backends.batch import (
    Batch,
    Findings,
    Request,
    Resident,
    Scalar,
    Update,
    Usage,
    decide_in_torch,
    is_limit,
)
from fastclip._backends.gpu import is_capturing
from fastclip._lists import batch_of
from fastclip._policy.skips import Skips
from fastclip._policy.thresholds import History, Threshold

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Limit = float | Tensor | Threshold | None

_HISTORIES = {"threshold": "max_norm", "skip_threshold": "skip_above"}
"""The request's field for each key of the saved state."""


def _in_request(limit: Limit, name: str) -> Scalar | History:
    if isinstance(limit, Threshold):
        return History(limit, skips=name == "skip_above")
    return inf if limit is None else as_limit(limit, name)


def names_in(optimizer: Any) -> list[tuple[str, Tensor]]:
    """An optimizer's parameters, by name if it was given names."""
    return [
        (group["param_names"][i] if "param_names" in group else f"parameter {i} of group {g}", each)
        for g, group in enumerate(optimizer.param_groups)
        for i, each in enumerate(group["params"])
    ]


class Policy:
    def __init__(
        self,
        max_norm: Limit,
        norm_type: float | str,
        clip_value: float | None,
        skip_above: Limit,
        max_skips: int | None,
        process_group: "ProcessGroup | None",
    ) -> None:
        if max_skips is not None:
            max_skips = as_count(max_skips, "max_skips", least=0)
        self.skips, self.process_group = Skips(max_skips), process_group
        self.has_others = any(each is not None for each in (clip_value, skip_above, max_skips))
        self.request = Request(
            order=as_number(norm_type, "norm_type"),
            clip_value=inf if clip_value is None else as_bound(clip_value, "clip_value"),
            skip_above=_in_request(skip_above, "skip_above"),
            skips=self.skips,
        )
        self.skip_above = skip_above
        self.max_norm: Limit = None
        self.set_max_norm(max_norm)

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that a pickle does not depend on the layout of a request."""
        fields = ("order", "clip_value", "max_norm", "skip_above")
        own = ("skips", "process_group", "has_others", "max_norm", "skip_above")
        request = {name: getattr(self.request, name) for name in fields}
        return {"request": request, **{name: getattr(self, name) for name in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The request has views of the user's tensors, and pickle gives a view memory of its own.
        limits = {n: as_limit(state[n]) for n in _HISTORIES.values() if torch.is_tensor(state[n])}
        request = Request(**state["request"] | limits, skips=state["skips"])
        vars(self).update(state, request=request)
        self._derive()

    def set_max_norm(self, max_norm: Limit) -> None:
        """A threshold keeps its history only if it is the very one that was set before."""
        if max_norm is not self.max_norm:
            self.request = self.request._replace(max_norm=_in_request(max_norm, "max_norm"))
            self.max_norm = max_norm
        self._derive()

    def _derive(self) -> None:
        request = self.request
        clamps = is_limit(request.clip_value)
        self.measures = self.has_others or self.max_norm is not None
        self.device: torch.device | None = None
        self.usage = Usage(request.order, grads=True, writes=True, clamps=clamps, once=True)
        self.changes = clamps or is_limit(request.max_norm)
        """Whether it may change gradients that have no loss scale."""

    def follow(self, device: torch.device) -> None:
        """Moves the histories and the counts."""
        if device.type == "meta":
            return
        for each in (self.skips, self.request.max_norm, self.request.skip_above):
            if isinstance(each, Resident) and each.state.device != device:
                if not torch.compiler.is_compiling() and is_capturing(device):
                    raise RuntimeError(
                        "the histories and counts must move to this GPU, which each replay of a "
                        "CUDA graph would do again: take one step before the capture"
                    )
                each.follow(device)
        self.device = device

    def check(self, parameters: list[Tensor]) -> None:
        if self.process_group is None and _torch.has_fsdp1_shards(parameters):
            raise ValueError(
                "FSDP has sharded these parameters, so their norm would be one rank's. Pass "
                "process_group=model.process_group."
            )

    def batch(
        self, parameters: list[Tensor], usage: Usage, outs: list[Tensor] | None = None
    ) -> Batch | None:
        self.check(parameters)
        return batch_of(parameters, usage, self.process_group, outs)

    def run(
        self,
        batch: Batch,
        scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        update: Update | None = None,
        writes: bool = True,
    ) -> Findings:
        """One step of the policy. ``found_inf`` is what a scaler has found already."""
        request, device, group = self.request, batch.device, self.process_group
        # Both come only from GradScaler.step, which lowers its scale on its own rank's word.
        if scale is not None and found_inf is not None and group is not None and group.size() > 1:
            raise RuntimeError(
                "the scaler has looked for an overflow on this rank alone, so the ranks' loss "
                "scales would drift apart. Give it to a Clipper with `process_group`, or call a "
                "ShardedGradScaler's unscale_(optimizer) before its step(optimizer)."
            )
        if device != self.device:
            self.follow(device)
            if device.type == "meta":
                request = Request(request.order, clip_value=request.clip_value)
        if scale is not None or found_inf is not None or not writes:
            order, _, clip_value, max_norm, skip_above, _, _, skips, _ = request
            request = Request(
                order, scale, clip_value, max_norm, skip_above, found_inf, None, skips, writes
            )
        return batch.run(request, update)

    def nothing(self, parameters: list[Tensor]) -> Findings:
        """The findings when there is no gradient. They leave no trace."""
        device = parameters[0].device if parameters else self.skips.state.device
        self.follow(device)
        norms = torch.zeros(2, dtype=torch.float32, device=device)
        return decide_in_torch(Request(max_norm=self.request.max_norm), norms, torch.float32)

    def skipped_steps(self) -> Tensor:
        return self.skips.state[0].clone()

    def save(self) -> dict[str, Any]:
        limits = {key: getattr(self.request, name) for key, name in _HISTORIES.items()}
        saved = {key: h.save() if isinstance(h, History) else None for key, h in limits.items()}
        return saved | {"skips": self.skips.save()}

    def loader(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        """Checks all of ``saved``, and returns the function that loads it.

        The options stay. A history for another threshold is left out, with a warning.
        """
        counts = self.skips.check(saved.get("skips", [0, 0]))
        histories = []
        for key, name in _HISTORIES.items():
            own, theirs = getattr(self.request, name), saved.get(key)
            if theirs is not None and not (isinstance(own, History) and own.fits(theirs)):
                warnings.warn(
                    f"the saved history of `{name}` is for another threshold, and is left out",
                    stacklevel=3,
                )
                theirs = None
            if isinstance(own, History):
                histories.append((own, own.checked(theirs)))

        def load() -> None:
            self.skips.load(counts)
            for history, state in histories:
                history.state.copy_(state)

        return load
