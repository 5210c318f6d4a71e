"""A training step of the eight image classifiers."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torchkiln
from torchkiln.backends.backend import Runner

from benchmarks import cases, zoo
from benchmarks.cache import Prepared, recipe
from benchmarks.race import FLOAT32_TOLERANCE, Contender, Settings, Trial
from benchmarks.report import Races, Report, megabytes, milliseconds
from benchmarks.section import Section

_PEERS = {"PyTorch eager": "eager", "PyTorch eager, channels-last": "eager_channels_last"}
_BATCH = 8
_BATCHED = [f"{name}, batch {_BATCH}" for name in ("resnet18", "vit_tiny_patch16_224")]


def _batched(case: str) -> tuple[Any, ...]:
    return zoo.build(case.partition(",")[0]), zoo.images(_BATCH)


def trainer_of(source: Prepared, **options: Any) -> torchkiln.Trainer:
    case = cases.case_of(source)
    optimizer, static = torchkiln.Optimizer("sgd", case.learning_rate or 0), ((None, None),)
    return torchkiln.compile_training(
        cases.model_of(source), case.calls[0], optimizer=optimizer, dynamic_shapes=static, verify=False, **options
    )


@recipe
def checkpoint(folder: Path, source: Prepared) -> None:
    trainer_of(source).save(folder / "model.kiln")


def _trial(step: Runner, source: Prepared) -> Trial:
    case = cases.case_of(source)
    losses = [[np.array(np.asarray(result)) for result in step(*call)] for call in case.calls]
    error, complaint = case.check(losses, 0, FLOAT32_TOLERANCE)
    return Trial(functools.partial(step, *case.calls[0]), float(error), not complaint)


def contenders(name: str, settings: Settings) -> dict[str, Contender]:
    source = cases.reference(_batched if name in _BATCHED else cases.classifier, name, True)
    saved = checkpoint(source)

    def peer(backend: str) -> Contender:
        return lambda: _trial(cases.start(backend, source, settings.threads, cases.model_of(source)), source)

    peers = _PEERS | ({"Inductor": "inductor"} if settings.slow_peers else {})
    return {
        "Kiln": lambda: _trial(torchkiln.load(saved.file(), settings.threads).step, source),
        **{label: peer(backend) for label, backend in peers.items()},
    }


def report(page: Report, races: Races) -> None:
    page.text("""Forward, backward and a step of SGD on the models of the first section, with dropout off, against
        PyTorch with its fused optimiser. A contender is right if its loss matches eager's, and its first step lowers
        that by as much to within a tenth.""")
    single = {case: race for case, race in races.items() if case not in _BATCHED}
    page.speed_table("At batch 1", single, panel="A training step, over PyTorch")
    page.speed_table("At a larger batch", {case: races[case] for case in _BATCHED if case in races}, has_mean=False)
    page.text("""Milliseconds, and the megabytes that loading and training add to the process at their peak. Kiln starts
        from a checkpoint, so what `torch.export` leaves in a process is not counted: for a small model that can
        outweigh what the trainer saves.""")
    page.grid("Runtime", races, lambda result: f"{milliseconds(result)}, {megabytes(result)} MB")
    for case, race in races.items():
        page.memory_lead(f"{case}, in memory", race)
    page.slow_peers(races, {"Inductor": "Inductor, which can be faster than eager"})


SECTION = Section("Training", [*zoo.MODELS, *_BATCHED], contenders, report, 3)
