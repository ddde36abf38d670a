"""Sparse gradients under DDP, against one process that has the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastclip
from tests.distributed.shards import agreed


def test_each_replica_moves_the_rows_of_all(ranks):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Embedding(50, 3, sparse=True), nn.Linear(3, 1))
    start, replica = alone[0].weight.detach().clone(), DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [fastclip.optim.AdamW(x.parameters(), 0.1, max_norm=0.1) for x in (alone, replica)]
    batches = torch.randint(50, (3, dist.get_world_size(), 4))
    for batch in batches:
        alone(batch).square().mean().backward()
        replica(batch[dist.get_rank()]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(list(replica.parameters()), list(alone.parameters()))
    table = replica.module[0].weight.detach()
    agreed(table)
    assert (table != start).any(1).nonzero()[:, 0].tolist() == batches.unique().tolist()
