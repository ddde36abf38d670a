"""Fine-tunes a pretrained language model five ways: `python -m bench.step_finetune`.

It needs `transformers`, and downloads the model. The text is Python's language reference. Every run
computes in float32 from the weights that it has, and rounds the gradients to their dtype: most CPUs
multiply bfloat16 matrices slowly, and the runs then differ only in the optimizer.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastclip

MAX_NORM = 1.0
WAYS: dict[str, tuple[torch.dtype, Callable[..., torch.optim.Optimizer]]] = {
    "float32, torch": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "bfloat16, torch": (torch.bfloat16, torch.optim.AdamW),
    "bfloat16, no option": (torch.bfloat16, fastclip.optim.AdamW),
    "bfloat16, state_bits=8": (torch.bfloat16, partial(fastclip.optim.AdamW, state_bits=8)),
    "bfloat16, master_weights=True": (
        torch.bfloat16,
        partial(fastclip.optim.AdamW, master_weights=True),
    ),
}
Curve = dict[int, float]


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def curve(way: str, options: argparse.Namespace) -> Curve:
    """The loss on held-back text, by step."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    words = " ".join("".join(topics.values()).split())
    text = torch.tensor(tokenizer(words, verbose=False).input_ids)
    torch.manual_seed(0)
    pieces = text.unfold(0, options.tokens + 1, options.tokens + 1)
    pieces = pieces[torch.randperm(len(pieces))]
    held_back, batches = pieces[:64], pieces[64 : 64 + options.steps, None]

    # All start from weights that bfloat16 can hold, and none has dropout.
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    wide, (dtype, make) = list(model.float().eval().parameters()), WAYS[way]
    weights = [each.to(dtype).detach().requires_grad_() for each in wide]
    optimizer, losses = make(weights, options.lr), {}
    for step in range(len(batches) + 1):
        if step % options.every == 0 or step == len(batches):
            with torch.no_grad():
                losses[step] = loss_of(model, held_back).item()
        if step < len(batches):
            grads = torch.autograd.grad(loss_of(model, batches[step]), wide)
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad.to(dtype)
            fastclip.clip_grad_norm_(weights, MAX_NORM)
            optimizer.step()
            with torch.no_grad():
                torch._foreach_copy_(wide, weights)
    return losses


def report(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    gains = {way: losses[0] - losses[max(losses)] for way, losses in curves.items()}
    print("| Weights and optimizer | Last loss | Share of float32's gain |\n|---|---|---|")
    for (way, losses), style in zip(
        curves.items(), ("k-", "C3-", "C0o", "C2x", "C1+"), strict=True
    ):
        share = gains[way] / gains["float32, torch"]
        print(f"| {way} | {losses[max(losses)]:.4f} | {share:.1%} |")
        label = f"{way}: {share:.1%} of the gain"
        axes.plot(list(losses), list(losses.values()), style, fillstyle="none", label=label)
    axes.set(xlabel="Step", ylabel="Loss on held-back text")
    axes.legend()
    figure.savefig(path, dpi=110)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.step_finetune", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--every", type=int, default=50, help="steps between evaluations")
    parser.add_argument("--tokens", type=int, default=16, help="in a step")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    return parser.parse_args()


if __name__ == "__main__":
    chosen = arguments()
    report({way: curve(way, chosen) for way in WAYS}, chosen.plot)
