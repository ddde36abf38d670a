"""Patches a Python process that was started under `python -m fastclip run`, once it imports torch.

`run` puts this folder on PYTHONPATH, so any Python may run this file as it starts. It imports
nothing heavy, since many such processes never need torch.
"""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _patch() -> None:
    # The parent may have found fastclip in a place where this process does not look.
    root = os.path.dirname(os.path.dirname(_FOLDER))
    sys.path.append(root)
    try:
        importlib.import_module("fastclip").patch()
    except Exception as error:  # Another environment's Python must still be able to use torch.
        warnings.warn(
            f"{sys.executable} cannot import fastclip, so it clips with torch's functions: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
    finally:
        del sys.path[-1 - sys.path[::-1].index(root)]


class _Watcher:
    """Patches when the import of torch ends, or that of fastclip if it is what imports torch."""

    is_importing = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in ("torch", "fastclip") or self.is_importing:
            return None
        finders = [each for each in sys.meta_path if not isinstance(each, _Watcher)]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self.is_importing = True
            try:
                loader.exec_module(module)
            finally:
                self.is_importing = False
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _patch()

        loader.exec_module = exec_module
        return spec


def _run_the_hidden_one() -> None:
    """Python runs only the first sitecustomize on its path, and the environment may have one."""
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_the_hidden_one()
