"""Fine-tunes a pretrained language model three ways: `python -m bench.step_finetune`.

It needs `transformers`, and downloads the model. The text is Python's language reference. Each
column is the loss on held-back text, computed in float32 from the weights that the run has.
"""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastclip

MAX_NORM = 1.0
WAYS = {
    "float32, torch": (torch.float32, False),
    "bfloat16, `master_weights=True`": (torch.bfloat16, True),
    "bfloat16, torch": (torch.bfloat16, False),
}


class WideProducts(TorchDispatchMode):
    """Multiplies matrices as bfloat16 hardware does: in float32, with one rounding. On a CPU that
    lacks it, torch's own product is many times slower."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return func(*args, **kwargs or {})
        return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1]).logits.float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def curve(
    model: nn.Module, master: bool, batches: Tensor, held_back: Tensor, options: Any
) -> dict[int, float]:
    weights = list(model.parameters())
    optimizer = (
        fastclip.optim.AdamW(weights, options.lr, max_norm=MAX_NORM, master_weights=True)
        if master
        else torch.optim.AdamW(weights, options.lr, fused=weights[0].dtype == torch.float32)
    )
    losses = {}
    for step in range(len(batches) + 1):
        if step % options.every == 0 or step == len(batches):
            with torch.no_grad():
                losses[step] = loss_of(copy.deepcopy(model).float(), held_back).item()
        if step < len(batches):
            with WideProducts():
                loss_of(model, batches[step]).backward()
            if not master:
                nn.utils.clip_grad_norm_(weights, MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step_finetune", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--every", type=int, default=5, help="steps between evaluations")
    parser.add_argument("--tokens", type=int, default=32, help="in a step")
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(
        tokenizer(" ".join("".join(topics.values()).split()), verbose=False).input_ids
    )
    torch.manual_seed(0)
    pieces = text.unfold(0, options.tokens + 1, options.tokens + 1)
    pieces = pieces[torch.randperm(len(pieces))]
    held_back, batches = pieces[:16], pieces[16 : 16 + options.steps, None]

    # All start from weights that bfloat16 can hold, and none has dropout.
    start: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).eval()
    for i, (way, (dtype, master)) in enumerate(WAYS.items()):
        losses = curve(copy.deepcopy(start).to(dtype), master, batches, held_back, options)
        if i == 0:
            print(f"| Steps | {' | '.join(map(str, losses))} |\n|---{'|---' * len(losses)}|")
        print(f"| {way} | {' | '.join(f'{each:.3f}' for each in losses.values())} |", flush=True)


if __name__ == "__main__":
    main()
