"""All that opens stored data: old formats, and the names in old pickles."""

import sys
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


def register() -> None:
    """Gives pickle the modules that releases up to 0.2.0 had."""
    moved = {
        "_clipper": "optim._clipper",
        "_master": "optim._master",
        "_result": "_policy.result",
        "_skips": "_policy.skips",
        "_stats": "_clip.stats",
        "_thresholds": "_policy.thresholds",
    }
    for old, new in moved.items():
        sys.modules[f"fastclip.{old}"] = sys.modules[f"fastclip.{new}"]
    vars(sys.modules["fastclip._policy"])["Policy"] = sys.modules["fastclip._policy.policy"].Policy
