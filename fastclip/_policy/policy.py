"""The options, histories and skips by which gradients are judged."""

import json
import warnings
from collections.abc import Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastclip import _migrations, _torch
from fastclip._arguments import as_bound, as_count, as_limit, as_number, refuse_zero
from fastclip._backends.batch import (
    KERNEL_ORDERS,
    Batch,
    Findings,
    Limits,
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
from fastclip._lists.grouped import run_groups
from fastclip._policy.groups import Groups, parameters_in
from fastclip._policy.result import ClipResult
from fastclip._policy.skips import Skips
from fastclip._policy.thresholds import History, Threshold

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Limit = float | Tensor | Threshold | None

DEFAULTS: dict[str, Any] = {
    "max_norm": None,
    "norm_type": 2.0,
    "clip_value": None,
    "skip_above": None,
    "max_skips": None,
}
_HISTORIES = {"threshold": "max_norm", "skip_threshold": "skip_above"}
"""The option for each key of the saved state."""


class Policy:
    def __init__(
        self,
        options: Mapping[str, Any],
        process_group: "ProcessGroup | None" = None,
        *,
        always: bool = True,
    ) -> None:
        """Unless ``always``, it measures only while it has an option that needs the norm."""
        self.process_group, self.always, self.skips = process_group, always, Skips()
        self.options, self.request = DEFAULTS, Request()
        self.borrowed: Mapping[str, Any] = {}
        """A trainer's limit, for an option that is None."""
        self.is_partial = False
        """Whether other ranks are known to hold the rest of the parameters."""
        self.on_devices: set[History] = set()
        """Those that have been replaced too, since a CUDA graph may still write to them."""
        self.groups_checked = 0
        """How many an optimizer had at its last `check`, which is too slow for every step."""
        self.device: torch.device | None = None
        self.findings: Findings | ClipResult | None = None
        self.assign(options)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("options", "process_group", "always")}
        return own | {"saved": self.save_plainly()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.policy(state)
        Policy.__init__(self, state["options"], state["process_group"], always=state["always"])
        self.load(state["saved"])

    def _in_request(self, name: str, limit: Limit) -> Scalar | History:
        if not isinstance(limit, Threshold):
            refuse_zero(fixed := as_limit(_or_inf(limit), name), name)
            return fixed
        if limit is self.options[name]:
            return getattr(self.request, name)
        return History(limit, skips=name == "skip_above")

    def assign(self, changes: Mapping[str, Any]) -> None:
        """Checks every option before it changes one."""
        options = {**self.options, **changes}
        used = options | {name: x for name, x in self.borrowed.items() if options[name] is None}
        most = None if used["max_skips"] is None else as_count(used["max_skips"], "max_skips", 0)
        refuse_zero(bound := as_bound(_or_inf(used["clip_value"]), "clip_value"), "clip_value")
        before = self.request.max_norm, self.request.skip_above
        self.request = request = Request(
            order=as_number(used["norm_type"], "norm_type"),
            clip_value=bound,
            max_norm=self._in_request("max_norm", used["max_norm"]),
            skip_above=self._in_request("skip_above", used["skip_above"]),
            skips=self.skips,
        )
        self.options, self.device, clamps = options, None, is_limit(request.clip_value)
        self.skips.allow(most)
        self.on_devices.update(h for h in before if isinstance(h, History) and not h.state.is_cpu)
        self.measures = self.always or needs_norm(options)
        self.is_local = self.process_group is None and request.order in KERNEL_ORDERS
        self.usage = Usage(request.order, grads=True, writes=True, clamps=clamps, once=True)
        self.changes = clamps or is_limit(request.max_norm)
        """Whether it may change gradients that have no loss scale."""

    def borrow(self, options: Mapping[str, Any]) -> None:
        if options != self.borrowed:
            self.borrowed = options
            self.assign({})

    def last_clip(self) -> ClipResult | None:
        if self.findings is not None and not isinstance(self.findings, ClipResult):
            self.findings = ClipResult(self.findings)
        return self.findings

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

    def check(self, groups: Groups) -> None:
        """Raises if the norm would be one rank's."""
        if self.process_group is not None:
            return
        if self.is_partial:
            raise ValueError(
                "under ZeroRedundancyOptimizer the norm would be one rank's. It keeps "
                "`process_group` for itself, so bind that to the class with functools.partial."
            )
        if _torch.is_distributed() and _torch.has_fsdp1_shards(parameters_in(groups)):
            raise ValueError(
                "FSDP has sharded these parameters, so their norm would be one rank's. Pass "
                "process_group=model.process_group."
            )

    def batch(
        self, parameters: list[Tensor], usage: Usage, outs: list[Tensor] | None = None
    ) -> Batch | None:
        return batch_of(parameters, usage, self.process_group, outs)

    def request_on(
        self,
        device: torch.device,
        scale: Tensor | None,
        found_inf: Tensor | None,
        *,
        writes: bool = True,
    ) -> Request:
        request = self.request
        if device is not self.device and device != self.device:
            self.follow(device)
            if device.type == "meta":
                request = Request(request.order, clip_value=request.clip_value)
        if scale is found_inf is None and writes:
            return request
        order, _, clip_value, max_norm, skip_above, _, _, skips, _ = request
        return Request(
            order, scale, clip_value, max_norm, skip_above, found_inf, None, skips, writes
        )

    def run(
        self,
        batches: Sequence[Batch | None],
        limits: Limits | None,
        scale: Tensor | None,
        found_inf: Tensor | None,
        updates: Sequence[Update] | None = None,
        *,
        writes: bool = True,
    ) -> Findings | None:
        """Judges one batch, or one for each of ``limits``. None if there is no gradient."""
        for first in batches:
            if first is not None:
                break
        else:
            return None
        request = self.request_on(first.device, scale, found_inf, writes=writes)
        if limits is not None:
            return run_groups(batches, limits, request, updates)
        return first.run(request, None if updates is None else updates[0])

    def nothing(self, groups: Groups, limits: Limits | None = None) -> Findings:
        """The findings when there is no gradient. They leave no trace."""
        parameters = parameters_in(groups)
        device = parameters[0].device if parameters else self.skips.state.device
        self.follow(device)
        shape = (2,) if limits is None else (len(limits), 2)
        norms = torch.zeros(shape, dtype=torch.float32, device=device)
        return decide_in_torch(Request(max_norm=self.request.max_norm), norms, norms.dtype, limits)

    def save(self) -> dict[str, Any]:
        limits = {key: getattr(self.request, name) for key, name in _HISTORIES.items()}
        saved = {key: h.save() if isinstance(h, History) else None for key, h in limits.items()}
        return saved | {"skips": self.skips.save()}

    def save_plainly(self) -> dict[str, Any]:
        """The same, as values that JSON can hold."""
        return json.loads(json.dumps(self.save(), default=Tensor.tolist))

    def load(self, saved: Mapping[str, Any]) -> None:
        """All or nothing. The options stay, and another threshold's history is left out."""
        states = [(self.skips.state, self.skips.checked(saved.get("skips", [0, 0])))]
        for key, name in _HISTORIES.items():
            own, theirs = getattr(self.request, name), saved.get(key)
            if theirs is not None and not (isinstance(own, History) and own.fits(theirs)):
                warnings.warn(
                    f"the saved history of `{name}` is for another threshold, and is left out",
                    stacklevel=3,
                )
                theirs = None
            if isinstance(own, History):
                states.append((own.state, own.checked(theirs)))
        copy_together(states)


def _or_inf(value: Any) -> Any:
    return inf if value is None else value


def needs_norm(options: Mapping[str, Any]) -> bool:
    return any(options[name] is not None for name in DEFAULTS if name != "norm_type")


def copy_together(pairs: Sequence[tuple[Tensor, Any]]) -> None:
    """Writes each value into its tensor in one call, which Ctrl-C cannot split."""
    if pairs:
        owns = [own.detach() for own, _ in pairs]
        values = [torch.as_tensor(x).detach().to(own).reshape(own.shape) for own, x in pairs]
        torch._foreach_copy_(owns, values)
