"""A run's state on disk: a file of `torch.save`, which is a zip with a CRC for each part."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from fastclip._migrations import policy_run
from policy.errors import writing

NAME = "checkpoint.pt"
FORMAT_VERSION = 7
FORMATS = range(1, FORMAT_VERSION + 1)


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
    if not isinstance(state, dict) or state.get("format_version") not in FORMATS:
        raise ValueError(f"it is not a checkpoint of format 1 to {FORMAT_VERSION}")
    return policy_run(state)
