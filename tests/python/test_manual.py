"""Runs each page's `python` and `sh` blocks in order, in one folder. A `console` block sets up or measures instead."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchkiln import backends
from torchkiln.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets_of(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """What the pages take a reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backends, "_registered", dict(backends._registered))
    chance = np.random.default_rng(0)
    for name in ["photo", *(f"photos/{kind}/{number}" for kind in ("cups", "bowls") for number in range(3))]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(chance.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(f"{name}.jpg")
    np.save("x.npy", chance.random((1, 3, 224, 224), np.float32))
    np.savez("samples.npz", x=chance.random((10, 3, 176, 176), np.float32), y=np.arange(10) % 5)
    torch.export.save(torch.export.export(nn.Linear(8, 4), (torch.randn(2, 8),)), "model.pt2")


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "kiln":
        assert main(arguments) == 0, line
    else:
        assert program == "torchrun"
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *arguments], check=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets_of(page)], ids=lambda page: page.name)
def test_every_snippet_runs(page, readers_files):
    scope = {"__name__": "__manual__"}
    for language, code in snippets_of(page):
        if language == "python":
            exec(compile(code, page, "exec"), scope)
        else:
            for line in code.splitlines():
                run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
