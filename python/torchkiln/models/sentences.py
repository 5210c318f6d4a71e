"""The steps that a sentence-transformers model takes after its transformer, as its modules.json lists them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch

from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import UnsupportedError
from torchkiln.models.hub_files import Repository


def _at(states: Any, places: Any) -> Any:
    return states.gather(1, places[:, None].expand(-1, 1, states.shape[2]))[:, 0]


def _ranks(mask: Any) -> Any:
    return mask * torch.arange(1, mask.shape[1] + 1)[:, None]


def _average(states: Any, weights: Any, power: float = 1) -> Any:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


# By the flag in the configuration, in the order in which several are joined. The mask is [batch, length, 1].
_POOLINGS: dict[str, Callable[[Any, Any], Any]] = {
    "cls_token": lambda states, mask: _at(states, mask.argmax(1)),
    "max_tokens": lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    "mean_tokens": _average,
    "mean_sqrt_len_tokens": lambda states, mask: _average(states, mask, 0.5),
    "weightedmean_tokens": lambda states, mask: _average(states, _ranks(mask)),
    "lasttoken": lambda states, mask: _at(states * mask, _ranks(mask).argmax(1)),
}


def _pooling_modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:
        return [mode for mode in _POOLINGS if config.get(f"pooling_mode_{mode}", mode == "mean_tokens")]
    modes = []
    for name in [named] if isinstance(named, str) else named:
        modes += [mode for mode in (name, f"{name}_token", f"{name}_tokens") if mode in _POOLINGS] or [name]
    return modes


def _dense(repository: Repository, folder: str) -> torch.nn.Module:
    config = repository.json(f"{folder}/config.json")
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    activation = getattr(torch.nn, name, None)
    if name not in (*torch.nn.modules.activation.__all__, "Identity") or activation is None:
        raise UnsupportedError(f"'{repository.name}' has a dense layer with the activation {name}, which is unknown.")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    weights = safetensors.torch.load_file(repository.file(f"{folder}/model.safetensors"))
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return torch.nn.Sequential(linear, activation())


class _Normalize(torch.nn.Module):
    def forward(self, embedding: Any) -> Any:
        return torch.nn.functional.normalize(embedding, dim=-1)


class SentenceEmbedding(torch.nn.Module):
    """Takes the transformer's arguments, and gives [batch, features]."""

    def __init__(self, model: Any, repository: Repository) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self.kiln_head = torch.nn.Sequential()
        self.modes: list[str] = []
        self.steps: list[str] = []
        for entry in repository.json("modules.json")[1:]:
            self._add_step(entry["type"].rpartition(".")[2], entry["path"], repository)
        signature = inspect.signature(model.forward)

        def forward(*args: Any, **kwargs: Any) -> Any:
            states = model(*args, **kwargs)[0]
            mask = signature.bind(*args, **kwargs).arguments.get("attention_mask")
            mask = torch.ones_like(states[..., :1]) if mask is None else mask[..., None].to(states.dtype)
            return self.kiln_head(torch.cat([_POOLINGS[mode](states, mask) for mode in self.modes], 1))

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward

    def _add_step(self, kind: str, folder: str, repository: Repository) -> None:
        if kind == "Pooling" and not self.steps:
            self.modes = _pooling_modes(repository.json(f"{folder}/config.json"))
            kind = f"{' and '.join(mode.removesuffix('_tokens').removesuffix('_token') for mode in self.modes)} pooling"
        elif kind in ("Dense", "Normalize") and self.modes:
            self.kiln_head.append(_dense(repository, folder) if kind == "Dense" else _Normalize())
        else:
            self.modes = []
        if not self.modes or not set(self.modes) <= _POOLINGS.keys():
            raise UnsupportedError(
                f"'{repository.name}' has the sentence-transformers step '{kind}', which Kiln lacks here. "
                "The task 'feature-extraction' gives the transformer alone."
            )
        self.steps.append(kind.lower())
