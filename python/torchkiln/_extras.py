"""Optional dependencies, imported on first use."""

import importlib
import sys
from types import ModuleType
from typing import Any

from torchkiln.errors import Error

_EXTRAS = {
    **dict.fromkeys(("PIL", "huggingface_hub", "timm", "torchvision", "transformers"), "models"),
    **dict.fromkeys(("jinja2", "tokenizers"), "text"),
    **dict.fromkeys(("soundfile", "soxr"), "sound"),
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


def is_transformer(model: Any) -> bool:
    """Whether it is a module from the `transformers` library."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)
