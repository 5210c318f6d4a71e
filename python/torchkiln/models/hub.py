"""Models from the Hugging Face hub, or from a folder in its layout. Only safetensors weights are read."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln import defaults
from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.capture.dynamic import name_of
from torchkiln.errors import Error, FileError, InputError, UnsupportedError
from torchkiln.models.hub_files import Repository
from torchkiln.models.named import NamedModel
from torchkiln.models.weights import seeded
from torchkiln.models.zoos import describe_timm_model

# The hub's names for tasks, and the `AutoModel` classes that may serve each.
_TASKS = {
    "audio-classification": ("ForAudioClassification",),
    "automatic-speech-recognition": ("ForCTC", "ForSpeechSeq2Seq"),
    "depth-estimation": ("ForDepthEstimation",),
    "feature-extraction": ("",),
    "fill-mask": ("ForMaskedLM",),
    "image-classification": ("ForImageClassification",),
    "image-feature-extraction": ("",),
    "image-segmentation": ("ForSemanticSegmentation", "ForImageSegmentation", "ForUniversalSegmentation"),
    "image-to-text": ("ForImageTextToText",),
    "object-detection": ("ForObjectDetection",),
    "question-answering": ("ForQuestionAnswering",),
    "sentence-similarity": ("ForTextEncoding", ""),
    "summarization": ("ForSeq2SeqLM",),
    "text-classification": ("ForSequenceClassification",),
    "text-generation": ("ForCausalLM",),
    "text2text-generation": ("ForSeq2SeqLM",),
    "token-classification": ("ForTokenClassification",),
    "translation": ("ForSeq2SeqLM",),
    "zero-shot-image-classification": ("ForZeroShotImageClassification",),
}


def _open_timm(repository: Repository) -> NamedModel:
    timm = need("timm", f"Loading 'hf:{repository.name}'")
    repository.file("model.safetensors")  # without it timm would fall back to a pickle
    source = "local-dir" if repository.is_folder else "hf-hub"
    return describe_timm_model(
        f"hf:{repository.name}", timm.create_model(f"{source}:{repository.name}", pretrained=True)
    )


def _class_for(transformers: Any, repository: Repository, task: str | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(repository.name, trust_remote_code=False)
    if task is not None:
        choices = [getattr(transformers, f"AutoModel{suffix}") for suffix in _TASKS[task]]
        if (found := next((auto for auto in choices if type(config) in auto._model_mapping), None)) is None:
            raise UnsupportedError(f"transformers has no {config.model_type} model for the task '{task}'.")
        return found
    architecture = (config.architectures or ["AutoModel"])[0]
    found = getattr(transformers, architecture, None)
    if not hasattr(found, "from_pretrained"):
        raise UnsupportedError(
            f"'{repository.name}' is a {architecture}, which transformers lacks. Kiln runs no code from the hub; "
            "a task chooses another class."
        )
    return found


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Kiln itself says what matters of the loading report."""
    logging = transformers.utils.logging
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()


def _size_text(sizes: dict[int, Any], tensor: Any) -> str:
    return ", ".join(name_of(sizes.get(axis)) or str(size) for axis, size in enumerate(tensor.shape))


def describe_transformer(name: str, model: Any, repository: str | None = None) -> NamedModel:
    """Leaves the model as it is."""
    from torchkiln.models import decoders, hub_inputs

    inputs = hub_inputs.inputs_of(model, repository)
    named = NamedModel(name, model, preprocess=inputs.preprocess, tokenizer=inputs.tokenizer)
    named.summary = f"{name} is a {type(model).__name__}"
    if not inputs.tensors:
        return named
    named.example = inputs.example(model)
    named.metadata = defaults.as_metadata(inputs.defaults)
    taken = (f"{key}[{_size_text(inputs.sizes[key], tensor)}]" for key, tensor in inputs.tensors.items())
    named.summary += f" that takes {', '.join(taken)}"
    if type(model).__name__.endswith(("ForImageClassification", "ForSequenceClassification")):
        named.classes = [model.config.id2label[index] for index in range(model.config.num_labels)]
    named.labels = hub_inputs.labels_for(model, inputs)
    if model.can_generate():
        main = model.main_input_name
        named.metadata |= decoders.settings_of(model).as_metadata()
        named.generation_methods = functools.partial(
            decoders.generation_methods, model, inputs.tensors[main], inputs.sizes[main]
        )
    return named


def _open_transformer(transformers: Any, repository: Repository, task: str | None) -> NamedModel:
    name = f"hf:{repository.name}"
    pools = task in (None, "sentence-similarity") and repository.has("modules.json")
    # A cross-encoder lists its transformer alone.
    pools = pools and any(entry["type"].endswith("Pooling") for entry in repository.json("modules.json"))
    if task == "sentence-similarity" and not pools:
        raise UnsupportedError(
            f"'{repository.name}' has no modules.json that says how to pool. Try 'feature-extraction'."
        )
    model, report = _class_for(transformers, repository, "sentence-similarity" if pools else task).from_pretrained(
        repository.name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if missing := sorted(key for key in report["missing_keys"] if not (pools and key.startswith("pooler."))):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        log.warning("%s has no weights for %s%s, which are seeded instead.", name, ", ".join(missing[:3]), more)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    named = describe_transformer(name, model.eval(), repository.name)
    if pools:
        from torchkiln.models.sentences import SentenceEmbedding

        named.module = SentenceEmbedding(model, repository).eval()
        named.summary += f", followed by {', '.join(named.module.steps)}"
    return named


def open_hub_model(name: str, task: str | None = None) -> NamedModel:
    if task is not None and task not in _TASKS:
        raise InputError(f"There is no task '{task}'. The tasks are: {', '.join(_TASKS)}.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers = need("transformers", f"Loading 'hf:{name}'")
    repository = Repository(name)
    try:
        config = repository.json("config.json")
        with seeded(), _quiet(transformers):
            if "architecture" in config and "pretrained_cfg" in config and task in (None, "image-classification"):
                return _open_timm(repository)
            return _open_transformer(transformers, repository, task)
    except Error:
        raise
    except Exception as error:  # the hub's client, its HTTP library and both model libraries each have their own
        raise FileError(
            f"Cannot load 'hf:{name}': {(str(error).strip() or type(error).__name__).splitlines()[0]}"
        ) from error
