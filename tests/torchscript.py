"""TorchScript is deprecated, but models still hold it. torch 2.16 has it only by private names."""

import warnings

import torch.jit._script
import torch.jit._trace


def _quietly(function, *arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is (deprecated|not supported)")
        return function(*arguments)


def script(code):
    return _quietly(torch.jit._script.script, code)


def trace(function, example):
    return _quietly(torch.jit._trace.trace, function, example)
