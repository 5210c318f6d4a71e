"""Describes a `transformers` model: its example inputs, its classes, and the metadata for its program."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torchkiln import defaults
from torchkiln._extras import need
from torchkiln.capture.dynamic import name_of
from torchkiln.data import labels
from torchkiln.models.hub_files import Repository, local_repository
from torchkiln.models.named import NamedModel
from torchkiln.models.sentence_config import SentenceConfig

# How the names of classes end that score a whole sample, and of those that score its parts.
_CLASSIFIERS = ("ForImageClassification", "WithTeacher", "ForSequenceClassification", "ForAudioClassification")
_LABELLERS = ("ForTokenClassification", "FrameClassification", "ForObjectDetection", "Segmentation")


@contextlib.contextmanager
def quietly(transformers: Any) -> Iterator[None]:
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


def _scoring(config: Any, sentences: SentenceConfig | None) -> labels.Scoring:
    """As a cross-encoder names it, or else as the library's pipelines choose."""
    activation = (
        (sentences and sentences.activation)
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if activation:
        return "sigmoid" if activation.endswith(".Sigmoid") else "none"
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def describe_transformer(
    name: str, model: Any, repository: Repository | None = None, sentences: SentenceConfig | None = None
) -> NamedModel:
    """Leaves the model as it is."""
    from torchkiln.models import adapters, decoders, generation_config, hub_inputs

    whole, model = model, adapters.transformer_of(model)
    inputs = hub_inputs.inputs_of(model, repository, sentences)
    named = NamedModel(name, whole, preprocess=inputs.preprocess, tokenizer=inputs.tokenizer)
    named.summary = f"{name} is a {type(model).__name__}" + " with an adapter" * (whole is not model)
    named.metadata = generation_config.metadata_of(whole) if model.can_generate() else {}
    if not inputs.tensors:
        return named
    named.example = inputs.example(whole)
    named.metadata |= defaults.as_metadata(inputs.defaults)
    if sentences is not None:
        named.metadata |= sentences.as_metadata(inputs.max_length)
    taken = (f"{key}[{_size_text(inputs.sizes[key], tensor)}]" for key, tensor in inputs.tensors.items())
    named.summary += f" that takes {', '.join(taken)}"
    kind, pixels = type(model).__name__, inputs.tensors.get("pixel_values")
    classes = [str(label) for _, label in sorted((getattr(model.config, "id2label", None) or {}).items())]
    if kind.endswith(_CLASSIFIERS):
        named.classes, named.scoring = classes, _scoring(model.config, sentences)
    elif kind.endswith(_LABELLERS):
        named.metadata |= labels.as_metadata(classes)
    named.keep_formats(None if pixels is None else pixels.shape[1:], "transformers")
    named.labels = hub_inputs.labels_for(model, inputs)
    if model.can_generate() and adapters.is_all_in_layers(whole):
        main = model.main_input_name
        named.generation_methods = functools.partial(
            decoders.generation_methods, model, inputs.tensors[main], inputs.sizes[main]
        )
    return named


def describe_module(model: Any) -> NamedModel:
    """With the tokenizer or processor that lies beside its weights."""
    from torchkiln.models import adapters, formats

    inner = adapters.transformer_of(model)
    home = None if adapters.has_new_vocabulary(inner) else local_repository(inner)
    published = home and home.json("config.json").get("image_size")
    if published and published != getattr(inner.config, "image_size", published):  # the processor is for that size
        home = None
    with quietly(need("transformers", "The model")):
        named = describe_transformer("The model", model, home)
        named.metadata |= formats.metadata_of(inner, home, named.tokenizer)
    return named
