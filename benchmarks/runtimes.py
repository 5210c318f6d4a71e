"""Opens a file in each runtime, as a function from NumPy arrays to a sequence of them.

Nothing is imported before it is needed, since the memory section counts what a runtime's import takes.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cache import Prepared
from benchmarks.race import Trial, checked

Run = Callable[..., Sequence[Any]]
# From a file and a number of threads.
Open = Callable[[Path, int], Run]

# Those that are slow to import and safe to fork after.
MODULES = "onnxruntime", "openvino", "ai_edge_litert.interpreter", "executorch.extension.pybindings.portable_lib"


def kiln(path: Path, threads: int, low_memory: bool = False) -> Run:
    import torchkiln

    run: Run = torchkiln.load(path, threads, low_memory=low_memory).method()
    return run


def onnxruntime(path: Path, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def openvino_default(path: Path, threads: int, **settings: str) -> Run:
    """In 16 bits where the CPU has products for that."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it reports at import if it can
    import openvino

    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, **settings}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True).to_tuple()


def openvino(path: Path, threads: int) -> Run:
    return openvino_default(path, threads, INFERENCE_PRECISION_HINT="f32")


def litert(path: Path, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    signature = Interpreter(os.fspath(path), num_threads=threads).get_signature_runner()
    (name,) = signature.get_input_details()
    return lambda x: list(signature(**{name: x}).values())


def executorch(path: Path, threads: int) -> Run:
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.kernels import quantized  # noqa: F401 (it registers the embedding kernels)

    if portable_lib._threadpool_get_thread_count() != threads:
        portable_lib._unsafe_reset_threadpool(threads)
    module = portable_lib._load_for_executorch(os.fspath(path))
    return lambda *inputs: module.forward(list(map(torch.from_numpy, inputs)))


def save_example(path: Path, inputs: Sequence[Any], expected: Any) -> None:
    np.savez(path, *inputs, expected)


def on_example(open_file: Open, model: Prepared, source: Prepared, threads: int, example: str = "example.npz") -> Trial:
    """A contender that runs a prepared file on the example that was saved with its source."""
    *inputs, expected = np.load(source.file(example)).values()
    trial = checked(functools.partial(open_file(model.file(), threads), *inputs), expected)
    trial.facts["bytes"] = model.file().stat().st_size
    return trial


def generating(model: Prepared, threads: int) -> Trial:
    """A contender for the memory of a language model. The section on those checks its results."""
    import torchkiln

    program = torchkiln.load(model.file(), threads)
    work = functools.partial(torchkiln.generate, program, np.arange(100, 132), 32, eos_token_id=[])
    return Trial(work, 0, True, {"bytes": model.file().stat().st_size})
