"""The callbacks on a GPU, under the autocast and the loss scaler that each trainer sets up."""

from functools import partial
from math import nan

import pytest
import torch
from torch.testing import assert_close

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from tests.integrations import runs
from tests.integrations.test_callbacks import HISTORY, OPTIMIZERS, by_hand, thresholds

ON_GPU = {
    "transformers": {"use_cpu": False},
    "lightning": {"accelerator": "cuda", "devices": 1},
}
PRECISIONS = {
    "transformers": {"float32": {}, "float16": {"fp16": True}, "bfloat16": {"bf16": True}},
    "lightning": {
        "float32": {},
        "float16": {"precision": "16-mixed"},
        "bfloat16": {"precision": "bf16-mixed"},
    },
}


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def precision(request):
    return request.param


@pytest.fixture(params=runs.RUNS)
def run(request, precision, tmp_path):
    run = runs.RUNS[request.param](tmp_path)
    run.build = partial(run.build, **ON_GPU[request.param], **PRECISIONS[request.param][precision])
    return run


def scaler_of(trainer):
    return getattr(getattr(trainer, "precision_plugin", trainer.accelerator), "scaler", None)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skipped_step_is_as_if_its_batches_had_never_come(run, precision, name):
    callback = run.ClipCallback(skip_above=50, depth=9)
    factors = [100, 200, 0.5, 1.5, 1, nan, 0.25, -0.5, 70, 1, 3, 1]
    weights = run(callback, factors, optimizer=OPTIMIZERS[name], accumulate=2)
    assert_close(weights.cpu(), by_hand(OPTIMIZERS[name], [1, -0.125, 2])[0])
    norms = [750, 5, nan, 0.625, 177.5, 10]
    assert run.column("clip/total_norm") == pytest.approx(norms, nan_ok=True)
    assert callback.last_clip.total_norm.is_cuda
    assert callback.skipped_steps == 3
    if precision == "float16":
        assert scaler_of(run.trainer).get_scale() == 2**15  # Only the NaN has lowered it.


@pytest.mark.parametrize("clipper", ["callback", "optimizer"])
def test_a_resumed_run_continues_bit_for_bit(run, clipper):
    def train(**more):
        callback, optimizer = run.ClipCallback(**thresholds()), OPTIMIZERS["plain"]
        if clipper == "optimizer":
            callback = run.ClipCallback()
            optimizer = partial(OPTIMIZERS["ours, fused"], **thresholds())
        weights = run(callback, HISTORY, optimizer=optimizer, **more)
        return weights.tolist(), run.column("clip/max_norm")[-4:], int(callback.skipped_steps)

    whole = train(save=True)
    assert whole[2] == 3
    assert train(resume=6) == whole
