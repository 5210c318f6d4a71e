"""`peft` models: loading an adapter's folder, adding LoRA to a model, and describing the adapter for saving."""

import collections
import json
import sys
from collections.abc import Collection
from typing import Any

import safetensors
import torch

from torchkiln._extras import is_adapted, need
from torchkiln.data import adapter_files
from torchkiln.errors import FileError, InputError
from torchkiln.models import heads
from torchkiln.models.hub_files import Repository, local_repository

# For each of peft's kinds of task: the hub's name for it, and how the names of its classes end.
_TASKS = {
    "CAUSAL_LM": ("text-generation", ("ForCausalLM", "LMHeadModel")),
    "SEQ_2_SEQ_LM": ("text2text-generation", ()),
    "SEQ_CLS": ("text-classification", ("ForSequenceClassification",)),
    "TOKEN_CLS": ("token-classification", ("ForTokenClassification",)),
    "QUESTION_ANS": ("question-answering", ("ForQuestionAnswering",)),
    "FEATURE_EXTRACTION": ("feature-extraction", ()),
}
_PREFIX = "base_model.model."


def transformer_of(model: Any) -> Any:
    """The `transformers` model within a `peft` one, with whatever layers that has put into it."""
    return model.get_base_model() if is_adapted(model) else model


def is_all_in_layers(model: Any) -> bool:
    """Whether `transformer_of` computes what the model does. Prompt tuning, for one, works outside it."""
    if not is_adapted(model):
        return True
    config = model.active_peft_config
    has_layers = isinstance(model.base_model, sys.modules["peft.tuners.tuners_utils"].BaseTuner)
    return (
        has_layers and config.peft_type not in ("XLORA", "POLY") and not getattr(config, "alora_invocation_tokens", 0)
    )


class AdapterFolder:
    def __init__(self, repository: Repository) -> None:
        self._peft = need("peft", f"Loading the adapter 'hf:{repository.name}'")
        self.repository, self._config = repository, repository.json(adapter_files.CONFIG_FILE)
        if not (base := self._config.get("base_model_name_or_path")):
            raise FileError(
                f"The adapter '{repository.name}' names no base model. "
                f"Set base_model_name_or_path in its {adapter_files.CONFIG_FILE}."
            )
        revision = None if Repository(base).is_folder else self._config.get("revision")
        self.base = Repository(f"{base}@{revision}" if revision else base)
        self.task = _TASKS.get(self._config.get("task_type"), (None,))[0]
        self.architecture = (self._config.get("auto_mapping") or {}).get("base_model_class")
        self._path = repository.file(adapter_files.WEIGHTS_FILE)  # without it peft would fall back to a pickle
        with safetensors.safe_open(self._path, framework="pt") as file:
            self._shapes = {key.removeprefix(_PREFIX): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            self._classes = json.loads((file.metadata() or {}).get(adapter_files.CLASSES_KEY, "null"))

    def holds(self, weight: str) -> bool:
        return weight in self._shapes

    def fit(self, model: Any) -> None:
        """Tuning may have changed the number of classes or of tokens."""
        if type(model).__name__.endswith("Classification"):
            count = self._shapes.get(f"{heads.last_layer(model)}.weight", [model.config.num_labels])[0]
            if self._classes or count != model.config.num_labels:
                heads.set_classes(model, self._classes or [f"LABEL_{index}" for index in range(count)])
        if model.main_input_name == "input_ids":
            table = model.get_input_embeddings()
            name = next(name for name, module in model.named_modules() if module is table)
            shape = self._shapes.get(f"{name}.weight") or self._shapes.get(f"{name}.base_layer.weight")
            if shape and shape[0] != len(table.weight):
                model.resize_token_embeddings(shape[0], mean_resizing=False)

    def applied_to(self, model: Any, to_train: bool) -> Any:
        """For inference it is merged into the weights, where that changes no result."""
        adapted = self._peft.PeftModel.from_pretrained(
            model, str(self._path.parent), is_trainable=to_train, torch_device="cpu"
        ).eval()
        if lost := self._peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - {
            name for key in self._shapes for name in (key, _PREFIX + key)
        }:
            raise FileError(f"The adapter '{self.repository.name}' has no weights for {min(lost)}.")
        weights = list(adapted.named_parameters(remove_duplicate=False))
        counts = collections.Counter(id(weight) for _, weight in weights)
        adapts_tied = any(".base_layer." in name and counts[id(weight)] > 1 for name, weight in weights)
        is_plain = adapted.active_peft_config.peft_type == "LORA" and is_all_in_layers(adapted) and not adapts_tied
        return adapted.merge_and_unload() if is_plain and not to_train else adapted


def with_lora(model: Any, rank: int, new_weights: Collection[str], seed: int, revision: str | None = None) -> Any:
    """On every linear layer of the trunk. A classifier's head and any `new_weights` are trained whole."""
    peft, kind = need("peft", "--lora"), type(model).__name__
    if is_adapted(model):
        raise InputError("The model has an adapter already, which training goes on with. Leave out --lora.")
    whole = [] if model.can_generate() else heads.layers_of(model)
    owners = {name.rpartition(".")[0] for name in new_weights if name.partition(".")[0] not in whole}
    task = next((task for task, (_, endings) in _TASKS.items() if kind.endswith(endings)), None)
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.can_generate() and model.config.is_encoder_decoder else task,
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        modules_to_save=[*whole, *sorted(owners)] or None,
        fan_in_fan_out=any(isinstance(layer, sys.modules["transformers"].Conv1D) for layer in model.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config, revision=revision)


def has_new_vocabulary(model: Any) -> bool:
    """Whether its embeddings were resized after it was loaded."""
    home = local_repository(model)
    stated = home.json("config.json").get("vocab_size") if home else None
    return stated is not None and stated != getattr(model.config, "vocab_size", stated)


def metadata_of(model: Any) -> dict[str, str]:
    if not is_adapted(model) or len(model.active_adapters) != 1:
        return {}
    inner, state, (name,) = transformer_of(model), model.state_dict(), model.active_adapters
    keys = {id(tensor): key for key, tensor in state.items()}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, state, name, save_embedding_layers=has_new_vocabulary(inner)
    )
    config = model.peft_config[name].to_dict()
    if config.get("task_type") is None:
        config["auto_mapping"] = {"base_model_class": type(inner).__name__, "parent_library": type(inner).__module__}
    return adapter_files.Adapter(config, {key: keys.get(id(tensor)) for key, tensor in saved.items()}).as_metadata()
