"""Troubles with the data, counted on a device and told to the host without a wait."""

from __future__ import annotations

import torch
from torch import Tensor

from fastclip._backends.gpu import is_capturing


class _Tally:
    """Counts only grow, so a later solve cannot overwrite what the host has yet to see."""

    @torch.inference_mode(mode=False)
    def __init__(self, like: Tensor) -> None:
        self.counts = torch.zeros_like(like, dtype=torch.int32)
        self.mirror = torch.zeros(
            len(like), dtype=torch.int32, device="cpu", pin_memory=like.is_cuda
        )
        self.seen = [0] * len(like)


_tallies: dict[torch.device, _Tally] = {}


def note(troubles: Tensor) -> None:
    """Count a vector of flags. A graph that captures this counts at each replay."""
    device = troubles.device
    if type(troubles) is not Tensor or troubles.is_meta:  # It has no values.
        return
    if device not in _tallies:
        if is_capturing(device):  # The graph would own the counts, and zero them at each replay.
            return
        _tallies[device] = _Tally(troubles)
    tally = _tallies[device]
    tally.mirror.copy_(tally.counts.add_(troubles), non_blocking=True)


def news(device: torch.device) -> list[bool] | None:
    """Which flags have reached the host since the last call. None if none was ever noted."""
    if (tally := _tallies.get(device)) is None:
        return None
    seen, tally.seen = tally.seen, tally.mirror.tolist()
    return [now != before for now, before in zip(tally.seen, seen, strict=True)]
