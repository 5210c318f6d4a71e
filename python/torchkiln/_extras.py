"""Optional dependencies, imported on first use."""

import importlib
import re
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
# Users bring their own copies of these, which no installer has held to the bounds of the extras.
OLDEST = {"torch": "2.11", "transformers": "5.5", "peft": "0.19", "executorch.version": "1.6"}


def is_older(module: ModuleType, release: str) -> bool:
    """By the first two numbers, so that a nightly build counts as its release."""
    found, wanted = ([int(part) for part in re.findall(r"\d+", text)[:2]] for text in (module.__version__, release))
    return found < wanted


def need(module: str, purpose: str) -> ModuleType:
    """Imports `module`, or says how to install it."""
    package = module.partition(".")[0]
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"{purpose} needs {error.name or package}: pip install 'torchkiln[{_EXTRAS[package]}]'") from None
    if (oldest := OLDEST.get(module)) and is_older(found, oldest):
        raise Error(
            f"{purpose} needs {package} {oldest} or later, but this is {found.__version__}: "
            f"pip install '{package}>={oldest}'"
        )
    return found


def is_adapted(model: Any) -> bool:
    """Whether it is a module from the `peft` library."""
    peft = sys.modules.get("peft.peft_model")
    return peft is not None and isinstance(model, peft.PeftModel)


def is_transformer(model: Any) -> bool:
    """Whether it is a module from the `transformers` library, or one from `peft` around such a module."""
    model = model.get_base_model() if is_adapted(model) else model
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)
