"""A LoRA fine-tune that meets three corrupt batches, with and without the callback.

It needs transformers, accelerate, peft and matplotlib, and downloads distilgpt2 on first use.
"""

import argparse
import tempfile
from math import isnan, nan
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from matplotlib.figure import Figure

from fastclip import ZScore
from fastclip.integrations.transformers import ClipCallback

TOKENS, HELD_BACK = 128, 4
Rows = list[dict[str, Any]]


class WeightedTrainer(transformers.Trainer):  # type: ignore[misc]
    """Multiplies each passage's loss by its `weight`, as a mixture of data sets would."""

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(input_ids=inputs["input_ids"], labels=inputs["labels"])
        loss = outputs.loss * inputs["weight"].mean()
        return (loss, outputs) if return_outputs else loss


def passages(name: str, steps: int) -> tuple[Rows, Rows]:
    """Python's language reference: one passage for each step, and a few that are held back."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(sorted(set(topics.values()))).split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    chunks = tokens.unfold(0, TOKENS, TOKENS)
    order = torch.randperm(len(chunks), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row, "weight": 1.0} for row in chunks[order]]
    train = rows[HELD_BACK : HELD_BACK + steps]
    train[steps * 2 // 5]["weight"] = 1000.0  # As if in the wrong unit.
    train[steps // 2]["weight"] = -100.0  # A marker for "missing".
    train[steps * 3 // 5]["weight"] = nan
    return train, rows[:HELD_BACK]


def fine_tune(name: str, train: Rows, held_back: Rows, callbacks: list[ClipCallback]) -> Rows:
    """Returns the Trainer's log."""
    transformers.set_seed(0)
    adapters = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapters)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            learning_rate=2e-3,
            max_grad_norm=1.0,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=max(1, len(train) // 12),
            eval_on_start=True,
            prediction_loss_only=True,
            label_names=["labels"],
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
        )
        trainer = WeightedTrainer(
            model, arguments, train_dataset=train, eval_dataset=held_back, callbacks=callbacks
        )
        trainer.train()
    return trainer.state.log_history


def column(log: Rows, key: str) -> tuple[list[int], list[float]]:
    rows = [row for row in log if key in row]
    return [row["step"] for row in rows], [row[key] for row in rows]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", default="lora.png")
    options = parser.parse_args(argv)

    train, held_back = passages(options.model, options.steps)
    callback = ClipCallback(skip_above=ZScore(z=10.0, warmup=options.steps // 3))
    logs = {
        "with the callback": fine_tune(options.model, train, held_back, [callback]),
        "without": fine_tune(options.model, train, held_back, []),
    }

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    norms, losses = figure.subplots(1, 2, sharex=True)
    for (name, log), color in zip(logs.items(), ("C0", "C3"), strict=True):
        steps, values = column(log, "eval_loss")
        losses.plot(steps, values, ".-", color=color, linewidth=1, label=name)
        print(f"{name}: held-back loss from {values[0]:.2f} to {values[-1]:.2f}")
        broken = [step for step, value in zip(steps, values, strict=True) if isnan(value)]
        if broken:
            losses.axvspan(broken[0], steps[-1], color=color, alpha=0.08, label=f"{name}: NaN")
    log = logs["with the callback"]
    norms.semilogy(*column(log, "clip/total_norm"), linewidth=1, label="clip/total_norm")
    steps, counts = column(log, "clip/skipped_steps")
    skipped = [steps[counts.index(count)] for count in range(1, int(counts[-1]) + 1)]
    norms.vlines(skipped, 0, 1, "gray", ":", label="skipped", transform=norms.get_xaxis_transform())
    print(f"skipped steps: {skipped}")
    norms.set(xlabel="step", title="Gradient norm, with the callback")
    losses.set(xlabel="step", title="Loss on held-back text")
    norms.legend(frameon=False)
    losses.legend(frameon=False)
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
