"""The version stamp on saved state."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1


def check_format(state: Any, owner: str, key: str, newest: int = FORMAT_VERSION) -> None:
    """Raises unless ``state`` has a version from 1 to ``newest``, and holds ``key``."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > newest:
        raise ValueError(
            f"this {owner} state has format version {version}, and this fastclip reads up to "
            f"{newest}: upgrade fastclip"
        )
    if version not in range(1, newest + 1) or key not in state:
        raise ValueError(f"`state` is not from {owner}.state_dict()")
