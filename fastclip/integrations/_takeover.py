"""What the callbacks share: the options, the saved state and the logged figures."""

from math import inf
from typing import Any

from torch import Tensor

from fastclip import _migrations
from fastclip._arguments import as_count
from fastclip._policy.options import HasPolicy
from fastclip._policy.policy import DEFAULTS, Limit, Policy
from fastclip._policy.result import ClipResult
from fastclip._rules import Storage
from fastclip.integrations._run import Run, is_set

_FORMAT_VERSION = 2
_LOGGED = ("total_norm", "max_norm", "final_norm")


class Takeover(HasPolicy):
    """
    Args:
        max_norm: a number, a one-element tensor, a :class:`fastclip.Percentile` or a
            :class:`fastclip.ZScore`. None takes the trainer's own limit.
        norm_type: the order of the norm.
        clip_value: the largest magnitude of an element, applied before the norm.
        skip_above: a limit of the same kinds. A step whose norm is above it is skipped, as a step
            whose gradients are not finite always is.
        max_skips: more skipped steps in a row than this raise ``RuntimeError``. Without it, the
            50th in a row warns.
        depth: also log the norm of each module this deep in the model, before the clip.
        master_weights: as for the optimizers of :mod:`fastclip.optim`. So is ``state_bits``.
    """

    last_clip: ClipResult | None
    """What the last step found. None before the first."""

    def __init__(
        self,
        max_norm: Limit = None,
        *,
        norm_type: float | str = 2.0,
        clip_value: float | None = None,
        skip_above: Limit = None,
        max_skips: int | None = None,
        depth: int | None = None,
        master_weights: bool = False,
        state_bits: int | None = None,
    ) -> None:
        given = max_norm, norm_type, clip_value, skip_above, max_skips
        self._policy = Policy(dict(zip(DEFAULTS, given, strict=True)))
        Storage.checked(master_weights, state_bits)
        self._storage = {"master_weights": master_weights, "state_bits": state_bits}
        self.depth, self.last_clip = None if depth is None else as_count(depth, "depth"), None
        self._run: Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        lent = "log", "log_dict"  # By Lightning, and with them would go its whole module.
        return {key: each for key, each in vars(self).items() if key not in lent} | {"_run": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.callback(state))

    @property
    def _judge(self) -> Policy:
        return self._policy if self._run is None else self._run.judge

    def _assign(self, name: str, value: Any) -> None:
        if self._judge is not self._policy and is_set(name, value):
            raise ValueError(f"the optimizer clips for itself: assign to its `{name}` instead")
        super()._assign(name, value)

    @property
    def skipped_steps(self) -> Tensor:
        """A 0-d count of the skipped steps, with those before a resumed checkpoint."""
        return self._judge.skips.total()

    def state_dict(self) -> dict[str, Any]:
        """The histories and the skip counts, as values that JSON can hold."""
        return {"format_version": _FORMAT_VERSION, **self._policy.save_plainly()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what either callback saved. The options stay those of the constructor."""
        _migrations.check_format(state_dict, "ClipCallback", "skips", _FORMAT_VERSION)
        self._policy.load(state_dict)

    def _start(self, trainer: Any) -> Run:
        self._release()
        self._run = Run(trainer, self._policy, self._storage)
        return self._run

    def _release(self) -> None:
        """Leaves the trainer as it was, and keeps nothing of it."""
        if self._run is not None:
            self._run.close()
            self._run = None

    def _figures(self) -> dict[str, float]:
        figures = {}
        if self.last_clip is not None:
            found = self.last_clip.to_dict()
            if found["max_norm"] == inf:  # Strict JSON has no such number.
                del found["max_norm"]
            figures = {f"clip/{name}": found[name] for name in _LOGGED if name in found}
        figures["clip/skipped_steps"] = int(self.skipped_steps)
        if self._run is not None and (stats := self._run.stats) is not None:
            norms = zip(stats.names, stats.norm.tolist(), strict=True)
            figures |= {f"clip/{name}/norm": norm for name, norm in norms}
        return figures
