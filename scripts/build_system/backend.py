"""setuptools' build back end, which also asks for NVIDIA's compiler when the build needs it."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from scripts.build_system import cuda


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef, unused-ignore]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *cuda.requirements()]


get_requires_for_build_editable = get_requires_for_build_wheel
