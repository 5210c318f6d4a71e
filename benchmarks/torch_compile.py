"""`torch.compile` on Kiln: its calls against `torchkiln.compile`'s, and its first call against Inductor's."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torchkiln
from torchkiln import _cache, dynamo, models
from torchkiln.backends.backend import Runner

_MODELS = [
    *Path(__file__).with_name("eight_models.txt").read_text().split(),
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
_FROZEN = "frozen"
_TOKENS = 128


def frozen(job: torchkiln.Job) -> Runner:
    compiled: Runner = torch.compile(job.model, backend=dynamo.backend, options={"freeze": True})
    return compiled


def inputs_for(name: str) -> tuple[Any, ...]:
    generator = torch.Generator().manual_seed(0)
    if name.startswith("hf:"):
        return torch.randint(1000, 20_000, (1, _TOKENS), generator=generator), torch.ones(1, _TOKENS, dtype=torch.int64)
    return (torch.randn(1, 3, 224, 224, generator=generator),)


def measure(name: str, options: argparse.Namespace) -> torchkiln.Report:
    backends = ["kiln", _FROZEN, *["inductor"] * options.inductor]
    model = models.open_model(name, pretrained=False).module
    with tempfile.TemporaryDirectory() as cold:
        os.environ["KILN_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cold
        return torchkiln.compare(
            model, inputs_for(name), backends=backends, threads=options.threads, rounds=options.rounds, name=name
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-inductor", dest="inductor", action="store_false", help="it takes a minute a model")
    options = parser.parse_args()
    torchkiln.register_backend(_FROZEN, frozen)
    print(f"{_cache.cpu_name()}, batch 1, {options.threads} threads\n")
    print(
        "| Model | Call | Over `torchkiln.compile`'s | First call | Inductor's | Sooner by |\n|---|--:|--:|--:|--:|--:|"
    )
    for name in options.models:
        report = measure(name, options)
        if any(row.status != "ok" for row in report.rows):
            raise SystemExit(str(report))
        ours, first = report[_FROZEN], report[_FROZEN].compile_seconds or 0
        cells = [f"{ours.median_ms:.1f} ms", f"{report.speed_up('kiln', over=_FROZEN):.2f}", f"{first:.1f} s"]
        if options.inductor:
            theirs = report["inductor"].compile_seconds or 0
            cells += [f"{theirs:.1f} s", f"{theirs / first:.1f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
