"""Builds a `transformers` model from a repository, with every weight accounted for."""

import inspect
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from torchkiln._stages import log
from torchkiln._torch_internals import pytree
from torchkiln.capture.tracing import example_call
from torchkiln.errors import FileError
from torchkiln.models import narrow_weights
from torchkiln.models.hub_files import Repository
from torchkiln.models.named import NamedModel


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _is_in_head(model: Any, name: str) -> bool:
    """A pooler counts, since a checkpoint that was trained without a classifier often has none."""
    trunk = next(prefix for prefix, module in model.named_modules() if module is model.base_model)
    return bool(trunk) and (not name.startswith(f"{trunk}.") or name.startswith(f"{trunk}.pooler."))


def _read_generation_config(model: Any, repository: Repository) -> Any:
    """`from_pretrained` goes without this file if it is damaged or cannot be fetched."""
    if model.can_generate() and repository.has("generation_config.json"):
        model.generation_config = repository.load(transformers.GenerationConfig)
    return model


def seeded_model(kind: Any, config: Any, repository: Repository) -> Any:
    model = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
    return _read_generation_config(model.float(), repository)


def pretrained_model(kind: Any, repository: Repository, stored_dtype: Any = None) -> tuple[Any, list[str]]:
    """The model, and the weights that its checkpoint lacks. The large weights keep a `stored_dtype` of 16 bits."""
    with narrow_weights.built_narrow(stored_dtype):
        model, report = repository.load(
            kind,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    missing = sorted(report["missing_keys"])
    pooler = {f"pooler.{name}" for name in model.pooler.state_dict()} if getattr(model, "pooler", None) else set()
    if pooler and pooler <= set(missing) and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler, missing = None, [name for name in missing if name not in pooler]
    if stored_dtype is not None:
        narrow_weights.widen_when_read(model, missing)
    return _read_generation_config(model, repository), missing


class _Reads(TorchFunctionMode):
    """Notes every tensor that a call is given."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return function(*args, **(kwargs or {}))


def _read_by_example(named: NamedModel, weights: list[str]) -> list[str]:
    if named.example is None:
        return weights
    tensors, (args, kwargs) = named.module.state_dict(keep_vars=True), example_call(named.example)
    with torch.no_grad(), _Reads() as reads:
        named.module(*args, **kwargs)
    return [name for name in weights if name not in tensors or id(tensors[name]) in reads.ids]


def account_for(missing: list[str], named: NamedModel, to_train: bool) -> None:
    """A checkpoint may lack what inference does not read, and for training also the head."""
    model, what = named.module, f"'{named.name}' has no weights for"
    needed = _read_by_example(named, missing)
    if lost := [name for name in needed if not _is_in_head(model, name)]:
        raise FileError(f"{what} {_listed(lost)}, which a {type(model).__name__} needs.")
    if to_train:
        named.new_weights = needed
        log.warning("%s %s, which training starts afresh.", what, _listed(missing))
        return
    if needed:
        raise FileError(
            f"{what} {_listed(needed)}, so the results of a {type(model).__name__} would be random. "
            "Train this head first, or choose the task that the model was trained for."
        )
    # Another example might read them, and must then fail.
    for owner, _, name in (name.rpartition(".") for name in missing):
        delattr(model.get_submodule(owner), name)
