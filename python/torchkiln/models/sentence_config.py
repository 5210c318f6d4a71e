"""What a sentence-transformers model's files say. A field that is not known here is refused."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torchkiln.data import text
from torchkiln.errors import UnsupportedError
from torchkiln.models.hub_files import Repository

_MODEL_FILE = "config_sentence_transformers.json"
_MODEL_FIELDS = ("prompts", "default_prompt_name", "truncate_dim", "activation_fn")
_HARMLESS_MODEL_FIELDS = ("__version__", "requirements", "model_type", "similarity_fn_name", "keep_in_fp32_modules")
# The first of these that exists describes the transformer.
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The two lengths apply only to a text that the caller marks as a query or a document.
_TRANSFORMER_FIELDS = ("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length")
# For each task that Kiln knows, the transformer's result and the name that the next step reads it by.
_RESULTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}


def refusal(repository: Repository, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{repository.name}' has {what}, which Kiln lacks. The task 'feature-extraction' gives the transformer alone."
    )


def read_fields(
    repository: Repository, file: str, known: Collection[str], only: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The fields that are set. Those in `only` must have the value that they have there."""
    fields = repository.json(file) if repository.has(file) else {}
    fields = {name: value for name, value in fields.items() if value not in (None, {})}
    for name, value in fields.items():
        if name not in known and (only or {}).get(name) != value:
            raise refusal(repository, f"{name}={value!r} in {file}")
    return fields


@dataclasses.dataclass(frozen=True)
class SentenceConfig:
    # After the transformer: each step's class and folder.
    steps: Sequence[tuple[str, str]] = ()
    prompt: str = ""
    max_length: int | None = None
    lower_case: bool = False
    truncate_dim: int | None = None
    # For a cross-encoder, the class that its scores go through.
    activation: str | None = None
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    include_prompt: bool = True

    def as_metadata(self, max_length: int | None) -> dict[str, str]:
        """`max_length` is the least of its own and the transformer's."""
        return text.TextFormat(self.prompt, self.prompts, self.include_prompt, max_length).as_metadata()


def _steps(repository: Repository) -> list[tuple[str, str]]:
    steps = []
    for place, entry in enumerate(repository.json("modules.json")):
        kind, folder = entry["type"].rpartition(".")[2], entry["path"]
        if not entry["type"].startswith("sentence_transformers.") or (kind == "Transformer") != (place == 0):
            raise refusal(repository, f"the sentence-transformers step '{entry['type']}'")
        if place == 0 and folder not in ("", "."):
            raise refusal(repository, f"its transformer in the folder '{folder}'")
        steps.append((kind, folder))
    return steps[1:]


def _transformer_fields(repository: Repository) -> dict[str, Any]:
    if (file := next(filter(repository.has, _TRANSFORMER_FILES), None)) is None:
        return {}
    task = repository.json(file).get("transformer_task", "feature-extraction")
    if task not in _RESULTS:
        raise refusal(repository, f"transformer_task={task!r} in {file}")
    result, name = _RESULTS[task]
    modalities = {"text": {"method": "forward", "method_output_name": result}}
    only = {"transformer_task": task, "modality_config": modalities, "module_output_name": name}
    return read_fields(repository, file, _TRANSFORMER_FIELDS, only)


def read(repository: Repository) -> SentenceConfig:
    steps, transformer = _steps(repository), _transformer_fields(repository)
    model = read_fields(repository, _MODEL_FILE, _MODEL_FIELDS + _HARMLESS_MODEL_FIELDS)
    prompts, chosen = {"query": "", "document": ""} | model.get("prompts", {}), model.get("default_prompt_name")
    if chosen is not None and chosen not in prompts:
        raise UnsupportedError(f"'{repository.name}' has the default_prompt_name '{chosen}', but no such prompt.")
    poolings = [repository.json(f"{folder}/config.json") for kind, folder in steps if kind == "Pooling"]
    return SentenceConfig(
        steps,
        prompts.get(chosen) or "",
        transformer.get("max_seq_length"),
        bool(transformer.get("do_lower_case")),
        model.get("truncate_dim"),
        model.get("activation_fn"),
        {name: prompt or "" for name, prompt in prompts.items()},
        all(pooling.get("include_prompt") is not False for pooling in poolings),
    )
