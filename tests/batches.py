"""Batches for the tests that look below the public API."""

from fastclip._backends.batch import Usage
from fastclip._lists import local


def make_batch(tensors, order=2.0, outs=None):
    return local.make_batch(tensors, Usage(order), outs)
