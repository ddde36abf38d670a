"""One launch of two_ranks.py runs every case, since importing the trainers takes seconds."""

import json
import os
import sys
from math import nan
from pathlib import Path

import pytest

import fastclip
from tests import commands
from tests.integrations.runs import RUNS

pytestmark = pytest.mark.slow

RANK_WEIGHTS = {"DDP": [[-1.2, 0, 0, -1.6]] * 2, "FSDP1, replicated": [[-1.2, 0, 0, -1.6]] * 2}
SHARDS = [[-1.2, 0], [0, -1.6]]
CASES = [
    f"{trainer}/{layout}/{variant}"
    for trainer in RUNS
    for layout, variants in {
        "DDP": ["plain", "scaled", "ours"],
        "FSDP2": ["plain", "scaled", "ours"],
        "FSDP1": ["plain", "scaled"],
        "FSDP1, flat": ["plain"],
        "FSDP1, replicated": ["plain"],
    }.items()
    for variant in variants
]
CASES.append("lightning/DDP/ZeRO")  # accelerate cannot prepare a ZeroRedundancyOptimizer.
REFUSED = [f"{trainer}/FSDP1, in part/plain" for trainer in RUNS]


def check(case, ranks):
    _, layout, variant = case.split("/")
    for found, weights in zip(ranks, RANK_WEIGHTS.get(layout, SHARDS), strict=True):
        assert isinstance(found, dict), found
        assert found["weights"] == pytest.approx(weights)
        assert found["is_dtensor"] == (layout == "FSDP2")
        assert (found["skipped"], found["scale"]) == (2, 512 if variant == "scaled" else None)
        assert found["norms"] == pytest.approx([5, 500, nan, 10], nan_ok=True)
        if layout in ("DDP", "FSDP2", "FSDP1"):  # The others have one flat parameter.
            assert found["modules"] == pytest.approx([4, 400, nan, 8], nan_ok=True)


def test_lightnings_second_rank_is_patched_and_the_ranks_skip_together(tmp_path, subtests):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands.run(
        *(sys.executable, "-m", "fastclip", "run", "-m", "tests.integrations.two_ranks"),
        *(tmp_path, *CASES, *REFUSED),
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"},
        timeout=600,
    )
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [found["clip"] for found in ranks] == [fastclip.clip_grad_norm_.__module__] * 2
    for case in CASES:
        with subtests.test(case):
            check(case, [found[case] for found in ranks])
    for case in REFUSED:
        assert all("not all sharded over the same ranks" in found[case] for found in ranks)
