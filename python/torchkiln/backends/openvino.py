"""OpenVINO."""

import sys
from pathlib import Path
from typing import Any

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, exported_program, extra, through_file
from torchkiln.backends.onnxruntime import int8_file
from torchkiln.precision import BFLOAT16_RTOL, INT8_RTOL


def _openvino() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it reports at import if it can
    import openvino

    return openvino


def _converted(job: Job) -> Path:
    def write(folder: Path) -> None:
        shapes = [list(tensor.shape) for tensor in job.inputs]
        model = _openvino().convert_model(exported_program(job), input=shapes)
        _openvino().save_model(model, folder / "model.xml", compress_to_fp16=False)

    return job.kept_files("openvino", ["openvino"], write) / "model.xml"


def _runner(path: Path, job: Job, **settings: str) -> Runner:
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": job.threads, **settings}
    request = _openvino().Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda *tensors: list(request.infer(arrays(tensors), share_inputs=True).values())


BACKENDS = [
    Backend(
        "openvino",
        "Kiln's ONNX in OpenVINO",
        through_file(".onnx", runtime="openvino"),
        through_file(".onnx", True, runtime="openvino"),
        ("onnx", "openvino"),
        extra("onnx,openvino"),
    ),
    Backend(
        "openvino:stock",
        "OpenVINO with its own converter, held to float32",
        lambda job: _runner(_converted(job), job, INFERENCE_PRECISION_HINT="f32"),
        needs=("openvino",),
        install=extra("openvino"),
    ),
    Backend(
        "openvino_default",
        "OpenVINO at its default precision, which is 16 bits where the CPU has products for that",
        lambda job: _runner(_converted(job), job),
        needs=("openvino",),
        install=extra("openvino"),
        rtol=BFLOAT16_RTOL,
    ),
    Backend(
        "openvino_int8",
        "OpenVINO on the file of onnxruntime_int8",
        lambda job: _runner(int8_file(job), job),
        needs=("openvino", "onnxruntime", "onnxscript"),
        install=f"{extra('onnx,openvino')} onnxscript",
        rtol=INT8_RTOL,
    ),
]
