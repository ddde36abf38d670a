"""Limits that follow the recent norms: their settings, and csrc/threshold.h in plain torch."""

import math
from array import array
from collections.abc import Mapping
from math import inf
from typing import Any

import torch
from torch import Tensor

from fastclip._arguments import as_bound, as_count, as_number
from fastclip._backends.batch import AdaptiveLimit

# Each step reads and moves the whole window.
_LONGEST_WINDOW = 1_000_000


class Threshold:
    """The base of :class:`Percentile` and :class:`ZScore`, for type annotations.

    It holds only settings. The history belongs to whatever it is given to, so it can be shared.
    """

    _name: str

    def _settings(self) -> tuple[float, ...]:
        raise NotImplementedError

    def _first_state(self) -> list[float]:
        raise NotImplementedError

    def _is_possible(self, state: Tensor) -> bool:
        """Whether some run could have come to this finite state."""
        raise NotImplementedError

    def _limit(self, state: Tensor, norm: Tensor) -> Tensor:
        raise NotImplementedError

    def _next_state(self, state: Tensor, norm: Tensor) -> Tensor:
        raise NotImplementedError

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
        self._window = as_count(window, "window")
        if self._window > _LONGEST_WINDOW:
            raise ValueError(f"`window` must be at most {_LONGEST_WINDOW:,}, not {window:,}")
        self._initial = as_bound(initial, "initial")
        self._low, self._high = as_bound(low, "low"), as_bound(high, "high")
        if self._low > self._high:
            raise ValueError(f"`low` ({low}) must not be above `high` ({high})")

    def _settings(self) -> tuple[float, ...]:
        return 0.0, self._q, self._initial, self._low, self._high

    def _first_state(self) -> list[float]:
        return [-1.0] * self._window  # Oldest first. No norm is negative, so these slots are empty.

    def _is_possible(self, state: Tensor) -> bool:
        return bool((state[: int((state < 0).sum())] == -1).all())

    def _limit(self, state: Tensor, norm: Tensor) -> Tensor:
        position = self._q / 100 * (self._window - 1)
        ranked = torch.msort(state)
        below, above = ranked[math.floor(position)], ranked[math.ceil(position)]
        percentile = below + (above - below) * (position - math.floor(position))
        return torch.where(
            state[0] < 0, self._initial, torch.clamp(percentile, self._low, self._high)
        )

    def _next_state(self, state: Tensor, norm: Tensor) -> Tensor:
        return torch.cat([state[1:], norm[None]])


class ZScore(Threshold):
    """Clips only spikes, after ZClip. Give it as ``max_norm`` or ``skip_above``.

    It tracks a running mean ``m`` and variance ``v`` of the norm. A norm ``s > z`` deviations above
    the mean is clipped to ``m + z**2 * sqrt(v) / s``. A spike enters the averages as ``z``
    deviations, so they ignore a lone one and catch up with a lasting rise.

    Args:
        alpha: the decay of the averages, from 0 to 1.
        z: how many deviations make a spike.
        warmup: how many norms seed the averages. Only ``high`` applies meanwhile.
        high: a limit that always applies.
    """

    _name = "ZScore"

    def __init__(
        self, *, alpha: float = 0.97, z: float = 2.5, warmup: int = 25, high: float = inf
    ) -> None:
        self._alpha, self._z = as_number(alpha, "alpha"), as_number(z, "z")
        if not 0 <= self._alpha <= 1:
            raise ValueError(f"`alpha` must be from 0 to 1, not {alpha}")
        if not 0 < self._z < inf:
            raise ValueError(f"`z` must be positive and finite, not {z}")
        self._warmup = as_count(warmup, "warmup")
        self._high = as_bound(high, "high")

    def _settings(self) -> tuple[float, ...]:
        return 1.0, self._alpha, self._z, float(self._warmup), self._high

    def _first_state(self) -> list[float]:
        return [0.0, 0.0, 0.0]  # Count, mean, variance.

    def _is_possible(self, state: Tensor) -> bool:
        count, mean, variance = state.tolist()
        has_norms_enough = (count >= 1 or mean == 0) and (count >= 2 or variance == 0)
        return min(count, mean, variance) >= 0 and count.is_integer() and has_norms_enough

    def _limit(self, state: Tensor, norm: Tensor) -> Tensor:
        count, mean, deviation = state[0], state[1], torch.sqrt(state[2])
        score = (norm - mean) / (deviation + 1e-6)
        spike = (count >= self._warmup) & (score > self._z)
        limit = mean + deviation * (self._z * self._z) / torch.where(spike, score, 1.0)
        return torch.where(spike, torch.clamp(limit, 0.0, self._high), self._high)

    def _next_state(self, state: Tensor, norm: Tensor) -> Tensor:
        count, mean, variance = state[0] + 1, state[1], state[2]
        # Welford's update, in which a mean and a population variance need no stored norms.
        seed_mean = mean + (norm - mean) / count
        seed_variance = variance + ((norm - mean) * (norm - seed_mean) - variance) / count

        ceiling = mean + (torch.sqrt(variance) + 1e-6) * self._z
        capped = torch.where(norm < ceiling, norm, ceiling)
        mean = mean * self._alpha + capped * (1 - self._alpha)
        variance = variance * self._alpha + (capped - mean) * (capped - mean) * (1 - self._alpha)

        seeding = count <= self._warmup
        return torch.stack(
            [
                count,
                torch.where(seeding, seed_mean, mean),
                torch.where(seeding, seed_variance, variance),
            ]
        )


class History(AdaptiveLimit):
    """One policy's record under a threshold."""

    def __init__(self, rule: Threshold) -> None:
        self.__setstate__((rule, rule._first_state()))

    def __getstate__(self) -> tuple[Threshold, list[float]]:
        return self.rule, self.state.tolist()

    def __setstate__(self, saved: tuple[Threshold, list[float]]) -> None:
        self.rule, self.settings = saved[0], saved[0]._settings()
        self._start(array("d", saved[1]), torch.float64)

    def limit(self, norm: Tensor) -> Tensor:
        return self.rule._limit(self.state, norm.to(self.state.dtype))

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
        same_rule = self.rule_in(saved) == self.rule._name
        return same_rule and torch.as_tensor(saved["state"]).shape == self.state.shape

    def checked(self, saved: Mapping[str, Any] | None) -> Tensor:
        """The state to load, from one that `fits`. None stands for no norms at all."""
        first = torch.tensor(self.rule._first_state(), dtype=torch.float64, device="cpu")
        if saved is None:
            return first
        state = torch.as_tensor(saved["state"], dtype=torch.float64, device="cpu").detach()
        if not state.isfinite().all():
            raise ValueError("the saved history is not finite")
        if not self.rule._is_possible(state):
            raise ValueError(f"no run under {self.rule} could have made the saved history")
        # Format 1 recorded norms of zero. A mean of nothing else would zero the next gradient.
        return first if isinstance(self.rule, ZScore) and state[1] == 0 else state
