"""What loading and running a saved model adds to the peak memory of a process that has no PyTorch."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import paired
import torchkiln
import zoo

LANGUAGE_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"

_MEASURE = """
import sys, numpy as np
def read(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
{imports}
x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
before = read("VmRSS")
{work}
assert "torch" not in sys.modules
print(read("VmHWM") - before)
"""
_KILN = "program = torchkiln.load(sys.argv[1], 2, low_memory={low_memory})\nfor _ in range(3): program(x)"
_GENERATE = "torchkiln.generate(torchkiln.load(sys.argv[1], 2), np.arange(100, 132), 64, eos_token_id=[])"
_ONNX = """
onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
for _ in range(3): session.run(None, {session.get_inputs()[0].name: x})
"""


def peak(library: str, work: str, path: Path) -> int:
    script = _MEASURE.format(imports=f"import {library}", work=work)
    return int(subprocess.check_output([sys.executable, "-c", script, path]))


def vision(names: list[str], folder: Path) -> None:
    print("| Model | Weights, MB | Kiln, MB | `low_memory`, MB | ONNX Runtime, MB |\n|---|--:|--:|--:|--:|")
    for name in names:
        program = torchkiln.compile(zoo.build(name), (zoo.images(1),))
        program.save(folder / "model.kiln")
        torchkiln.export(program, None, folder / "model.onnx")
        sizes = [
            program.weight_bytes,
            *(peak("torchkiln", _KILN.format(low_memory=low), folder / "model.kiln") for low in (False, True)),
            peak("onnxruntime", _ONNX, folder / "model.onnx"),
        ]
        print(f"| {name} |", *(f"{size / 1e6:.0f} |" for size in sizes), flush=True)


def language(folder: Path) -> None:
    print("\n| Precision | Weights, MB | Peak, MB | Over the weights |\n|---|--:|--:|--:|")
    plain = torchkiln.compile(LANGUAGE_MODEL)
    for precision in ("fp32", "bf16", "int8", "int4"):
        program = plain.with_precision(precision)
        program.save(folder / "model.kiln")
        weights, ours = program.weight_bytes, peak("torchkiln", _GENERATE, folder / "model.kiln")
        print(f"| {precision} | {weights / 1e6:.0f} | {ours / 1e6:.0f} | {ours / weights:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=paired.MODELS)
    with tempfile.TemporaryDirectory() as folder:
        vision(parser.parse_args().models, Path(folder))
        language(Path(folder))


if __name__ == "__main__":
    main()
