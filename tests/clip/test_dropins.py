"""What the drop-ins take, return and refuse, and how they live with the rest of torch."""

import warnings
from math import inf, nan

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fastclip
from fastclip._backends.cpu import CpuBatch
from tests import torchscript
from tests.batches import make_batch
from tests.oracle import assert_norm, assert_same, norm64, parameters_for, scaler_at


def three_four():
    return parameters_for([torch.tensor([3.0]), torch.tensor([4.0])])


def values(parameters):
    return [round(parameter.grad.item(), 5) for parameter in parameters]


@pytest.mark.parametrize(
    "container", [list, tuple, iter, set, torch.nn.ParameterList, lambda x: (p for p in x)]
)
@pytest.mark.parametrize("foreach", [None, True, False])
def test_any_iterable_with_missing_gradients(container, foreach):
    parameters = three_four()
    everything = [torch.nn.Parameter(torch.ones(1)), *parameters]
    assert fastclip.clip_grad_norm_(container(everything), 1, foreach=foreach) == 5
    fastclip.clip_grads_with_norm_(container(everything), 1, 2, foreach)
    fastclip.clip_grad_value_(container(everything), 0.35, foreach)
    assert values(parameters) == [0.3, 0.35]


def test_a_lone_tensor():
    assert fastclip.clip_grad_norm_(three_four()[1], 1) == 4
    assert fastclip.get_total_norm(torch.tensor([3.0, 4.0]), 1) == 7


def test_no_gradients():
    for nothing in ([], [torch.nn.Parameter(torch.ones(1))]):
        assert_same(fastclip.clip_grad_norm_(nothing, 1), torch.tensor(0.0))
        fastclip.clip_grad_value_(nothing, 1)
        fastclip.clip_grads_with_norm_(nothing, 1, torch.tensor(2.0))
    assert_same(fastclip.get_total_norm([]), torch.tensor(0.0))


@pytest.mark.parametrize("spent", [(p for p in ()), iter([]), filter(None, [])])
def test_a_used_up_iterator_warns_at_the_callers_line(spent):
    with pytest.warns(UserWarning, match="is an empty .*, no gradient clipping will occur") as seen:
        fastclip.clip_grad_norm_(spent, 1)
    assert seen[0].filename == __file__


def test_messages_are_torchs():
    def messages(module):
        with warnings.catch_warnings(record=True) as seen, pytest.raises(RuntimeError) as error:
            warnings.simplefilter("always")
            module.clip_grad_norm_((p for p in ()), 1)
            module.clip_grad_norm_(parameters_for([torch.tensor([nan])]), 1, "inf", True)
        return [(w.category, str(w.message)) for w in seen] + [(None, str(error.value))]

    for ours, theirs in zip(messages(fastclip), messages(torch.nn.utils), strict=True):
        assert ours[0] is theirs[0]
        assert ours[1].startswith(theirs[1])


@pytest.mark.parametrize("bad", [-1, -1e-9, nan, -inf])
def test_a_negative_or_nan_limit(bad):
    parameters = three_four()
    for call in (fastclip.clip_grad_norm_, fastclip.clip_grad_value_, fastclip.Clipper):
        with pytest.raises(ValueError, match="must be zero or more"):
            call(parameters, bad)
    with pytest.raises(ValueError, match="max_norm"):
        fastclip.clip_grads_with_norm_(parameters, bad, 5.0)
    assert values(parameters) == [3, 4]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: fastclip.clip_grad_norm_([*p, "bias"], 1), TypeError, "item 2 is of type str"),
        (
            lambda p: fastclip.clip_grad_value_([*p, None], 1),
            TypeError,
            "item 2 is of type NoneType",
        ),
        (lambda p: fastclip.get_total_norm([*p, None]), TypeError, "`tensors` must hold tensors"),
        (
            lambda p: fastclip.get_total_norm([*p, torch.ones(2).int()]),
            RuntimeError,
            "Got torch.int32",
        ),
        (lambda p: fastclip.get_total_norm(torch.ones(2).bool()), RuntimeError, "Got torch.bool"),
        (lambda p: fastclip.get_total_norm(p[0].to(torch.float8_e5m2)), RuntimeError, "16 bits"),
        (lambda p: fastclip.get_total_norm(p, dtype=torch.int32), TypeError, "`dtype`"),
        (lambda p: fastclip.clip_grad_norm_(torch.nn.ReLU(), 1), TypeError, "model.parameters"),
        (lambda p: fastclip.clip_grad_norm_(p, None), TypeError, "`max_norm` must be a number"),
        (
            lambda p: fastclip.clip_grad_norm_(p, 1, "fro"),
            ValueError,
            "`norm_type` must be a number",
        ),
        (lambda p: fastclip.clip_grad_norm_(p, torch.ones(2)), ValueError, "one real number"),
        (lambda p: fastclip.clip_grads_with_norm_(p, 1, torch.ones(2)), ValueError, "`total_norm`"),
        (lambda p: fastclip.clip_grads_with_norm_(p, 1, -2.0), ValueError, "`total_norm`"),
    ],
)
def test_bad_input_says_what_was_wrong(call, error, words):
    parameters = three_four()
    with pytest.raises(error, match=words):
        call(parameters)
    assert values(parameters) == [3, 4]


def test_dense_layouts_take_the_kernels_and_one_odd_tensor_goes_alone():
    x = torch.randn(2, 3, 4, 5)
    dense = [
        x,
        x.contiguous(memory_format=torch.channels_last),
        x.permute(3, 0, 2, 1),
        x[1],
        x[:0],
        x[0, 0, 0, 0],
    ]
    assert type(make_batch(dense)) is CpuBatch
    mixed = make_batch([x[..., ::2], *dense])
    assert type(mixed.parts[0]) is CpuBatch
    assert mixed.positions == [[1, 2, 3, 4, 5, 6], [0]]


def test_tensors_without_ordinary_memory():
    misaligned = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).fill_(1)
    grads = [misaligned, torch._efficientzerotensor(3), torch.ones(6)]
    assert fastclip.clip_grad_norm_(parameters_for(grads), 1) == 4
    assert_norm(fastclip.get_total_norm(grads), 4 / (4 + 1e-6))


def test_subclasses_see_the_operations():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    parameters = parameters_for([torch.tensor([3.0]).as_subclass(Logged), torch.tensor([4.0])])
    assert fastclip.clip_grad_norm_(parameters, 1) == 5
    assert "mul_" in seen
    assert values(parameters) == [0.6, 0.8]


def test_meta_and_fake_tensors():
    norm = fastclip.clip_grad_norm_(parameters_for([torch.empty(3, device="meta")]), 1)
    assert (norm.device.type, norm.shape) == ("meta", ())
    with torch._subclasses.FakeTensorMode():
        parameters = parameters_for([torch.empty(3)])
        assert isinstance(fastclip.clip_grad_norm_(parameters, 1), torch._subclasses.FakeTensor)
        fastclip.clip_grad_value_(parameters, 1)


def clip_a_copy(x):
    grad = x.clone()
    holder = type("Holder", (), {"grad": grad})
    fastclip.clip_grad_norm_([holder], 1.0)
    return grad


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: make_fx(clip_a_copy)(x),
        lambda x: make_fx(clip_a_copy, pre_dispatch=True)(x),
        lambda x: make_fx(clip_a_copy, tracing_mode="symbolic")(x),
        pytest.param(
            lambda x: torchscript.trace(clip_a_copy, x),
            # It says of each test of a size that the trace is for these shapes, which is true.
            marks=pytest.mark.filterwarnings("ignore:Converting a tensor to a Python boolean"),
        ),
        lambda x: torch.func.functionalize(clip_a_copy),
        lambda x: lambda y: torch.vmap(clip_a_copy)(torch.stack([x, y]))[1],
    ],
)
def test_tracers_and_transforms_keep_the_clip(transform):
    traced = transform(torch.tensor([0.1, 0.2]))
    torch.testing.assert_close(traced(torch.tensor([3.0, 4.0])), torch.tensor([0.6, 0.8]))


def test_a_dispatch_mode_sees_the_write():
    seen = []

    class Logging(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    parameters = three_four()
    with Logging():
        fastclip.clip_grad_norm_(parameters, 1)
    assert torch.ops.aten._foreach_mul_.Tensor in seen
    assert values(parameters) == [0.6, 0.8]


def test_forward_mode_tangents_follow_as_in_torch():
    def tangent(module):
        with forward_ad.dual_level():
            grad = forward_ad.make_dual(torch.tensor([3.0, 4.0]), torch.ones(2))
            module.clip_grads_with_norm_(parameters_for([grad]), 1, torch.tensor(5.0), False)
            return forward_ad.unpack_dual(grad).tangent

    assert_same(tangent(fastclip), tangent(torch.nn.utils))


def test_a_default_device_keeps_the_kernels():
    parameters = three_four()
    with torch.device("meta"):
        assert type(make_batch([parameters[0].grad])) is CpuBatch
        norm = fastclip.clip_grad_norm_(parameters, 1)
    assert norm == 5


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_modes_change_nothing(mode, backend):
    grads = [torch.randn(100)]
    expected = norm64(grads)
    with mode(), fastclip.use_backend(backend):
        norm = fastclip.clip_grad_norm_(parameters_for(grads), 1)
    assert norm.dtype == torch.float32
    assert_norm(norm, expected)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_create_graph_gradients(backend):
    weight = torch.tensor([1.5, 2.0], requires_grad=True)
    (weight.grad,) = torch.autograd.grad(weight.square().sum(), weight, create_graph=True)
    penalty, history = weight.grad.square().sum(), weight.grad.grad_fn
    with fastclip.use_backend(backend):
        assert not fastclip.clip_grad_norm_(weight, 1).requires_grad
    assert weight.grad.grad_fn is history
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_training_matches_torch():
    def train(clip):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(32, 1)
        )
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(50):
            x = torch.randn(8, 3, 4, 4)
            optimizer.zero_grad()
            (model(x) - x[:, 0, 0, :1]).square().mean().backward()
            assert clip(model.parameters(), 0.05) > 0.05
            optimizer.step()
        return list(model.parameters())

    torch.testing.assert_close(
        train(fastclip.clip_grad_norm_), train(torch.nn.utils.clip_grad_norm_)
    )


def test_views_of_tensors_that_have_no_memory():
    a, b = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    torch.cat([a, b]).sgn().sum().backward()  # Each gradient is a view of lazy zeros.
    assert fastclip.clip_grad_norm_([a, b], 1.0) == 0
    assert fastclip.get_total_norm([torch._efficientzerotensor(2**32)[-4:]]) == 0
    assert fastclip.get_total_norm([torch._to_functional_tensor(torch.ones(10)[2:6])]) == 2
    x = fastclip.rat.solve(torch._efficientzerotensor((4, 3))[2:], torch.ones(2))
    assert x.tolist() == pytest.approx([10, 10])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs mkldnn")
@pytest.mark.parametrize("clip", [fastclip.clip_grad_value_, fastclip.adaptive_clip_grad_])
def test_an_opaque_layout_is_refused_before_any_write(clip):
    parameters = parameters_for([torch.full((2,), 5.0), torch.ones(2).to_mkldnn()])
    with pytest.raises(NotImplementedError, match="mkldnn"):
        clip(parameters, 1.0)
    assert parameters[0].grad.tolist() == [5, 5]


CALLS = {
    "norm": lambda p: fastclip.clip_grad_norm_(p, 1.0),
    "value": lambda p: fastclip.clip_grad_value_(p, 1.0),
    "with_norm": lambda p: fastclip.clip_grads_with_norm_(p, 1.0, 2.0),
    "adaptive": fastclip.adaptive_clip_grad_,
    "Clipper": lambda p: fastclip.Clipper(p, 1.0).clip_(),
}
READS = {
    "total": lambda p: fastclip.get_total_norm([each.grad for each in p]),
    "differentiable": lambda p: fastclip.get_total_norm([p[2].grad], differentiable=True),
    "stats": lambda p: fastclip.grad_stats({str(i): each for i, each in enumerate(p)}),
    "flat": fastclip.flat_grads,
    "from_flat": lambda p: fastclip.set_grads_from_flat(p, torch.zeros(6)),
    "optimizer": lambda p: fastclip.optim.SGD(p).step(),
}


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("name", CALLS | READS)
def test_a_gradient_whose_storage_was_freed_raises(name, offset):
    parameters = [*three_four(), torch.nn.Parameter(torch.ones(4))]
    parameters[2].grad = torch.ones(8)[offset : offset + 4]
    parameters[2].grad.untyped_storage().resize_(0)
    try:
        with pytest.raises(RuntimeError, match="storage of only 0 bytes"):
            (CALLS | READS)[name](parameters)
    finally:
        parameters[2].grad.untyped_storage().resize_(32)  # Or a failure's report would crash.
    assert values(parameters[:2]) == [3, 4]


@pytest.mark.parametrize("name", CALLS)
def test_gradients_in_place_of_parameters_warn(name):
    with pytest.warns(UserWarning, match="pass their parameters") as seen:
        CALLS[name]([torch.ones(2)])
    assert name == "Clipper" or seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CALLS[name]([torch.nn.Parameter(torch.ones(2), requires_grad=False)])
        CALLS[name]([torch.ones(2), torch.ones(2, requires_grad=True)])


@pytest.mark.parametrize("order", [1.0, 2.0, 3.0, inf])
def test_the_differentiable_norm(order):
    def norm(*tensors):
        return fastclip.get_total_norm(tensors, order, differentiable=True)

    tensors = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (3, 0, 2)]
    assert_norm(norm(*tensors), norm64(tensors, order))
    assert torch.autograd.gradcheck(norm, tensors)
    assert torch.autograd.gradgradcheck(norm, tensors)
    zeros = [torch.zeros(2, requires_grad=True), torch.zeros(1, requires_grad=True)]
    assert torch.cat(torch.autograd.grad(norm(*zeros), zeros)).tolist() == [0, 0, 0]
    large = torch.full((4,), 6e4, dtype=torch.float16, requires_grad=True)
    assert norm(large).dtype == torch.float32
    assert_norm(norm(large), norm64([large], order))
    with pytest.raises(NotImplementedError, match="plain dense"):
        norm(torch.ones(2).to_sparse())


def test_the_torch_back_end_makes_as_many_calls_for_any_length():
    def calls(count):
        seen = []

        class Logging(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func)
                return func(*args, **(kwargs or {}))

        parameters = parameters_for([torch.ones(3) for _ in range(count)])
        clipper = fastclip.Clipper(torch.optim.SGD(parameters), 1.0, scaler=scaler_at(2.0))
        with Logging():
            fastclip.clip_grad_norm_(parameters, 1.0)
            clipper.clip_()
        return len(seen)

    assert calls(2) == calls(148)
