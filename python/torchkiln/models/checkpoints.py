"""Builds a `transformers` model from a repository, with every weight accounted for."""

import inspect
from typing import Any

import torch
import transformers

from torchkiln._stages import log
from torchkiln.errors import FileError
from torchkiln.models.hub_files import Repository


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _is_in_head(model: Any, name: str) -> bool:
    """A pooler counts, since a checkpoint that was trained without a classifier often has none."""
    trunk = next(prefix for prefix, module in model.named_modules() if module is model.base_model)
    return bool(trunk) and (not name.startswith(f"{trunk}.") or name.startswith(f"{trunk}.pooler."))


def _read_generation_config(model: Any, repository: Repository) -> Any:
    """`from_pretrained` goes without this file if it is damaged or cannot be fetched."""
    if model.can_generate() and repository.has("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(repository.name)
    return model


def seeded_model(kind: Any, config: Any, repository: Repository) -> Any:
    model = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
    return _read_generation_config(model.float(), repository)


def pretrained_model(kind: Any, repository: Repository, to_train: bool) -> tuple[Any, list[str]]:
    """The model, and the weights of its head that the checkpoint lacks. Only a model to train may have any."""
    model, report = kind.from_pretrained(
        repository.name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    missing = sorted(report["missing_keys"])
    pooler = {f"pooler.{name}" for name in model.pooler.state_dict()} if getattr(model, "pooler", None) else set()
    if pooler and pooler <= set(missing) and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler, missing = None, [name for name in missing if name not in pooler]
    what = f"'hf:{repository.name}' has no weights for"
    if lost := [name for name in missing if not _is_in_head(model, name)]:
        raise FileError(f"{what} {_listed(lost)}, which a {type(model).__name__} needs.")
    if missing and not to_train:
        raise FileError(
            f"{what} {_listed(missing)}, so the results of a {type(model).__name__} would be random. "
            "Train this head first, or choose the task that the model was trained for."
        )
    if missing:
        log.warning("%s %s, so training starts with a new head.", what, _listed(missing))
    return _read_generation_config(model, repository), missing
