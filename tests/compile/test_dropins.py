"""The drop-ins in one graph. Inductor is slow, so variations stop short of generating code."""

from math import inf, nan

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastclip
from tests.oracle import assert_norm, assert_rounded, assert_same, norm64, parameters_for, wide


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_clipped(grads, before, max_norm, order=2.0):
    factor = min(max_norm / (norm64(before, order) + 1e-6), 1)
    for grad, original in zip(grads, before, strict=True):
        assert_rounded(grad, original * factor)


def in_two_calls(parameters, max_norm):
    norm = fastclip.get_total_norm([parameter.grad for parameter in parameters])
    fastclip.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def with_clipper(parameters, max_norm):
    clipper = fastclip.Clipper(parameters, max_norm, clip_value=100.0)
    return lambda: clipper.clip_().total_norm


@pytest.mark.parametrize("views", [False, True], ids=["separate", "bucket"])
@pytest.mark.parametrize("call", ["clip_grad_norm_", "Clipper"])
@pytest.mark.slow
def test_inductor_neither_copies_nor_recompiles(call, views):
    size = 4096
    bucket = torch.empty(3 * size)
    grads = [(each if views else each.clone()).view(64, -1) for each in bucket.chunk(3)]
    parameters, max_norm = parameters_for(grads), torch.tensor(1.0)
    if call == "Clipper":
        step = with_clipper(parameters, max_norm)
    else:

        def step():
            return fastclip.clip_grad_norm_(parameters, max_norm)

    step = torch.compile(step, fullgraph=True)
    step()
    for limit in (2.0, 1e4, 0.5):
        before = [wide(grad.normal_()) for grad in grads]
        max_norm.fill_(limit)
        watch = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        with torch.compiler.set_stance("fail_on_recompile"), watch:
            norm = step()
        assert_norm(norm, norm64(before))
        assert_clipped(grads, before, limit)
        assert all(each.grad is grad for each, grad in zip(parameters, grads, strict=True))
        assert "fastclip::reduce" in {event.name for event in watch.events()}
        assert 0 < sum(max(event.self_cpu_memory_usage, 0) for event in watch.events()) < size


@pytest.mark.slow
def test_inductor_takes_the_other_drop_ins_and_16_bits():
    grads = [torch.randn(5, 3).t(), torch.randn(7).half(), torch.randn(9).bfloat16()]
    parameters, before = parameters_for(grads), [wide(grad.clamp(-1, 1)) for grad in grads]

    @torch.compile(fullgraph=True)
    def step():
        fastclip.clip_grad_value_(parameters, 1.0)
        return in_two_calls(parameters, 0.5)

    assert_norm(step(), norm64(before))
    assert_clipped(grads, before, 0.5)


@pytest.mark.parametrize("order", [1, "inf", 3.0, -1.0])
def test_orders_and_a_modules_generator(order):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    model[0](torch.randn(3)).square().sum().backward()
    grads = [model[0].weight.grad, model[0].bias.grad]
    before = [wide(grad) for grad in grads]
    norm = traced(lambda: fastclip.clip_grad_norm_(model.parameters(), 1e-3, order))()
    assert_norm(norm, norm64(before, float(order)))
    assert_clipped(grads, before, 1e-3, float(order))


@pytest.mark.parametrize(
    "grads",
    [
        [],
        [torch.tensor([3e30, 4e30])],
        [torch.tensor([6e4, 6e4], dtype=torch.float16)],
        [torch.tensor([3.0, 4.0], dtype=torch.bfloat16), torch.empty(0, dtype=torch.bfloat16)],
        [torch.tensor([3 + 4j]), torch.tensor([12.0], dtype=torch.float64)],
        [torch.tensor([nan, 1.0])],
        [torch.tensor([inf, 1.0])],
    ],
    ids=["none", "huge", "float16", "bfloat16", "complex", "nan", "inf"],
)
def test_same_bits_as_eager(grads):
    eager, compiled = ([grad.clone() for grad in grads] for _ in range(2))
    expected = fastclip.clip_grad_norm_(parameters_for(eager), 1.0)
    parameters = parameters_for(compiled)
    assert_same(traced(lambda: fastclip.clip_grad_norm_(parameters, 1.0))(), expected)
    assert_same(compiled, eager)


@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_and_shapes_may_change(dynamic):
    step = traced(lambda *arguments: fastclip.clip_grad_norm_(*arguments), dynamic=dynamic)
    for size, limit in ((5, 0.5), (6, 0.25), (7, 0.125), (7, inf)):
        grads = [torch.randn(size, 2)]
        before = [wide(grads[0])]
        assert_norm(step(parameters_for(grads), limit, 2.0), norm64(before))
        assert_clipped(grads, before, limit)


def test_a_lazy_conjugate():
    parameters = parameters_for([torch.tensor([3 + 4j]).conj()])
    assert traced(lambda: fastclip.clip_grad_norm_(parameters, 2.5))() == 5
    torch.testing.assert_close(parameters[0].grad.resolve_conj(), torch.tensor([1.5 - 2j]))


@pytest.mark.parametrize(("one_parameter", "expected"), [(True, 0.75), (False, 1.5)])
def test_a_gradient_is_scaled_as_often_as_its_parameter_is_listed(one_parameter, expected):
    grad = torch.tensor([3.0, 3.0])
    parameters = parameters_for([grad]) * 2 if one_parameter else parameters_for([grad, grad])
    assert traced(lambda: fastclip.clip_grad_norm_(parameters, 3.0))() == 6
    torch.testing.assert_close(grad, torch.full((2,), expected))


def test_an_expanded_gradient_is_refused_before_any_write():
    grads = [torch.ones(2), torch.ones(1).expand(2)]
    parameters = parameters_for(grads)
    with pytest.raises(RuntimeError, match="more than one element"):
        traced(lambda: fastclip.clip_grad_norm_(parameters, 1.0))()
    assert grads[0].tolist() == [1, 1]


def test_errors_survive_a_graph_break():
    grad = torch.tensor([inf, 1.0])
    step = torch.compile(fastclip.clip_grad_norm_, backend="aot_eager")
    with pytest.raises(RuntimeError, match="non-finite"):
        step(parameters_for([grad]), 1.0, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="`max_norm` must be zero or more"):
        step(parameters_for([grad]), -1.0)
    assert grad.tolist() == [inf, 1.0]


def test_sparse_gradients_survive_a_graph_break():
    grad = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)
    parameters = parameters_for([grad, torch.tensor([4.0])])
    step = torch.compile(lambda: fastclip.clip_grad_norm_(parameters, 2.5), backend="aot_eager")
    assert step() == 5
    torch.testing.assert_close(grad.to_dense(), torch.tensor([0.0, 1.5, 0.0]))


def test_patched_names_compile_and_follow_the_patch():
    parameters = parameters_for([torch.tensor([6e4, 6e4], dtype=torch.float16)])
    step = traced(lambda: torch.nn.utils.get_total_norm([parameters[0].grad]))
    assert step() == inf
    with fastclip.patch():
        assert_norm(step(), 6e4 * 2**0.5)
        norm = traced(lambda: torch.nn.utils.clip_grad_norm_(parameters, 1e6))()
        assert_norm(norm, 6e4 * 2**0.5)
    assert step() == inf


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("order", [2.0, inf])
def test_get_total_norm_under_vmap(order, compiles):
    a, b, shared = torch.randn(4, 3, 2), torch.randn(5, 4).half(), torch.randn(3)
    norms = torch.vmap(lambda a, b: fastclip.get_total_norm([a, b, shared], order), in_dims=(0, 1))
    for i, norm in enumerate((traced(norms) if compiles else norms)(a, b)):
        assert_norm(norm, norm64([a[i], b[:, i], shared], order))


@pytest.mark.parametrize(
    ("order", "scale", "clip_value"), [(2.0, None, None), (inf, 4.0, 0.1), (3.0, 2.0, None)]
)
def test_opcheck(order, scale, clip_value):
    tensors = [torch.randn(3, 4).t(), torch.randn(5).bfloat16(), torch.randn(8)[::2]]
    scale = None if scale is None else torch.tensor(scale)
    results = torch.library.opcheck(torch.ops.fastclip.reduce, (tensors, order, scale, clip_value))
    assert set(results.values()) == {"SUCCESS"}


def test_an_infinite_limit_after_changing_ones_still_writes_nothing():
    grad = torch.ones(2)
    parameters = parameters_for([grad])
    clip = torch.compile(
        lambda limit: fastclip.clip_grad_norm_(parameters, limit),
        fullgraph=True,
        backend="aot_eager",
    )
    clip(4.0), clip(2.0)
    grad[1] = torch.inf
    clip(torch.inf)
    assert grad.tolist() == [1, torch.inf]


def test_a_clipper_under_dynamic_shapes():
    grad = torch.tensor([3.0, 4.0])
    clipper = fastclip.Clipper(parameters_for([grad]), 1.0)
    clip = torch.compile(clipper.clip_, fullgraph=True, dynamic=True, backend="aot_eager")
    assert clip().total_norm == 5
    torch.testing.assert_close(grad, torch.tensor([0.6, 0.8]))


@pytest.mark.slow
def test_two_compilations_serve_every_clip_value():
    grad = torch.empty(8)
    parameters = parameters_for([grad])
    clamp = torch.compile(lambda x: fastclip.clip_grad_value_(parameters, x), fullgraph=True)
    for i, clip_value in enumerate([0.1, 0.2, 0.3, 0.7, 0.0]):
        expected = grad.normal_().clamp(-clip_value, clip_value)
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            clamp(clip_value)
        assert_same(grad, expected)
