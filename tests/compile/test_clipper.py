"""A compiled `Clipper` against an eager one, step by step."""

from math import inf

import pytest
import torch
from torch import nn

import fastclip
from tests.oracle import assert_norm, norm64

SIZES = [1.0, 2.0, 1.5, inf, 1.2, 50.0, 1.0]


class Run:
    def __init__(self, max_norm=1.0, dtype=torch.float32, fused=False, scales=False, **options):
        torch.manual_seed(0)
        self.model = nn.Linear(4, 3).to(dtype)
        self.master = None if dtype == torch.float32 else fastclip.MasterWeights(self.model)
        self.held = list((self.master or self.model).parameters())
        self.optimizer = torch.optim.SGD(self.held, 0.1, momentum=0.9, fused=fused)
        self.scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2, enabled=scales)
        self.clipper = fastclip.Clipper(
            self.optimizer, max_norm, scaler=self.scaler, master=self.master, **options
        )

    def backward(self, step):
        self.optimizer.zero_grad()
        x = torch.randn(4, generator=torch.Generator().manual_seed(step))
        loss = self.model(x.to(self.model.weight.dtype)).float().sum() * SIZES[step]
        self.scaler.scale(loss).backward()

    def state(self):
        history = self.clipper.state_dict()["threshold"]
        weights = [*self.held, *self.model.parameters()]
        return weights, self.scaler.get_scale(), history and history["state"]


CASES = {
    "plain": {},
    "scaler": {"scales": True, "clip_value": 1.0},
    "percentile": {"max_norm": fastclip.Percentile(50, 3, 1.0), "norm_type": inf},
    "zscore": {"max_norm": fastclip.ZScore(warmup=3), "scales": True},
    "master": {"dtype": torch.bfloat16},
    "everything": {
        "max_norm": fastclip.Percentile(75, 3, 1.0),
        "dtype": torch.float16,
        "scales": True,
        "clip_value": 0.7,
        "fused": True,
    },
}


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        pytest.param(case, "inductor", marks=pytest.mark.slow)
        if case in ("zscore", "everything")
        else (case, "aot_eager")
        for case in CASES
    ],
)
def test_clip_is_one_graph(case, backend):
    eager, compiled = Run(**CASES[case]), Run(**CASES[case])
    clip = torch.compile(compiled.clipper.clip_, fullgraph=True, backend=backend)
    for step in range(len(SIZES)):
        eager.backward(step)
        compiled.backward(step)
        # The first step makes the copies' gradients, and the optimizer's state.
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            result = clip()
        torch.testing.assert_close(result._report, eager.clipper.step()._report, equal_nan=True)
        assert result.found_inf == (SIZES[step] == inf)
        compiled.clipper.step(result)
        eager.scaler.update()
        compiled.scaler.update()
        torch.testing.assert_close(compiled.state(), eager.state())


@pytest.mark.parametrize("case", ["scaler", "everything"])
def test_step_survives_graph_breaks_and_a_loaded_checkpoint(case):
    eager, compiled = Run(**CASES[case]), Run(**CASES[case])
    calls = eager.clipper.step, torch.compile(compiled.clipper.step, backend="aot_eager")
    for step in range(len(SIZES)):
        for run, call in zip((eager, compiled), calls, strict=True):
            if step == 4:
                run.model.load_state_dict({"bias": torch.full((3,), 7.0)}, strict=False)
            run.backward(step)
            call()
            run.scaler.update()
        torch.testing.assert_close(compiled.state(), eager.state())


def test_a_second_unscale_still_raises():
    run = Run(scales=True)
    run.backward(0)
    clip = torch.compile(run.clipper.clip_, backend="aot_eager")
    clip()
    for unscale in (clip, lambda: run.scaler.unscale_(run.optimizer)):
        with pytest.raises(RuntimeError, match="already been called"):
            unscale()


def test_a_gradient_listed_twice_is_measured_as_it_ends_up():
    run = Run(max_norm=inf, scales=True)
    run.backward(0)
    run.optimizer.add_param_group({"params": [twin := nn.Parameter(torch.zeros(3))]})
    twin.grad = run.model.bias.grad
    result = torch.compile(run.clipper.clip_, fullgraph=True, backend="aot_eager")()
    assert_norm(result.raw_norm, norm64([each.grad for each in (*run.held, twin)]))


def test_a_loaded_history_reaches_the_graph():
    trained, fresh = Run(**CASES["percentile"]), Run(**CASES["percentile"])
    clip = torch.compile(fresh.clipper.clip_, fullgraph=True, backend="aot_eager")
    fresh.backward(0)
    assert clip().max_norm == 1
    for step in range(3):
        trained.backward(step)
        trained.clipper.clip_()
    fresh.clipper.load_state_dict(trained.clipper.state_dict())
    assert clip().max_norm == trained.clipper.clip_().max_norm != 1
