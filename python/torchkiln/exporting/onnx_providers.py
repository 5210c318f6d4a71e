"""The libraries of ONNX Runtime's GPU providers. pip installs them where the system's loader does not look."""

import contextlib
import ctypes
import importlib
import re
from pathlib import Path

from torchkiln._extras import need

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]', in place of onnxruntime"


def _load_tensorrt() -> None:
    with contextlib.suppress(ImportError, OSError):  # it may be the system's
        importlib.import_module("tensorrt_libs")


def load_libraries(provider: str) -> None:
    runtime = need("onnxruntime", "Running an ONNX file")
    if provider in (CUDA, TENSORRT) and hasattr(runtime, "preload_dlls"):
        runtime.preload_dlls()
    if provider == TENSORRT:
        _load_tensorrt()


def _lacks_tensorrt(provider_library: Path) -> str | None:
    """Every GPU build lists the provider, but it works with only the one major release that it was linked to."""
    linked = provider_library.is_file() and re.search(rb"libnvinfer\.so\.(\d+)", provider_library.read_bytes())
    if not linked:
        return None
    _load_tensorrt()
    try:
        ctypes.CDLL(linked[0].decode())
    except OSError:
        return f"this ONNX Runtime needs TensorRT {int(linked[1])}: pip install 'tensorrt=={int(linked[1])}.*'"
    return None


def why_not(provider: str) -> str | None:
    runtime = need("onnxruntime", "Running an ONNX file")
    if provider not in runtime.get_available_providers():
        return f"this ONNX Runtime has no {provider}: {INSTALL}"
    if provider != TENSORRT:
        return None
    return _lacks_tensorrt(Path(runtime.__path__[0]) / "capi" / "libonnxruntime_providers_tensorrt.so")
