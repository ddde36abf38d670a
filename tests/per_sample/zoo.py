"""Models that per-sample libraries get wrong. Each builder returns (fn, model, batch)."""

from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, MultivariateNormal, Normal
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests import torchscript

N = 5


class Case(NamedTuple):
    build: object
    loops: bool  # whether jacobian must fall back to the loop


CASES = {}


def case(build=None, *, loops=False):
    def register(build):
        CASES[build.__name__] = Case(build, loops)
        return build

    return register(build) if build else register


def bag(**members):
    """A module that only holds things."""
    module = nn.Module()
    for name, member in members.items():
        is_tensor = isinstance(member, torch.Tensor)
        setattr(module, name, nn.Parameter(member) if is_tensor else member)
    return module


def mlp(*widths, activation=nn.Tanh):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def scalar(model, *shape):
    return lambda x: model(x).sin().sum(), model, [torch.randn(N, *shape)]


def unvmappable(fn):
    def looped(*sample):
        sample[0].flatten()[0].item()
        return fn(*sample)

    return looped


every_way = pytest.mark.parametrize(
    ("wrap", "chunk_size"),
    [(lambda fn: fn, None), (lambda fn: fn, 2), (unvmappable, None)],
    ids=["vmap", "chunks", "loop"],
)


def tokens(count=4, vocabulary=30):
    index = torch.randint(vocabulary, (N, count))
    index[:, -1] = index[:, 0]  # repeats within a sample
    index[1:, 1] = 2  # and across samples
    return index


@case
def categorical_policy():
    model = mlp(4, 16, 3)
    batch = [torch.randn(N, 4), torch.randint(3, (N,))]
    return lambda obs, act: Categorical(logits=model(obs)).log_prob(act), model, batch


@case
def gaussian_policy(samples=N, observations=4, actions=3, hidden=(16, 16), log_std=0.0):
    model = bag(
        mean=mlp(observations, *hidden, actions, activation=nn.ReLU),
        log_std=torch.full((actions,), log_std),
    )

    def fn(obs, act):
        return Normal(model.mean(obs), model.log_std.exp()).log_prob(act).sum()

    obs = torch.randn(samples, observations)
    return fn, model, [obs, Normal(model.mean(obs), model.log_std.exp()).sample()]


@case
def one_sample():
    return gaussian_policy(samples=1)


@case
def full_covariance_policy():
    model = bag(mean=mlp(4, 8, 2), root=torch.eye(2))

    def fn(obs, act):
        policy = MultivariateNormal(model.mean(obs), scale_tril=model.root.tril())
        return policy.log_prob(act) + 0.1 * policy.entropy()

    return fn, model, [torch.randn(N, 4), torch.randn(N, 2)]


@case
def functional_linear():
    m = bag(a=torch.randn(7, 4), b=torch.randn(7), c=torch.randn(2, 7), row=torch.randn(2))

    def fn(x):
        hidden = F.linear(input=x, weight=m.a, bias=m.b).tanh()
        return F.linear(F.linear(hidden[0], m.c).sin(), m.row)

    return fn, m, [torch.randn(N, 4)]


@case
def matrix_products():
    m = bag(a=torch.randn(4, 9), b=torch.randn(8, 9), c=torch.randn(8, 7), bias=torch.randn(7))

    def fn(x):
        hidden = (x @ m.a).tanh().mm(m.b.t()).tanh()
        hidden = torch.addmm(m.bias, hidden, m.c.to(x.dtype)).tanh()
        return torch.matmul(hidden, m.c.transpose(0, 1)).sin().sum()

    return fn, m, [torch.randn(N, 4)]


@case
def few_tokens():
    return scalar(mlp(20, 24, 20), 2, 20)


@case
def some_tokens():
    return scalar(mlp(20, 24, 20), 3, 3, 20)


@case
def many_tokens():
    return scalar(mlp(3, 4, 2), 12, 3)


@case
def tokens_first():
    model = mlp(12, 12, 12)
    return lambda x: model(x.transpose(0, 1)).sin().sum(), model, [torch.randn(N, N, 12)]


@case
def trunk_called_twice():
    model = mlp(12, 16, 12)
    batch = [torch.randn(N, 12), torch.randn(N, 12)]
    return lambda a, b: (model(a) * model(b).sin()).sum(), model, batch


@case
def tied_weights():
    model = mlp(12, 12, 12, 12)
    model[4].weight = model[0].weight
    model[2].bias = model[0].bias
    return scalar(model, 12)


@case
def tied_autoencoder():
    layer = nn.Linear(12, 9)
    return (
        lambda x: F.mse_loss(F.linear(layer(x).tanh(), layer.weight.T), x),
        layer,
        [torch.randn(N, 12)],
    )


@case
def weight_used_directly_too():
    model = mlp(4, 8, 2)

    def fn(x):
        penalty = model[0].weight.T.square().sum() + torch.cat([model[2].bias, x[0]]).prod()
        return model(x).sum() * penalty

    return fn, model, [torch.randn(N, 4)]


@case
def weight_in_a_closure():
    model = mlp(4, 8, 2)
    weight = model[0].weight
    return lambda x: model(x).sum() * (weight * x).sin().sum(), model, [torch.randn(N, 4)]


@case
def parameter_as_input_and_as_result():
    m = bag(layer=nn.Linear(6, 6), query=torch.randn(2, 6), offset=torch.randn(1))

    def fn(x):
        constant = m.layer(torch.ones(6)) + m.layer(m.query).sum(0) + m.layer(m.layer.weight)[0]
        return (constant * x).sum() + F.linear(x, m.query, m.offset).sum()

    return fn, m, [torch.randn(N, 6)]


@case
def computed_bias():
    m = bag(weight=torch.randn(5, 4), bias=torch.randn(5), maker=nn.Linear(4, 5))

    def fn(x):
        first = F.linear(x, m.weight, m.bias.exp()).sin()
        return (first * F.linear(x, m.weight, m.maker(x)[0])).sum()

    return fn, m, [torch.randn(N, 4)]


@case(loops=True)
def tensor_derived_before_the_call():
    model = mlp(4, 8, 2)
    derived = model[0].weight.exp()
    return lambda x: model(x).sum() * (derived @ x[0]).sum(), model, [torch.randn(N, 4)]


@case(loops=True)
def bias_derived_before_the_call():
    layer = nn.Linear(4, 3)
    derived = layer.bias.exp()
    return lambda x: F.linear(x, layer.weight, derived).sin().sum(), layer, [torch.randn(N, 4)]


@case(loops=True)
def weight_in_torchscript_too():
    # `script` would return one cached function, optimised or not by the tests before.
    unit = torch.jit.CompilationUnit("def product(x, w):\n  return (x @ w.t()).tanh().sum()\n")
    model = mlp(4, 8, 2)
    return lambda x: model(x).sum() * unit.product(x, model[0].weight), model, [torch.randn(N, 4)]


@case(loops=True)
def weight_in_optimised_torchscript():
    fn, model, batch = weight_in_torchscript_too()
    for _ in range(3):
        fn(batch[0][:1])
    return fn, model, batch


@case(loops=True)
def scripted_module():
    return scalar(nn.Sequential(nn.Linear(4, 6), torchscript.script(mlp(6, 5, 2))), 4)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, 3 * grad.T @ x  # not the true derivative, and it must be honoured


class _VmappableProduct(_Product):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return F.linear(x, weight)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


def _through_function(function):
    model = mlp(4, 4, 2)

    def fn(x):
        return model(function.apply(model[0](x), model[0].weight)).sin().sum()

    return fn, model, [torch.randn(N, 4)]


@case(loops=True)
def weight_in_a_function_too():
    return _through_function(_Product)


@case
def weight_in_a_vmappable_function_too():
    return _through_function(_VmappableProduct)


class _Recompute(torch.autograd.Function):
    """As in reversible networks: the layer's gradients go straight to .grad."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.requires_grad_()
            ctx.layer(x).backward(grad)
        return x.grad, None


@case(loops=True)
def function_that_calls_backward():
    model = mlp(4, 4, 2)

    def fn(x):
        return model(_Recompute.apply(x.requires_grad_(), model[0])).sum()

    return fn, model, [torch.randn(N, 4)]


@case(loops=True)
def checkpointed():
    model = mlp(4, 4, 4, 4)
    return lambda x: checkpoint(model, x, use_reentrant=False).sum(), model, [torch.randn(N, 4)]


@case
def gradient_penalty():
    model = mlp(4, 8, 1)

    def fn(x):
        value = model(x.requires_grad_()).sum()
        return value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()

    return fn, model, [torch.randn(N, 4)]


@case
def derivative_by_torch_func():
    model = mlp(4, 8, 2)

    def fn(x):
        return model(x).sum() + torch.func.jacrev(model)(x).square().sum()

    return fn, model, [torch.randn(N, 4)]


@case(loops=True)
def forward_mode_derivative():
    model = mlp(4, 8, 2)

    def fn(x):
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
            value, tangent = torch.autograd.forward_ad.unpack_dual(dual)
        return (value * tangent).sum() if x.sum() < 1e9 else None

    return fn, model, [torch.randn(N, 4)]


@case
def lstm():
    m = bag(table=nn.Embedding(30, 4), lstm=nn.LSTM(4, 5, batch_first=True), head=nn.Linear(5, 2))
    return lambda x: m.head(m.lstm(m.table(x))[0][:, -1]).sin().sum(), m, [tokens()]


@case(loops=True)
def data_dependent_control_flow():
    m = bag(step=nn.Linear(8, 8), rare=nn.Linear(8, 8), scale=torch.ones(()))

    def fn(x, depth):
        for _ in range(int(depth)):
            x = m.step(x).tanh()
        return (m.rare(x) * m.scale).sum() if depth == 1 else x.sum()

    return fn, m, [torch.randn(N, 8), torch.tensor([2, 0, 1, 3, 6])]


@case
def in_place_activations():
    first, second = nn.Linear(4, 12), nn.Linear(12, 12, bias=False)
    model = nn.Sequential(
        nn.ReLU(True),
        first,
        nn.LeakyReLU(0.3, True),
        second,
        nn.ELU(inplace=True),
        nn.Linear(12, 2),
    )
    return scalar(model, 2, 4)


@case
def in_place_on_a_slice():
    model = mlp(4, 8, 2)

    def fn(x):
        hidden = model[0](x)
        hidden[:, :3] *= 2
        hidden[:, -1] = 0
        return model[2](hidden).sin().sum()

    return fn, model, [torch.randn(N, 4)]


@case
def norm_layers():
    frozen_statistics = nn.BatchNorm1d(4).eval()
    frozen_statistics.running_mean.normal_()
    model = nn.Sequential(
        nn.Linear(6, 6), nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.RMSNorm(6), frozen_statistics,
        nn.PReLU(4), nn.InstanceNorm1d(4, affine=True),
    )  # fmt: skip
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return scalar(model, 4, 6)


@case
def convolutions():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2),
        nn.Conv2d(4, 6, (2, 3), stride=(2, 1), dilation=(1, 2), padding=(0, 2), groups=2),
        nn.Conv2d(6, 2, 3, padding="same", padding_mode="circular"), nn.ConvTranspose2d(2, 2, 2),
        nn.Flatten(2), nn.Conv1d(2, 3, 3, padding="same"), nn.Conv1d(3, 3, 2, 2, bias=False),
        nn.Flatten(), nn.Linear(21, 2),
    )  # fmt: skip
    return scalar(model, 2, 8, 8)


@case
def convolutions_over_frames():
    m = bag(flat=nn.Conv2d(2, 3, 2), solid=nn.Conv3d(3, 2, 2, padding=1))

    def fn(clip):
        frames = m.flat(clip[0]).tanh() + m.flat(clip[0, 0])
        return m.solid(frames.transpose(0, 1)).sin().sum()

    return fn, m, [torch.randn(N, 3, 2, 4, 4)]


@case
def embeddings():
    m = bag(
        plain=nn.Embedding(30, 3),
        padded=nn.Embedding(30, 3, padding_idx=2, sparse=True),
        scaled=nn.Embedding(30, 3, scale_grad_by_freq=True),
        small=nn.Embedding(2, 3),
        positions=torch.randn(20, 3),
    )

    def fn(x):
        rows = m.plain(x) * m.padded(x).cos() + m.scaled(x) * m.small(x % 2) + m.positions[:4]
        rows = rows + m.plain.weight[x - 5] * m.positions.index_select(0, x[0] % 7)
        return rows.sin().sum()

    return fn, m, [tokens()]


@case
def embedding_bags():
    m = bag(summed=nn.EmbeddingBag(30, 3, mode="sum"), mean=nn.EmbeddingBag(30, 3, padding_idx=2))

    def fn(x, weights):
        return (m.summed(x, per_sample_weights=weights).sin() * m.mean(x)).sum()

    return fn, m, [tokens(), torch.randn(N, 4)]


@case(loops=True)
def embedding_bag_with_offsets():
    model = nn.EmbeddingBag(30, 3, mode="max", padding_idx=2)
    return lambda x: model(x[0], torch.tensor([0, 1])).sin().sum(), model, [tokens()]


@case
def computed_table_with_padding():
    model = parametrizations.weight_norm(nn.Embedding(30, 3))
    model.padding_idx = 2
    return lambda x: model(x).sin().sum(), model, [tokens()]


@case
def raw_embedding_with_padding():
    m = bag(plain=torch.randn(30, 3), logs=torch.randn(30, 3))

    def fn(x):
        return (torch.embedding(m.plain, x, 2) * torch.embedding(m.logs.exp(), x, 2)).sum()

    return fn, m, [tokens()]


@case(loops=True)
def checkpointed_lookups():
    m = bag(table=nn.Embedding(30, 3), bags=nn.EmbeddingBag(30, 3), positions=torch.randn(30, 3))

    def body(x):
        return (m.table(x) * m.positions[:4] * m.positions[x - 9] * m.bags(x)).sin().sum()

    return lambda x: checkpoint(body, x, use_reentrant=False), m, [tokens()]


def _scripted_swish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.7 * x) + 0.1 * x


@case
def scripted_activation():
    model, swish = mlp(4, 6, 2), torchscript.script(_scripted_swish)

    def fn(x):
        hidden = model[0](x)
        for _ in range(4):  # TorchScript optimises a function after a few calls
            hidden = swish(hidden)
        return model[2](hidden).sum()

    return fn, model, [torch.randn(N, 4)]


@case
def pruned_and_bilinear():
    m = bag(layer=prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), head=nn.Bilinear(4, 4, 2))
    return lambda x: m.head(m.layer(x), x).sin().sum(), m, [torch.randn(N, 4)]


def _tied_language_model(count, last):
    m = bag(table=nn.Embedding(30, 16), head=nn.Linear(16, 30))
    m.head.weight = m.table.weight

    def fn(x):
        hidden = m.table(x).cumsum(1).tanh()
        return F.cross_entropy(m.head(hidden[0, -last:]), x[0, :last])

    return fn, m, [tokens(count)]


@case
def tied_table_last_token():
    return _tied_language_model(6, 1)


@case
def tied_table_few_tokens():
    return _tied_language_model(3, 2)


@case
def tied_table_every_token():
    return _tied_language_model(7, 7)


@case
def transformer_block():
    block = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    m = bag(table=nn.Embedding(30, 16), block=block, head=nn.Linear(16, 2))
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    return lambda x: m.head(m.block(m.table(x), mask, is_causal=True)).sin().sum(), m, [tokens()]


@case
def cross_attention_in_eval_mode():
    m = bag(attention=nn.MultiheadAttention(8, 2, batch_first=True).eval(), q=torch.randn(1, 2, 8))
    return lambda x: m.attention(m.q, x, x)[0].sin().sum(), m, [torch.randn(N, 3, 8)]


@case
def frozen_and_unused():
    m = bag(unused=nn.Linear(2, 2), net=mlp(4, 6, 6, 2), dead_end=nn.Linear(4, 2))
    m.net[0].weight.requires_grad_(False)
    m.net[2].bias.requires_grad_(False)

    def fn(x):
        m.dead_end(x)
        with torch.no_grad():
            target = m.net(x + 1)
        return (m.net(x) - target + m.dead_end(x).detach()).square().sum()

    return fn, m, [torch.randn(N, 4)]


@case
def parametrized_weights():
    model = mlp(4, 6, 6, 6, 2)
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[2]).eval()
    parametrizations.orthogonal(model[4], orthogonal_map="cayley")
    return scalar(model, 4)


@case
def hooks_that_change_the_output():
    model = mlp(4, 6, 2)
    model[0].register_forward_hook(lambda module, args, output: output * module.bias)
    return scalar(model, 4)


@case(loops=True)
def hook_on_an_activation():
    model = mlp(4, 6, 2)

    def fn(x):
        hidden = model[0](x)
        if hidden.requires_grad:
            hidden.register_hook(lambda grad: -2 * grad)
        return model[2](hidden).sin().sum()

    return fn, model, [torch.randn(N, 4)]


def _frozen_for_a_while(freeze, critic=lambda layer, x: layer(x)):
    m = bag(actor=mlp(4, 8, 4), critic=nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))

    def fn(x):
        value = m.critic(x).sin().sum()
        for parameter in m.critic.parameters():
            freeze(parameter, False)
        value = value + critic(m.critic, m.actor(x)).sin().sum()
        for parameter in m.critic.parameters():
            freeze(parameter, True)
        return value

    return fn, m, [torch.randn(N, 4)]


def _set_flag(parameter, flag):
    parameter.requires_grad = flag


@case
def frozen_by_attribute():
    return _frozen_for_a_while(_set_flag)


@case(loops=True)
def frozen_by_method():
    return _frozen_for_a_while(torch.Tensor.requires_grad_)


@case(loops=True)
def frozen_when_vmap_gives_up():
    return _frozen_for_a_while(_set_flag, lambda layer, x: layer(x) * x.sum().item())


def _clamped(grad):
    return None if grad is None else grad.clamp(-0.05, 0.05)


@case(loops=True)
def hooks_on_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    for parameter in (model[0].weight, model[1].weight, model[2].bias):
        parameter.register_hook(_clamped)
    return scalar(model, 4)


@case
def hook_on_an_unused_parameter():
    m = bag(layer=nn.Linear(4, 2), spare=torch.ones(1))
    m.spare.register_hook(_clamped)
    return lambda x: m.layer(x).sin().sum(), m, [torch.randn(N, 4)]


def _hooked_inside(hook):
    model = mlp(4, 6, 2)

    def fn(x):
        hidden, transpose = model[0](x), model[2].weight.T
        hook(hidden, transpose, model)
        return (hidden @ transpose).sin().sum()

    return fn, model, [torch.randn(N, 4)]


@case(loops=True)
def hook_put_on_a_parameter():
    return _hooked_inside(lambda h, t, model: model[0].weight.register_hook(_clamped))


@case(loops=True)
def hook_on_a_transpose():
    return _hooked_inside(lambda h, t, _: t.register_hook(_clamped))


@case(loops=True)
def hook_if_there_is_a_grad_fn():
    return _hooked_inside(lambda h, *_: h.grad_fn is None or h.register_hook(_clamped))


@case(loops=True)
def hook_unless_a_leaf():
    return _hooked_inside(lambda h, *_: h.is_leaf or h.register_hook(_clamped))


@case(loops=True)
def hooks_on_nodes():
    def hook(hidden, transpose, _):
        for tensor in (hidden, transpose):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda grads: tuple(map(_clamped, grads)))

    return _hooked_inside(hook)


@case(loops=True)
def legacy_backward_hooks():
    model = mlp(4, 6, 2)
    for module in model[1:]:
        module.register_backward_hook(lambda _, grads, __: tuple(map(_clamped, grads)))
    return scalar(model, 4)


@case(loops=True)
def full_backward_hook():
    model = mlp(4, 6, 2)
    model[2].register_full_backward_hook(lambda _, grads, __: tuple(map(_clamped, grads)))
    return scalar(model, 4)


@case(loops=True)
def data_swapped_between_uses():
    model = nn.LayerNorm(4)

    def fn(x):
        first, kept = model(x), model.weight.data
        model.weight.data = 3 * kept
        second = model(x)
        model.weight.data = kept
        return (first + second).sin().sum()

    return fn, model, [torch.randn(N, 4)]


def _with_a_handler(attempt):
    model = nn.Linear(4, 2)

    def fn(x):
        try:
            return model(x).sum() * attempt(x)
        except (RuntimeError, ValueError):
            return model(x).sum()

    return fn, model, [torch.randn(N, 4).abs() * torch.tensor([1, 1, -1, 1, 1]).unsqueeze(1)]


@case(loops=True)
def error_of_vmap_caught():
    return _with_a_handler(lambda x: float(x.sum()))


@case(loops=True)
def error_of_one_sample_caught():
    return _with_a_handler(lambda x: Normal(0.0, x, validate_args=True).entropy().sum())


@case
def lookups_with_full_slices():
    m = bag(table=torch.randn(90, 3))

    def fn(x):
        return (
            (m.table[x, :] * m.table[x - 3, ...].cos() + m.table[:4, :] * m.table[x,]).sin().sum()
        )

    return fn, m, [tokens()]


@case
def lookups_of_some_columns():
    m = bag(table=torch.randn(30, 3))
    return lambda x: (m.table[x, 1:].sin() * m.table[x, x % 3, None]).sum(), m, [tokens()]


def _recurrent(layer):
    def fn(x):
        output, state = layer(x if layer.batch_first else x.transpose(0, 1))
        states = state if isinstance(state, tuple) else (state,)
        return sum((part.flatten().cumsum(0)).sin().sum() for part in (output, *states))

    return fn, layer, [torch.randn(N, 3, 14)]


@case
def stacked_gru():
    return _recurrent(nn.GRU(14, 12, 2, batch_first=True, bidirectional=True))


@case
def projected_lstm():
    return _recurrent(nn.LSTM(14, 12, 2, bidirectional=True, proj_size=9))


@case
def projected_lstm_without_bias():
    return _recurrent(nn.LSTM(14, 12, bias=False, proj_size=9, dropout=0.0))


@case
def plain_rnns():
    m = bag(
        tanh=nn.RNN(4, 9, 2, dropout=0.5).eval(),
        relu=nn.RNN(9, 9, nonlinearity="relu", bias=False),
        start=torch.randn(2, 9),
        target=nn.GRU(4, 9),
    )

    def fn(x):
        with torch.no_grad():
            target = m.target(x[0])[0]
        return (m.relu(m.tanh(x[0], m.start)[0])[0] - target).sin().sum()

    return fn, m, [torch.randn(N, 3, 4)]


@case
def recurrent_cells():
    m = bag(
        gru=nn.GRUCell(12, 12),
        lstm=nn.LSTMCell(12, 12, bias=False),
        tanh=nn.RNNCell(12, 12),
        relu=nn.RNNCell(12, 12, nonlinearity="relu"),
    )

    def fn(x):
        hidden, state = None, None
        for step in x.unbind(1):
            hidden = m.gru(step, hidden)
            state = m.lstm(m.tanh(step, hidden), state)
        return (m.relu(state[0][0], state[1][0])).sin().sum()

    return fn, m, [torch.randn(N, 2, 12)]


@case(loops=True)
def packed_sequences():
    layer = nn.GRU(4, 5, batch_first=True)

    def fn(x, lengths):
        return layer(nn.utils.rnn.pack_padded_sequence(x, lengths, True))[1].sin().sum()

    return fn, layer, [torch.randn(N, 3, 4), torch.tensor([3, 1, 2, 3, 1])]


@case
def branches():
    m = bag(table=nn.Embedding(30, 8), step=nn.Linear(8, 8), rare=nn.Linear(8, 8))

    def fn(index, depth):
        x = m.table(index[:, 0])
        if index[0, -1] not in index or -1 in index:
            raise AssertionError
        while depth > 0:  # the deepest sample's layer is stored, and the others' factored
            x, depth = m.step(x).tanh(), depth - 1
        return (m.rare(x) if (index[0, 2] % 2 == 0).item() else x).sin().sum()

    return fn, m, [tokens(), torch.tensor([2, 0, 1, 2, 4])]


@case
def laplacian_by_autograd():
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))

    def fn(x):
        x.requires_grad = True
        value = model(x)
        (slope,) = torch.autograd.grad(value, x, value.detach().cos(), create_graph=True)
        rows = [torch.autograd.grad(slope[0, i], x, create_graph=True)[0][0, i] for i in range(3)]
        return sum(rows) + value.sum()

    return fn, model, [torch.randn(N, 3)]


@case
def derivative_by_a_hidden_layer():
    m = bag(table=nn.Embedding(30, 4), net=mlp(4, 6, 1))

    def fn(index):
        hidden = m.table(index).transpose(0, 2).contiguous()
        value = m.net(hidden.transpose(0, 2)).sin().sum()
        (fixed,) = torch.autograd.grad(value, hidden, retain_graph=True)
        (slope,) = torch.autograd.grad(value, hidden, create_graph=True)
        return (slope * hidden + fixed * slope.exp()).sum()

    return fn, m, [tokens()]


@case(loops=True)
def derivative_by_a_parameter():
    model = mlp(4, 6, 1)

    def fn(x):
        (slope,) = torch.autograd.grad(model(x).sum(), model[0].weight, create_graph=True)
        return slope.square().sum()

    return fn, model, [torch.randn(N, 4)]


@case
def hessian_by_torch_func():
    m = bag(net=mlp(3, 6, 4), mix=torch.randn(2, 4), table=nn.Embedding(30, 3, padding_idx=2))

    def fn(x, index):
        def u(point):
            return (m.net(point * m.table(index[0])) @ m.mix.T).sin().sum()

        tangent = torch.func.jvp(u, (x[0],), (x[0].cos(),))[1]
        slopes = torch.func.grad(u)(x[0]) * torch.func.vjp(u, x[0])[1](tangent)[0]
        return torch.func.hessian(u)(x[0]).trace() + slopes.sum()

    return fn, m, [torch.randn(N, 3), tokens()]


@case
def convolutions_at_few_positions():
    model = nn.Sequential(
        nn.Conv2d(6, 24, 3, stride=2, padding=1), nn.Tanh(),
        nn.Conv2d(24, 20, (2, 3), dilation=(1, 2), padding=(0, 2)), nn.Tanh(),
        nn.Conv2d(20, 8, (2, 3)),
    )  # fmt: skip
    return scalar(model, 6, 5, 5)


@case
def convolution_used_twice():
    layer = nn.Conv1d(16, 16, 3, padding=1)
    return lambda x: layer(layer(x).tanh()[..., :2]).sin().sum(), layer, [torch.randn(N, 16, 3)]


@case
def fused_attention():
    m = bag(layer=nn.Linear(4, 4), bias=torch.randn(2, 3, 3), query=torch.randn(3, 4))
    attend = F.scaled_dot_product_attention

    def fn(x, mask):
        h = m.layer(x)
        with torch.no_grad():
            fixed = attend(m.query, h[0, 0], h[0, 0])
        results = [
            fixed * m.query,
            attend(h, x, h, is_causal=True, scale=0.3),
            attend(h, h, x, mask[:, None, None]),
            attend(h, h, h, attn_mask=m.bias),
            attend(h, h[:, :1], h[:, :1], enable_gqa=True),
            attend(m.query, h[0, 0], h[0, 1], mask),
            attend(m.query, h[0], h),
        ]
        return sum(result.sin().sum() for result in results)

    return (
        fn,
        m,
        [torch.randn(N, 2, 3, 4), (torch.rand(N, 3) < 0.5) | torch.tensor([1, 0, 0]).bool()],
    )


@case
def several_outputs():
    m = bag(
        table=nn.Embedding(30, 100),
        net=mlp(100, 100, 3),
        scale=torch.ones(3),
        x=torch.randn(100, 3),
    )
    return lambda i: m.net(m.table(i).sum(1)) * m.scale + m.table(i[:, 0]) @ m.x, m, [tokens()]
