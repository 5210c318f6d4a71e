"""Pretrained text encoders in float32, each exported once for every length."""

import functools
from pathlib import Path
from typing import Any

import torch
import torchkiln
import transformers

from benchmarks import cases, hub, runtimes
from benchmarks.cache import Prepared, recipe
from benchmarks.race import Contender, Settings
from benchmarks.report import Races, Report
from benchmarks.section import Section

_MODELS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "DistilBERT": hub.DISTILBERT}
_LENGTHS = 16, 128, 384


def _inputs(rows: int, length: int) -> tuple[Any, Any]:
    tokens = torch.randint(1000, 20_000, (rows, length), generator=torch.Generator().manual_seed(0))
    return tokens, torch.ones_like(tokens)


def _dynamic_shapes() -> Any:
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    return ((sizes, sizes),)


@recipe
def encoder(folder: Path, name: str, revision: str) -> None:
    model = hub.FirstResult(transformers.AutoModel.from_pretrained(name)).eval()
    with torch.no_grad():
        for length in _LENGTHS:
            runtimes.save_example(folder / f"{length}.npz", _inputs(1, length), model(*_inputs(1, length))[0])
    cases.save_model(folder, model)


@recipe
def compiled(folder: Path, source: Prepared) -> None:
    program = torchkiln.compile(cases.model_of(source), _inputs(2, 16), dynamic_shapes=_dynamic_shapes(), verify=False)
    program.save(folder / "model.kiln")


@recipe
def stock_onnx(folder: Path, source: Prepared) -> None:
    torch.onnx.export(cases.model_of(source), _inputs(2, 16), folder / "model.onnx", dynamic_shapes=_dynamic_shapes())


def contenders(case: str, settings: Settings) -> dict[str, Contender]:
    name, length = _MODELS[case.split(",")[0]], case.split()[1]
    source = encoder(name, hub.revision(name))
    routes: dict[str, tuple[runtimes.Open, Prepared]] = {
        "Kiln": (runtimes.kiln, compiled(source)),
        "ONNX Runtime": (runtimes.onnxruntime, stock_onnx(source)),
        "OpenVINO": (runtimes.openvino, stock_onnx(source)),
    }
    return {
        label: functools.partial(runtimes.on_example, *route, source, settings.threads, f"{length}.npz")
        for label, route in routes.items()
    }


def report(page: Report, races: Races) -> None:
    page.text("""Pretrained encoders, each exported once with a dynamic batch and length. The peers are ONNX Runtime and
        OpenVINO, on the file from `torch.onnx.export`.""")
    page.speed_table("Model", races)


_CASES = [f"{model}, {length} tokens" for model in _MODELS for length in _LENGTHS]
SECTION = Section("Text encoders", _CASES, contenders, report, 7, ["onnxruntime", "openvino"])
