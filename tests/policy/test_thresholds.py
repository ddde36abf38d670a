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
    ("alpha", "z", "warmup", "high"),
    [(0.97, 2.5, 25, inf), (0.8, 1.0, 1, 3.0), (0.9, 7.0, 6, inf)],
)
def test_zscore(arithmetic, alpha, z, warmup, high):
    norms = spiky(150) + [100 * norm for norm in spiky(40)]
    m, k, c, expected = np.median(norms[:warmup]), 0, min(z, 2.5), [high] * warmup
    v = (1.4826 * np.median(np.abs(norms[:warmup] - m))) ** 2
    for n in norms[warmup:]:
        d = np.sqrt(v) + 1e-6
        s = (n - m) / d
        expected.append(min(m + z**2 * np.sqrt(v) / s, high) if s > z else high)
        k = k + 1 if s > c else 0
        u = min(n, m + (k if k > 10 else c) * d)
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


def healthy(count, seed, spread=0.25):
    return np.random.default_rng(seed).lognormal(0, spread, count).tolist()


def skipper(rule):
    return fastclip.optim.SGD([torch.zeros(1, requires_grad=True)], skip_above=rule)


def skips(optimizer, norms):
    weight, skipped = optimizer.param_groups[0]["params"][0], []
    for norm in norms:
        weight.grad = torch.tensor([norm])
        optimizer.step()
        skipped.append(bool(optimizer.last_clip.skipped))
    return skipped


@pytest.mark.parametrize("seed", range(5))
class TestZScoreOnRandomNorms:
    @pytest.mark.parametrize("spread", [0.25, 0.5])
    def test_few_healthy_steps_are_skipped(self, seed, spread):
        assert sum(skips(skipper(fastclip.ZScore()), healthy(2000, seed, spread))) < 10

    @pytest.mark.parametrize("z", [None, 10])
    @pytest.mark.parametrize(("spread", "spike"), [(0.0, 2.0), (0.25, 10.0), (0.5, 100.0)])
    def test_each_burst_of_ten_is_skipped_whole(self, seed, z, spread, spike):
        norms = (healthy(100, seed, spread) + [spike] * 10) * 2
        assert skips(skipper(fastclip.ZScore(z=z)), norms)[100:] == [
            *[True] * 10,
            *[False] * 100,
            *[True] * 10,
        ]

    @pytest.mark.parametrize("wild", [[0], [24], [0, 1, 2, 3, 4], [3, 11, 19]], ids=str)
    @pytest.mark.parametrize("later", [0, 40])
    def test_wild_norms_in_the_warm_up_hide_no_spike(self, seed, wild, later):
        norms = [1000.0 if i in wild else x for i, x in enumerate(healthy(25 + later, seed))]
        assert skips(skipper(fastclip.ZScore()), [*norms, 100.0])[-1]
        assert Run(fastclip.ZScore()).limits([*norms, 100.0])[-1] < 2

    @pytest.mark.parametrize(("level", "spread"), [(1, 0.25), (0.01, 0.01), (1, 0.0), (1e4, 0.0)])
    def test_a_lasting_tenfold_rise_gets_through(self, seed, level, spread):
        norms = (healthy(200, seed, spread) * np.repeat([level, 10.0 * level], 100)).tolist()
        skipped = skips(skipper(fastclip.ZScore()), norms)
        assert skipped[100]
        assert not any(skipped[150:])
        limits = Run(fastclip.ZScore()).limits(norms)
        assert limits[100] < 2 * level
        assert min(limits[150:]) > 8 * level


def test_the_default_z_depends_on_the_role(arithmetic):
    norms = [x * (1 + i % 30 / 10 * (i % 7 == 0)) for i, x in enumerate(spiky(120))]
    assert Run(fastclip.ZScore()).limits(norms) == Run(fastclip.ZScore(z=2.5)).limits(norms)
    narrow, wide = (skips(skipper(fastclip.ZScore(z=z)), norms) for z in (2.5, 10))
    assert narrow != wide
    optimizer = skipper(fastclip.ZScore())
    assert skips(pickle.loads(pickle.dumps(optimizer)), norms) == wide
    assert skips(optimizer, norms) == wide


def test_equal_settings_make_equal_thresholds():
    def all_different():
        window = {"q": 50, "window": 5, "initial": 1}
        others = [{}, {"q": 9}, {"window": 6}, {"initial": 2}, {"low": 1}, {"high": 3}]
        scores = [{}, {"alpha": 0.5}, {"z": 2.5}, {"z": 10}, {"warmup": 3}, {"high": 3}]
        percentiles = [fastclip.Percentile(**window | each) for each in others]
        return [*percentiles, *(fastclip.ZScore(**each) for each in scores), 1.0, None]

    rules = all_different()
    for twins in (all_different(), pickle.loads(pickle.dumps(rules))):
        assert [[a == b for a in rules] for b in twins] == np.eye(len(rules)).tolist()
        assert list(map(hash, twins)) == list(map(hash, rules))


def test_thresholds_stay_equal_through_cloudpickle():
    cloudpickle = pytest.importorskip("cloudpickle")
    assert set(cloudpickle.loads(cloudpickle.dumps(RULES))) == set(RULES)


@pytest.mark.parametrize("stop", [0, 4, 7, 8, 12])
@pytest.mark.parametrize("warmup", [1, 5, 20])
def test_a_history_goes_on_under_another_warmup(stop, warmup):
    norms, first = spiky(50), Run(fastclip.ZScore(warmup=8))
    first.limits(norms[:stop])
    second = Run(fastclip.ZScore(warmup=warmup))
    second.clipper.load_state_dict(first.clipper.state_dict())
    if stop < 8:
        first = Run(fastclip.ZScore(warmup=warmup))
        first.limits(norms[max(0, stop - warmup + 1) : stop])
    assert second.limits(norms[stop:]) == first.limits(norms[stop:])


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


@pytest.mark.parametrize("stop", [1, 2, 12, 24])
def test_a_warm_up_that_was_saved_as_moments_ends_on_time(stop):
    norms, run = healthy(25, 0), Run(fastclip.ZScore())
    saved = {"rule": "ZScore", "state": [stop, np.mean(norms[:stop]), np.var(norms[:stop])]}
    run.clipper.load_state_dict({"format_version": 2, "threshold": saved})
    assert set(run.limits([*norms[stop:-1], 100.0])) == {inf}
    expected = Run(fastclip.ZScore()).limits([*norms[:-1], 100.0, 3.0])[-1]
    assert run.limits([3.0]) == pytest.approx([expected], rel=0.1)


def test_a_pickle_from_before_warmup_had_a_bound_opens():
    stored = pickle.dumps(fastclip.ZScore(warmup=123_456), protocol=0)
    assert pickle.loads(stored.replace(b"123456", b"9" * 15)) == fastclip.ZScore(warmup=10**6)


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
        *(("ZScore", each) for each in ([], [9, 1, 1, 0], [9, 1, -1, 0, 0], [9, 0, 0, 0, 0])),
        *(("ZScore", each) for each in ([9, 1, 1, 0, 1], [9, 1, 1, 0.5, 0], [1.5, 1, 1, 0, 0])),
        *(("ZScore", [1, *each]) for each in ([0, 0, 0, 0, 0], [0, 0, 0, 1, 1], [1, 0, 0, 1, 0])),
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
        (RULES[0], {**state, "format_version": 4}, "upgrade fastclip"),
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
        {"warmup": 10**9},
    ],
)
def test_bad_settings(settings):
    name = next(iter(settings))
    with pytest.raises(ValueError, match=f"`{name}`"):
        if name in ("alpha", "z", "warmup"):
            fastclip.ZScore(**settings)
        else:
            fastclip.Percentile(**{"q": 50, "window": 5, "initial": 1} | settings)
