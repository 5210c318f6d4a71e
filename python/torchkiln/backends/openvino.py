"""OpenVINO."""

import sys
from pathlib import Path

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, exported_program, extra, through_file


def _stock(job: Job) -> Runner:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it reports at import if it can
    import openvino

    def write(folder: Path) -> None:
        model = openvino.convert_model(exported_program(job), input=[list(tensor.shape) for tensor in job.inputs])
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    path = job.kept_files("openvino", ["openvino"], write) / "model.xml"
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": job.threads}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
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
    Backend("openvino:stock", "OpenVINO with its own converter", _stock, None, ("openvino",), extra("openvino")),
]
