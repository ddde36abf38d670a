"""Refusing work that cannot fit, before it allocates."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

# Asking the system costs about 0.1 ms, which only a large allocation can hide.
_ALWAYS_FITS = 128 * 2**20


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def _linux_limits() -> Iterator[int]:
    import resource  # not on Windows

    yield _fields("/proc/meminfo")["MemAvailable"] * 1024
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        yield address_space - _fields("/proc/self/status")["VmSize"] * 1024
    for limit, statistics, used in (  # a container's share, under cgroups 2 and 1
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        try:
            allowed = int(Path("/sys/fs/cgroup", limit).read_text())
            yield allowed - _fields(f"/sys/fs/cgroup/{statistics}")[used]
        except (OSError, ValueError, KeyError):  # absent, or the word "max"
            continue


def available(device: torch.device) -> int | None:
    """Bytes that can still be allocated on ``device``, or None where nothing says."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    try:
        if sys.platform == "linux":
            return min(_linux_limits())
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (OSError, ValueError, KeyError, AttributeError):
        return None


def require(device: torch.device, job: str, needs: Mapping[str, int], advice: str) -> None:
    """Raise ``torch.OutOfMemoryError`` unless the bytes in ``needs``, by cause, fit together."""
    total = sum(needs.values())
    if total <= _ALWAYS_FITS or (free := available(device)) is None or total <= free:
        return
    largest = sorted(needs, key=needs.__getitem__, reverse=True)
    causes = ", ".join(f"{name}: {format_bytes(needs[name])}" for name in largest[:5])
    if len(largest) > 5:
        causes += f", and {len(largest) - 5} more"
    raise torch.OutOfMemoryError(
        f"{job} needs {format_bytes(total)} ({causes}), but {device} has "
        f"{format_bytes(free)} available; {advice}"
    )


def require_stored(device: torch.device, rows: int, extra: int, needs: Mapping[str, int]) -> None:
    """Check that ``rows`` gradients of ``needs`` bytes each fit, with ``extra`` more in flight."""
    require(
        device,
        f"storing {rows} per-sample gradients whole, with room to compute them,",
        {name: (rows + extra) * size for name, size in needs.items()},
        "use fewer samples, freeze those parameters, or use them only in linear and embedding "
        "layers",
    )
