"""The LoRA example, on a tiny random GPT-2."""

import re
import string

import pytest


def test_only_the_run_with_the_callback_survives(tmp_path, capsys):
    for name in ("accelerate", "matplotlib", "peft", "transformers"):
        pytest.importorskip(name, reason="needs the `test` dependency group")
    import lora
    import transformers

    vocabulary = {letter: i for i, letter in enumerate(string.printable)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=101, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    lora.main([f"--model={tmp_path}", "--steps=20", f"--out={tmp_path / 'lora.png'}"])
    report = capsys.readouterr().out
    assert re.search(r"with the callback: held-back loss from \S+ to \d", report)
    assert re.search(r"without: held-back loss from \S+ to nan", report)
    assert "skipped steps: [9, 11, 13]" in report
    assert (tmp_path / "lora.png").read_bytes().startswith(b"\x89PNG")
