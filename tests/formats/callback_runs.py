"""A short run of each ClipCallback.

`python -m tests.formats.callback_runs FILE` saves them after it, with where a second one must end.
"""

import copy
import sys
import tempfile
from math import nan
from pathlib import Path

import torch

import fastclip
from tests.integrations import runs

FIRST = [1.0, 1.5, 0.75, 1.25, nan, 1.125, 0.5, 90.0]
SECOND = [1.25, 0.75, 500.0, nan, 0.875]
OPTIONS = {
    "max_norm": fastclip.Percentile(60, 4, 0.5),
    "skip_above": fastclip.ZScore(z=2.5, warmup=4),
    "max_skips": 2,
    "depth": 1,
}


def go_on(run, callback, state):
    """Where a run ends that is given `state` before its first step."""
    is_lightning = isinstance(run, runs.Lightning)

    class Loader(runs.lightning.Callback if is_lightning else runs.transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            callback.load_state_dict(state)

        on_train_start = on_train_begin

    weights = run(callback, SECOND, others=[Loader()])
    return {"weights": weights, "skipped_steps": int(callback.skipped_steps)}


if __name__ == "__main__":
    saved = {}
    for name, kind in runs.RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            run = kind(Path(folder))
            callback = run.ClipCallback(**OPTIONS)
            run(callback, FIRST)
            for lent in ("log", "log_dict"):  # By Lightning, and with them its whole module.
                vars(callback).pop(lent, None)
            state = callback.state_dict()
            saved[name] = {"whole": copy.deepcopy(callback), "state": state}
            saved[name]["end"] = go_on(run, callback, state)
    torch.save(saved, sys.argv[1])
