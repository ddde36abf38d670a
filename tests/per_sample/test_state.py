"""What jacobian leaves behind: in the model, and in the process."""

import copy
import importlib
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from fastclip import _torch
from fastclip.per_sample import jacobian
from fastclip.per_sample._capture import state, visibility
from tests.per_sample.oracle import assert_methods_match, loop_jacobian, relative_error
from tests.per_sample.zoo import CASES, every_way, mlp

pytestmark = pytest.mark.filterwarnings("ignore:jacobian fell back")


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.n, self.mask, self.by_size, self.seen = None, None, {}, 0

    def forward(self, x):
        if self.n != x.shape[-1]:
            self.n = x.shape[-1]
            self.mask = x.new_ones(self.n)
        self.seen += len(x)
        self.last = super().forward(x) * self.mask
        return self.last * self.by_size.setdefault(self.n, x.new_full((self.n,), 2))


class PowerIteration(nn.Linear):
    """Moves its state through .data, which no version counter sees."""

    def __init__(self):
        super().__init__(4, 4)
        self.u = nn.Parameter(torch.randn(4), requires_grad=False)
        self.register_buffer("v", torch.randn(4))

    def forward(self, x):
        self.v.data.copy_(F.normalize(self.weight.data.T @ self.u, dim=0))
        self.u.data = F.normalize(self.weight.data @ self.v, dim=0)
        return F.linear(x, self.weight / (self.u @ self.weight @ self.v))


class Decaying(nn.Linear):
    """Moves its state in a way that vmap can run."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale.data.mul_(0.5)
        return super().forward(x) * self.scale.clone()


STATEFUL = {
    "cached": Cached,
    "power iteration": PowerIteration,
    "decaying": Decaying,
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "running statistics": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
}


def attributes(module):
    plain = {k: v for k, v in vars(module).items() if not k.startswith("_") and v is not None}
    kept = {k: v for k, v in plain.items() if not isinstance(v, str)}
    return kept | dict(module.state_dict())


@every_way
@pytest.mark.parametrize("as_iterable", [False, True])
@pytest.mark.parametrize("name", STATEFUL)
def test_as_after_one_forward_pass(name, as_iterable, wrap, chunk_size):
    x, models = torch.randn(5, 3, 4), []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(STATEFUL[name]())
    model, twin = models
    given = model.parameters() if as_iterable else model
    jac = jacobian(wrap(lambda x: model(x).sin().sum()), given, x, chunk_size=chunk_size)
    trainable = [p for p in twin.parameters() if p.requires_grad]
    rows = [
        torch.autograd.grad(output, trainable, retain_graph=True, materialize_grads=True)
        for output in twin(x).sin().sum((1, 2))
    ]
    dense = torch.stack([nn.utils.parameters_to_vector(row) for row in rows])
    assert relative_error(jac.dense(), dense.double()) < 1e-5
    torch.testing.assert_close(attributes(model), attributes(twin))
    torch.testing.assert_close(model(x), twin(x))


def test_state_that_the_whole_batch_cannot_move_gets_a_warning():
    model = nn.Sequential(Cached())
    with pytest.warns(UserWarning, match=r"module '0' \(Cached\).*first sample alone"):
        jacobian(lambda x: model(x).view(4), model, torch.ones(3, 4))
    assert model[0].seen == 1
    assert model(torch.ones(2, 4)).shape == (2, 4)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("reduce", [lambda y: y, torch.sum, torch.mean])
def test_statistics_that_tie_the_samples_together_get_a_warning(reduce, in_place):
    class Centred(nn.Linear):
        def forward(self, x):
            self.mean = (self.mean.add_ if in_place else self.mean.add)(x.mean(0) / 2)
            return super().forward(x - self.mean).square()

    model, x = Centred(4, 1), torch.randn(5, 4)
    model.register_buffer("mean", torch.zeros(4))
    with pytest.warns(UserWarning, match=r"\(Centred\).*other results on the whole batch"):
        jacobian(lambda x: reduce(model(x)), model, x)
    torch.testing.assert_close(model.mean, x.mean(0) / 2)


def test_dropout_is_not_taken_for_such_a_tie():
    model = nn.Sequential(nn.Dropout(), nn.utils.spectral_norm(nn.Linear(4, 4)))
    assert jacobian(model, model, torch.ones(3, 4)).shape == (12, 20)


def test_state_too_large_to_put_back_is_refused(monkeypatch):
    monkeypatch.setattr(state, "_MAX_ELEMENTS", 3)
    model = parametrizations.spectral_norm(nn.Linear(4, 4))
    for samples in (3, 0):
        with pytest.raises(ValueError, match=r"SpectralNorm.*too large to put back"):
            jacobian(model, model, torch.ones(samples, 4))
    jacobian(model.eval(), model, torch.ones(3, 4))


def test_an_error_or_an_empty_batch_moves_nothing():
    model = Cached()
    with pytest.raises(ZeroDivisionError):
        jacobian(lambda x: model(x) * (1 / 0), model, torch.ones(3, 4))
    jacobian(model, model, torch.ones(0, 4))
    assert (model.n, model.mask, model.by_size, model.seen) == (None, None, {}, 0)
    assert not hasattr(model, "last")


def test_threads_leave_no_switch_changed():
    graphs = []
    compiled = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)
    inside, first_done = [threading.Event(), threading.Event()], threading.Event()
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    x, flash = torch.randn(3, 2, 4), []

    def work(thread):  # the first to come in is the first to leave
        def fn(x):
            inside[thread].set()
            assert (first_done if thread else inside[1]).wait(30)
            return attention(x, x, x, need_weights=False)[0].sum()

        assert not thread or inside[0].wait(30)
        dense = jacobian(fn, attention, x).dense()
        first_done.set()
        return dense

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            flash.append(torch.backends.cuda.flash_sdp_enabled())
            return func(*args, **kwargs or {})

    with ThreadPoolExecutor(2) as pool:
        assert torch.equal(*pool.map(work, (0, 1)))
    compiled(x)
    assert len(graphs) == 1
    with Watching():  # nor is one changed for a moment, under another thread's feet
        work(1)
    assert set(flash) == {True}


def test_another_thread_may_train_a_batch_norm_meanwhile():
    model = nn.ModuleList([nn.Linear(2, 1), nn.BatchNorm1d(2, track_running_stats=False)])

    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model[1], torch.randn(4, 2)).result()
        return model[0](x)

    assert jacobian(fn, model, torch.ones(3, 2)).shape == (3, 7)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C._functorch, "_add_batch_dim"),
        (torch._C._functorch, "is_batchedtensor"),
        (torch._C._functorch, "maybe_current_level"),
        (torch._C._autograd, "_top_saved_tensors_default_hooks"),
        (torch._C._dynamo.eval_frame, "get_eval_frame_callback"),
        (torch._C, "_DisableFuncTorch"),
        (torch, "_weight_norm"),
        (torch._C._functorch, "_vmap_increment_nesting"),
        (torch.autograd.function, "_SingleLevelFunction"),
        (torch._functorch.autograd_function, "restore_vmap"),
        (nn.modules.batchnorm, "_BatchNorm"),
    ],
)
def test_a_missing_private_name_costs_only_speed(owner, name, monkeypatch, request):
    request.addfinalizer(lambda: importlib.reload(_torch))
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        importlib.reload(_torch)
    for case in ("transformer_block", "hooks_on_parameters", "several_outputs"):
        fn, model, batch = CASES[case].build()
        with pytest.warns(UserWarning, match=f"loop.*this torch has no .*{name}"):
            jac = jacobian(fn, model, *batch)
        assert_methods_match(jac, model, loop_jacobian(fn, model, *batch)[0], 1e-5)
    model = nn.Sequential(mlp(2, 2), nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match="batch statistics"):
        jacobian(model, model, torch.ones(2, 3, 2))


class Keeper:
    """A plain object, as the distribution of a Stable-Baselines3 policy is."""

    def __init__(self):
        self.last, self.history = None, {"outputs": []}


@every_way
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: ([{"a": SimpleNamespace(b=x)}],)])
def test_plain_objects_under_a_module_end_as_after_one_forward_pass(nest, wrap, chunk_size):
    model, keeper, x = nn.Linear(4, 2), Keeper(), torch.randn(5, 4)
    model.kept, keeper.owner = nest(keeper), model

    def fn(x):
        keeper.last = torch.distributions.Normal(model(x), 1.0)
        keeper.history["outputs"].append(keeper.last.mean.detach())
        return keeper.last.log_prob(torch.zeros(())).sum(-1)

    jacobian(wrap(fn), model, x, chunk_size=chunk_size)
    torch.testing.assert_close(keeper.last.mean, model(x))
    torch.testing.assert_close(keeper.history, {"outputs": [model(x)]})


def test_a_plain_object_that_gets_no_tensor_is_not_the_models():
    model = nn.Linear(4, 1)
    model.log = SimpleNamespace(lines=[], table=torch.ones(1))
    jacobian(lambda x: model.log.lines.append("called") or model(x), model, torch.ones(3, 4))
    assert model.log.lines == ["called"]


@pytest.mark.parametrize("as_iterable", [False, True])
def test_a_stable_baselines3_policy_keeps_a_live_distribution(as_iterable):
    policies = pytest.importorskip("stable_baselines3.common.policies")
    box = pytest.importorskip("gymnasium").spaces.Box(-1, 1, (3,))
    policy, (x, action) = policies.ActorCriticPolicy(box, box, lambda _: 0.1), torch.randn(2, 5, 3)
    given = policy.parameters() if as_iterable else policy
    jac = jacobian(lambda *sample: policy.evaluate_actions(*sample)[1], given, x, action)
    torch.testing.assert_close(copy.deepcopy(policy).action_dist.log_prob(action), jac.output)


def test_a_module_that_is_found_after_it_kept_a_sample():
    class Policy(nn.Sequential):
        def evaluate(self, x):
            self.last = x
            return self[0](x)

    policy, x = Policy(nn.Linear(4, 1)), torch.randn(5, 4)
    jacobian(policy.evaluate, policy.parameters(), x)
    assert torch.equal(policy.last, x)


def test_slots_are_state_and_fn_may_need_its_graph():
    class Slotted:
        __slots__ = ("__hidden", "slope")

    model, x = nn.Linear(4, 1), torch.randn(5, 4)
    model.kept = kept = Slotted()

    def fn(x):
        assert not hasattr(kept, "slope")
        (kept.slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return kept.slope.sum(1)

    jacobian(fn, model, x)
    assert torch.equal(kept.slope, model.weight.expand(5, 4))


def process_state():
    scripts = [vars(kind)["__call__"] for kind in (torch.ScriptFunction, torch.ScriptMethod)]
    return [
        *scripts,
        vars(torch.autograd.function._SingleLevelFunction)["setup_context"],
        torch._functorch.autograd_function.restore_vmap,
        torch._dynamo.eval_frame._stance,
        torch.overrides._get_current_function_mode_stack(),
        torch._C._functorch.maybe_current_level(),
        torch._C._get_graph_executor_optimize(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.autograd.is_multithreading_enabled(),
        torch.is_grad_enabled(),
        len(nn.modules.module._global_forward_pre_hooks),
        visibility.refusals.get(),
    ]


@pytest.mark.parametrize("as_iterable", [False, True])
def test_ctrl_c_at_any_place_leaves_nothing_behind(as_iterable):
    """Python looks for a signal as a function starts, and after a call of native code."""
    model, x = nn.Sequential(nn.Linear(2, 1), nn.ReLU()), torch.ones(2, 2)
    model.keeper, tried = Keeper(), {}

    def fn(x):
        model.keeper.last = model(x)
        return model.keeper.last

    def interrupt(frame, event, _):
        place = frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and place not in tried and frame.f_code is not this:
            tried[place] = None
            raise KeyboardInterrupt

    this, given = sys._getframe().f_code, list(model.parameters()) if as_iterable else model
    expected = jacobian(fn, given, x).dense()
    with torch.no_grad(), torch.device("cpu"):
        before = process_state()
        while True:
            count = len(tried)
            try:
                sys.setprofile(interrupt)
                jac = jacobian(fn, given, x)
                break
            except KeyboardInterrupt:
                assert process_state() == before
            finally:
                sys.setprofile(None)
            assert process_state() == before
            assert model.keeper.history == {"outputs": []}
            assert not _torch.is_batched(model.keeper.last)
    assert len(tried) == count > 300, f"it was swallowed at {[*tried][-1]}"
    assert torch.equal(jac.dense(), expected)
