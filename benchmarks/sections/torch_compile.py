"""`torch.compile` on Kiln, against Inductor."""

import functools
import os
import tempfile

import torch
import torchkiln
from torchkiln import dynamo
from torchkiln.backends.backend import Runner

from benchmarks import cases, runtimes
from benchmarks.race import Contender, Settings, Trial
from benchmarks.report import Races, Report, cell, number
from benchmarks.section import Section

_DIRECT = "Kiln, by `torchkiln.compile`"


def _frozen(job: torchkiln.Job) -> Runner:
    compiled: Runner = torch.compile(
        job.model, backend=dynamo.backend, options={"freeze": True, "threads": job.threads}
    )
    return compiled


def _with_empty_caches(contender: Contender) -> Trial:
    os.environ["KILN_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    torchkiln.register_backend("frozen", _frozen)
    return contender()


def contenders(name: str, settings: Settings) -> dict[str, Contender]:
    source, threads = cases.reference(cases.classifier, name, False), settings.threads
    return {
        "Kiln": functools.partial(_with_empty_caches, cases.from_module("frozen", source, threads)),
        "Inductor": functools.partial(_with_empty_caches, cases.from_module("inductor", source, threads)),
        _DIRECT: cases.on_file(runtimes.kiln, cases.compiled(source), source, threads),
    }


def report(page: Report, races: Races) -> None:
    page.text("""Kiln as a back end against Inductor, both with frozen weights, and Inductor with its C++ wrapper. The
        first call is timed once, with empty caches. The last column is a call of the same model from
        `torchkiln.compile`, which does without Dynamo's guards.""")
    rows = []
    for case, race in races.items():
        first = page.lead(f"{case}, the first call", race, costs=lambda result: [result.ready_seconds])
        seconds = (cell(race, name, lambda result: number(result.ready_seconds)) for name in ("Kiln", "Inductor"))
        rows.append([case, str(first), *seconds, str(page.lead(case, race)), *(cell(race, name) for name in race)])
    first_call = ["First call: speed-up", "Kiln, s", "Inductor, s"]
    page.table(["Model", *first_call, "Later calls: speed-up", "Kiln, ms", "Inductor, ms", "Direct, ms"], rows)


SECTION = Section("torch.compile", ["resnet18", "mobilenet_v2"], contenders, report, 7, ["torch._dynamo"])
