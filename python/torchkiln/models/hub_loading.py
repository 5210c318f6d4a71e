"""Loads a model from the Hugging Face hub, or from a folder in its layout. Only safetensors weights are read."""

import functools
import os
from typing import TYPE_CHECKING, Any

from torchkiln._extras import need
from torchkiln.data import adapter_files, text
from torchkiln.errors import Error, FileError, InputError, UnsupportedError
from torchkiln.models import sentence_config
from torchkiln.models.hub import describe_transformer, quietly
from torchkiln.models.hub_files import Repository
from torchkiln.models.named import NamedModel
from torchkiln.models.sentence_config import SentenceConfig
from torchkiln.models.weights import pretrained_or_seeded, seeded
from torchkiln.models.zoos import describe_timm_model, timm_shape

if TYPE_CHECKING:
    from torchkiln.models.adapters import AdapterFolder

# The tasks that a sentence-transformers model's own files apply to.
_SENTENCE_TASKS = (None, "sentence-similarity", "text-classification")
# Where the configuration of an older cross-encoder, which has no modules.json, names its activation.
_CROSS_ENCODER_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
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


def _open_timm(repository: Repository, pretrained: bool) -> NamedModel:
    name = f"hf:{repository.name}"
    timm = need("timm", f"Loading '{name}'")
    if pretrained:
        repository.file("model.safetensors")  # without it timm would fall back to a pickle
    source = f"{'local-dir' if repository.is_folder else 'hf-hub'}:{repository.name}"
    module = pretrained_or_seeded(name, functools.partial(timm.create_model, source), timm_shape, pretrained)
    # timm leaves such a head random.
    if pretrained and module.num_classes not in (0, stored := module.pretrained_cfg.get("num_classes", 0)):
        raise FileError(f"'{name}' has weights for {stored} classes, but its model_args ask for {module.num_classes}.")
    return describe_timm_model(name, module)


def _class_for(transformers: Any, config: Any, repository: Repository, task: str | None) -> Any:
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


def _lower_case(tokenizer: Any) -> None:
    """In the normalizer, which leaves special tokens alone."""
    normalizers, core = need("tokenizers.normalizers", "A tokenizer"), tokenizer.backend_tokenizer
    core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [core.normalizer])])


def _open_transformer(
    transformers: Any,
    repository: Repository,
    task: str | None,
    pretrained: bool,
    to_train: bool,
    narrow: bool,
    adapter: "AdapterFolder | None" = None,
) -> NamedModel:
    """With an `adapter`, the repository is that of its base."""
    from torchkiln.models import checkpoints, formats

    name = f"hf:{(adapter.repository if adapter else repository).name}"
    config = repository.load(transformers.AutoConfig, trust_remote_code=False)
    revision = repository.revision
    if adapter and adapter.architecture:
        config.architectures = [adapter.architecture]
    sentences = sentence_config.read(repository) if task in _SENTENCE_TASKS and repository.has("modules.json") else None
    if task == "text-classification" and sentences and sentences.steps:
        sentences = None
    if sentences is None and task in _SENTENCE_TASKS and any(hasattr(config, name) for name in _CROSS_ENCODER_FIELDS):
        sentences = SentenceConfig()
    # A cross-encoder lists its transformer alone.
    pools = bool(sentences and sentences.steps)
    if task == "sentence-similarity" and not pools:
        raise UnsupportedError(
            f"'{repository.name}' has no modules.json that says how to pool. Try 'feature-extraction'."
        )
    kind = _class_for(transformers, config, repository, "sentence-similarity" if pools else task)
    missing: list[str] = []
    if pretrained:
        model, missing = checkpoints.pretrained_model(kind, repository, config.dtype if narrow else None)
    else:
        model = checkpoints.seeded_model(kind, config, repository)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    if adapter:
        adapter.fit(model)
        missing = [weight for weight in missing if not adapter.holds(weight)]
        if any(map(adapter.repository.has, ("tokenizer_config.json", "preprocessor_config.json"))):
            repository = adapter.repository
    named = describe_transformer(name, model.eval(), repository, sentences)
    # A decoder that classifies finds each text's last token by it, and a language model often has none.
    if (to_train or adapter) and named.classes and named.tokenizer and getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = text.padding_of(named.tokenizer)
    if missing := [name for name in missing if not (pools and name.startswith("pooler."))]:
        checkpoints.account_for(missing, named, to_train and not adapter)
    if adapter:
        named = describe_transformer(name, adapter.applied_to(model, to_train), repository, sentences)
    named.revision = revision
    if sentences and sentences.lower_case and named.tokenizer is not None:
        _lower_case(named.tokenizer)
    named.metadata |= formats.metadata_of(model, repository, named.tokenizer)
    if sentences and pools:
        from torchkiln.models.sentences import SentenceEmbedding

        named.module = SentenceEmbedding(model, named.tokenizer, repository, sentences, pretrained).eval()
        named.summary += f", followed by {', '.join(named.module.steps)}"
    return named


def _adapter_in(repository: Repository) -> "AdapterFolder | None":
    """A repository with a configuration of its own is a whole model, and costs no second request."""
    for name in ("config.json", adapter_files.CONFIG_FILE):
        try:
            repository.file(name)
        except Exception:  # whatever the hub's client raises: if both fail, loading the configuration will say why
            continue
        from torchkiln.models.adapters import AdapterFolder

        return AdapterFolder(repository) if name == adapter_files.CONFIG_FILE else None
    return None


def open_hub_model(name: str, task: str | None, pretrained: bool, to_train: bool, narrow: bool) -> NamedModel:
    if task is not None and task not in _TASKS:
        raise InputError(f"There is no task '{task}'. The tasks are: {', '.join(_TASKS)}.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers = need("transformers", f"Loading 'hf:{name}'")
    repository = Repository(name)
    try:
        with seeded(), quietly(transformers):
            if adapter := _adapter_in(repository):
                return _open_transformer(
                    transformers, adapter.base, task or adapter.task, pretrained, to_train, False, adapter
                )
            config = repository.json("config.json")
            if "architecture" in config and "pretrained_cfg" in config and task in (None, "image-classification"):
                return _open_timm(repository, pretrained)
            return _open_transformer(transformers, repository, task, pretrained, to_train, narrow)
    except Error:
        raise
    except Exception as error:  # the hub's client, its HTTP library and both model libraries each have their own
        raise FileError(
            f"Cannot load 'hf:{name}': {(str(error).strip() or type(error).__name__).splitlines()[0]}"
        ) from error
