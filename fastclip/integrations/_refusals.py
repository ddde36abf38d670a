"""The set-ups in which a callback could not give the right result."""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from fastclip.optim._wrappers import is_a

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def refusal(what: str, remedy: str) -> ValueError:
    return ValueError(f"ClipCallback cannot work with {what}: {remedy}")


def deepspeed_refusal() -> ValueError:
    return refusal(
        "DeepSpeed, which keeps the gradients to itself",
        "set `gradient_clipping` in its configuration instead",
    )


def closure_refusal(optimizer: object) -> ValueError:
    return refusal(
        f"{type(optimizer).__name__}, which evaluates its closure more than once a step",
        "call fastclip.Clipper.clip_() in a closure of your own instead",
    )


def check_optimizer(optimizer: Any, parameters: list[Tensor]) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise closure_refusal(optimizer)
    if (
        is_a(optimizer, "LayerWiseDummyOptimizer", "Lomo", "AdaLomo")
        or getattr(optimizer, "_overlap_with_ddp", False)
        or any(hasattr(each, "_in_backward_optimizers") for each in parameters)
    ):
        raise refusal(
            "an optimizer that steps inside backward, before the norm is known",
            "choose one that steps afterwards",
        )


def fsdp1_group(model: Module, parameters: list[Tensor]) -> "ProcessGroup | None":
    """The ranks among which FSDP1 has divided the parameters, if it has."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = [] if fsdp is None else fsdp.FullyShardedDataParallel.fsdp_modules(model)
    # A unit keeps its group even if it replicates, which is harmless only in a group of one.
    sharding = [
        unit
        for unit in units
        if unit.sharding_strategy.name != "NO_SHARD" or unit.process_group.size() == 1
    ]
    if not sharding:
        return None
    ranks = {tuple(torch.distributed.get_process_group_ranks(u.process_group)) for u in sharding}
    whole = [p for p in parameters if p.requires_grad and not hasattr(p, "_fsdp_flattened")]
    if len(ranks) > 1 or len(sharding) < len(units) or whole:
        raise refusal(
            "an FSDP1 model whose trained parameters are not all sharded over the same ranks",
            "shard them alike, or use fully_shard",
        )
    return sharding[0].process_group
