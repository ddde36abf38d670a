"""Each case gives calls that do the same work: the first is compared with each of the others.

A call returns what it computed. One that does other work returns ``None``.
"""

from __future__ import annotations

import copy
import functools
import sys
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian, vmap

import fastclip
from bench.per_sample import models
from fastclip.per_sample import jacobian

Calls = dict[str, Callable[[], Tensor | None]]


def _timed_only(call: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        call()

    return run


def _vmap_grad(fn: Callable[..., Tensor], model: nn.Module, *batch: Tensor) -> list[Tensor]:
    """H by ``vmap(grad)``, in blocks. ``fn`` takes the model as a function, then a sample."""

    def one(parameters: dict[str, Tensor], *sample: Tensor) -> Tensor:
        return fn(lambda x: functional_call(model, parameters, x), *(s[None] for s in sample)).sum()

    parameters = {name: value.detach() for name, value in model.named_parameters()}
    grads = vmap(grad(one), in_dims=(None, *[0] * len(batch)))(parameters, *batch)
    return [value.flatten(1) for value in grads.values()]


def _loop(fn: Callable[..., Tensor], model: nn.Module, x: Tensor) -> Tensor:
    rows = (
        torch.autograd.grad(fn(s), list(model.parameters()), materialize_grads=True)
        for s in x[:, None].clone()
    )
    return torch.stack([torch.cat([piece.flatten() for piece in row]) for row in rows])


def recurrent(kind: str) -> Calls:
    policy = models.RecurrentPolicy(kind, 32, 256, 6)
    x, actions = torch.randn(256, 8, 32), torch.randint(6, (256,))

    def norms(forward: Callable[[Tensor], Tensor]) -> Tensor:
        return jacobian(lambda x, a: F.cross_entropy(forward(x), a), policy, x, actions).norms()

    return {"fastclip": lambda: norms(policy), "with F.linear": lambda: norms(policy.by_hand)}


def pinn_by_func() -> Calls:
    net, points = models.mlp(2, 64, 64, 1, activation=nn.Tanh), torch.rand(256, 2)

    def laplacian(u: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return hessian(lambda point: u(point).sum())(x[0]).trace()

    return {
        "fastclip": lambda: jacobian(lambda x: laplacian(net, x), net, points).norms(),
        "vmap(grad)": lambda: torch.cat(_vmap_grad(laplacian, net, points), 1).norm(dim=1),
    }


def pinn_by_autograd() -> Calls:
    net, points = models.mlp(2, 64, 64, 1, activation=nn.Tanh), torch.rand(256, 2)

    def laplacian(x: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        rows = [torch.autograd.grad(slope[0, i], x, create_graph=True)[0] for i in range(2)]
        return rows[0][0, 0] + rows[1][0, 1]

    return {
        "fastclip": lambda: jacobian(laplacian, net, points).norms(),
        "a loop": lambda: _loop(laplacian, net, points).norm(dim=1),
    }


def masked_language_model(kind: str) -> Calls:
    import transformers

    transformers.logging.set_verbosity_error()
    sizes = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=256, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(500, (64, 16))
    mask = (torch.arange(16) < torch.randint(8, 17, (64, 1))).long()

    def loss(inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs, labels=inputs["input_ids"]).loss

    def call(**inputs: Tensor) -> Callable[[], None]:
        return _timed_only(lambda: jacobian(loss, model, inputs).norms())

    return {
        "fastclip": call(input_ids=tokens, attention_mask=mask),
        "no mask": call(input_ids=tokens),
    }


def reused() -> Calls:
    layer, x = nn.Linear(256, 256), torch.randn(128, 256)

    def call(times: int) -> Callable[[], None]:
        def fn(x: Tensor) -> Tensor:
            for _ in range(times):
                x = x + layer(x).tanh() / times
            return x.sum()

        return _timed_only(lambda: jacobian(fn, layer, x).norms())

    return {
        "fastclip": call(128),
        "127 times": call(127),
        "64 times": call(64),
        "256 times": call(256),
    }


def logits() -> Calls:
    model, x = models.mlp(784, 256, 256, 10), torch.randn(128, 784)

    def repeated() -> Tensor:
        batch = x.repeat_interleave(10, 0), torch.eye(10).repeat(128, 1)
        return jacobian(lambda x, pick: (model(x) * pick).sum(), model, *batch).gram()

    return {"fastclip": lambda: jacobian(model, model, x).gram(), "samples repeated": repeated}


def _opacus(model: nn.Module, x: Tensor, y: Tensor, mode: str) -> Callable[[], Tensor | None]:
    from opacus import GradSampleModule
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    warnings.filterwarnings("ignore", "Full backward hook is firing")
    model, criterion = copy.deepcopy(model), nn.CrossEntropyLoss()
    options = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "expected_batch_size": len(x)}
    plain = torch.optim.SGD(model.parameters(), 0.0)
    if mode == "ghost":
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0)
        optimizer = DPOptimizerFastGradientClipping(plain, **options)
        criterion = DPLossFastGradientClipping(wrapped, optimizer, criterion)
    else:
        wrapped, optimizer = GradSampleModule(model), DPOptimizer(plain, **options)

    def step() -> Tensor | None:
        criterion(wrapped(x), y).backward()
        optimizer.pre_step()
        result = next(model.parameters()).grad
        optimizer.zero_grad(set_to_none=True)
        return result

    return step


def _clipping(model: nn.Module, x: Tensor) -> Calls:
    y = torch.randint(10, (len(x),))

    def clipped() -> Tensor | None:
        jac = jacobian(lambda x, y: F.cross_entropy(model(x), y), model, x, y)
        jac.backward((1 / jac.norms()).clamp(max=1) / len(x))
        result = next(model.parameters()).grad
        model.zero_grad()
        return result

    def plain() -> None:
        torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))

    calls: Calls = {"fastclip": clipped, "plain training": plain}
    try:
        calls |= {f"Opacus, {mode}": _opacus(model, x, y, mode) for mode in ("hooks", "ghost")}
    except ImportError as error:
        print(f"Opacus is skipped: {error}", file=sys.stderr)
    return calls


def clip_cnn() -> Calls:
    return _clipping(models.image_classifier(), torch.randn(256, 3, 32, 32))


def clip_transformer(width: int, samples: int, tokens: int) -> Calls:
    return _clipping(models.TextClassifier(2000, width, 4), torch.randint(2000, (samples, tokens)))


def _rat(policy: nn.Module, x: Tensor) -> Calls:
    actions, advantages = torch.randint(15, (len(x),)), torch.randn(len(x))
    previous = torch.randn(sum(p.numel() for p in policy.parameters())) / 1e3

    def log_prob(forward: Callable[[Tensor], Tensor], x: Tensor, action: Tensor) -> Tensor:
        return -F.cross_entropy(forward(x), action)

    def update(chunk_size: int | None) -> Tensor:
        fn = functools.partial(log_prob, policy)
        jac = jacobian(fn, policy, x, actions, chunk_size=chunk_size)
        return jac.rmatvec(fastclip.rat.solve(jac, advantages, previous=previous) / len(x))

    def textbook() -> Tensor:
        blocks = _vmap_grad(log_prob, policy, x, actions)  # joining them would only cost time
        pieces = previous.split([h.shape[1] for h in blocks])
        matrix = sum(h @ h.T for h in blocks) / len(x) + 0.1 * torch.eye(len(x))
        solution = torch.linalg.solve(matrix, advantages - sum(map(torch.mv, blocks, pieces)))
        return torch.cat([solution @ h for h in blocks]) / len(x)

    return {
        "fastclip": lambda: update(None),
        "chunk_size=32": lambda: update(32),
        "vmap(grad)": textbook,
    }


def rat_nature(channels: int, side: int) -> Calls:
    return _rat(models.nature_cnn(channels, side, 15), torch.rand(256, channels, side, side))


def rat_impala() -> Calls:
    return _rat(models.impala(15), torch.rand(256, 3, 64, 64))


CASES: dict[str, Callable[[], Calls]] = {
    **{
        kind.lower(): functools.partial(recurrent, kind)
        for kind in ("GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell")
    },
    "pinn-func": pinn_by_func,
    "pinn-autograd": pinn_by_autograd,
    "gpt2-mask": functools.partial(masked_language_model, "gpt2"),
    "llama-mask": functools.partial(masked_language_model, "llama"),
    "reused-128": reused,
    "ntk-10-logits": logits,
    "clip-cnn": clip_cnn,
    "clip-transformer-short": functools.partial(clip_transformer, 256, 32, 32),
    "clip-transformer-long": functools.partial(clip_transformer, 128, 16, 256),
    "rat-nature-64": functools.partial(rat_nature, 3, 64),
    "rat-nature-84": functools.partial(rat_nature, 4, 84),
    "rat-impala": rat_impala,
}
