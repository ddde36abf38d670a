"""Failures that the user can put right, which need no traceback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class UsageError(Exception):
    """A mistake on the command line, or a file that cannot be read or written."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
