"""Runs the ```python blocks of each page in order, in one namespace, and checks its links."""

import importlib
import re
import shlex
from pathlib import Path

import pytest
import torch.distributed as dist

import fastclip

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "example"}
    try:
        for block in BLOCK.finditer(text):
            # Padded, so that a traceback has the page's line numbers.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(source, str(page), "exec"), namespace)
    finally:
        fastclip.unpatch()
        if "dist" in namespace and dist.is_initialized():
            dist.destroy_process_group()


def test_the_changelogs_commands_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    settings = pytest.importorskip("policy.settings")
    text = (ROOT / "CHANGELOG.md").read_text()
    commands = re.findall(r"^python examples/train_policy\.py (.*)", text, re.MULTILINE)
    assert commands
    for command in commands:
        settings.parse(shlex.split(command))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose(page))
    assert [link for link in links if not leads_somewhere(link)] == []


MODULES = {
    "fastclip": "api.md",
    "fastclip.optim": "optimizers.md",
    "fastclip.per_sample": "per-sample.md",
    "fastclip.rat": "rat.md",
    "fastclip.natural": "natural.md",
}


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_names_everything_public(module):
    """Each name must stand as a whole word, inside code."""
    page = (ROOT / "docs" / MODULES[module]).read_text()
    code = re.findall(r"^```.*?^```|`[^`\n]+`", page, re.MULTILINE | re.DOTALL)
    words = set(re.findall(r"\w+", " ".join(code)))
    assert set(importlib.import_module(module).__all__) - words == set()
