"""Clipper with a GradScaler and MasterWeights, against torch's own sequence of calls."""

import copy
from functools import partial
from math import inf

import pytest
import torch
from torch import nn, optim

import fastclip
from tests.optim.setups import step_as_on_a_gpu
from tests.oracle import assert_same, parameters_for, scaler_at, through_a_file

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05, momentum=0.9),
    "adam": partial(optim.Adam, lr=0.01),
    "fused adamw": partial(optim.AdamW, lr=0.01, fused=True),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def loss_of(model, step):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
    dtype = next(model.parameters()).dtype
    return (model(x.to(dtype)).float() - x[:, :1].sin()).square().mean()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("accumulate", "split", "own_step"), [(1, False, True), (2, True, True), (1, True, False)]
)
def test_training_under_fp16_autocast_matches_torch(name, accumulate, split, own_step):
    """torch clips a twin's float32 gradients, so that float16 rounding cannot part the two runs."""
    models = network(), network()
    parts = [[m[0], m[2]] if split else [m] for m in models]
    ours, theirs = ([OPTIMIZERS[name](part.parameters()) for part in each] for each in parts)
    scalers = [torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=20) for _ in models]
    clippers = [fastclip.Clipper(optimizer, 0.2, scaler=scalers[0]) for optimizer in ours]
    scalers[1].scale(torch.ones(()))
    skipped = 0
    for step in range(200):
        models[0].zero_grad()
        for micro in range(accumulate):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(models[0], step * accumulate + micro) / accumulate
            scalers[0].scale(loss).backward()
        if step % 47 == 46:
            models[0][2].bias.grad[0] = inf
        for mine, twin in zip(*(model.parameters() for model in models), strict=True):
            twin.grad = mine.grad.clone()

        for clipper, optimizer, twin in zip(clippers, ours, theirs, strict=True):
            result = clipper.step() if own_step else clipper.clip_()
            if not own_step:
                scalers[0].step(optimizer)
            scalers[1].unscale_(twin)
            norm = nn.utils.clip_grad_norm_(twin.param_groups[0]["params"], 0.2)
            scalers[1].step(twin)
            assert result.found_inf == ~norm.isfinite()
            skipped += int(result.found_inf)
        for scaler in scalers:
            scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale()
    assert 5 < skipped < 60
    assert loss < 0.1
    torch.testing.assert_close(*(list(model.parameters()) for model in models))


@pytest.mark.parametrize("own_step", [fastclip.Clipper.step, step_as_on_a_gpu, None])
def test_an_overflow_on_the_first_step_of_fused_sgd(own_step):
    def train(fused):
        model, scaler = network(), scaler_at(4.0)
        optimizer = optim.SGD(model.parameters(), 0.1, 0.9, dampening=0.5, fused=fused)
        clipper = fastclip.Clipper(optimizer, 1.0, scaler=scaler)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (inf if step in (0, 3) else 1)).backward()
            if own_step:
                own_step(clipper)
            else:
                clipper.clip_()
                scaler.step(optimizer)
            scaler.update()
            assert bool(optimizer.state) == (step > 0)
        return list(model.parameters())

    torch.testing.assert_close(train(True), train(False))


def test_a_fused_step_reads_nothing_once_it_has_state(monkeypatch):
    model = network()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    clipper = fastclip.Clipper(optimizer, 1.0)
    loss_of(model, 0).backward()
    clipper.step()
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    model[0].bias.grad[0] = inf
    with monkeypatch.context() as patch:
        for reader in ("item", "__bool__"):
            patch.setattr(torch.Tensor, reader, lambda _: pytest.fail("read a tensor"))
        step_as_on_a_gpu(clipper)
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before)
    assert not hasattr(optimizer, "found_inf")


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 1.0},
        {"max_norm": 1e6},
        {"max_norm": torch.tensor(0.0)},
        {"max_norm": fastclip.ZScore(warmup=1)},
        {"max_norm": 1.0, "clip_value": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_both_routes_train_the_same(kind, scale, options):
    def train(is_fused):
        model, scaler = network().double(), scale and scaler_at(scale)
        optimizer = kind(model.parameters(), 0.01, eps=1e-2, weight_decay=0.1, fused=True)
        clipper, results = fastclip.Clipper(optimizer, scaler=scaler, **options), []
        for step in range(6):
            optimizer.zero_grad()
            loss = loss_of(model, step) * (inf if step == 2 else 10**step)
            (scaler.scale(loss) if scaler else loss).backward()
            results.append(clipper.step(None if is_fused else clipper.clip_())._report)
            if scaler:
                scaler.update()
        return results, list(model.parameters()), optimizer.state_dict()["state"]

    torch.testing.assert_close(train(True), train(False), rtol=1e-5, atol=1e-6, equal_nan=True)


def test_the_scalers_stages():
    scaler, optimizer = scaler_at(2.0), optim.SGD(parameters_for([torch.tensor([6.0])]))
    clipper = fastclip.Clipper(optimizer, inf, scaler=scaler)
    result = clipper.clip_()
    for again in (clipper.clip_, lambda: scaler.unscale_(optimizer)):
        with pytest.raises(RuntimeError, match="already been called"):
            again()
    assert optimizer.param_groups[0]["params"][0].grad == 3
    assert clipper.step(result) is result
    for again in (clipper.clip_, lambda: clipper.step(result), lambda: scaler.step(optimizer)):
        with pytest.raises(RuntimeError, match=r"step\(\)"):
            again()
    scaler.update()
    with pytest.raises(RuntimeError, match="call clip_"):
        clipper.step(result)


def test_a_disabled_scaler_still_skips():
    optimizer = optim.SGD(parameters_for([torch.tensor([inf])]))
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    assert fastclip.Clipper(optimizer, 1, scaler=scaler).step().found_inf
    assert optimizer.param_groups[0]["params"][0] == 0


def test_an_unknown_scaler_is_refused():
    scaler = scaler_at(2.0)
    del scaler._per_optimizer_states
    with pytest.raises(RuntimeError, match="private state of GradScaler"):
        fastclip.Clipper(optim.SGD(network().parameters()), 1, scaler=scaler)


def test_misuse_is_named():
    model = network().half()
    master, plain = fastclip.MasterWeights(model), optim.SGD(model.parameters())
    loss_of(model, 0).backward()
    for call, error, words in [
        (
            lambda: fastclip.Clipper(plain, 1, scaler=scaler_at(2.0)).clip_(),
            ValueError,
            "MasterWeights",
        ),
        (lambda: fastclip.Clipper(plain, 1, master=master), ValueError, r"master\.parameters\(\)"),
        (
            lambda: fastclip.Clipper(model, 1, scaler=scaler_at(2.0)),
            ValueError,
            "needs an optimizer",
        ),
        (lambda: fastclip.Clipper(model, 1, master=master), ValueError, "needs an optimizer"),
        (lambda: fastclip.Clipper(model, 1).step(), ValueError, "needs an optimizer"),
        (lambda: fastclip.Clipper(plain, 1).step(lambda: 0), TypeError, "no closure"),
        (lambda: fastclip.Clipper(plain.param_groups, 1), TypeError, "item 0 is of type dict"),
        (
            lambda: fastclip.Clipper(plain, 1, scaler=torch.amp.GradScaler("cpu")).step(),
            RuntimeError,
            "scaler.scale",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_groups_and_tensor_limits_are_read_at_each_call():
    first, second = parameters_for([torch.tensor([3.0]), torch.tensor([4.0])])
    optimizer, limit = optim.SGD([first]), torch.tensor(10.0)
    clipper = fastclip.Clipper(optimizer, limit)
    before = clipper.clip_()
    optimizer.add_param_group({"params": [second]})
    limit.fill_(1)
    after = clipper.clip_()
    assert (before.total_norm, before.max_norm, after.total_norm, after.max_norm) == (3, 10, 5, 1)


class MasterRun:
    def __init__(self, dtype, **options):
        self.model = network().to(dtype)
        self.master = fastclip.MasterWeights(self.model.parameters())
        self.optimizer = optim.Adam(self.master.parameters(), 1e-3, **options)
        self.scaler = scaler_at(256.0)
        self.clipper = fastclip.Clipper(self.optimizer, 0.5, scaler=self.scaler, master=self.master)

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.scaler.scale(loss_of(self.model, step) * (inf if step == 7 else 1)).backward()
            self.clipper.step()
            self.scaler.update()
        return self.master.parameters()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
def test_master_weights_match_a_loop_by_hand(dtype, fused):
    run = MasterRun(dtype, fused=fused)
    copies = [nn.Parameter(p.detach().float()) for p in run.model.parameters()]
    optimizer = optim.Adam(copies, 1e-3)
    for step in range(30):
        if step == 15:
            checkpoint = {name: torch.randn_like(x) for name, x in run.model.state_dict().items()}
            run.model.load_state_dict(checkpoint)
            for each, loaded in zip(copies, checkpoint.values(), strict=True):
                each.data.copy_(loaded)
        if step != 7:
            scale = run.scaler.get_scale()
            grads = torch.autograd.grad(loss_of(run.model, step) * scale, run.model.parameters())
            for each, grad in zip(copies, grads, strict=True):
                each.grad = grad.float() / scale
            nn.utils.clip_grad_norm_(copies, 0.5)
            optimizer.step()
        torch.testing.assert_close(run.train([step]), copies)
        assert_same(list(run.model.parameters()), [x.to(dtype) for x in run.master.parameters()])
        assert all(parameter.grad is None for parameter in run.model.parameters())


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "master first"])
def test_master_weights_resume_bit_for_bit(order):
    first, second = MasterRun(torch.bfloat16), MasterRun(torch.bfloat16)
    first.train(range(10))
    for name in ["model", "master", "optimizer", "scaler", "clipper"][::order]:
        getattr(second, name).load_state_dict(through_a_file(getattr(first, name).state_dict()))
    assert_same(second.train(range(10, 20)), first.train(range(10, 20)))


def test_master_state_is_checked_before_it_is_loaded():
    master = fastclip.MasterWeights([torch.ones(2).half(), torch.ones(1)])
    for parameters in ([torch.zeros(2)], [torch.zeros(2), torch.zeros(3)]):
        with pytest.raises(ValueError, match="parameter"):
            master.load_state_dict({"format_version": 1, "parameters": parameters})
    assert master.parameters()[0].tolist() == [1, 1]
    master.load_state_dict({"format_version": 1, "parameters": [torch.zeros(2), torch.zeros(1)]})
    assert master.parameters()[0].tolist() == [0, 0]


def test_master_weights_with_two_optimizers_sparse_and_float32():
    table = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1)).half()
    other, full = nn.Parameter(torch.zeros(1).half()), nn.Parameter(torch.zeros(1))
    master = fastclip.MasterWeights([table.weight, full, other])
    copies = master.parameters()
    assert copies[1] is full
    (table(torch.tensor([2, 2])).float().sum() * 40_000 + 60_000 * full + other).backward()
    assert fastclip.Clipper(optim.SGD(copies[:2], 1.0), 5, master=master).step().total_norm == 1e5
    assert (table.weight[2], full, other, other.grad) == (-4, -3, 0, 1)
    master.zero_grad()
    assert all(each.grad is None for each in (*copies, other))


@pytest.mark.parametrize("optimizer", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_optimizers_step_on_clipped_sparse_gradients(optimizer):
    def train(ours):
        torch.manual_seed(0)
        table = nn.Embedding(20, 3, sparse=True)
        stepper = optimizer(table.parameters(), lr=0.1)
        for _ in range(10):
            stepper.zero_grad()
            table(torch.randint(20, (30,))).square().sum().backward()
            if ours:
                fastclip.Clipper(stepper, 1.0).step()
            else:
                table.weight.grad = table.weight.grad.coalesce()
                table.weight.grad /= table.weight.grad.values().norm() + 1e-6
                stepper.step()
        return table.weight

    with torch.sparse.check_sparse_tensor_invariants():
        torch.testing.assert_close(train(True), train(False))


def test_a_tied_weight_listed_twice_leaves_no_gradient_scaled():
    tied, other = (nn.Parameter(torch.zeros(4).half()) for _ in range(2))
    master, scaler = fastclip.MasterWeights([tied, other, tied]), scaler_at(1024.0)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.SGD(master.parameters(), 1.0)
    scaler.scale((tied + other).float().sum() / 8).backward()
    fastclip.Clipper(optimizer, 1e3, scaler=scaler, master=master).step()
    assert other.tolist() == [-0.125] * 4
    assert master.parameters()[0].grad.tolist() == [0.125] * 4


def test_editing_one_weight_keeps_the_low_bits_of_the_others():
    weight = nn.Parameter(torch.ones(4).bfloat16())
    master = fastclip.MasterWeights([weight])
    clipper = fastclip.Clipper(optim.SGD(master.parameters(), 2**-10), inf, master=master)
    for _ in range(256):
        weight.sum().backward()
        clipper.step()
        with torch.no_grad():
            weight[0] = 0
    assert weight.tolist() == [0, 0.75, 0.75, 0.75]


def test_new_data_is_seen_wherever_it_is_allocated():
    weight = nn.Parameter(torch.ones(1000).bfloat16())
    master = fastclip.MasterWeights([weight])
    clipper = fastclip.Clipper(optim.SGD(master.parameters(), 0.0), inf, master=master)
    for step in range(1, 30):
        weight.data = weight.data * 2
        weight.data = weight.data * 2
        clipper.step()
        assert weight[0].item() == 4.0**step


def test_two_parameters_on_one_memory_are_refused():
    weight = nn.Parameter(torch.zeros(4).half())
    with pytest.raises(ValueError, match="share memory"):
        fastclip.MasterWeights([weight, nn.Parameter(weight.data[2:])])
