"""A run's state on disk: a file of `torch.save`, which is a zip with a CRC for each part."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from policy.errors import writing

NAME = "checkpoint.pt"
FORMAT_VERSION = 4


def is_intact(data: bytes) -> bool:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return False
    archive = zipfile.ZipFile(io.BytesIO(data))
    # No CRC covers the attributes, and torch leaves a part unread if they call it a folder.
    return not archive.testzip() and not any(part.external_attr for part in archive.infolist())


def save(directory: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**state, "format_version": FORMAT_VERSION}, buffer)
    # Renamed into place, so that a run killed while saving keeps its last checkpoint.
    partial = directory / f"{NAME}.partial"
    with writing(directory / NAME):
        partial.write_bytes(buffer.getvalue())
        partial.replace(directory / NAME)


def load(directory: Path) -> dict[str, Any]:
    data = (directory / NAME).read_bytes()
    if not is_intact(data):
        raise ValueError("it is damaged")
    state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    if not isinstance(state, dict) or state.get("format_version") not in (1, 2, 3, FORMAT_VERSION):
        raise ValueError(f"it is not a checkpoint of format 1 to {FORMAT_VERSION}")
    if state["format_version"] == 1:
        state = from_format_1(state)
    if state["format_version"] < 3:
        state["settings"] |= {"clip": "step", "max_lr": 0.0}
    return state


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """It had one rank and no CNN, and kept RAT's memory as a vector beside the optimizer."""
    settings, method = state["settings"], state["method"]
    settings["memory"] = "gradient" if settings.pop("kaczmarz") else "none"
    settings |= dict.fromkeys(("shared", "state_std", "tensorboard"), False)
    settings |= dict.fromkeys(("evaluate", "episodes", "momentum"), 0)
    settings |= {"flatten": True, "actions": "clip", "max_observation": 10.0}
    if settings["algo"] == "rat" and (previous := method.pop("previous")) is not None:
        weights = list(state["actor"].values())
        parts = previous.split([weight.numel() for weight in weights])
        method["optimizer"]["state"] = {
            i: {"applied_gradient": part.view_as(weights[i])} for i, part in enumerate(parts)
        }
    return {**state, "other_ranks": []}
