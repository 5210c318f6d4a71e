"""Runs each page's `python` and `sh` blocks in order, in one folder. A `console` block sets up or measures instead."""

import io
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from language_models import tiny
from PIL import Image
from test_text_training import byte_tokenizer
from torch import nn
from torchkiln import backends
from torchkiln.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
# Their models take minutes to compile.
LARGE = [ROOT / "docs" / name for name in ("chat.md", "fine-tuning.md", "phone.md")]
# How C++, Python and the shell read an environment variable.
READS = {
    "src": [r'getenv\("(\w+)"'],
    "python": [
        r'(?:environ\.get|environ\.setdefault|getenv|OtherPython)\(\s*"(\w+)"',
        r'environ\["(\w+)"\](?! = )',
        r'"(\w+)" (?:not )?in os\.environ',
    ],
    "scripts": [r"\$\{([A-Z_]+):-", r"\b(KILN_[A-Z_]+)", r'environ\.get\("(\w+)"'],
    "tests/cpp": [r'getenv\("(KILN_\w+)"'],
}


def snippets_of(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """What the pages take a reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who are you?\n"))
    monkeypatch.setattr(backends, "_registered", dict(backends._registered))
    chance = np.random.default_rng(0)
    for name in ["photo", *(f"photos/{kind}/{number}" for kind in ("cups", "bowls") for number in range(3))]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(chance.integers(256, size=(40, 50, 3), dtype=np.uint8)).save(f"{name}.jpg")
    np.save("x.npy", chance.random((1, 3, 224, 224), np.float32))
    np.savez("samples.npz", x=chance.random((10, 3, 176, 176), np.float32), y=np.arange(10) % 5)
    torch.export.save(torch.export.export(nn.Linear(8, 4), (torch.randn(2, 8),)), "model.pt2")
    Path("reviews.csv").write_text("text,label\n" + "It cracked.,bad\nA fine glaze.,good\n" * 5)
    Path("answers.jsonl").write_text((json.dumps({"prompt": "Who are you?", "response": "Ember."}) + "\n") * 4)


@pytest.fixture
def tiny_models(readers_files):
    """A folder comes before the hub's repository of the same name."""
    sizes = {"vocab_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 512}
    encoder = transformers.DistilBertConfig(dim=32, hidden_dim=32, n_heads=2, **sizes)
    for name, model in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny("llama", intermediate_size=64, **sizes),
        "distilbert/distilbert-base-uncased": transformers.DistilBertForMaskedLM(encoder),
    }.items():
        model.save_pretrained(name)
        byte_tokenizer().save_pretrained(name)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "kiln":
        assert main(arguments) == 0, line
    else:
        assert program == "torchrun"
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *arguments], check=True, timeout=600)


def run_page(page):
    scope = {"__name__": "__manual__"}
    for language, code in snippets_of(page):
        if language == "python":
            exec(compile(code, page, "exec"), scope)
        else:
            for line in code.splitlines():
                run_command(line)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.hub] * (page in LARGE)) for page in PAGES if snippets_of(page)],
    ids=lambda page: page.name,
)
def test_every_snippet_runs(page, readers_files):
    run_page(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", LARGE, ids=lambda page: page.name)
def test_snippets_for_large_models_run_on_tiny_ones(page, tiny_models):
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_api_reference_is_current():
    assert REFERENCE["PAGE"].read_text() == REFERENCE["page"](), "run scripts/api_reference.py"


def test_every_public_name_has_a_docstring():
    named = REFERENCE["public_names"]()
    members = {f"{name}.{key}": each for name in named for key, each in REFERENCE["members_of"](named[name]).items()}
    assert [name for name, value in (named | members).items() if not REFERENCE["docstring_of"](value)] == []


def test_the_list_of_environment_variables_is_the_sources():
    read = {
        name
        for folder, patterns in READS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and path.suffix in ("", ".sh", ".py", ".cpp", ".h")
        for pattern in patterns
        for name in re.findall(pattern, path.read_text())
    }
    first_cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "environment.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == read
