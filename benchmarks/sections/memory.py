"""The memory of a process that runs a saved model, and has no PyTorch."""

import functools

from benchmarks import cases, runtimes, zoo
from benchmarks.cache import Prepared
from benchmarks.race import Contender, Settings
from benchmarks.report import Races, Report, cell, contenders_in, file_megabytes, megabytes
from benchmarks.section import Section
from benchmarks.sections import language

_LANGUAGE = "SmolLM2-135M"


def contenders(name: str, settings: Settings) -> dict[str, Contender]:
    threads = settings.threads
    if name == _LANGUAGE:
        files = {f"Kiln {precision}": language.kiln_file(precision) for precision in ("fp32", "bf16", "int8", "int4")}
        return {label: functools.partial(runtimes.generating, file, threads) for label, file in files.items()}
    source = cases.reference(cases.classifier, name, False)
    program = cases.compiled(source)
    routes: dict[str, tuple[runtimes.Open, Prepared]] = {
        "Kiln": (runtimes.kiln, program),
        "Kiln, `low_memory`": (functools.partial(runtimes.kiln, low_memory=True), program),
        "ONNX Runtime": (runtimes.onnxruntime, cases.converted(source, "onnxruntime:stock", threads)),
        "OpenVINO": (runtimes.openvino, cases.converted(source, "openvino:stock", threads)),
        "LiteRT on Kiln's file": (runtimes.litert, cases.exported(program, ".tflite")),
    }
    return {label: cases.on_file(*route, source, threads) for label, route in routes.items()}


def report(page: Report, races: Races) -> None:
    page.text("""The megabytes that importing the runtime, loading a saved model and running it add to the peak resident
        memory of a Python process with NumPy. Pages of a mapped file count. A layer that uses Winograd's algorithm also
        keeps its transformed weights, which `low_memory=True` does without.""")
    vision = {case: race for case, race in races.items() if case != _LANGUAGE}
    names, rows = contenders_in(vision), []
    for case, race in vision.items():
        size = cell(race, "Kiln", file_megabytes)
        rows.append([case, str(page.memory_lead(case, race)), size, *(cell(race, name, megabytes) for name in names)])
    page.table(["Model", "Leanest peer's over Kiln's", "Kiln's file", *names], rows)
    if _LANGUAGE in races:
        race = races[_LANGUAGE]
        page.text(f"The same for {_LANGUAGE}, generating 32 tokens after a prompt of 32:")
        rows = [[name, cell(race, name, file_megabytes), cell(race, name, megabytes)] for name in race]
        page.table(["Form", "File", "Peak"], rows)


SECTION = Section("Memory", [*zoo.MODELS, _LANGUAGE], contenders, report, 1, fresh=True, is_timed=False)
