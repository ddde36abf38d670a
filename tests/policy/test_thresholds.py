"""Percentile and ZScore, against NumPy statements of their rules."""

import copy
import pickle
from math import inf, nan

import numpy as np
import pytest
import torch

import fastclip
from tests.oracle import through_a_file

RULES = [fastclip.Percentile(73, 10, 2.0, low=0.9, high=1.4), fastclip.ZScore(warmup=8, high=30)]


@pytest.fixture(params=["cpu", "torch"], ids=["kernels", "torch operations"])
def arithmetic(request):
    with fastclip.use_backend(request.param):
        yield


class Run:
    def __init__(self, rule):
        self.weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
        self.clipper = fastclip.Clipper([self.weight], rule)

    def limits(self, norms):
        limits = []
        for norm in norms:
            self.weight.grad = None if norm is None else torch.tensor([norm], dtype=torch.float64)
            limits.append(self.clipper.clip_().max_norm.item())
            if norm is not None and np.isfinite(norm):
                assert self.weight.grad.item() == pytest.approx(min(norm, limits[-1]), abs=2e-6)
        return limits


def spiky(count):
    rng = np.random.default_rng(0)
    return (rng.lognormal(0, 0.3, count) * np.where(rng.random(count) < 0.08, 20, 1)).tolist()


@pytest.mark.parametrize(("q", "window"), [(0, 5), (10, 7), (50, 1), (50, 4), (97.5, 20), (100, 3)])
def test_percentile(arithmetic, q, window):
    norms = spiky(60)
    expected = [
        2.0 if i < window else np.clip(np.percentile(norms[i - window : i], q), 0.7, 9)
        for i in range(60)
    ]
    rule = fastclip.Percentile(q, window, 2.0, low=0.7, high=9)
    assert Run(rule).limits(norms) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("alpha", "z", "warmup", "high"), [(0.97, 2.5, 25, inf), (0.8, 1.0, 1, 3.0)]
)
def test_zscore(arithmetic, alpha, z, warmup, high):
    norms = spiky(150)
    m, v, expected = np.mean(norms[:warmup]), np.var(norms[:warmup]), [high] * warmup
    for n in norms[warmup:]:
        d = np.sqrt(v) + 1e-6
        s = (n - m) / d
        expected.append(min(m + z**2 * np.sqrt(v) / s, high) if s > z else high)
        u = min(n, m + z * d)
        m = alpha * m + (1 - alpha) * u
        v = alpha * v + (1 - alpha) * (u - m) ** 2
    assert min(expected) < high
    rule = fastclip.ZScore(alpha=alpha, z=z, warmup=warmup, high=high)
    assert Run(rule).limits(norms) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("gap", [nan, inf, 0.0, None])
def test_a_bad_zero_or_empty_step_leaves_no_trace(arithmetic, rule, gap):
    norms = spiky(40)
    limits = Run(rule).limits([*norms[:3], gap, *norms[3:20], gap, *norms[20:]])
    assert limits[:3] + limits[4:21] + limits[22:] == Run(rule).limits(norms)


def test_zscore_catches_up_with_a_lasting_rise():
    norms = np.random.default_rng(0).uniform(0.95, 1.05, 600) * np.repeat([1, 2], [100, 500])
    limits = Run(fastclip.ZScore()).limits(norms.tolist())
    assert limits[100] < 1.1
    assert set(limits[300:]) == {inf}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stop", [4, 30])
@pytest.mark.parametrize("backend", ["cpu", "torch"], ids=["kernels", "torch operations"])
def test_resumes_bit_for_bit(rule, stop, backend):
    norms, first, second = spiky(80), Run(rule), Run(rule)
    first.limits(norms[:stop])
    state = first.clipper.state_dict()
    clones = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    expected = first.limits(norms[stop:])
    second.clipper.load_state_dict(through_a_file(state))
    with fastclip.use_backend(backend):
        for run in (second, *clones):
            assert run.limits(norms[stop:]) == expected


def test_format_version_1_loads():
    for rule, state, limit in [
        (fastclip.Percentile(50, 3, 9.0), [1.0, 5.0, 2.0], 2),
        (fastclip.ZScore(z=2, warmup=3), [3.0, 2.0, 4.0], 3),
    ]:
        saved = {"rule": type(rule).__name__, "state": torch.tensor(state).double()}
        run = Run(rule)
        run.clipper.load_state_dict({"format_version": 1, "threshold": saved})
        assert run.limits([18.0]) == pytest.approx([limit])


def test_a_norm_after_only_zeros_passes_whole(arithmetic):
    assert Run(fastclip.ZScore()).limits([0.0] * 30 + [1.0])[-1] == inf


def test_format_1_may_have_recorded_only_zeros():
    run, saved = Run(fastclip.ZScore()), {"rule": "ZScore", "state": torch.tensor([30.0, 0, 0])}
    run.clipper.load_state_dict({"format_version": 1, "threshold": saved})
    assert run.limits([1.0]) == [inf]


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        *(("ZScore", each) for each in ([9, -1, 1], [9, 1, -1], [-9, 1, 1], [9.5, 1, 1])),
        *(("ZScore", each) for each in ([0, 1, 0], [1, 1, 1], [9, nan, 1])),
        *(("Percentile", each) for each in ([1, -1, 1], [-2, 1, 1], [1, 1, -1], [1, inf, 1])),
        *(("skips", each) for each in ([1, 2], [-1, -1], [1.0, 0], None)),
    ],
)
def test_a_history_that_no_run_could_have_made_is_refused(kind, state):
    run = Run(fastclip.ZScore() if kind == "ZScore" else fastclip.Percentile(50, 3, 1.0))
    saved = run.clipper.state_dict()
    run.limits([2.0, nan, 3.0])
    before = run.clipper.state_dict()
    if kind == "skips":
        saved["skips"] = state
    else:
        saved["threshold"]["state"] = torch.tensor(state, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"no run|not finite"):
        run.clipper.load_state_dict(saved)
    assert torch.equal(run.clipper.state_dict()["threshold"]["state"], before["threshold"]["state"])
    assert run.clipper.skipped_steps == 1


def test_state_that_does_not_fit():
    state = Run(RULES[0]).clipper.state_dict()
    for rule, saved, words in [
        (RULES[1], state, "saved under Percentile"),
        (1.0, state, "has a fixed limit"),
        (fastclip.Percentile(50, 11, 1.0), state, "same `window`"),
        (RULES[0], {**state, "format_version": 3}, "upgrade fastclip"),
        (RULES[0], {}, "not from Clipper"),
    ]:
        with pytest.raises(ValueError, match=words):
            Run(rule).clipper.load_state_dict(saved)


@pytest.mark.parametrize(
    "settings",
    [
        {"q": 101},
        {"q": nan},
        {"window": 0},
        {"window": 10**9},
        {"initial": -1},
        {"low": 2, "high": 1},
        {"alpha": 2},
        {"z": 0},
        {"warmup": 0},
    ],
)
def test_bad_settings(settings):
    name = next(iter(settings))
    with pytest.raises(ValueError, match=f"`{name}`"):
        if name in ("alpha", "z", "warmup"):
            fastclip.ZScore(**settings)
        else:
            fastclip.Percentile(**{"q": 50, "window": 5, "initial": 1} | settings)
