"""Clips 400 DTensor gradients of 64x64 on two gloo ranks: `python -m bench.distributed`."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.spawn import spawn

import fastclip
from bench.timing import race
from fastclip._distributed.exchange import gather

RANKS, TENSORS, SHAPE, ROUNDS = 2, 400, (64, 64), 100
FLOOR = "plain clip + gather"
"""What remains if the DTensors themselves cost nothing."""


def _rank(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    grads = [
        distribute_tensor(torch.randn(SHAPE), mesh, [Shard(0)], src_data_rank=None)
        for _ in range(TENSORS)
    ]
    parameters = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    shards = [grad.to_local() for grad in grads]
    saved = [shard.clone() for shard in shards]
    max_norm = fastclip.get_total_norm(grads).item() / 2

    def restore() -> None:
        torch._foreach_copy_(shards, saved)
        dist.barrier()

    plain = [torch.nn.Parameter(torch.zeros_like(shard)) for shard in shards]
    for parameter, shard in zip(plain, shards, strict=True):
        parameter.grad = shard

    def floor() -> None:
        fastclip.clip_grad_norm_(plain, max_norm)
        gather(torch.zeros(12, dtype=torch.float64), mesh.get_group())

    contenders: dict[str, Callable[[], object]] = {
        f"torch foreach={foreach}": partial(
            torch.nn.utils.clip_grad_norm_, parameters, max_norm, foreach=foreach
        )
        for foreach in (True, False)
    }
    contenders["fastclip"] = partial(fastclip.clip_grad_norm_, parameters, max_norm)
    contenders[FLOOR] = floor
    # By count, not by the clock: both ranks must make the same calls.
    timings = race(contenders, restore, 0, ROUNDS)
    if rank == 0:
        for name, timing in timings.items():
            print(f"{name:20} {timing}")
        ours, least = timings.pop("fastclip").median, timings.pop(FLOOR).median
        theirs = min(timing.median for timing in timings.values())
        print(f"{theirs / ours:.1f} times faster, of at most {theirs / least:.1f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank, (os.path.join(folder, "store"),), RANKS)
