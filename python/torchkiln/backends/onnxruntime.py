"""ONNX Runtime, on the CPU and with its CUDA and TensorRT providers."""

import functools
import os
import types
from pathlib import Path
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import HALF_RTOL, arrays, extra, through_file
from torchkiln.errors import BackendError
from torchkiln.exporting import export
from torchkiln.precision import INT8_RTOL

_CUDA = ("CUDAExecutionProvider", {"use_tf32": 0})


def _session(path: Path, job: Job, providers: list[Any]) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(os.fspath(path), settings, providers=providers, enable_fallback=False)
    if session.get_providers()[0] != providers[0][0]:
        raise BackendError(f"ONNX Runtime could not start its {providers[0][0]}.")
    return session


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


def _runner(session: Any) -> Runner:
    """The session allocates its results on each call, so their shapes may change."""
    names = [port.name for port in session.get_inputs()]
    return lambda *tensors: session.run(None, dict(zip(names, arrays(tensors), strict=True)))


def _on_cpu(path: Path, job: Job) -> Runner:
    return _runner(_session(path, job, [("CPUExecutionProvider", {})]))


def _with_providers(job: Job, providers: list[Any]) -> Runner:
    session = _session(export(job.model, job.inputs, job.file("model.onnx")).path, job, providers)
    if len(session.get_inputs()) + len(session.get_overridable_initializers()) > len(job.inputs):
        raise BackendError("This back end does not keep a model's state between calls.")
    return _runner(session)


def _lacks(provider: str) -> str | None:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        return f"this ONNX Runtime has no {provider}: pip install onnxruntime-gpu"
    return None


def _gpu_backend(name: str, summary: str, providers: list[Any], rtol: float | None = None) -> Backend:
    return Backend(
        name,
        f"Kiln's ONNX in {summary} (untested)",
        functools.partial(_with_providers, providers=providers),
        needs=("onnxruntime",),
        install="pip install onnxruntime-gpu",
        obstacle=functools.partial(_lacks, providers[0][0]),
        rtol=rtol,
        device="cuda",
    )


_STOCK_NEEDS = ("onnxruntime", "onnxscript"), f"{extra('onnx')} onnxscript"
_TENSORRT = "TensorrtExecutionProvider"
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
        lambda job: _on_cpu(_stock_file(job), job),
        None,
        *_STOCK_NEEDS,
    ),
    Backend(
        "onnxruntime_int8",
        "ONNX Runtime's static int8, calibrated on the inputs",
        lambda job: _on_cpu(int8_file(job), job),
        None,
        *_STOCK_NEEDS,
        rtol=INT8_RTOL,
    ),
    _gpu_backend("onnxruntime_cuda", "ONNX Runtime on a GPU", [_CUDA]),
    # TensorRT multiplies float32 as TF32, which has float16's precision.
    _gpu_backend("tensorrt", "TensorRT", [(_TENSORRT, {}), _CUDA], HALF_RTOL),
    _gpu_backend("tensorrt_fp16", "TensorRT at float16", [(_TENSORRT, {"trt_fp16_enable": True}), _CUDA], HALF_RTOL),
]
