"""Whole training steps in both trainers, with and without the callback: `python -m bench.trainers`.

Each run has a process of its own, for its peak memory. Weights and data are random, and every step
really clips. The Hugging Face Trainer makes its default optimizer, and Lightning gets the same.
"""

import argparse
import logging
import resource
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from typing import Any

import lightning
import peft
import torch
import transformers

from bench.timing import Timing, print_table
from fastclip.integrations.lightning import ClipCallback as LightningCallback
from fastclip.integrations.transformers import ClipCallback as TransformersCallback

MAX_NORM, TOKENS, WARM_UP = 1e-3, 16, 3


def model_for(job: str) -> Any:
    config = transformers.GPT2Config(vocab_size=8192, n_embd=384, n_layer=6, n_head=6)
    model = transformers.GPT2LMHeadModel(config)
    if job == "bfloat16":
        return model.bfloat16()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def in_transformers(model: Any, data: list[Any], folder: str, clips: bool) -> None:
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        max_grad_norm=MAX_NORM,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [TransformersCallback()] if clips else []
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def in_lightning(model: Any, data: Any, folder: str, clips: bool) -> None:
    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], fused=True)

    module = Module()
    module.model = model
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=MAX_NORM,
        callbacks=[LightningCallback()] if clips else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
    ).fit(module, torch.utils.data.DataLoader(data))


TRAINERS = {"Hugging Face": in_transformers, "Lightning": in_lightning}


def run(trainer: str, job: str, clips: bool, steps: int) -> tuple[list[float], int]:
    """The seconds from each forward pass to the next, and the process's peak in MB."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    model, starts = model_for(job), []
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    rows = torch.randint(8192, (WARM_UP + steps + 1, TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        TRAINERS[trainer](model, [{"input_ids": x, "labels": x} for x in rows], folder, clips)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return [end - start for start, end in pairwise(starts[WARM_UP:])], peak


def table(jobs: list[str], steps: int, rounds: int) -> Iterator[dict[str, str]]:
    # The children fork from one process that has done the imports, and has started no thread.
    context = get_context("forkserver")
    context.set_forkserver_preload(["lightning", "peft", "transformers.trainer", "fastclip"])
    for trainer, job in ((trainer, job) for trainer in TRAINERS for job in jobs):
        runs: dict[bool, list[tuple[list[float], int]]] = {False: [], True: []}
        for clips in [False, True] * rounds:
            with ProcessPoolExecutor(1, context) as pool:
                runs[clips].append(pool.submit(run, trainer, job, clips, steps).result())
        theirs, ours = (
            Timing.of([x for times, _ in each for x in times]) for each in runs.values()
        )
        peaks = [f"{max(peak for _, peak in each):,} MB" for each in runs.values()]
        yield {
            "Trainer": trainer,
            "Model": job,
            "Its own step": str(theirs),
            "With the callback": f"{ours}, **{theirs.median / ours.median:.3g}x**",
            "Peak memory": peaks[0],
            "With the callback ": peaks[1],
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trainers", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=(jobs := ["LoRA", "bfloat16"]), default=jobs)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print_table("Whole training steps.", table(options.jobs, options.steps, options.rounds))


if __name__ == "__main__":
    main()
