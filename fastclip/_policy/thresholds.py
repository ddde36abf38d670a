"""Limits that follow the recent norms: their settings, and csrc/threshold.h in plain torch."""

import math
from array import array
from collections.abc import Mapping
from math import inf
from typing import Any

import torch
from torch import Tensor

from fastclip import _migrations
from fastclip._arguments import as_bound, as_count, as_number, refuse_zero
from fastclip._backends.batch import AdaptiveLimit

# Each step reads and moves the whole window.
_LONGEST_WINDOW = 1_000_000

# The constants of `ZScore` in csrc/threshold.h.
_SEEDS, _OUTLIER, _BURST, _TO_DEVIATION = 4, 2.5, 10, 1.4826


def _as_window(value: int, name: str) -> int:
    count = as_count(value, name)
    if count > _LONGEST_WINDOW:
        raise ValueError(f"`{name}` must be at most {_LONGEST_WINDOW:,}, not {value:,}")
    return count


def _as_ceiling(value: float, name: str) -> float:
    refuse_zero(bound := as_bound(value, name), name, instead="math.inf")
    return bound


def _root(variance: Tensor) -> Tensor:
    """torch's real square root on a CPU can miss the last bit, and its complex one does not."""
    if variance.is_cpu and not torch.compiler.is_compiling():
        return torch.sqrt(variance + 0j).real
    return torch.sqrt(variance)


def _percentile(norms: Tensor, q: float) -> Tensor:
    position = q / 100 * (len(norms) - 1)
    ranked = torch.msort(norms)
    below, above = ranked[math.floor(position)], ranked[math.ceil(position)]
    return below + (above - below) * (position - math.floor(position))


class Threshold:
    """The base of :class:`Percentile` and :class:`ZScore`, for type annotations.

    It holds only settings. The history belongs to whatever it is given to, so it can be shared.
    Thresholds with the same settings are equal.
    """

    _name: str

    def _settings(self, *, skips: bool) -> tuple[float, ...]:
        raise NotImplementedError

    def _first_state(self) -> list[float]:
        raise NotImplementedError

    def _fits(self, length: int) -> bool:
        raise NotImplementedError

    def _resumed(self, state: list[float]) -> list[float] | None:
        """What to go on from, given a finite state that fits. None if no run could have made it."""
        raise NotImplementedError

    def _limit(self, state: Tensor, norm: Tensor, *, skips: bool) -> Tensor:
        raise NotImplementedError

    def _next_state(self, state: Tensor, norm: Tensor) -> Tensor:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Threshold):
            return NotImplemented
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._settings(skips=False))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name[1:]}={value}" for name, value in vars(self).items())
        return f"{self._name}({settings})"


class Percentile(Threshold):
    """Clips to a percentile of the previous norms. Give it as ``max_norm`` or ``skip_above``.

    Args:
        q: the percentile, from 0 to 100, with linear interpolation.
        window: how many of the latest norms it is taken over, up to 1,000,000.
        initial: the limit until ``window`` norms are on record.
        low: the smallest limit after that.
        high: the largest limit after that.

    Example:
        >>> clipper = fastclip.Clipper(optimizer, fastclip.Percentile(90, 100, initial=1.0))
    """

    _name = "Percentile"

    def __init__(
        self, q: float, window: int, initial: float, *, low: float = 0.0, high: float = inf
    ) -> None:
        self._q = as_number(q, "q")
        if not 0 <= self._q <= 100:
            raise ValueError(f"`q` must be from 0 to 100, not {q}")
        self._window = _as_window(window, "window")
        self._initial = _as_ceiling(initial, "initial")
        self._low, self._high = as_bound(low, "low"), _as_ceiling(high, "high")
        if self._low > self._high:
            raise ValueError(f"`low` ({low}) must not be above `high` ({high})")

    def _settings(self, *, skips: bool) -> tuple[float, ...]:
        return 0.0, self._q, self._initial, self._low, self._high

    def _first_state(self) -> list[float]:
        return [-1.0] * self._window  # Oldest first. No norm is negative, so these slots are empty.

    def _fits(self, length: int) -> bool:
        return length == self._window

    def _resumed(self, state: list[float]) -> list[float] | None:
        empty = sum(norm < 0 for norm in state)
        return state if state[:empty] == [-1] * empty else None

    def _limit(self, state: Tensor, norm: Tensor, *, skips: bool) -> Tensor:
        percentile = torch.clamp(_percentile(state, self._q), self._low, self._high)
        return torch.where(state[0] < 0, self._initial, percentile)

    def _next_state(self, state: Tensor, norm: Tensor) -> Tensor:
        return torch.cat([state[1:], norm[None]])


class ZScore(Threshold):
    """Clips only spikes, after ZClip. Give it as ``max_norm`` or ``skip_above``.

    It tracks a running mean ``m`` and variance ``v`` of the norm. A norm ``s > z`` deviations above
    the mean is clipped to ``m + z**2 * sqrt(v) / s``. A spike enters the averages as at most 2.5
    deviations, so a burst hardly moves them. After ten in a row they catch up with the rise.

    Args:
        alpha: the decay of the averages, from 0 to 1.
        z: how many deviations make a spike. None is 2.5 as a ``max_norm``, and 10 as a
            ``skip_above``.
        warmup: how many norms seed the averages, up to 1,000,000. Their median and median
            deviation are taken, so a few wild ones do no harm. Only ``high`` applies meanwhile.
        high: a limit that always applies.
    """

    _name = "ZScore"

    def __init__(
        self, *, alpha: float = 0.97, z: float | None = None, warmup: int = 25, high: float = inf
    ) -> None:
        self._alpha, self._z = as_number(alpha, "alpha"), None if z is None else as_number(z, "z")
        if not 0 <= self._alpha <= 1:
            raise ValueError(f"`alpha` must be from 0 to 1, not {alpha}")
        if self._z is not None and not 0 < self._z < inf:
            raise ValueError(f"`z` must be positive and finite, not {z}")
        self._warmup = _as_window(warmup, "warmup")
        self._high = _as_ceiling(high, "high")

    def __setstate__(self, settings: dict[str, Any]) -> None:
        vars(self).update(_migrations.zscore_settings(settings, _LONGEST_WINDOW))

    def _spike_score(self, *, skips: bool) -> float:
        # A clip only shortens a healthy step that it mistakes for a spike, where a skip loses it.
        return self._z or (10.0 if skips else 2.5)

    def _settings(self, *, skips: bool) -> tuple[float, ...]:
        return 1.0, self._alpha, self._spike_score(skips=skips), float(self._warmup), self._high

    def _first_state(self) -> list[float]:
        return [0.0] * (_SEEDS + self._warmup)

    def _fits(self, length: int) -> bool:
        return True  # The saved `warmup` may be another.

    def _resumed(self, state: list[float]) -> list[float] | None:
        state = _migrations.zscore_history(state, self._warmup)
        if len(state) <= _SEEDS or min(state) < 0:
            return None
        count, mean, variance, outliers, *seeds = state
        if not (count.is_integer() and outliers.is_integer()):
            return None
        if count >= len(seeds):
            if mean == 0 or any(seeds):
                return None
            count, seeds = max(count, self._warmup), []
        else:
            seeds, unused = seeds[: int(count)], seeds[int(count) :]
            if any([mean, variance, outliers, *unused]) or not all(seeds):
                return None
            count = min(count, self._warmup - 1)  # A step must be left to end the warm-up.
            seeds = seeds[len(seeds) - int(count) :]
        return [count, mean, variance, outliers, *seeds] + [0.0] * (self._warmup - len(seeds))

    def _limit(self, state: Tensor, norm: Tensor, *, skips: bool) -> Tensor:
        count, mean, deviation = state[0], state[1], _root(state[2])
        z, score = self._spike_score(skips=skips), (norm - mean) / (deviation + 1e-6)
        spike = (count >= self._warmup) & (score > z)
        limit = mean + deviation * (z * z) / torch.where(spike, score, 1.0)
        return torch.where(spike, torch.clamp(limit, 0.0, self._high), self._high)

    def _next_state(self, state: Tensor, norm: Tensor) -> Tensor:
        count, mean, variance, outliers = state[0] + 1, state[1], state[2], state[3]
        padded, cap = _root(variance) + 1e-6, min(self._z or _OUTLIER, _OUTLIER)
        outliers = torch.where(norm > mean + padded * cap, outliers + 1, 0.0)
        capped = torch.minimum(norm, mean + padded * torch.where(outliers > _BURST, outliers, cap))
        mean = mean * self._alpha + capped * (1 - self._alpha)
        variance = variance * self._alpha + (capped - mean) * (capped - mean) * (1 - self._alpha)
        running = torch.stack([mean, variance, outliers])

        # The host does not know the count, so each step also works out the end of the warm-up.
        places = torch.arange(self._warmup, device=state.device)
        seeds = torch.where(places == state[0], norm, state[_SEEDS:])
        median = _percentile(seeds, 50)
        deviation = _percentile((seeds - median).abs(), 50) * _TO_DEVIATION
        seeded = torch.stack([median, deviation * deviation, state[3]])

        is_seeding = count < self._warmup
        averages = torch.where(count == self._warmup, seeded, running)
        averages = torch.where(is_seeding, 0.0, averages)
        return torch.cat([count[None], averages, torch.where(is_seeding, seeds, 0.0)])


class History(AdaptiveLimit):
    """One policy's record under a threshold, which is its ``skip_above`` if it ``skips``."""

    def __init__(self, rule: Threshold, *, skips: bool = False) -> None:
        self.rule, self.skips, self.settings = rule, skips, rule._settings(skips=skips)
        self._start(array("d", rule._first_state()), torch.float64)

    def limit(self, norm: Tensor) -> Tensor:
        return self.rule._limit(self.state, norm.to(self.state.dtype), skips=self.skips)

    def record(self, norm: Tensor, recorded: Tensor) -> None:
        state = self.rule._next_state(self.state, norm.to(self.state.dtype))
        self.state.copy_(torch.where(recorded, state, self.state))

    def save(self) -> dict[str, Any]:
        return {"rule": self.rule._name, "state": self.state.clone()}

    @staticmethod
    def rule_in(saved: object) -> str:
        if not (isinstance(saved, Mapping) and isinstance(saved.get("state"), Tensor | list)):
            raise ValueError("the saved history is not a threshold's")
        return str(saved.get("rule"))

    def fits(self, saved: Mapping[str, Any]) -> bool:
        if self.rule_in(saved) != self.rule._name:
            return False
        state = torch.as_tensor(saved["state"])
        return state.dim() == 1 and self.rule._fits(len(state))

    def checked(self, saved: Mapping[str, Any] | None) -> Tensor:
        """The state to load, from one that `fits`. None stands for no norms at all."""
        state: list[float] | None = self.rule._first_state()
        if saved is not None:
            numbers = torch.as_tensor(saved["state"], dtype=torch.float64, device="cpu")
            if not numbers.isfinite().all():
                raise ValueError("the saved history is not finite")
            if (state := self.rule._resumed(numbers.tolist())) is None:
                raise ValueError(f"no run under {self.rule} could have made the saved history")
        return torch.tensor(state, dtype=torch.float64, device="cpu")
