"""Models from the Hugging Face hub, or from a folder in its layout. Only safetensors weights are read."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.errors import Error, FileError, UnsupportedError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.models.weights import example_image, seeded
from torchkiln.models.zoos import describe_timm_model


def _file_of(repository: str, name: str) -> Path:
    if Path(repository).is_dir():
        return Path(repository) / name
    return Path(importlib.import_module("huggingface_hub").hf_hub_download(repository, name))


def _open_timm(repository: str) -> NamedModel:
    timm = need("timm", f"Loading 'hf:{repository}'")
    # Without this file timm would fall back to a pickle.
    if not _file_of(repository, "model.safetensors").is_file():
        raise FileError(f"'{repository}' has no model.safetensors.")
    source = "local-dir" if Path(repository).is_dir() else "hf-hub"
    return describe_timm_model(f"hf:{repository}", timm.create_model(f"{source}:{repository}", pretrained=True))


def _open_transformer(repository: str, config: dict[str, Any]) -> NamedModel:
    transformers = need("transformers", f"Loading 'hf:{repository}'")
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    model_class = getattr(transformers, architecture, None)
    if not hasattr(model_class, "from_pretrained"):
        raise UnsupportedError(
            f"'{repository}' is a {architecture}, which transformers lacks. Kiln runs no code from the hub."
        )
    module = model_class.from_pretrained(repository, use_safetensors=True, dtype=torch.float32).eval()  # type: ignore[union-attr]
    if hasattr(module.config, "use_cache"):
        module.config.use_cache = False
    named = NamedModel(f"hf:{repository}", module)
    if module.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(repository)
        named.preprocess = lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]
        blank = need("PIL.Image", "An image model").new("RGB", (640, 480))
        shape = tuple(named.preprocess(blank).shape)
        named.example = Method((example_image(shape),), None, ({0: torch.export.Dim.AUTO},))
        if architecture.endswith("ForImageClassification"):
            named.classes = [module.config.id2label[index] for index in range(module.config.num_labels)]
    log.info("hf:%s is a %s", repository, type(module).__name__)
    return named


def open_hub_model(repository: str) -> NamedModel:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    need("transformers", f"Loading 'hf:{repository}'")
    try:
        config = json.loads(_file_of(repository, "config.json").read_text(encoding="utf-8"))
        with seeded():
            is_timm = "architecture" in config and "pretrained_cfg" in config
            return _open_timm(repository) if is_timm else _open_transformer(repository, config)
    except Error:
        raise
    except Exception as error:  # the hub's client, its HTTP library and both model libraries each have their own
        raise FileError(
            f"Cannot load 'hf:{repository}': {(str(error).strip() or type(error).__name__).splitlines()[0]}"
        ) from error
