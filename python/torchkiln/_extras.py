"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType

from torchkiln.errors import Error

_EXTRAS = {
    **dict.fromkeys(("PIL", "timm", "torchvision", "transformers"), "models"),
    **{name: name for name in ("torch", "executorch", "iree", "onnx", "openvino")},
    "ai_edge_litert": "litert",
    "cloudpickle": "torch",
    "onnxruntime": "onnx",
}


def need(module: str, purpose: str) -> ModuleType:
    """Imports `module`, or says how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"{purpose} needs {error.name or package}: pip install 'torchkiln[{_EXTRAS[package]}]'") from None
