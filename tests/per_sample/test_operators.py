"""torch's own samples of its differentiable operators, against one backward pass a sample."""

import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastclip.per_sample import jacobian

SAMPLES = torch.tensor([1.0, 2.0, 3.5], dtype=torch.float64)
RANDOM = ("dropout", "lowrank", "fractional")
KNOWN = ("as_strided", "select_scatter", "roll", "index_fill", "linear_cross_entropy")
# What the first differentiable argument is, and what the others are. vmap has a rule for each mix.
ROLES = [
    ("parameter", "parameter"),
    ("activation", "activation"),
    ("activation", "parameter"),
    ("parameter", "constant"),
    ("constant", "activation"),
    ("in place", "parameter"),
    ("beside data", "parameter"),  # the other tensors, such as indices, come with the sample
]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: (w.as_strided((1,), (1,)) * x).sum(),
        lambda w, x: torch.zeros(2).select_scatter((w * x).sum(), 0, 0).sum(),
        lambda w, x: (w * x).sum().roll(1),
        lambda w, x: torch.zeros(()).index_fill(0, torch.tensor([0]), (w * x).sum()),
    ],
    ids=["as_strided", "select_scatter", "roll", "index_fill"],
)
def test_samples_do_not_mix(fn):
    w = nn.Parameter(torch.ones(1))
    jac = jacobian(lambda x: fn(w, x), [w], torch.tensor([1.0, 3.0, 5.0]))
    assert jac.dense().flatten().tolist() == jac.output.tolist() == [1, 3, 5]


@pytest.fixture(scope="module")
def operators():
    pytest.importorskip("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze torch's flags
        from torch.testing._internal.common_methods_invocations import op_db
    return [
        op
        for op in op_db
        if op.supports_autograd
        and torch.float64 in op.supported_backward_dtypes("cpu")
        and not any(word in op.name for word in RANDOM)
    ]


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def scalar_of(result, x):
    """A sum of all that an operator returned, with weights that differ by sample."""
    total = 0
    for output in tree_flatten(result)[0]:
        if isinstance(output, torch.Tensor) and (output.is_floating_point() or output.is_complex()):
            output = output if is_dense(output) else output.to_dense()
            output = output.real + 2 * output.imag if output.is_complex() else output
            total = (
                total
                + (output * (x * torch.arange(1, 1 + output.numel())).sin().view_as(output)).sum()
            )
    return total


def agrees(op, arguments, roles):
    """True or False, or None where plain autograd has no finite answer to compare with."""
    leaves, spec = tree_flatten(arguments)
    found = [i for i, leaf in enumerate(leaves) if is_dense(leaf) and leaf.requires_grad]
    role = {i: roles[i != found[0]] for i in found if leaves[i].is_floating_point()}
    weights = {i: nn.Parameter(leaves[i].detach().clone()) for i in role if role[i] != "constant"}
    if sum(weight.numel() for weight in weights.values()) > 5000:
        return None

    def fn(x):
        x, given = x.reshape(()), [leaf.detach() if is_dense(leaf) else leaf for leaf in leaves]
        for i, leaf in enumerate(given):
            if i in weights:
                given[i] = weights[i] * (1 + x / 64) if role[i] == "activation" else weights[i]
            elif roles[0] == "beside data" and is_dense(leaf):
                given[i] = torch.where(x > 0, leaf, leaf)
        first, others, options = tree_unflatten(given, spec)
        if roles[0] == "in place":
            return scalar_of(op.inplace_variant(first.clone(), *others, **options), x)
        return scalar_of(op.op(first, *others, **options), x)

    try:
        parameters = list(weights.values())
        rows = [torch.autograd.grad(fn(x), parameters, materialize_grads=True) for x in SAMPLES]
    except Exception:
        return None
    expected = torch.stack([torch.cat([g.to_dense().flatten() for g in row]) for row in rows])
    if not expected.isfinite().all() or not expected.any():
        return None
    try:
        actual = jacobian(fn, parameters, SAMPLES).dense()
    except ValueError as error:
        if "batch statistics" in str(error):
            return None
        raise
    return torch.allclose(actual, expected, rtol=1e-6, atol=1e-8)


def without_dropout(op, sample):
    args, kwargs = list(sample.args), dict(sample.kwargs)
    if "dropout_p" in kwargs:
        kwargs["dropout_p"] = 0.0
    if op.name.endswith("multi_head_attention_forward"):
        args[9] = 0.0
    return sample.input, args, kwargs


def sweep(operators, samples_each):
    wrong, compared = set(), 0
    for op in operators:
        samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=True))
        chosen = random.Random(0).sample(samples, min(samples_each, len(samples)))
        calls = [without_dropout(op, sample) for sample in chosen]
        calls += [  # and on a 0-d tensor, which under vmap has one dimension
            (first.detach().flatten()[0].requires_grad_(first.requires_grad), *rest)
            for first, *rest in calls
            if is_dense(first) and first.numel()
        ]
        for arguments in calls:
            for roles in ROLES:
                verdict = agrees(op, arguments, roles)
                compared += verdict is not None
                if verdict is False:
                    wrong.add((op.name, op.variant_test_name, roles))
    assert wrong == set()
    assert compared > 3 * len(operators)


@pytest.mark.slow
def test_operators_that_vmap_gets_wrong(operators):
    sweep([op for op in operators if any(word in op.name for word in KNOWN)], 4)


@pytest.mark.slow
def test_some_operators(operators):
    sweep(random.Random(0).sample(operators, 60), 2)


@pytest.mark.slow
def test_every_operator(operators):
    sweep(operators, 40)
