"""Ways to compute one RAT update.

Each takes a problem and returns an update: a generator function that leaves the step in ``.grad``
and yields the name of each phase as it ends.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp, vmap

import fastclip
from bench.rat.problems import DAMPING, Problem

Update = Callable[[], Iterator[str]]


def with_fastclip(p: Problem) -> Update:
    def update() -> Iterator[str]:
        jac = fastclip.per_sample.jacobian(p.policy, p.policy, p.observations, p.actions)
        yield "jacobian"
        x = fastclip.rat.solve(
            jac, p.advantages, ratio=p.ratio, damping=DAMPING, previous=p.previous
        )
        yield "solve, with Gram and H previous"
        jac.backward(-p.ratio * x / len(x))
        yield "step"

    return update


def in_a_graph(p: Problem) -> Update:
    """fastclip's update, captured once in a CUDA graph."""
    p.policy.head.validates = False
    eager, graph, side = with_fastclip(p), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        list(eager())
    p.policy.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        list(eager())
    grads = [(parameter, parameter.grad) for parameter in p.policy.parameters()]

    def update() -> Iterator[str]:
        graph.replay()
        for parameter, step in grads:
            parameter.grad = step
        yield "replay"

    return update


def textbook(p: Problem) -> Update:
    def log_prob(parameters: dict[str, Tensor], observation: Tensor, action: Tensor) -> Tensor:
        return functional_call(p.policy, parameters, (observation[None], action[None]))[0]

    def update() -> Iterator[str]:
        n = len(p.ratio)
        parameters = {name: value.detach() for name, value in p.policy.named_parameters()}
        grads = vmap(grad(log_prob), in_dims=(None, 0, 0))(parameters, p.observations, p.actions)
        h = torch.cat([value.flatten(1) for value in grads.values()], 1)
        yield "gradients"
        b = p.advantages - h @ p.previous
        yield "H previous"
        matrix = h @ h.T @ torch.diag(p.ratio) / n
        yield "Gram"
        x = torch.linalg.solve(matrix + DAMPING * torch.eye(n, device=b.device), b)
        yield "solve"
        fastclip.set_grads_from_flat(p.policy.parameters(), (-p.ratio * x / n) @ h)
        yield "step"

    return update


def _around_gram(p: Problem, gram_and_output: Callable[[], tuple[Tensor, Tensor]]) -> Update:
    """The rest of an update around a library's Gram matrix, as fast as torch allows."""
    units = cast(nn.Linear, p.policy.mean[-1]).in_features
    unhooked = type(p.policy)(tuple(p.observations.shape[1:]), p.actions.shape[1], units)
    parameters = {name: value.detach() for name, value in p.policy.named_parameters()}
    pieces = p.previous.split([value.numel() for value in parameters.values()])
    tangents = {n: v.view_as(parameters[n]) for n, v in zip(parameters, pieces, strict=True)}

    def log_probs(values: dict[str, Tensor]) -> Tensor:
        return functional_call(unhooked, values, (p.observations, p.actions))

    def update() -> Iterator[str]:
        gram, output = gram_and_output()
        yield "gradients and Gram"
        b = p.advantages - jvp(log_probs, (parameters,), (tangents,))[1]
        yield "H previous"
        scale = (p.ratio / len(b)).sqrt()[:, None]
        gram.mul_(scale).mul_(scale.T).diagonal().add_(DAMPING)
        factor = torch.linalg.cholesky(gram)
        half = torch.linalg.solve_triangular(factor, scale * b[:, None], upper=False)
        y = torch.linalg.solve_triangular(factor.T, half, upper=True)
        yield "solve"
        output.backward(-(scale * y)[:, 0])
        yield "step"

    return update


def with_torchjd(p: Problem) -> Update:
    from torchjd.autogram import Engine

    engine = Engine(p.policy, batch_dim=0)

    def gram_and_output() -> tuple[Tensor, Tensor]:
        output = p.policy(p.observations, p.actions)
        return engine.compute_gramian(output), output

    return _around_gram(p, gram_and_output)


def with_asdl(p: Problem) -> Update:
    from asdl.core import extend
    from asdl.operations import OP_GRAM_DIRECT, OP_GRAM_HADAMARD

    warnings.filterwarnings("ignore", "Using a non-full backward hook")
    mean: Any = p.policy.mean  # ASDL keeps its result in an attribute.
    head, n = p.policy.head, len(p.ratio)
    # Its Hadamard form is exact for linear layers only.
    rules = [(nn.Linear, OP_GRAM_HADAMARD), (nn.Conv2d, OP_GRAM_DIRECT)]

    def gram_and_output() -> tuple[Tensor, Tensor]:
        # ASDL does not see a bare parameter, so the log-std's share is added by hand.
        log_std = head.log_std.expand(n, -1)
        mean.kernel = p.ratio.new_zeros(n, n)
        with extend(mean, *rules):
            output = functional_call(head, {"log_std": log_std}, (mean(p.observations), p.actions))
            # Asking for the first bias runs every hook and computes no weight gradient.
            share, _ = torch.autograd.grad(output.sum(), [log_std, mean[0].bias], retain_graph=True)
        gram, mean.kernel = mean.kernel, None
        return gram.addmm_(share, share.T), output

    return _around_gram(p, gram_and_output)


CONTENDERS = {
    "fastclip": with_fastclip,
    "graph": in_a_graph,
    "textbook": textbook,
    "torchjd": with_torchjd,
    "asdl": with_asdl,
}
