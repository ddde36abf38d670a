"""Four gloo processes on loopback, started once, that run whatever function they are sent."""

import importlib
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

SIZE = 4
SECONDS = 600


def _meshes(rank):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    return SimpleNamespace(
        rank=rank,
        line=init_device_mesh("cpu", (SIZE,)),
        grid=grid,
        # Ranks 0 and 1, and on their own ranks 2 and 3, make a pair. `across` links the pairs.
        pair=grid["inner"],
        across=grid["outer"],
        side=rank % 2,
        low=DeviceMesh("cpu", [0, 1]),
        high=DeviceMesh("cpu", [2, 3]),
    )


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=SECONDS), world_size=SIZE, rank=rank
    )
    ranks = _meshes(rank)
    while True:
        module, name, arguments, filters = pipe.recv()
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filters[:] = filters
                getattr(importlib.import_module(module), name)(ranks, **arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions.
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")


class World:
    def __init__(self, folders):
        self.folders, self.processes, self.pipes = folders, [], []

    def _start(self):
        # The ranks fork from one fresh process, which imports torch for them all.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            [
                __name__,
                "fastclip._distributed.sharded",
                "pytest",
                "torch._dynamo",
                "torch.distributed.fsdp",
            ]
        )
        store = self.folders.mktemp("world") / "store"
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(
                context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            )
            self.processes[-1].start()
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.processes, self.pipes = [], []

    def run(self, function, arguments):
        """Calls ``function(ranks, **arguments)`` on every rank, under this process's filters for
        warnings. Raises the first failure."""
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((function.__module__, function.__name__, arguments, warnings.filters))
            waiting, deadline = set(self.pipes), time.monotonic() + SECONDS
            while waiting:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {sorted(map(self.pipes.index, waiting))} hang"
                for pipe in ready:
                    failure = pipe.recv()
                    if failure is not None:
                        raise AssertionError(failure)
                    waiting.remove(pipe)
        except BaseException:
            self.stop()  # The other ranks may be inside a collective.
            raise
