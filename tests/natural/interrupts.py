"""Ctrl-C, delivered wherever torch's modes are being switched."""

import itertools
import sys

import torch

_FILES = ("_precision.py", "grad_mode.py", "autocast_mode.py", "contextlib.py")


def _interrupted(call, moment):
    """Run ``call``, and return the interrupt raised at that moment, or None if it ended first."""
    moments = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(_FILES):
            return None
        if next(moments) == moment:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)
    return None


def assert_modes_survive_interrupts(call):
    for moment in itertools.count():
        with torch.enable_grad(), torch.autocast("cpu"):
            interrupt = _interrupted(call, moment)  # kept, as a notebook keeps the last traceback
            assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu"), moment
        if interrupt is None:
            break
        del interrupt
        assert not torch.is_autocast_enabled("cpu"), moment
    assert moment > 10
