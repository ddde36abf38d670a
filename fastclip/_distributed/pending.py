"""Gradients with a `Partial` placement, whose ranks each hold one term of a sum.

Scaling commutes with that sum. A norm and a clamp do not, so they need its value first.
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate


def check_scalable(tensor: DTensor) -> None:
    if any(isinstance(each, Partial) and each.reduce_op == "product" for each in tensor.placements):
        raise NotImplementedError(
            "a gradient with the placement Partial('product') cannot be scaled rank by rank: "
            "redistribute it to Replicate or Shard first"
        )


def summed(tensors: list[DTensor]) -> list[Tensor]:
    """Each local shard with its sum done, in float32 or wider. Alike ones share a collective."""
    alike: dict[tuple[DeviceMesh, tuple[Placement, ...], torch.dtype], list[int]] = {}
    shards = [tensor.to_local() for tensor in tensors]
    for i, tensor in enumerate(tensors):
        pending = tuple(each if each.is_partial() else Replicate() for each in tensor.placements)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        alike.setdefault((tensor.device_mesh, pending, wide), []).append(i)
    for (mesh, pending, wide), positions in alike.items():
        terms = torch.cat([shards[i].reshape(-1).to(wide) for i in positions])
        sums = DTensor.from_local(terms, mesh, pending).full_tensor()
        pieces = sums.split([shards[i].numel() for i in positions])
        for i, piece in zip(positions, pieces, strict=True):
            shards[i] = piece.view(shards[i].shape)
    return shards


@torch.no_grad()
def settle(tensor: DTensor, value: Tensor) -> None:
    """Gives one rank the whole of ``value``, from `summed`, and the other terms of the sum zero."""
    holds = all(
        tensor.device_mesh.get_local_rank(dim) == 0
        for dim, each in enumerate(tensor.placements)
        if isinstance(each, Partial) and each.reduce_op == "sum"
    )
    if holds:
        tensor.to_local().copy_(value)
    else:
        tensor.to_local().zero_()
