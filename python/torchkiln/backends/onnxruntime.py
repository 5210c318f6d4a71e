"""ONNX Runtime, on the CPU and with its CUDA and TensorRT providers."""

import functools
import os
from pathlib import Path
from typing import Any

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import HALF_RTOL, arrays, extra, no_gpu, stock_onnx, through_file
from torchkiln.errors import BackendError
from torchkiln.exporting import export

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


def _stock(job: Job) -> Runner:
    session = _session(stock_onnx(job), job, [("CPUExecutionProvider", {})])
    names = [port.name for port in session.get_inputs()]
    return lambda *tensors: session.run(None, dict(zip(names, arrays(tensors), strict=True)))


def _on_gpu(job: Job, providers: list[Any]) -> Runner:
    from onnxruntime import OrtValue

    session = _session(export(job.model, job.inputs, job.file("model.onnx")).path, job, providers)
    if session.get_overridable_initializers():
        raise BackendError("This back end does not keep a model's state between calls.")
    binding = session.io_binding()
    bound = [OrtValue.ortvalue_from_numpy(array, "cuda", 0) for array in arrays(job.inputs)]
    for port, value in zip(session.get_inputs(), bound, strict=True):
        binding.bind_ortvalue_input(port.name, value)
    for port in session.get_outputs():
        binding.bind_output(port.name, "cuda")

    def call(*tensors: Any) -> Any:
        for value, array in zip(bound, arrays(tensors), strict=True):
            value.update_inplace(array)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return call


def _lacks(provider: str) -> str | None:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        return f"this ONNX Runtime has no {provider}: pip install onnxruntime-gpu"
    return no_gpu()


def _gpu_backend(name: str, summary: str, providers: list[Any], rtol: float | None = None) -> Backend:
    return Backend(
        name,
        f"Kiln's ONNX in {summary} (untested)",
        functools.partial(_on_gpu, providers=providers),
        needs=("onnxruntime",),
        install="pip install onnxruntime-gpu",
        obstacle=functools.partial(_lacks, providers[0][0]),
        rtol=rtol,
    )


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
        _stock,
        needs=("onnxruntime", "onnxscript"),
        install=f"{extra('onnx')} onnxscript",
    ),
    _gpu_backend("onnxruntime_cuda", "ONNX Runtime on a GPU", [_CUDA]),
    # TensorRT multiplies float32 as TF32, which has float16's precision.
    _gpu_backend("tensorrt", "TensorRT", [(_TENSORRT, {}), _CUDA], HALF_RTOL),
    _gpu_backend("tensorrt_fp16", "TensorRT at float16", [(_TENSORRT, {"trt_fp16_enable": True}), _CUDA], HALF_RTOL),
]
