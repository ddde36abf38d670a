"""Stands in for a GPU's driver: launches take Triton's real path, are compiled, and do not run."""

from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fastclip.triton_kernels import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Launch(NamedTuple):
    name: str
    shared: int
    binary: bytes
    assembly: str


class RecordingDriver:
    def __init__(self, arch):
        self.arch = arch
        self.launches = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
            load_binary=lambda name, binary, *_: (None, binary, 0, 0, 1024),
        )

    def get_current_device(self):
        return self.arch  # Triton keeps one cache a device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[self.arch]

    def launcher_cls(self, source, metadata):
        def record(_x, _y, _z, _stream, binary, *_):
            kernels = source.fn.device_caches[self.arch][0].values()
            asm = next(kernel.asm for kernel in kernels if kernel.kernel is binary)
            assembly = asm["ptx"] if "ptx" in asm else asm["amdgcn"]
            driver.active.launches.append(Launch(metadata.name, metadata.shared, binary, assembly))

        return record


@contextmanager
def recording(arch, capturing=False):
    """Yields the list of launches. CPU tensors play the part of the GPU's."""
    recorder = RecordingDriver(arch)
    with (
        mock.patch.object(driver, "_active", recorder),
        mock.patch.object(launch, "on_device", lambda device: nullcontext()),
        # They are kept by device, and here one device plays every architecture.
        mock.patch.object(launch, "_kernels_for", cache(launch._kernels_for.__wrapped__)),
        mock.patch.object(launch, "_word_writer", cache(launch._word_writer.__wrapped__)),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: capturing),
    ):
        yield recorder.launches
