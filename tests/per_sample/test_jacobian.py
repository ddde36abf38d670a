"""What jacobian promises beyond its numbers: isolation, precision, memory and errors."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastclip import flat_grads
from fastclip.per_sample import cat, jacobian
from fastclip.per_sample._jacobian import matrix_of
from fastclip.per_sample._matrix import blocks, gram, memory, patches
from fastclip.rat import solve
from tests import torchscript
from tests.per_sample.oracle import (
    assert_methods_match,
    exact_dense,
    forms,
    held,
    loop_jacobian,
    relative_error,
)
from tests.per_sample.zoo import CASES, bag, gaussian_policy, mlp, scalar, unvmappable

pytestmark = pytest.mark.filterwarnings("ignore:jacobian fell back")
both_ways = pytest.mark.parametrize("wrap", [lambda fn: fn, unvmappable], ids=["vmap", "loop"])


def test_print_says_what_is_factored_and_why_the_rest_is_not():
    fn, model, batch = gaussian_policy(hidden=(16,))
    model.spare = nn.Parameter(torch.ones(1))
    jac = jacobian(fn, model, *batch)
    assert forms(jac) == {
        "log_std": "stored: used by exp",
        "spare": "unused",
        "mean.0.weight": "factored",
        "mean.0.bias": "factored: bias",
        "mean.2.weight": "factored",
        "mean.2.bias": "factored: bias",
    }
    assert held(jac) == 4 * 5 * (3 + 4 + 16 + 16 + 3)


@both_ways
@pytest.mark.parametrize(
    "name",
    [
        "matrix_products", "few_tokens", "tokens_first", "trunk_called_twice", "tied_autoencoder",
        "embedding_bags", "tied_table_last_token", "tied_table_few_tokens",
        "lookups_with_full_slices",
    ],
)  # fmt: skip
def test_these_are_wholly_factored(name, wrap):
    fn, model, batch = CASES[name].build()
    described = forms(jacobian(wrap(fn), model, *batch))
    weights = [name for name, p in model.named_parameters() if p.dim() == 2]
    assert all(described[name].startswith("factored") for name in weights), described


@both_ways
@pytest.mark.parametrize("head", [F.linear, lambda hidden, table: hidden @ table.T, None])
def test_a_table_never_costs_a_copy_a_sample(head, wrap):
    model = nn.Embedding(5000, 64)

    def fn(x):
        hidden = model(x).sum(1)
        return (hidden if head is None else head(hidden, model.weight)).logsumexp(1)

    assert held(jacobian(wrap(fn), model, torch.randint(5000, (8, 20)))) < model.weight.nbytes / 4


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize(
    "name",
    [
        "few_tokens", "some_tokens", "convolutions", "embeddings", "tied_table_few_tokens",
        "convolutions_at_few_positions", "norm_layers", "several_outputs",
    ],
)  # fmt: skip
def test_work_cut_into_many_pieces(name, monkeypatch):
    for module in (blocks, gram):
        monkeypatch.setattr(module, "SCRATCH", 700)
    monkeypatch.setattr(patches, "_MAX_INDEX", 0)
    fn, model, batch = CASES[name].build()
    batch = [torch.cat([tensor.roll(i, -1) for i in range(19)]) for tensor in batch]
    jac, dense = jacobian(fn, model, *batch), loop_jacobian(fn, model, *batch)[0]
    assert_methods_match(jac, model, dense, 1e-5)
    matrix = matrix_of(jac)
    assert (
        relative_error(matrix.gram(torch.float64).lower().tril(), (dense @ dense.T).tril()) < 1e-5
    )
    assert relative_error(matrix.dense(torch.float64, slice(7, 30)), dense[7:30]) < 1e-5


@pytest.mark.usefixtures("linear_algebra")
def test_uses_that_nearly_cancel():
    model = nn.Linear(30, 30, bias=False)
    x = torch.randn(6, 30)
    jac = jacobian(
        lambda a, b: (model(a) - model(b)).sum(), model, x, x + 1e-3 * torch.randn(6, 30)
    )
    dense = exact_dense(jac)
    assert relative_error(jac.gram(), dense @ dense.T) < 1e-6
    assert relative_error(jac.norms(), dense.norm(dim=1)) < 1e-6


def test_weights_that_cancel_keep_float64():
    fn, model, batch = gaussian_policy(samples=40)
    jac = jacobian(fn, model, *(tensor.repeat(2, 1) for tensor in batch))
    for size in (1, 30, 1e3, 1e8):
        large = size * torch.rand(40, dtype=torch.float64)
        w = torch.cat([large, -large]) + torch.randn(80)
        assert relative_error(jac.rmatvec(w), w @ exact_dense(jac)) < 2e-5


@both_ways
def test_dropout_draws_one_mask_a_sample_and_keeps_it(wrap):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(40, 1))
    jac = jacobian(wrap(model), model, torch.ones(6, 40))
    dense = jac.dense()  # the kept inputs, doubled, then 1 for the bias
    assert set(dense[:, :40].flatten().tolist()) == {0, 2}
    assert len(dense.unique(dim=0)) == 6
    torch.testing.assert_close(
        jac.output, dense @ nn.utils.parameters_to_vector(model.parameters())
    )
    assert_methods_match(jac, model, dense.double(), 1e-6)


@both_ways
@pytest.mark.parametrize(
    "name", ["gaussian_policy", "embeddings", "parameter_as_input_and_as_result"]
)
def test_later_changes_do_not_reach_a_jacobian(name, wrap):
    fn, model, batch = CASES[name].build()
    jac = jacobian(wrap(fn), model, *batch)
    dense, output = jac.dense(), jac.output.clone()
    with torch.no_grad():
        for tensor in (*batch, *model.parameters(), jac.dense(), jac.gram(), jac.norms()):
            tensor.zero_()
    assert torch.equal(jac.output, output)
    assert_methods_match(jac, model, dense.double(), 1e-6)


@pytest.mark.parametrize("name", ["gaussian_policy", "function_that_calls_backward"])
def test_grads_are_left_alone_and_then_added_to(name):
    fn, model, batch = CASES[name].build()
    grads = [torch.ones_like(p) for p in model.parameters()]
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad
    jac = jacobian(fn, model, *batch)
    assert flat_grads(model.parameters()).eq(1).all()
    w = torch.randn(5)
    jac.backward(w)
    assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))
    torch.testing.assert_close(flat_grads(model.parameters()), 1 + jac.rmatvec(w))


def test_backward_runs_no_hooks_and_handles_odd_grads():
    m = bag(table=nn.Embedding(9, 2), conv=nn.Conv2d(2, 2, 2), unused=torch.ones(2))
    m.conv.to(memory_format=torch.channels_last)
    m.table.weight.grad = torch.ones(9, 2).to_sparse()
    jac = jacobian(lambda x: m.conv(m.table(x).movedim(3, 1)).sum(), m, torch.randint(9, (3, 2, 2)))
    for parameter in m.parameters():
        parameter.register_hook(lambda grad: pytest.fail("a hook ran"))
    jac.backward(torch.ones(3))
    assert m.unused.grad is None
    assert m.conv.weight.grad.stride() == m.conv.weight.stride()
    torch.testing.assert_close(m.table.weight.grad.flatten(), 1 + jac.dense().sum(0)[2:20])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_works_where_autograd_is_off(context):
    fn, model, batch = gaussian_policy()
    expected = jacobian(fn, model, *batch)
    with context():
        jac = jacobian(fn, model, *(tensor.clone() for tensor in batch))
        x = solve(jac, torch.ones(5))
    assert torch.equal(jac.gram(), expected.gram())
    assert torch.equal(x, solve(expected, torch.ones(5)))


@both_ways
def test_nothing_waits_for_the_garbage_collector(wrap):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(3), nn.Linear(3, 1))
    marker = torch.ones(1)

    def fn(x):
        return (model(x) * marker).sum()  # only the graph holds on to marker

    gc.disable()
    try:
        jac = jacobian(wrap(fn), model, torch.randn(4, 2, 3))
        seen = weakref.ref(marker.untyped_storage())
        marker = None
        assert seen() is None
    finally:
        gc.enable()
    assert jac.shape == (4, 16)


@pytest.mark.usefixtures("linear_algebra")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_accumulate_in_float32(dtype):
    fn, model, (x,) = scalar(nn.Sequential(nn.Linear(300, 20), nn.LayerNorm(20)).to(dtype), 300)
    x = (100 * x).to(dtype)
    jac = jacobian(fn, model, x)
    dense = exact_dense(jac)
    assert jac.gram().dtype == torch.float32
    assert relative_error(jac.gram(), dense @ dense.T) < 1e-6
    assert relative_error(dense, loop_jacobian(fn, model, x)[0]) < 4 * torch.finfo(dtype).eps
    jac.backward(torch.ones(5))
    assert model[0].weight.grad.dtype == dtype


@pytest.mark.usefixtures("linear_algebra")
def test_autocast_reaches_the_model_and_not_the_algebra():
    fn, model, batch = scalar(mlp(40, 40, 3), 40)
    with torch.autocast("cpu", torch.bfloat16):
        jac = jacobian(fn, model, *batch)
        expected = loop_jacobian(fn, model, *batch)[0]
        gram, product = jac.gram(), jac.matvec(torch.ones(jac.shape[1]))
    dense = exact_dense(jac)
    assert jac.output.dtype == torch.bfloat16
    assert relative_error(dense, expected) < 2**-8
    assert relative_error(gram, dense @ dense.T) < 1e-6
    assert relative_error(product, dense.sum(1)) < 1e-6


@pytest.mark.usefixtures("linear_algebra")
def test_reduced_precision_products_are_stepped_around(request):
    fn, model, batch = gaussian_policy(samples=40)
    jac = jacobian(fn, model, *batch)
    switches = torch.backends.mkldnn.matmul
    before, switches.fp32_precision = switches.fp32_precision, "bf16"
    request.addfinalizer(lambda: setattr(switches, "fp32_precision", before))
    assert (
        matrix_of(jac).working() == torch.float64
    )  # this CPU may have no bfloat16 units to show it by
    assert jac.gram().dtype == torch.float32
    assert_methods_match(jac, model, exact_dense(jac), 1e-6)


def test_an_input_overwritten_after_its_layer_ran():
    model = nn.Linear(2, 1, bias=False)

    def fn(x):
        output = model(x)
        x.zero_()
        return output

    x = torch.randn(3, 2)
    assert torch.equal(jacobian(fn, model, x).dense(), x)


def test_compiled_model():
    fn, model, batch = scalar(mlp(4, 8, 2), 4)
    compiled = torch.compile(model, backend="eager")
    jac = jacobian(lambda x: compiled(x).sin().sum(), compiled, *batch)
    assert forms(jac)["_orig_mod.0.weight"] == "factored"
    assert_methods_match(jac, model, loop_jacobian(fn, model, *batch)[0], 1e-5)


@pytest.mark.filterwarnings("error:jacobian fell back")
@pytest.mark.parametrize("recompile_limit", [8, 0], ids=["traced", "given up on"])
def test_inside_a_compiled_function(recompile_limit):
    fn, model, batch = gaussian_policy()

    def step(advantages):
        jac = jacobian(fn, model, *batch)
        return jac.gram(), jac.rmatvec(solve(jac, 2 * advantages))

    advantages = torch.randn(5)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=recompile_limit):
        results = torch.compile(step, backend="aot_eager")(advantages)
    torch.compiler.reset()
    torch.testing.assert_close(results, step(advantages))


@both_ways
def test_a_parameter_left_frozen_has_no_gradient(wrap):
    def fn(model, x):
        output = model(x).sin().sum() * model[0].weight.sum()
        model[0].weight.requires_grad = False
        return output

    model, x = mlp(4, 6, 2), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    jac = jacobian(wrap(lambda x: fn(model, x)), model, x)
    assert relative_error(jac.dense(), loop_jacobian(lambda x: fn(twin, x), twin, x)[0]) < 1e-6


def test_a_tied_table_with_max_norm():
    def fn(table, x):
        return F.linear(table(x), table.weight).sin().sum()

    table, x = nn.Embedding(20, 4, max_norm=1.0).double(), torch.randint(20, (5, 3))
    twin = copy.deepcopy(table)
    jac = jacobian(lambda x: fn(table, x), table, x)
    assert relative_error(jac.dense(), loop_jacobian(lambda x: fn(twin, x), twin, x)[0]) < 1e-12
    assert torch.equal(table.weight, twin.weight)


def test_the_fallback_says_why():
    for name, reason in [
        ("packed_sequences", "Pad the sequences"),
        ("checkpointed", "checkpointing.*chunk_size"),
        ("data_dependent_control_flow", "torch.where"),
        ("weight_in_a_function_too", "generate_vmap_rule = True"),
        ("derivative_by_a_parameter", "torch.func"),
        ("forward_mode_derivative", "torch.func"),
        ("weight_in_torchscript_too", r"'0\.weight'"),
        ("weight_in_optimised_torchscript", "in TorchScript, .*under vmap"),
        ("hooks_on_parameters", r"'0\.weight' has a gradient hook"),
        ("error_of_vmap_caught", "caught an error"),
    ]:
        fn, model, batch = CASES[name].build()
        with pytest.warns(UserWarning, match=f"loop over the 5 samples.*({reason})") as caught:
            jacobian(fn, model, *batch)
        assert caught[-1].filename == __file__


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(3),
        lambda: nn.SyncBatchNorm(3),
        lambda: nn.BatchNorm1d(3, affine=False, track_running_stats=False).eval(),
        lambda: torchscript.script(nn.BatchNorm1d(3)),
    ],
)
def test_batch_statistics_raise_and_name_the_module(make):
    model = bag(trunk=nn.Sequential(nn.Linear(2, 2), make()))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"'trunk\.1'.*batch statistics"):
        jacobian(lambda x: model.trunk(x).sum(), model, torch.randn(4, 3, 2))
    torch.testing.assert_close(dict(model.state_dict()), before)


def test_functional_and_idle_batch_norm():
    model = bag(norm=bag(gain=torch.ones(3)), layer=nn.Linear(2, 1), idle=nn.BatchNorm1d(3))
    x = torch.randn(4, 3, 2)
    with pytest.raises(ValueError, match=r"'norm'.*batch statistics"):
        jacobian(
            lambda x: F.batch_norm(x, None, None, model.norm.gain, training=True).sum(), model, x
        )
    assert forms(jacobian(lambda x: model.layer(x).sum(), model, x))["idle.weight"] == "unused"
    model.idle(x)  # the guard has gone


@both_ways
def test_copies_that_cannot_fit_are_refused(wrap, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 10**9)
    model = bag(big=torch.ones(1000, 1000), layer=nn.Linear(1, 1))
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 8\.0 GB \(big: 8\.0 GB.* 1\.0 GB"):
        jacobian(wrap(lambda x: (model.layer(x) * model.big).sum()), model, torch.ones(1000, 1))


@both_ways
def test_copies_that_only_fit_one_by_one_are_refused(wrap, monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "available", lambda device: 10_000)
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 20\.5 kB \(0\.weight: 5\.1 kB"):
        jacobian(wrap(lambda x: model(x).sum()), model, torch.ones(10, 16, 8))


def test_too_many_outputs_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 10**9)
    model = nn.Linear(1, 5000)
    with pytest.raises(torch.OutOfMemoryError, match=r"factors of 500000 .*weight: 10\.0 GB"):
        jacobian(model, model, torch.ones(100, 1))


def test_a_dense_matrix_that_cannot_fit_is_refused():
    model = nn.Embedding(2_000_000, 2)
    jac = jacobian(lambda x: model(x).sum(), model, torch.arange(500_000))
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 8\.0 TB \(weight: 8\.0 TB\)"):
        jac.dense()
    assert jac.norms().eq(2**0.5).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: jacobian(m, x, x), TypeError, "model must be an nn.Module"),
        (lambda m, x: jacobian(m, [m], x), TypeError, r"model\[0\] must be a parameter"),
        (lambda m, x: jacobian(m, [m.bias * 2], x), ValueError, "computed from other tensors"),
        (lambda m, x: jacobian(m, iter([]), x), ValueError, "generator that has been read"),
        (lambda m, x: jacobian(m, m, x, chunk_size=0), ValueError, "chunk_size"),
        (lambda m, x: jacobian(m, m, x, has_aux=True), TypeError, r"return \(output, aux\)"),
        (lambda m, x: jacobian(lambda s: (m(s), s), m, x), TypeError, "has_aux=True"),
        (lambda m, x: jacobian(lambda s: (m(s), [1]), m, x, has_aux=True), TypeError, r"aux\[0\]"),
        (lambda m, x: jacobian(lambda s: m(s) * 1j, m, x), ValueError, "view_as_real"),
        (lambda m, x: jacobian(m, m, x).gram(x), TypeError, "other must come from"),
        (
            lambda m, x: jacobian(m, m, x).gram(jacobian(m, [m.bias, m.weight], x)),
            ValueError,
            "same",
        ),
        (lambda m, x: cat([]), ValueError, "at least one"),
        (lambda m, x: cat([jacobian(m, m, x), x]), TypeError, r"jacobians\[1\]"),
        (
            lambda m, x: cat([jacobian(m, m, x), jacobian(lambda s: m(s) * s, m, x)]),
            ValueError,
            "same number of outputs",
        ),
        (
            lambda m, x: jacobian(lambda s: m(s).repeat(1, int(s[0, 0])), m, x.cumsum(0)),
            ValueError,
            "same number of elements",
        ),
        (lambda m, x: jacobian(x, m, x), TypeError, "fn must be callable"),
        (lambda m, x: torch.vmap(lambda s: jacobian(m, m, s))(x), RuntimeError, "inside vmap"),
        (lambda m, x: jacobian(m, m), ValueError, "one or more tensors"),
        (lambda m, x: jacobian(m, m, x, x[:2]), ValueError, r"\(4, 2\), \(2, 2\)"),
        (lambda m, x: jacobian(m, m, x.sum()), ValueError, "along dimension 0"),
        (
            lambda m, x: jacobian(m, m, {"a": [x, 1]}),
            TypeError,
            r"batch\[0\]\['a'\]\[1\] must be a tensor",
        ),
        (lambda m, x: jacobian(m, m, x * m.bias), ValueError, "computed from parameter 'bias'"),
        (lambda m, x: jacobian(lambda s: m(s)[:0], m, x), ValueError, r"shape \(0, 1\)"),
        (lambda m, x: jacobian(lambda s: m(s).item(), m, x), TypeError, "not float"),
        (lambda m, x: jacobian(torch.sum, m, x), ValueError, "depends on no trainable"),
        (lambda m, x: jacobian(lambda s: m(s).detach(), m, x), ValueError, "depends on no"),
        (lambda m, x: jacobian(nn.Linear(2, 1), m, x), ValueError, "depends on no trainable"),
        (lambda m, x: jacobian(m, m.requires_grad_(False), x), ValueError, "no trainable"),
        (lambda m, x: jacobian(m, nn.LazyLinear(1), x), ValueError, "not initialised"),
        (lambda m, x: jacobian(m, bag(z=torch.ones(1).to_sparse()), x), TypeError, "dense param"),
        (lambda m, x: jacobian(lambda s: 1 / 0, m, x), ZeroDivisionError, "division"),
        (lambda m, x: jacobian(m, m, x).matvec(x[0]), ValueError, r"v must have shape \(3,\)"),
        (lambda m, x: jacobian(m, m, x).rmatvec([1] * 4), TypeError, "w must be a real tensor"),
        (lambda m, x: jacobian(m, m, x).backward(x), ValueError, r"w must have shape \(4,\)"),
        (
            lambda m, x: jacobian(lambda s: checkpoint(m, s * m.bias, use_reentrant=True), m, x),
            RuntimeError,
            "use_reentrant",
        ),
    ],
)
def test_bad_calls(call, error, message):
    model = nn.Linear(2, 1)
    with pytest.raises(error, match=message):
        call(model, torch.ones(4, 2))
    assert model.weight.grad is None
