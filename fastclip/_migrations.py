"""All that opens stored data: old formats, and the names in old pickles."""

import math
import sys
from collections import namedtuple
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

FORMAT_VERSION = 1


def check_format(state: Any, owner: str, key: str, newest: int = FORMAT_VERSION) -> None:
    """Raises unless ``state`` has a version from 1 to ``newest``, and holds ``key``."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > newest:
        raise ValueError(
            f"this {owner} state has format version {version}, and this fastclip reads up to "
            f"{newest}: upgrade fastclip"
        )
    if version not in range(1, newest + 1) or key not in state:
        raise ValueError(f"`state` is not from {owner}.state_dict()")


def zscore_settings(settings: dict[str, Any], longest: int) -> dict[str, Any]:
    """A pickled ZScore's attributes. Up to 0.2.0 its warm-up took no memory, and had no bound."""
    return settings | {"_warmup": min(settings["_warmup"], longest)}


def zscore_history(state: list[float], warmup: int) -> list[float]:
    """Up to 0.2.0 it was a count, a mean and a variance, in the warm-up too.

    Any other state comes back as it is, and so does one that no run could have made.
    """
    if len(state) != 3 or min(state) < 0:
        return state
    count, mean, variance = state
    if not count.is_integer() or (count < 1 and mean) or (count < 2 and variance):
        return state
    if mean == 0:  # Format 1 recorded zeros. A mean of nothing else would zero the next gradient.
        return [0.0] * (4 + warmup)
    if count >= warmup:
        return state + [0.0] * (1 + warmup)
    # In place of the norms, evenly spread quantiles of the log-normal with their mean and variance.
    spread = math.log1p(variance / mean / mean)
    scores = [NormalDist().inv_cdf((i + 0.5) / count) for i in range(int(count))]
    seeds = [mean * math.exp(score * math.sqrt(spread) - spread / 2) for score in scores]
    return [count, 0.0, 0.0, 0.0, *seeds] + [0.0] * (warmup - len(seeds))


def pickled_history(saved: tuple[Any, ...]) -> tuple[Any, ...]:
    """A History's threshold, state and role. Up to 0.2.0 no threshold depended on its role."""
    if len(saved) == 3:
        return saved
    rule, state = saved
    return rule, zscore_history(state, rule._warmup) if rule._name == "ZScore" else state, False


def register() -> None:
    """Gives pickle the modules that releases up to 0.2.0 had."""
    moved = {
        "_clipper": "optim._clipper",
        "_master": "optim._master",
        "_result": "_policy.result",
        "_skips": "_policy.skips",
        "_stats": "_clip.stats",
        "_thresholds": "_policy.thresholds",
    }
    for old, new in moved.items():
        sys.modules[f"fastclip.{old}"] = sys.modules[f"fastclip.{new}"]
    vars(sys.modules["fastclip._policy"])["Policy"] = sys.modules["fastclip._policy.policy"].Policy


def register_per_sample() -> None:
    """The same for per_sample, which loads on first use."""
    from fastclip.per_sample import _jacobian, _matrix
    from fastclip.per_sample._matrix import blocks, matrix, patches

    sys.modules["fastclip.per_sample._blocks"] = blocks
    sys.modules["fastclip.per_sample._patches"] = patches
    vars(_matrix).update(Matrix=matrix.Matrix, LinearLayer=matrix.LinearLayer)
    vars(_jacobian)["LinearLayer"] = namedtuple("LinearLayer", "weight bias left right transposed")


def jacobian_state(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held the matrix's fields in the Jacobian itself."""
    if "_matrix" in state:
        return state
    from fastclip.per_sample._matrix.blocks import Factored
    from fastclip.per_sample._matrix.matrix import LinearLayer, Matrix

    old = {key.lstrip("_"): value for key, value in state.items()}
    output = old.pop("output")
    layers = [
        LinearLayer(each.weight, each.bias, each.transposed, [[Factored(each.left, each.right)]])
        for each in old.pop("linear_layers")
    ]
    return {"output": output, "_matrix": Matrix(len(output), len(output), layers=layers, **old)}
