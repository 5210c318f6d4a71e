"""The steps that a sentence-transformers model takes after its transformer, as its modules.json lists them."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch

from torchkiln.capture.wrappers import WRAPPED
from torchkiln.models.hub_files import Repository
from torchkiln.models.sentence_config import SentenceConfig, read_fields, refusal

_ON_THE_EMBEDDING = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


def _at(states: Any, places: Any) -> Any:
    return states.gather(1, places[:, None].expand(-1, 1, states.shape[2]))[:, 0]


def _average(states: Any, weights: Any, power: float = 1) -> Any:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


# By the flag in the configuration, in the order in which several are joined. The mask is [batch, length, 1], and so
# are the ranks, which count from 1 at the first token that is not padding.
_POOLINGS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "cls_token": lambda states, mask, ranks: _at(states, mask.argmax(1)),
    "max_tokens": lambda states, mask, ranks: states.masked_fill(mask == 0, -math.inf).amax(1),
    "mean_tokens": lambda states, mask, ranks: _average(states, mask),
    "mean_sqrt_len_tokens": lambda states, mask, ranks: _average(states, mask, 0.5),
    "weightedmean_tokens": lambda states, mask, ranks: _average(states, mask * ranks),
    "lasttoken": lambda states, mask, ranks: _at(states * mask, (mask * ranks).argmax(1)),
}
_POOLING_FIELDS = (
    *("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"),
    *(f"pooling_mode_{mode}" for mode in _POOLINGS),
)


def _pooling_modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    if named is None:
        return [mode for mode in _POOLINGS if config.get(f"pooling_mode_{mode}")] or ["mean_tokens"]
    modes = []
    for name in [named] if isinstance(named, str) else named:
        modes += [mode for mode in (name, f"{name}_token", f"{name}_tokens") if mode in _POOLINGS] or [name]
    return modes


class _Dense(torch.nn.Module):
    def __init__(self, repository: Repository, file: str) -> None:
        super().__init__()
        known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
        config = read_fields(repository, file, known, _ON_THE_EMBEDDING)
        path = config.get("activation_function", "torch.nn.Tanh")
        name, sizes = path.rpartition(".")[2], (config["in_features"], config["out_features"])
        if not path.startswith("torch.") or name not in (*torch.nn.modules.activation.__all__, "Identity"):
            raise refusal(repository, f"a dense layer with the activation {path}")
        self.linear = torch.nn.Linear(*sizes, config.get("bias", True))
        self.activation_function = getattr(torch.nn, name)()
        self.residual: torch.nn.Module | None = None
        if config.get("use_residual"):
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, False)

    def forward(self, embedding: Any) -> Any:
        result = self.activation_function(self.linear(embedding))
        return result if self.residual is None else result + self.residual(embedding)


class _LayerNorm(torch.nn.Module):
    def __init__(self, repository: Repository, file: str) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(read_fields(repository, file, ["dimension"])["dimension"])

    def forward(self, embedding: Any) -> Any:
        return self.norm(embedding)


class _Normalize(torch.nn.Module):
    def __init__(self, repository: Repository, file: str) -> None:
        super().__init__()
        read_fields(repository, file, (), _ON_THE_EMBEDDING)

    def forward(self, embedding: Any) -> Any:
        return torch.nn.functional.normalize(embedding, dim=-1)


def _dropout(repository: Repository, file: str) -> torch.nn.Module:
    return torch.nn.Dropout(read_fields(repository, file, ["dropout"]).get("dropout", 0.2))


_STEPS: dict[str, Callable[[Repository, str], torch.nn.Module]] = {
    "Dense": _Dense,
    "LayerNorm": _LayerNorm,
    "Normalize": _Normalize,
    "Dropout": _dropout,
}


def _step(repository: Repository, kind: str, folder: str, pretrained: bool) -> torch.nn.Module:
    if kind not in _STEPS:
        raise refusal(repository, f"the sentence-transformers step '{kind}' after its pooling")
    step = _STEPS[kind](repository, f"{folder}/config.json")
    if pretrained and step.state_dict():
        step.load_state_dict(safetensors.torch.load_file(repository.file(f"{folder}/model.safetensors")))
    return step


class _PromptMask(torch.nn.Module):
    """Zero over the prompt, in each row that starts with it."""

    def __init__(self, tokenizer: Any, prompt: str) -> None:
        super().__init__()
        tokens = tokenizer(prompt)["input_ids"]
        self.length = len(tokens) - (tokens[-1] in tokenizer.all_special_ids)
        # The prompt's last token may have merged with the text's first, so it tells nothing.
        self.register_buffer("tokens", torch.tensor(tokens), persistent=False)

    def forward(self, input_ids: Any, ranks: Any) -> Any:
        expected = self.get_buffer("tokens")[(ranks - 1).clamp(0, self.length - 1)]
        has_prompt = ((input_ids == expected) | (ranks < 1) | (ranks >= self.length)).all(1, keepdim=True)
        return (ranks > self.length) | ~has_prompt


class SentenceEmbedding(torch.nn.Module):
    """Takes the transformer's arguments, and gives [batch, features]."""

    def __init__(
        self, model: Any, tokenizer: Any, repository: Repository, config: SentenceConfig, pretrained: bool
    ) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        (first, folder), *rest = config.steps
        if first != "Pooling":
            raise refusal(repository, f"the sentence-transformers step '{first}' before any pooling")
        repository.file(file := f"{folder}/config.json")
        pooling = read_fields(repository, file, _POOLING_FIELDS)
        modes = _pooling_modes(pooling)
        if not modes or not set(modes) <= _POOLINGS.keys():
            raise refusal(repository, f"the pooling {modes}")
        skips_prompt = config.prompt and not config.include_prompt
        if skips_prompt and tokenizer is None:
            raise refusal(repository, "a prompt to leave out of its pooling without a tokenizer")
        self.kiln_prompt = _PromptMask(tokenizer, config.prompt) if skips_prompt else None
        self.kiln_head = torch.nn.Sequential(*(_step(repository, kind, folder, pretrained) for kind, folder in rest))
        short_names = (mode.removesuffix("_tokens").removesuffix("_token") for mode in modes)
        self.steps = [f"{' and '.join(short_names)} pooling", *(kind.lower() for kind, _ in rest)]
        signature = inspect.signature(model.forward)

        def forward(*args: Any, **kwargs: Any) -> Any:
            states, given = model(*args, **kwargs)[0], signature.bind(*args, **kwargs).arguments
            mask = given.get("attention_mask")
            mask = torch.ones_like(states[..., 0]) if mask is None else mask.to(states.dtype)
            ranks = torch.arange(1, mask.shape[1] + 1) - mask.argmax(1, keepdim=True)
            if self.kiln_prompt is not None:
                mask = mask * self.kiln_prompt(given["input_ids"], ranks)
            pooled = [_POOLINGS[mode](states, mask[..., None], ranks[..., None]) for mode in modes]
            embedding = self.kiln_head(torch.cat(pooled, 1))
            return embedding if config.truncate_dim is None else embedding[:, : config.truncate_dim]

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward
