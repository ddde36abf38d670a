"""What each process of torchrun checks. The arguments are a folder, and flags of the example."""

import signal
import sys
from pathlib import Path

import pytest
import torch
import train_policy
from policy import checkpoint, progress, ranks
from policy.networks import Moments
from policy.settings import parse
from policy.trainer import Trainer

folder, flags = Path(sys.argv[1]), sys.argv[2:]
progress.plot = lambda *_: None


def train(out, *more, interrupts=()):
    settings, _, saved = parse([*flags, *more, f"--out={out}", "--steps=432"])
    trainer = Trainer(settings)
    if saved is not None:
        trainer.load_state_dict(saved)
    train_policy.train(trainer, out, list(interrupts))
    return trainer


def shared_state(trainer):
    return [getattr(trainer, name).state_dict() for name in ("actor", "critic", "moments")]


with ranks.joined():
    moments, rows = Moments(3), torch.arange(24.0).square().view(2, 4, 3)
    moments.update(rows[ranks.rank()])
    torch.testing.assert_close(moments.std, rows.flatten(0, 1).std(0, correction=0))

    for name, *more in (["rat"], ["shared", "--shared"], ["kfac", "--algo=kfac"]):
        whole = train(folder / name / "whole", *more)
        torch.testing.assert_close(*ranks.gather(shared_state(whole)), rtol=0, atol=0)
        assert len({str(seeds) for seeds in ranks.gather(whole.envs.seeds)}) == 2

        parts = folder / name / "parts"
        if ranks.rank() == 0:  # Only the other one is interrupted.
            with pytest.raises(SystemExit, match="step 144"):
                train(parts, *more)
        else:
            train(parts, *more, interrupts=[signal.SIGINT])
        torch.distributed.barrier()
        assert len(checkpoint.load(parts)["history"]) == 1
        resumed = train(parts, "--resume")
        torch.testing.assert_close(shared_state(resumed), shared_state(whole), rtol=0, atol=0)
