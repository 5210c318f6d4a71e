"""ONNX Runtime on the CPU."""

import types
from pathlib import Path
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, extra, through_file
from torchkiln.exporting.onnx_runner import inference_session
from torchkiln.precision import INT8_RTOL


def _stock_file(job: Job) -> Path:
    def write(folder: Path) -> None:
        torch.onnx.export(job.model, job.inputs, folder / "model.onnx", dynamo=True, verbose=False)

    return job.kept_files("onnx", ["onnx", "onnxscript"], write) / "model.onnx"


def int8_file(job: Job) -> Path:
    def write(folder: Path) -> None:
        import onnx
        import onnxruntime
        from onnxruntime import quantization

        onnxruntime.disable_telemetry_events()
        model = onnx.load(_stock_file(job))
        feeds = iter([{port.name: array for port, array in zip(model.graph.input, arrays(job.inputs), strict=True)}])
        quantization.quantize_static(
            model,
            folder / "model.onnx",
            types.SimpleNamespace(get_next=lambda: next(feeds, None)),
            quantization.QuantFormat.QDQ,
            per_channel=True,
            # The pairing that x86's dot products take.
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            # In a transformer only the products, since a mask's huge values would use up the range.
            op_types_to_quantize=None if _only_convolves(model) else ["Conv", "Gemm", "MatMul"],
        )

    return job.kept_files("onnx-int8", ["onnx", "onnxscript", "onnxruntime"], write) / "model.onnx"


def _only_convolves(model: Any) -> bool:
    return not any(node.op_type in ("Softmax", "LayerNormalization", "Attention") for node in model.graph.node)


def _run_file(path: Path, job: Job) -> Runner:
    session = inference_session(path, job.threads)
    names = [port.name for port in session.get_inputs()]
    return lambda *tensors: session.run(None, dict(zip(names, arrays(tensors), strict=True)))


_STOCK_NEEDS = ("onnxruntime", "onnxscript"), f"{extra('onnx')} onnxscript"
BACKENDS = [
    Backend(
        "onnxruntime",
        "Kiln's ONNX in ONNX Runtime",
        through_file(".onnx"),
        through_file(".onnx", True),
        ("onnx", "onnxruntime"),
        extra("onnx"),
    ),
    Backend(
        "onnxruntime:stock",
        "ONNX Runtime through torch.onnx",
        lambda job: _run_file(_stock_file(job), job),
        None,
        *_STOCK_NEEDS,
    ),
    Backend(
        "onnxruntime_int8",
        "ONNX Runtime's static int8, calibrated on the inputs",
        lambda job: _run_file(int8_file(job), job),
        None,
        *_STOCK_NEEDS,
        rtol=INT8_RTOL,
    ),
]
