"""An optimizer's step in torch's operations: csrc/update.h for any tensor on any device."""

from collections.abc import Callable
from itertools import chain
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fastclip._backends.batch import Request, scalar_like, widest, working_dtype
from fastclip._backends.memory import overlapping, real_pairs, writing
from fastclip._backends.reference import Scaling, beside

MASTER = "master_weight"
# Small tensors are joined into vectors of up to this many elements, which bounds the temporaries.
_JOINED = 1 << 22


class Rule(NamedTuple):
    adam: bool
    """Otherwise it is SGD."""
    master_weights: bool

    def has_master(self, weight: Tensor) -> bool:
        return self.master_weights and weight.dtype in (torch.float16, torch.bfloat16)

    def moments(self, group: dict[str, Any]) -> list[str]:
        """The keys of the state that has the weight's shape, besides `MASTER`."""
        if self.adam:
            return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
        return ["momentum_buffer"] if group["momentum"] != 0 else []

    def shaped(self, row: "Row") -> list[str]:
        """The keys of all the state that has the weight's shape."""
        return self.moments(row.group) + [MASTER] * self.has_master(row.weight)

    def counts(self, group: dict[str, Any]) -> bool:
        """Whether there is a ``step``. SGD needs one to leave its first gradient undampened."""
        return self.adam or (group["momentum"] != 0 and group["dampening"] != 0)

    def stays_sparse(self, group: dict[str, Any], grad: Tensor) -> bool:
        """Whether only the rows that have had a gradient move."""
        by_rows = grad.layout == torch.sparse_coo and grad.sparse_dim() > 0
        return by_rows and not self.adam and group["weight_decay"] == 0


class Row(NamedTuple):
    """One parameter's part in a step. A sparse gradient is coalesced."""

    group: dict[str, Any]
    weight: Tensor
    grad: Tensor
    state: dict[str, Any]


def _number(value: float | Tensor, weight: Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return value
    return beside(value.reshape(()), weight).to(widest(weight.device))


def _real(tensor: Tensor) -> Tensor:
    return real_pairs(tensor.resolve_conj())


def _stepped(
    row: Row, rule: Rule, scaling: Scaling, spread: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[Tensor, dict[str, Tensor]]:
    """The new weight and state, as real numbers. ``spread`` takes a number that follows from
    ``step`` to the elements that it counts for."""
    group, state, stored = row.group, row.state, _real(row.weight)
    dtype = working_dtype(stored.dtype)
    lr, decay = _number(group["lr"], stored), _number(group["weight_decay"], stored)

    def value(key: str) -> Tensor:
        return _real(state[key]).to(dtype)

    def times(tensor: Tensor, number: float | Tensor) -> Tensor:
        """Left to itself, torch would give a 0-d tensor the number's float64."""
        return tensor * (number.to(dtype) if isinstance(number, Tensor) else number)

    weight = stored.to(dtype)
    if rule.has_master(row.weight):
        weight = torch.where(value(MASTER).to(stored.dtype) == stored, value(MASTER), weight)
    grad = scaling(_real(row.grad.to_dense()), dtype).to(dtype)
    if group["maximize"]:
        grad = -grad
    if group.get("decoupled_weight_decay"):
        weight = times(weight, 1 - lr * decay)
    elif isinstance(decay, Tensor) or decay != 0:
        grad = grad + times(weight, decay)

    new = {"step": state["step"] + 1} if rule.counts(group) else {}
    if rule.adam:
        beta1, beta2 = (_number(beta, stored) for beta in group["betas"])
        steps = new["step"].to(widest(stored.device))
        new["exp_avg"] = times(value("exp_avg"), beta1) + times(grad, 1 - beta1)
        second = times(value("exp_avg_sq"), beta2) + times(grad, 1 - beta2) * grad
        new["exp_avg_sq"] = second
        if group["amsgrad"]:
            second = new["max_exp_avg_sq"] = torch.maximum(value("max_exp_avg_sq"), second)
        unbiased = second.sqrt() * spread((1 - beta2**steps).rsqrt().to(dtype))
        grad = new["exp_avg"] / (unbiased + group["eps"])
        lr = spread((lr / (1 - beta1**steps)).to(dtype))
    elif (momentum := group["momentum"]) != 0:
        taken = grad * (1 - group["dampening"])
        if rule.counts(group):
            taken = torch.where(spread(state["step"] == 0), grad, taken)
        buffer = new["momentum_buffer"] = value("momentum_buffer") * momentum + taken
        grad = grad + buffer * momentum if group["nesterov"] else buffer
    weight = weight - times(grad, lr)
    if rule.has_master(row.weight):
        new[MASTER] = weight

    if scaling.found_inf is None:
        return weight, new
    skips = beside(scaling.found_inf, stored)
    kept = {key: torch.where(skips, _real(state[key]), new[key]) for key in new}
    return torch.where(skips, stored, weight), kept


def _step_alone(row: Row, rule: Rule, scaling: Scaling) -> None:
    weight, state = _stepped(row, rule, scaling)
    for old, new in [(row.weight, weight), *((row.state[key], state[key]) for key in state)]:
        with writing(old), torch.no_grad():
            old.copy_(torch.complex(*new.unbind(-1)) if old.is_complex() else new)


def _step_joined(rows: list[Row], rule: Rule, scaling: Scaling) -> None:
    """Steps rows of one kind as one vector, so that the launches do not grow with their number."""
    first, sizes = rows[0], [row.weight.numel() for row in rows]
    orders = [sorted(range(r.weight.dim()), key=r.weight.stride, reverse=True) for r in rows]

    def in_order(tensors: list[Tensor]) -> list[Tensor]:
        """As the weights lie in memory, so that flattening copies nothing."""
        return [each.permute(order) for each, order in zip(tensors, orders, strict=True)]

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat([each.reshape(-1) for each in tensors])

    def spread(numbers: Tensor) -> Tensor:
        return torch.cat([x.expand(n) for x, n in zip(numbers.unbind(), sizes, strict=True)])

    def write(olds: list[Tensor], new: Tensor) -> None:
        parts = new.to(olds[0].dtype).split([old.numel() for old in olds])
        torch._foreach_copy_(olds, [x.view(old.shape) for x, old in zip(parts, olds, strict=True)])

    weights, grads = in_order([r.weight for r in rows]), in_order([r.grad for r in rows])
    olds = {key: in_order([r.state[key] for r in rows]) for key in rule.shaped(first)}
    if rule.counts(first.group):
        olds["step"] = [row.state["step"] for row in rows]
    joined = Row(first.group, join(weights), join(grads), {key: join(olds[key]) for key in olds})
    weight, state = _stepped(joined, rule, scaling, spread)
    write(weights, weight)
    for key in state:
        write(olds[key], state[key])


def _step_sparsely(row: Row, rule: Rule, scaling: Scaling) -> None:
    """Takes a dense step on the rows that the gradient or the momentum has."""
    state, indices, grad = dict(row.state), row.grad.indices(), row.grad.values()

    def coo(indices: Tensor, values: Tensor, coalesced: bool) -> Tensor:
        shape = *row.grad.shape[: len(indices)], *values.shape[1:]
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=False
        )

    if has_momentum := row.group["momentum"] != 0:
        old = state["momentum_buffer"].coalesce()
        # Side by side in a last dimension, so that one coalescing lines the two up.
        sides = [
            torch.stack([grad, torch.zeros_like(grad)], -1),
            torch.stack([torch.zeros_like(old.values()), old.values()], -1),
        ]
        both = coo(torch.cat([indices, old.indices()], 1), torch.cat(sides), False).coalesce()
        indices, grad = both.indices(), both.values()[..., 0]
        state["momentum_buffer"] = both.values()[..., 1].to(old.dtype, copy=True)
    where = tuple(indices)
    weight = row.weight[where]
    if rule.has_master(weight):
        state[MASTER] = state[MASTER][where]
    _step_alone(Row(row.group, weight, grad, state), rule, scaling)
    row.weight[where] = weight
    if rule.has_master(weight):
        row.state[MASTER][where] = state[MASTER]
    if has_momentum:
        row.state["momentum_buffer"] = coo(indices, state["momentum_buffer"], True)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and not (tensor.is_neg() or tensor.is_inference())
    )


def _is_fusable(row: Row, rule: Rule, tensors: list[Tensor]) -> bool:
    """Whether torch's fused kernel is sound here. It walks raw memory, some of its 16-bit versions
    are wrong, and it cannot tell SGD's first step after a skipped one."""
    return (
        row.weight.device.type in ("cpu", "cuda", "xpu")
        and not any(isinstance(beta, Tensor) for beta in row.group.get("betas", ()))
        and (rule.adam or not rule.counts(row.group))
        and all(t.dtype == torch.float32 and t.is_contiguous() and t.data_ptr() for t in tensors)
    )


def _step_fused(rows: list[Row], rule: Rule, scaling: Scaling, scale: Tensor | None) -> None:
    group, weights, grads = rows[0].group, [r.weight for r in rows], [r.grad for r in rows]
    model = weights[0].new_zeros(())
    divisor = scale
    if scaling.factor is not None:
        divisor = scaling.factor.reciprocal()
        if scaling.inv_scale is not None:  # One float32 number cannot always hold both.
            grads = list(torch._foreach_mul(grads, scalar_like(scaling.inv_scale, model)))
    options: dict[str, Any] = {key: group[key] for key in ("lr", "weight_decay", "maximize")} | {
        "fused": True,
        "grad_scale": None if divisor is None else scalar_like(divisor, model),
        "found_inf": None if scaling.found_inf is None else scalar_like(scaling.found_inf, model),
    }
    if isinstance(group["lr"], Tensor):
        options["lr"] = scalar_like(group["lr"].reshape(()), model)
    moments = [[row.state[key] for row in rows] for key in rule.moments(group)]
    if rule.adam:
        options |= {key: group[key] for key in ("amsgrad", "eps", "decoupled_weight_decay")}
        options["beta1"], options["beta2"] = group["betas"]
        first, second, largest = (*moments, [])[:3]
        adam(weights, grads, first, second, largest, [r.state["step"] for r in rows], **options)
    else:
        options |= {key: group[key] for key in ("momentum", "dampening", "nesterov")}
        buffers: list[Tensor | None] = [*moments[0]] if moments else [None] * len(rows)
        sgd(weights, grads, buffers, **options)
    torch.autograd.graph.increment_version(weights)


@torch.no_grad()
def update_in_torch(rows: list[Row], rule: Rule, request: Request) -> None:
    scaling = Scaling.of(request)
    # A fused kernel writes the gradients too, and all of its tensors at once.
    shared = {i // 2 for i in overlapping([each for row in rows for each in row[1:3]])}
    fused: dict[object, list[Row]] = {}
    joined: dict[object, list[list[Row]]] = {}
    room: dict[object, int] = {}
    for i, row in enumerate(rows):
        momentum = row.state.get("momentum_buffer")
        tensors = [row.weight, row.grad, *(row.state[key] for key in rule.shaped(row))]
        kind = id(row.group), row.weight.device, *(each.dtype for each in tensors)
        if rule.stays_sparse(row.group, row.grad) and (momentum is None or momentum.is_sparse):
            _step_sparsely(row, rule, scaling)
        elif i in shared or not all(map(_is_plain, tensors)):
            _step_alone(row, rule, scaling)
        elif request.clip_value == inf and _is_fusable(row, rule, tensors):
            fused.setdefault(kind, []).append(row)
        elif (numel := row.weight.numel()) > _JOINED // 4:
            _step_alone(row, rule, scaling)
        else:
            if room.get(kind, -1) < numel:
                joined.setdefault(kind, []).append([])
                room[kind] = _JOINED
            joined[kind][-1].append(row)
            room[kind] -= numel
    for alike in fused.values():
        _step_fused(alike, rule, scaling, request.scale)
    for alike in chain.from_iterable(joined.values()):
        _step_joined(alike, rule, scaling)
