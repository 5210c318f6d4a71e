"""Eight image classifiers in float32."""

from benchmarks import cases, runtimes, zoo
from benchmarks.race import Contender, Settings
from benchmarks.report import Races, Report
from benchmarks.section import Section

_OWN_EXPORTERS = {
    "ONNX Runtime": "onnxruntime:stock",
    "OpenVINO": "openvino:stock",
    "LiteRT": "litert:stock",
    "ncnn": "ncnn",
}
_SLOW_EXPORTERS = {"ExecuTorch": "executorch:stock", "AOTInductor": "aot_inductor", "IREE": "iree:stock"}
_ON_KILNS_FILES = {
    "ONNX Runtime": (runtimes.onnxruntime, ".onnx"),
    "OpenVINO": (runtimes.openvino, ".onnx"),
    "LiteRT": (runtimes.litert, ".tflite"),
    "ExecuTorch": (runtimes.executorch, ".pte"),
}


def contenders(name: str, settings: Settings) -> dict[str, Contender]:
    source, threads = cases.reference(cases.classifier, name, False), settings.threads
    program = cases.compiled(source)
    found = {"Kiln": cases.on_file(runtimes.kiln, program, source, threads)}
    for peer, backend in (_OWN_EXPORTERS | (_SLOW_EXPORTERS if settings.slow_peers else {})).items():
        found[peer] = cases.from_own_exporter(backend, source, threads)
    for peer, (open_file, suffix) in _ON_KILNS_FILES.items():
        found[f"{peer} on Kiln's file"] = cases.on_file(open_file, cases.exported(program, suffix), source, threads)
    return found | {"PyTorch eager": cases.from_module("eager", source, threads)}


def report(page: Report, races: Races) -> None:
    page.text("""Image classifiers with seeded weights, on one image of 224 by 224. A peer runs the file that its own
        exporter wrote, unless its name says that it runs Kiln's export.""")
    page.speed_table("Model", races, panel="Inference, float32")
    page.text("""Large transformers gain least, since every runtime spends most of a call in matrix products near the
        CPU's peak. In networks of depthwise layers the products are shallow, and moving data takes much of the time.
        Most other convolutions gain from Winograd's algorithm, but its weights are several times as large, so layers
        with small images wait on memory. It also does tiles at the edge of a masked region, or around a NaN or a huge
        pixel, a second time, so an input that is mostly such tiles is faster with `winograd=False`.""")
    page.text("""The milliseconds of every contender. Where a runtime has no figure on its own exporter's file, it might
        be faster on that than on Kiln's.""")
    page.grid("Runtime", races)
    page.slow_peers(races, {"ExecuTorch": "ExecuTorch's own exporter", "AOTInductor": "AOTInductor", "IREE": "IREE"})


SECTION = Section("Inference", zoo.MODELS, contenders, report, 5, runtimes.MODULES)
