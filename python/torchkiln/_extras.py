"""Optional dependencies, imported on first use."""

import importlib
import sys
from types import ModuleType
from typing import Any

from torchkiln.errors import Error

_EXTRAS = {
    **dict.fromkeys(("huggingface_hub", "peft", "timm", "torchvision", "transformers"), "models"),
    **dict.fromkeys(("charset_normalizer", "jinja2", "tokenizers"), "text"),
    **dict.fromkeys(("soundfile", "soxr"), "sound"),
    **{name: name for name in ("torch", "executorch", "iree", "onnx", "openvino")},
    "PIL": "image",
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


def is_adapted(model: Any) -> bool:
    """Whether it is a module from the `peft` library."""
    peft = sys.modules.get("peft.peft_model")
    return peft is not None and isinstance(model, peft.PeftModel)


def is_transformer(model: Any) -> bool:
    """Whether it is a module from the `transformers` library, or one from `peft` around such a module."""
    model = model.get_base_model() if is_adapted(model) else model
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)
