"""Kiln's ONNX in ONNX Runtime's CUDA and TensorRT providers."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.errors import BackendError
from torchkiln.exporting import export
from torchkiln.exporting.onnx_providers import CUDA, INSTALL, TENSORRT, why_not
from torchkiln.exporting.onnx_runner import inference_session
from torchkiln.precision import FLOAT16_RTOL

# ONNX's numbers for them.
_ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


def _tensor_of(value: Any) -> Any:
    with contextlib.suppress(AttributeError):  # an older release has no DLPack, and copies to the host
        tensor = torch.from_dlpack(value.__dlpack__())
        return tensor.view(torch.bool) if value.data_type() == "tensor(bool)" else tensor
    return torch.from_numpy(value.numpy().copy())


def _bound(session: Any) -> Runner:
    """Reads the tensors where they lie, and leaves the results on the GPU if the inputs were there."""
    inputs, outputs = ([port.name for port in ports] for ports in (session.get_inputs(), session.get_outputs()))

    def run(*tensors: Any) -> list[Any]:
        device = torch.device("cuda:0" if any(tensor.is_cuda for tensor in tensors) else "cpu")
        dense = [tensor.detach().to(device).contiguous() for tensor in tensors]
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the session has a stream of its own
        # A binding that is used again keeps its last results, and then refuses any of another shape.
        binding = session.io_binding()
        for name, tensor in zip(inputs, dense, strict=True):
            # An empty tensor has no address, and ONNX Runtime wants one.
            memory = tensor if tensor.numel() else tensor.new_empty(1)
            binding.bind_input(name, device.type, 0, _ELEMENT_TYPES[tensor.dtype], tensor.shape, memory.data_ptr())
        for name in outputs:
            binding.bind_output(name, device.type)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(map(_tensor_of, binding.get_outputs()))

    return run


def prepare(job: Job, providers: Sequence[tuple[str, dict[str, Any]]]) -> Runner:
    written = export(job.model, job.inputs, job.file("model.onnx"))
    job.file("model.onnx.data")
    session = inference_session(written.path, job.threads, providers=providers)
    if session.get_providers()[0] != providers[0][0]:  # it only warns, and goes on without
        raise BackendError(f"ONNX Runtime could not start its {providers[0][0]}. For its libraries: {INSTALL}")
    if len(session.get_inputs()) + len(session.get_overridable_initializers()) > len(job.inputs):
        raise BackendError("This back end does not keep a model's state between calls.")
    return _bound(session)


def _backend(name: str, summary: str, tensorrt: dict[str, Any] | None = None, rtol: float | None = None) -> Backend:
    providers = [*([] if tensorrt is None else [(TENSORRT, tensorrt)]), (CUDA, {"use_tf32": 0})]
    return Backend(
        name,
        f"Kiln's ONNX in {summary} (untested)",
        functools.partial(prepare, providers=providers),
        needs=("onnxruntime",),
        install=INSTALL,
        obstacle=functools.partial(why_not, providers[0][0]),
        rtol=rtol,
        device="cuda",
    )


BACKENDS = [
    _backend("onnxruntime_cuda", "ONNX Runtime on a GPU"),
    # TensorRT multiplies float32 as TF32, which has float16's precision.
    _backend("tensorrt", "TensorRT", {}, FLOAT16_RTOL),
    _backend("tensorrt_fp16", "TensorRT at float16", {"trt_fp16_enable": True}, FLOAT16_RTOL),
]
