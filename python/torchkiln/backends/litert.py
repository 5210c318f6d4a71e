"""LiteRT."""

import os
from typing import Any

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, extra, through_file


def _stock(job: Job) -> Runner:
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter

    path = os.fspath(job.file("model.tflite"))
    litert_torch.convert(job.model, job.inputs).export(path)
    signature = Interpreter(path, num_threads=job.threads).get_signature_runner()

    def call(*tensors: Any) -> list[Any]:
        results = signature(**{f"args_{index}": array for index, array in enumerate(arrays(tensors))})
        return [results[f"output_{index}"] for index in range(len(results))]

    return call


BACKENDS = [
    Backend("litert", "Kiln's .tflite in LiteRT", through_file(".tflite"), None, ("ai_edge_litert",), extra("litert")),
    Backend(
        "litert:stock",
        "LiteRT with its own converter (untested)",
        _stock,
        needs=("ai_edge_litert", "litert_torch"),
        install="pip install litert-torch",
    ),
]
