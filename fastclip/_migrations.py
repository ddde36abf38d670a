"""All that opens stored data: old formats, and the names in old pickles."""

import math
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cache, wraps
from itertools import product
from numbers import Real
from statistics import NormalDist
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

FORMAT_VERSION = 1
PREDATES_MAX_KL = "predates_max_kl"  # The mark of `rat_groups`.
_Init = TypeVar("_Init", bound=Callable[..., None])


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


class _Stored:
    """Stands in for a private class that no longer pickles itself, and keeps its state."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ResultTuple(tuple[Any, ...]):
    """Up to 0.2.0 a ClipResult was five fields, and from 0.2.0 it had `skipped` beside them."""

    def __new__(cls, *fields: Any) -> Any:
        from fastclip import ClipResult

        result = ClipResult((*fields, fields[-1], fields[-1].float()))

        def set_state(state: dict[str, Any]) -> None:
            if state.get("_skipped") is not None:
                result._findings = result._report._replace(skipped=state["_skipped"])

        vars(result)["__setstate__"] = set_state  # pickle looks for it on the instance.
        return result


def _history(limit: Any) -> dict[str, Any] | None:
    if not isinstance(limit, _Stored):
        return None
    return {"rule": limit.state[0]._name, "state": limit.state[1]}


def _without_zeros(options: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0 a limit could be 0. These stand-ins act as it did."""
    zero = {"max_norm": torch.zeros(()), "skip_above": torch.zeros(()), "clip_value": math.ulp(0)}
    return {
        name: zero[name] if name in zero and isinstance(x, Real) and x == 0 else x
        for name, x in options.items()
    }


def policy(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled Policy's attributes. In 0.2.0 they were its request's fields."""
    if "options" in state:
        return state
    request, (max_skips, counts) = state["request"], state["skips"].state
    # An infinite `clip_value` shows only in that it made an optimizer measure.
    is_given = state["has_others"] and state["skip_above"] is max_skips is None
    clamps = is_given or request["clip_value"] != math.inf
    options = {
        "max_norm": state["max_norm"],
        "norm_type": request["order"],
        "clip_value": request["clip_value"] if clamps else None,
        "skip_above": state["skip_above"],
        "max_skips": max_skips,
    }
    saved = {
        "threshold": _history(request["max_norm"]),
        "skip_threshold": _history(request["skip_above"]),
        "skips": counts,
    }
    return state | {"options": _without_zeros(options), "always": False, "saved": saved}


def clipper(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled Clipper's attributes. In 0.1.0 it had no Policy."""
    if "_policy" not in state:
        from fastclip._policy.policy import Policy

        history, limit, bound = (state.pop(key) for key in ("_history", "_max_norm", "_clip_value"))
        options = {
            "max_norm": limit if history is None else history.state[0],
            "norm_type": state.pop("_order"),
            "clip_value": None if bound == math.inf else bound,
        }
        state["_policy"] = Policy(_without_zeros(options), state.pop("_process_group"))
        state["_policy"].load({"threshold": _history(history)})
    state["_policy"].always = state["_policy"].measures = True
    return state


def callback(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled ClipCallback's attributes. In 0.2.0 its Policy kept the last trainer's limit."""
    if "_options" not in state:
        return state
    state["_policy"].always = True
    options = state.pop("_options") | {"max_norm": state.pop("_max_norm")}
    state["_policy"].assign(_without_zeros(options))
    state |= {"depth": state.pop("_depth"), "_storage": {}, "_run": None}
    gone = "_shadows", "_clipper", "_held", "_stats", "_group"
    return {key: each for key, each in state.items() if key not in gone}


def optimizer(state: dict[str, Any], key: str) -> dict[str, Any]:
    """A pickled optimizer's attributes. In format 1 its `defaults` lacked the options."""
    own = state[key]
    if own["format_version"] == 1:
        added = {"process_group": None, "master_weights": own["master_weights"], "state_bits": None}
        added |= {
            name[1:]: state[name] for name in ("_damping", "_memory", "_decay") if name in state
        }
        state["defaults"] |= own["policy"].options | added
        _drop_options(state["param_groups"])
    if "_damping" in state:  # A RAT with no trust region, whose groups held none of its settings.
        from fastclip.optim._rat import _Notes

        settings = {name: state.pop(f"_{name}") for name in ("damping", "memory", "decay")}
        settings["max_kl"] = None
        for each in (state["defaults"], *state["param_groups"]):
            each.update(settings)
        given = frozenset((*settings, "max_norm"))
        state |= {"_given": given, "_notes": _Notes(has_solved=True)}
    return state


def noting_keywords(init: _Init) -> _Init:
    """Keeps the names of the keywords that RAT was given, for `rat_groups`."""

    @wraps(init)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        self._given = frozenset(kwargs)
        init(self, *args, **kwargs)

    return cast(_Init, noting)


def rat_groups(
    saved: dict[str, Any], settings: dict[str, Any], max_norm: Any, given: frozenset[str]
) -> tuple[list[dict[str, Any]], Any]:
    """A RAT state's groups with every setting, and the `max_norm` that its run goes on with.

    A state from before `max_kl` held no setting. Its run had those that the constructor is given,
    and the defaults of that time. No state holds `max_norm`, so a mark hands that one on.
    """
    old = {"max_kl": None, "memory": "gradient", "damping": 0.1, "decay": 0.9}
    settings = settings | {key: old[key] for key in old.keys() - given}
    mark, groups = PREDATES_MAX_KL, saved["param_groups"]
    groups = [each if "max_kl" in each else {**each, **settings, mark: True} for each in groups]
    is_old = groups[0].get(mark) and "max_norm" not in given and max_norm is None
    return groups, 0.5 if is_old else max_norm


def _drop_options(groups: list[dict[str, Any]]) -> None:
    """In format 1 an option in a group was ZeroRedundancyOptimizer's copy of the constructor's."""
    options = "max_norm norm_type clip_value skip_above max_skips master_weights"
    for group, name in product(groups, options.split()):
        group.pop(name, None)


def optimizer_groups(groups: list[dict[str, Any]], key: str) -> Any:
    """Brings a state's groups up to date, and gives the text of its history, if it has one."""
    text = groups[0].get(key)
    if isinstance(text, list):  # As ZeroRedundancyOptimizer saved format 1.
        _drop_options(groups)
        return text[0] if text else None
    if isinstance(text, str) and text.startswith('{"format_version": 1,'):
        _drop_options(groups)
    return text


def _ask_only_for_what_was_saved(planner: Any) -> None:
    """Takes out of a distributed load those of our keys that 0.2.0, or torch's class, lacked."""
    stored, spared = planner.metadata.state_dict_metadata, set()
    for key in planner.mappings:
        stem, _, name = key.rpartition(".")
        if name == "fastclip" and "param_groups." in stem:
            spared.add(key)
        # Beside a stored master weight it stays an error, or that would be dropped in silence.
        elif name == "weight_remainder" and not {key, f"{stem}.master_weight"} & stored.keys():
            spared |= {key, f"{stem}.step"}  # SGD counts its steps only for the remainder.
    if absent := spared - stored.keys():
        planner.state_dict = {key: x for key, x in planner.state_dict.items() if key not in absent}


@cache
def extend_load_planner() -> None:
    """torch.distributed.checkpoint wants every key of a live state to be in the checkpoint.

    It has no hook for a key that is new, and a trainer takes no planner, so its own is wrapped.
    """
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    theirs = DefaultLoadPlanner.create_local_plan

    @wraps(theirs)
    def create_local_plan(self: Any) -> Any:
        _ask_only_for_what_was_saved(self)
        return theirs(self)

    DefaultLoadPlanner.create_local_plan = create_local_plan  # type: ignore[method-assign]


def policy_run(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of examples/train_policy.py, with the settings that its run really had."""
    version, settings = state["format_version"], state["settings"]
    if version == 1:
        state = _policy_run_1(state)
    if version < 3:
        settings |= {"clip": "step", "max_lr": 0.0}
    if version < 5:
        settings["value_loss"] = "joint"
        if settings["algo"] == "rat":
            settings["max_kl"] = math.inf
        for envs in (each["envs"] for each in (state, *state["other_ranks"])):
            envs["sticky_actions"] = [0] * len(envs["seeds"])
    if version < 6:
        settings |= {"anchor": 0.0, "log_std_rate": 1.0}
    if version < 7:
        settings["first_std"] = 1.0
    return state


def _policy_run_1(state: dict[str, Any]) -> dict[str, Any]:
    """It had one rank and no CNN, and kept RAT's memory as a vector beside the optimizer."""
    settings, method = state["settings"], state["method"]
    settings["memory"] = "gradient" if settings.pop("kaczmarz") else "none"
    settings |= dict.fromkeys(("shared", "state_std", "tensorboard"), False)
    settings |= dict.fromkeys(("evaluate", "episodes", "momentum"), 0)
    settings |= {"flatten": True, "actions": "clip", "max_observation": 10.0}
    if settings["algo"] == "rat" and (previous := method.pop("previous")) is not None:
        weights = list(state["actor"].values())
        parts = previous.split([weight.numel() for weight in weights])
        method["optimizer"]["state"] = {
            i: {"applied_gradient": part.view_as(weights[i])} for i, part in enumerate(parts)
        }
    return {**state, "other_ranks": []}


def register() -> None:
    """Gives pickle the names that releases up to 0.2.0 had."""
    import fastclip
    from fastclip._policy.policy import Policy
    from fastclip.optim._master import _Pair

    private = {"ClipResult": _ResultTuple, "History": _Stored, "Skips": _Stored, "_Pair": _Pair}
    of_classes = "_clipper", "_master", "_result", "_skips", "_stats", "_thresholds"
    for name in (*of_classes, "_adaptive", "_coalesce", "_dropins", "_flat", "_patch"):
        module = sys.modules[f"fastclip.{name}"] = ModuleType(f"fastclip.{name}")
        vars(module).update(
            {each: vars(fastclip).get(each) for each in fastclip.__all__}, **private
        )
    vars(sys.modules["fastclip._policy"])["Policy"] = Policy


def register_per_sample() -> None:
    """The same for per_sample, which loads on first use."""
    from fastclip.per_sample import _capture, _jacobian, _matrix, jacobian
    from fastclip.per_sample._matrix import blocks, matrix, patches

    sys.modules["fastclip.per_sample._blocks"] = blocks
    sys.modules["fastclip.per_sample._patches"] = patches
    vars(_capture)["jacobian"] = jacobian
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
