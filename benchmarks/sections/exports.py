"""Kiln's exporters against each runtime's own: how long they take, and how fast their files are."""

from benchmarks import cases, runtimes
from benchmarks.race import Contender, Settings
from benchmarks.report import Races, Report, cell, number
from benchmarks.section import Section

_BACKENDS = {"ONNX Runtime": "onnxruntime", "ExecuTorch": "executorch", "LiteRT": "litert", "IREE": "iree"}
_STOCK = "the stock exporter"
_IMPORTS = "torch.onnx._internal.exporter._core", "executorch.backends.xnnpack.partition.xnnpack_partitioner"


def contenders(case: str, settings: Settings) -> dict[str, Contender]:
    name, runtime = case.split(" in ")
    source, backend = cases.reference(cases.classifier, name, False), _BACKENDS[runtime]
    return {
        "Kiln": cases.from_module(backend, source, settings.threads),
        _STOCK: cases.from_module(f"{backend}:stock", source, settings.threads),
    }


def report(page: Report, races: Races) -> None:
    page.text("""Kiln's exporter against `torch.onnx.export`, ExecuTorch's with its XNNPACK partitioner, litert-torch
        and iree-turbine. Exporting is timed once, from the module to a first result in that runtime, and so includes
        `torch.export`, and IREE's compiler. Both files then take turns in the same runtime. [Inference](#inference) has
        the speed of more of Kiln's files, and [reduced precision](#reduced-precision) the quantised ones.
        ONNX Runtime's max pool drops NaN, so Kiln's files make one more pass there to keep it.""")
    rows = []
    for case, race in races.items():
        exporting = page.lead(f"{case}, exporting", race, costs=lambda result: [result.ready_seconds])
        seconds = (cell(race, name, lambda result: number(result.ready_seconds)) for name in race)
        running = page.lead(f"{case}, running the file", race)
        rows.append([case, str(exporting), *seconds, str(running), *(cell(race, name) for name in race)])
    header = ["Case", "Exporting: speed-up", "Kiln, s", "Stock, s", "Running: speed-up", "Kiln's, ms", "Stock, ms"]
    page.table(header, rows)


_CASES = [f"{name} in {runtime}" for runtime in _BACKENDS for name in ("resnet18", "vit_tiny_patch16_224")]
SECTION = Section("Exports", _CASES, contenders, report, 7, [*runtimes.MODULES, *_IMPORTS])
