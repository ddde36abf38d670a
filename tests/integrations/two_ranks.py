"""Both trainers on two gloo ranks, for test_two_ranks.py. Lightning starts the second rank."""

import json
import os
import sys
import traceback
from functools import partial
from math import nan
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import fastclip
from tests.integrations.runs import RUNS, Lightning, lightning, transformers

# The ranks take alternate batches, whose means are 1, 100, NaN and 2.
FACTORS = [0.5, 1.5, 199, 1, 1, nan, 3, 1]


def fsdp2(net):
    fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    return net


def fsdp1(net, **options):
    return FullyShardedDataParallel(net, device_id=torch.device("cpu"), **options)


WRAPS = {
    "DDP": None,
    "FSDP2": fsdp2,
    "FSDP1": partial(fsdp1, use_orig_params=True),
    "FSDP1, flat": fsdp1,
    "FSDP1, replicated": partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "FSDP1, in part": lambda net: fsdp1(net, use_orig_params=True, ignored_states=[net.b]),
}


def case(trainer, layout, variant, folder):
    os.environ.update(WORLD_SIZE="2", RANK=str(dist.get_rank()))  # Lightning takes them away.
    run, options = RUNS[trainer](folder), {"wrap": WRAPS[layout]}
    callback = run.ClipCallback(skip_above=50, depth=9)
    scaler = None
    if variant == "scaled":
        kind = ShardedGradScaler if layout.startswith("FSDP1") else torch.amp.GradScaler
        scaler = options["scaler"] = kind("cpu", init_scale=1024.0)
    if variant == "ours":
        callback = run.ClipCallback(depth=9)
        options["optimizer"] = partial(fastclip.optim.SGD, lr=1.0, max_norm=1.0, skip_above=50)
    if variant == "ZeRO":
        callback, group = run.ClipCallback(depth=9), dist.group.WORLD
        ours = partial(fastclip.optim.SGD, max_norm=1.0, skip_above=50, process_group=group)
        options["optimizer"] = partial(ZeroRedundancyOptimizer, optimizer_class=ours, lr=1.0)
    if trainer == "lightning":
        strategies = lightning.pytorch.strategies
        strategy = "ddp" if layout == "DDP" else strategies.ModelParallelStrategy(2, 1)
        if layout.startswith("FSDP1"):
            strategy, plugin = CpuFsdp1(), lightning.pytorch.plugins.FSDPPrecision("32-true")
            plugin.scaler = options.pop("scaler", None)
            options["plugins"] = plugin
            if layout == "FSDP1":  # As with `auto_wrap_policy`. In the others, it wraps itself.
                strategy.wrap = options.pop("wrap")
        options |= {"devices": 2, "strategy": strategy, "use_distributed_sampler": False}
    elif layout.startswith("FSDP1"):
        options["kind"] = Fsdp1Trainer
    factors = FACTORS[dist.get_rank() :: 2] if trainer == "lightning" else FACTORS
    run.build(callback, factors, **options)
    weights = run.train()
    return {
        "weights": weights.tolist(),
        "is_dtensor": isinstance(next(run.net.parameters()), DTensor),
        "skipped": int(callback.skipped_steps),
        "scale": scaler and scaler.get_scale(),
        "norms": run.column("clip/total_norm"),
        "modules": run.column(f"clip/{run.prefix}b.weight/norm"),
    }


class Fsdp1Trainer(transformers.Trainer):
    """On a CPU the model must come wrapped, and its shards are then taken for replicas."""

    def _sync_replicated_trainable_parameters(self, model):
        pass


class CpuFsdp1(lightning.pytorch.strategies.FSDPStrategy):
    """Lightning refuses its own class on a CPU."""

    wrap = None

    def _setup_model(self, model):
        return model if self.wrap is None else self.wrap(model)


def main(folder, cases):
    run = Lightning(folder)
    run(None, [1, 1], devices=2, strategy="ddp")
    found = {"clip": torch.nn.utils.clip_grad_norm_.__module__}
    for key in cases:
        print(key, flush=True)  # For a crash.
        try:
            found[key] = case(*key.split("/"), folder)
        except ValueError:  # A refusal, which the ranks make together.
            found[key] = traceback.format_exc()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
