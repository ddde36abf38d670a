"""Places in an autograd graph whose gradients give per-sample parameter gradients."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from fastclip import _torch
from fastclip.per_sample._taps.uses import Use

Reader = Callable[[Tensor], Iterable[tuple[int, Use]]]


def accumulator_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    """The pre-hooks of the node that adds to its ``.grad``, which ``autograd.grad`` never runs."""
    if _torch.use_count(parameter) == 1 or not parameter.requires_grad:  # it has no such node
        return []
    node = get_gradient_edge(parameter).node
    with node.register_prehook(lambda grads: None) as probe:
        hooks: Any = probe.hooks_dict_ref()  # All of a node's pre-hooks share it.
    return list(hooks.values())


class _Tap(NamedTuple):
    edge: GradientEdge
    shape: Sequence[int]
    inputs: list[Node]  # the operation's inputs, but for the parameters that read covers
    read: Reader


class Survey(NamedTuple):
    """What a result depends on."""

    leaves: list[Tensor]  # those reached other than through taps
    has_function: bool  # an autograd.Function, whose backward is free to do anything
    inner: list[Node]  # taps that a backward pass crosses on its way to others
    outermost: list[Node]  # taps with no other beneath them


class Tape:
    """The taps of one forward pass.

    The graph is the judge of exactness. Parameters stay attached to it, and a tap only claims the
    paths that run through its own operation. Whatever reached a parameter in another way
    (TorchScript, a tensor derived before the call, a second derivative) shows in ``survey``.
    """

    def __init__(self) -> None:
        self._taps: dict[Node, _Tap] = {}
        self._untapped: set[Node] = set()

    def tap(
        self,
        result: Tensor,
        inputs: Iterable[Tensor | None],
        read: Reader,
        shape: Sequence[int] | None = None,
    ) -> Tensor:
        """Arrange for ``read`` to get the gradient of ``result``; use what this returns instead."""
        # An in-place write to a view reroutes its gradient around the view's node, not its base's.
        base = _torch.view_base(result)
        if base is None:
            base = result
        elif not (
            base.numel() == result.numel() and base.is_contiguous() and result.is_contiguous()
        ):
            base = result = result.clone()
        self.tap_node(base, result.shape if shape is None else shape, inputs, read)
        return result

    def tap_node(
        self, tensor: Tensor, shape: Sequence[int], inputs: Iterable[Tensor | None], read: Reader
    ) -> None:
        edge = get_gradient_edge(tensor)
        nodes = [
            x.grad_fn or get_gradient_edge(x).node
            for x in inputs
            if x is not None and x.requires_grad
        ]
        self._taps[edge.node] = _Tap(edge, shape, nodes, read)

    def untap(self, node: Node) -> None:
        """Leave the parameters of that operation and all beneath it for ``survey`` to find."""
        pending = [node]
        while pending:
            if (node := pending.pop()) not in self._untapped:
                self._untapped.add(node)
                self._taps.pop(node, None)
                pending += [child for child, _ in node.next_functions if child is not None]

    def survey(self, result: Tensor) -> Survey:
        """Walk the graph of ``result``, stepping over each tapped operation to its inputs."""
        leaves, tapped, has_function = [], [], False
        parents: dict[Node, list[Node]] = collections.defaultdict(list)
        pending = [get_gradient_edge(result).node] if result.requires_grad else []
        while pending:
            node = pending.pop()
            if (tap := self._taps.get(node)) is not None:
                tapped.append(node)
                children = tap.inputs
            else:
                children = [child for child, _ in node.next_functions if child is not None]
                has_function |= isinstance(node, BackwardCFunction)
                if not children and (leaf := getattr(node, "variable", None)) is not None:
                    leaves.append(leaf)
            for child in children:
                if child not in parents:
                    pending.append(child)
                parents[child].append(node)
        above: set[Node] = set()
        pending = list(tapped)
        while pending:
            fresh = [parent for parent in parents[pending.pop()] if parent not in above]
            above.update(fresh)
            pending += fresh
        inner = [node for node in tapped if node in above]
        return Survey(leaves, has_function, inner, [node for node in tapped if node not in above])

    def backward(
        self,
        result: Tensor,
        survey: Survey,
        take: Callable[[int, Use], None],
        leaves: Sequence[Tensor] = (),
        *,
        retain_graph: bool,
    ) -> Sequence[Tensor | None]:
        """Hand ``take`` the parts that the taps read, and return the gradients of ``leaves``.

        Each gradient is read as it passes, so that only what ``take`` keeps outlives its layer.
        """
        if not (survey.outermost or leaves):
            return []

        def read(node: Node, grad: Tensor | None) -> None:
            tap = self._taps[node] if retain_graph else self._taps.pop(node)
            if grad is not None:
                for position, part in tap.read(grad.reshape(tap.shape)):
                    take(position, part)

        def hook(node: Node, index: int, grads: Sequence[Tensor | None]) -> None:
            read(node, grads[index])

        handles = []
        try:
            for node in survey.inner:
                index = self._taps[node].edge.output_nr
                handles.append(node.register_prehook(functools.partial(hook, node, index)))
            wanted = [*(self._taps[node].edge for node in survey.outermost), *leaves]
            grads = torch.autograd.grad(
                result,
                wanted,  # type: ignore[arg-type]  # tensors and edges may be mixed
                retain_graph=retain_graph,
                allow_unused=True,
            )
        finally:
            for handle in handles:
                handle.remove()
        for node, grad in zip(survey.outermost, grads, strict=False):
            read(node, grad)
        return grads[len(survey.outermost) :]
