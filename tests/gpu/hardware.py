"""Access to a real GPU, or a skip that says what is missing."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastclip
from fastclip._backends import cuda, self_check, triton
from tests.targets import Target


@contextmanager
def on_gpu(backend):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("Triton's interpreter is on")
    if reason := {"cuda": cuda, "triton": triton}[backend].problem():
        pytest.skip(f"no {backend} back end: {reason}")
    # test_selection.py has the self-check. Here a fault must fail only the tests that meet it.
    with mock.patch.object(self_check, "failure", lambda *_: None), fastclip.use_backend(backend):
        target = Target(f"{backend}_gpu", "cuda")
        if backend == "triton":
            target.examples = 6  # Each new mix of dtypes is another compilation.
        yield target


@contextmanager
def never_waiting():
    """Fails if the block waits for the GPU, through torch or behind its back."""
    torch.cuda._sleep(2 * 10**9)  # About a second.
    asleep = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not asleep.query(), "the host waited for the GPU"


def kernels_of(call):
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    names = [event.name for event in trace.events() if event.device_type.name == "CUDA"]
    return [name for name in names if not name.startswith("Memcpy")]
