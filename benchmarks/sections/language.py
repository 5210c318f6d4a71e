"""A language model against llama.cpp: tokens a second, and the distance from float32, at each precision."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchkiln
import transformers

from benchmarks import cases, hub, llama_cpp_peer
from benchmarks.cache import Prepared, recipe
from benchmarks.race import Contender, Result, Settings, Trial
from benchmarks.report import Lead, Races, Report, cell, file_megabytes, median_seconds
from benchmarks.section import Section

# llama.cpp's format for each precision, and the KL divergence that still counts as right.
_FORMS = {"fp32": ("F32", 1e-3), "bf16": ("BF16", 1e-2), "int8": ("Q8_0", 0.1), "int4": ("Q4_0", 1.0)}
_PROMPT, _NEW_TOKENS, _CONTEXT, _PASSAGES = 256, 32, 1024, 4
_SCORED = llama_cpp_peer.scored_positions(_PROMPT)
_TOKENS = {"decoding": _NEW_TOKENS, "prompt": _PROMPT}
_PEERS = {"llama.cpp": False, "llama.cpp with flash attention": True}


@recipe
def compiled(folder: Path, name: str, revision: str) -> None:
    torchkiln.compile(f"hf:{name}", cache_length=_CONTEXT, verify=False).save(folder / "model.kiln")


def kiln_file(precision: str) -> Prepared:
    plain = compiled(hub.LANGUAGE_MODEL, hub.revision(hub.LANGUAGE_MODEL))
    return plain if precision == "fp32" else cases.reduced(plain, precision)


@recipe
def reference(folder: Path, name: str, revision: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = np.concatenate(hub.passages(tokenizer, "scoring", _PASSAGES, _PROMPT))
    with torch.no_grad():
        exact = model(torch.from_numpy(tokens)).logits[:, _SCORED].log_softmax(-1).numpy()
    np.savez(folder / "exact.npz", tokens, exact)
    llama_cpp_peer.save_reference(folder / "exact.kld", tokens, exact)


@recipe
def kiln_divergence(folder: Path, model: Prepared, source: Prepared) -> float:
    program, (tokens, exact) = torchkiln.load(model.file()), np.load(source.file("exact.npz")).values()
    got = torch.stack([program(torch.from_numpy(row[None])).logits[0, _SCORED] for row in tokens]).log_softmax(-1)
    return abs(float((np.exp(exact) * (exact - got.numpy())).sum(-1).mean()))


@recipe
def peer_divergence(folder: Path, model: Prepared, source: Prepared) -> float:
    return llama_cpp_peer.divergence(model.file(), source.file("exact.kld"), _PROMPT)


def _trial(work: Callable[[], Any], model: Prepared, divergence: Prepared, precision: str) -> Trial:
    facts = {"bytes": float(model.file().stat().st_size)}
    return Trial(work, divergence.value, divergence.value <= _FORMS[precision][1], facts)


def _kiln(model: Prepared, divergence: Prepared, precision: str, task: str, threads: int) -> Trial:
    program, generator = torchkiln.load(model.file(), threads), np.random.default_rng(0)
    length, count = (1, _NEW_TOKENS) if task == "decoding" else (_PROMPT, 1)

    def work() -> Any:
        prompt = generator.integers(100, 10_000, length)  # a new one, so that the cache holds none of it
        return torchkiln.generate(program, prompt, count, temperature=0, eos_token_id=[])

    work()
    return _trial(work, model, divergence, precision)


def _peer(model: Prepared, divergence: Prepared, precision: str, task: str, threads: int, flash: bool) -> Trial:
    sizes = (0, _NEW_TOKENS) if task == "decoding" else (_PROMPT, 0)
    work = functools.partial(llama_cpp_peer.seconds, model.file(), threads, *sizes, flash)
    return dataclasses.replace(_trial(work, model, divergence, precision), times_itself=True)


def contenders(case: str, settings: Settings) -> dict[str, Contender]:
    precision, task = case.split()
    form, model = _FORMS[precision][0], (hub.LANGUAGE_MODEL, hub.revision(hub.LANGUAGE_MODEL))
    source, ours, theirs = reference(*model), kiln_file(precision), llama_cpp_peer.converted(*model)
    theirs = theirs if form == "BF16" else llama_cpp_peer.quantized(theirs, form)
    found: dict[str, Contender] = {
        "Kiln": functools.partial(_kiln, ours, kiln_divergence(ours, source), precision, task, settings.threads)
    }
    peer = functools.partial(_peer, theirs, peer_divergence(theirs, source), precision, task, settings.threads)
    return found | {name: functools.partial(peer, flash) for name, flash in _PEERS.items()}


def _rate(task: str, result: Result) -> str:
    return f"{_TOKENS[task] / median_seconds(result):.0f}"


def report(page: Report, races: Races) -> None:
    page.text(f"""SmolLM2-135M-Instruct against `llama-bench`, with the faster of its two kinds of attention. Decoding
        is {_NEW_TOKENS} tokens from an empty cache, and a prompt is {_PROMPT} tokens. Only Kiln's time includes
        choosing the tokens. Decoding reads every weight for each token, so it follows the file's size and the speed of
        memory. Larger models, longer prompts, batches and llama.cpp's other formats are not measured.""")
    leads: dict[str, Lead] = {}
    rows, accuracy = [], {}
    for case, race in races.items():
        precision, task = case.split()
        lead = leads[case] = page.lead(case, race)
        rates = (cell(race, name, functools.partial(_rate, task)) for name in ("Kiln", lead.peer))
        rows.append([case, str(lead), *rates])
        accuracy[precision] = race
    header = ["Case", "Speed-up", "Kiln, tokens/s", "llama.cpp, tokens/s"]
    page.table(header, [*rows, page.mean(leads, "SmolLM2-135M, over llama.cpp")])
    scored = _PASSAGES * (_SCORED.stop - _SCORED.start)
    page.text(f"""The mean KL divergence of the next token's distribution from float32 eager's, on {scored} tokens of
        Python's manual, and the file's size. llama.cpp's is from `llama-perplexity`. Neither runtime is calibrated, and
        only Kiln's file holds a tokenizer. This model was published in bfloat16, so that form rounds no weight.""")
    rows = []
    for precision, race in accuracy.items():
        if precision.startswith("int"):
            page.accuracy_lead(f"{precision}, by KL divergence", race, "Kiln")
        shows = lambda result: f"{result.error:.4f}", file_megabytes
        cells = (cell(race, name, show) for show in shows for name in ("Kiln", "llama.cpp"))
        rows.append([f"{precision} and {_FORMS[precision][0]}", *cells])
    page.table(["Formats", "Kiln, KL", "llama.cpp, KL", "Kiln, MB", "llama.cpp, MB"], rows)


_CASES = [f"{precision} {task}" for task in _TOKENS for precision in _FORMS]
SECTION = Section("Language models", _CASES, contenders, report, 3)
