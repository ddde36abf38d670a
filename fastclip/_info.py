"""What this installation can do."""

from typing import Any

import torch

from fastclip._backends import choice, cpu, gpu
from fastclip._version import __version__


def info() -> dict[str, Any]:
    """Describes the build and its back ends.

    Returns:
        A dict with ``version``, ``torch``, ``backends`` (each name maps to ``"available"`` or to
        the reason it is not), ``forced_backend``, ``cpu_isa`` (the instruction set in use),
        ``cuda_archs`` and ``cuda_toolkit`` (what was compiled in, and with which CUDA), and
        ``gpus`` (the back end of each GPU used so far).
    """
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "backends": {name: choice.problem(name) or "available" for name in choice.NAMES},
        "forced_backend": choice.forced.get(),
        "cpu_isa": cpu.active_isa(),
        **gpu.describe(),
    }
