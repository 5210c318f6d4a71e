"""What a `transformers` model takes, going by its tokenizer or processor, or else by its configuration."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.capture.dynamic import suggested_dim, suggested_hint
from torchkiln.capture.tracing import positional_parameters
from torchkiln.data.preparation import SOUND_INPUTS
from torchkiln.defaults import Default
from torchkiln.errors import FileError, UnsupportedError
from torchkiln.example import Method
from torchkiln.models.hub_files import Repository
from torchkiln.models.sentence_config import SentenceConfig
from torchkiln.models.weights import example_image

_SENTENCES = ["A kiln is an oven that turns soft clay into hard pottery.", "It gets very hot."]
_TEXT_LENGTH = 12
_DECODER_LENGTH = 5
_IMAGE_SIDE = 224
_SAMPLING_RATE = 16_000
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_FILES = {
    "AutoTokenizer": ("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    "AutoImageProcessor": _PROCESSOR_FILES,
    "AutoFeatureExtractor": _PROCESSOR_FILES,
}
_USUAL_IMAGE_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")
_FILLS = {"attention_mask": 1, "token_type_ids": 0, "pixel_mask": 1}


@dataclasses.dataclass
class Inputs:
    tensors: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For each tensor, its dynamic sizes by axis.
    sizes: dict[str, dict[int, Any]] = dataclasses.field(default_factory=dict)
    defaults: dict[str, Default] = dataclasses.field(default_factory=dict)
    preprocess: Callable[[Any], Any] | None = None
    tokenizer: Any = None
    # The length that texts are cut to, for a model that cuts them.
    max_length: int | None = None

    def add(self, name: str, tensor: Any, sizes: Mapping[int, Any]) -> None:
        self.tensors[name], self.sizes[name] = tensor, dict(sizes)

    def example(self, module: Any) -> Method:
        rest, leading = dict(self.tensors), []
        for name in positional_parameters(module):
            if name not in rest:
                break
            leading.append(rest.pop(name))
        return Method(tuple(leading), rest, self.sizes)


def processor(kind: str, repository: Repository | None) -> Any:
    if repository is None:
        return None
    # Fetched here, because transformers goes without a file that it cannot fetch.
    present = list(filter(repository.has, _FILES[kind]))
    try:
        return repository.load(getattr(transformers, kind), trust_remote_code=False)
    except Exception as error:  # each kind of processor has its own way to be absent
        reason = str(error).strip().partition("\n")[0]
        if present and isinstance(error, OSError | json.JSONDecodeError):
            raise FileError(f"Cannot load the {kind} of 'hf:{repository.name}': {reason}") from error
        (log.warning if present else log.info)("hf:%s has no usable %s: %s", repository.name, kind, reason)
        return None


def position_limit(config: Any, decoder: bool = False) -> int | None:
    text = config.get_text_config(decoder=True) if decoder else config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings") if decoder else ("max_position_embeddings",)
    return next((limit for name in names if isinstance(limit := getattr(text, name, None), int) and limit > 2), None)


def made_up_tokens(config: Any, length: int, decoder: bool = False) -> torch.Tensor:
    vocabulary = config.get_text_config(decoder=decoder or None).vocab_size
    length = min(length, (position_limit(config, decoder) or length + 1) - 1)
    return torch.randint(vocabulary // 2, vocabulary, (2, length), generator=torch.Generator().manual_seed(0))


def _add_text(
    inputs: Inputs, module: Any, repository: Repository | None, batch: Any, sentences: SentenceConfig | None
) -> None:
    tokenizer = processor("AutoTokenizer", repository)
    encoded = dict(tokenizer(_SENTENCES[:1] * 2, return_tensors="pt")) if tokenizer is not None else {}
    limit = position_limit(module.config)
    # A folder with no tokenizer can still give an empty one.
    if (
        encoded
        and 2 < encoded["input_ids"].shape[1] < (limit or 2**31)
        and len(set(encoded["input_ids"][0].tolist())) > 4
    ):
        inputs.tokenizer = tokenizer
    else:
        tokens = made_up_tokens(module.config, _TEXT_LENGTH)
        encoded = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if getattr(module.config, "type_vocab_size", 0) > 1:
            encoded["token_type_ids"] = torch.zeros_like(tokens)
    if sentences is not None:
        stated = sentences.max_length or getattr(inputs.tokenizer, "model_max_length", None)
        limit = inputs.max_length = min(
            filter(None, (stated if stated and stated < 2**31 else None, limit)), default=None
        )
    length = suggested_dim("length", limit)
    for name, tensor in encoded.items():
        inputs.add(name, tensor[:, : limit and limit - 1].contiguous(), {0: batch, 1: length})
        if name in _FILLS:
            inputs.defaults[name] = Default(_FILLS[name], "input_ids", (0, 1))


@dataclasses.dataclass
class _Pixels:
    """From one picture, by a processor, for a model with these parameters."""

    prepare: Any
    parameters: Collection[str]

    def __call__(self, image: Any) -> Any:
        prepared = self.prepare(images=image, return_tensors="pt")
        for name in prepared.keys() & set(self.parameters) - {"pixel_values"}:
            if name != "pixel_mask" or not prepared[name].all():
                raise UnsupportedError(
                    f"The model's processor also makes its '{name}' from an image. Run the processor yourself, "
                    "and give its results in a .npz file."
                )
        return prepared["pixel_values"][0]

    def __str__(self) -> str:
        steps = [name for name, value in self.prepare.to_dict().items() if value is True]
        return ", ".join([type(self.prepare).__name__, *(name for name in steps if name not in _USUAL_IMAGE_STEPS)])


def _add_image(inputs: Inputs, module: Any, repository: Repository | None, batch: Any, count: int) -> None:
    config = getattr(module.config, "vision_config", None) or getattr(module.config, "encoder", module.config)
    side = getattr(config, "image_size", None) or _IMAGE_SIDE
    shape = (getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
    parameters = inspect.signature(module.forward).parameters
    if (prepare := processor("AutoImageProcessor", repository)) is not None:
        inputs.preprocess = _Pixels(prepare, parameters)
        blank = need("PIL.Image", "An image model").new("RGB", (640, 480))
        shape = tuple(prepare(images=blank, return_tensors="pt")["pixel_values"].shape[1:])
    plane = [suggested_hint("height"), suggested_hint("width")]
    inputs.add("pixel_values", example_image(shape, count), {0: batch, **dict(enumerate(plane, len(shape) - 1))})
    if "pixel_mask" in parameters:
        inputs.add("pixel_mask", torch.ones(count, *shape[-2:], dtype=torch.int64), dict(enumerate([batch, *plane])))
        inputs.defaults["pixel_mask"] = Default(1, "pixel_values", (0, 2, 3))


def _add_sound(inputs: Inputs, module: Any, repository: Repository | None, batch: Any) -> None:
    name, config = module.main_input_name, module.config
    extractor = processor("AutoFeatureExtractor", repository)
    rate = getattr(extractor, "sampling_rate", _SAMPLING_RATE)
    noise = np.random.default_rng(0).standard_normal((2, rate), np.float32) / 10
    if extractor is not None:
        features = dict(extractor(list(noise), sampling_rate=rate, return_tensors="pt"))
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        features = {name: example_image((config.num_mel_bins, 2 * config.max_source_positions), 2)}
    else:
        features = {name: torch.from_numpy(noise)}
    shape = features[name].shape
    # Time is the axis that a mask follows, or else the longest.
    frames = features["attention_mask"].shape[1] if "attention_mask" in features else max(shape[1:])
    time = shape[1:].index(frames) + 1 if frames in shape[1:] else len(shape) - 1
    length = suggested_hint("length")
    for key, tensor in features.items():
        inputs.add(key, tensor, {0: batch, (time if key == name else 1): length} if tensor.dim() > 1 else {0: batch})
    if "attention_mask" in features:
        inputs.defaults["attention_mask"] = Default(1, name, (0, time))


def inputs_of(module: Any, repository: Repository | None, sentences: SentenceConfig | None = None) -> Inputs:
    """Empty for a kind of input that Kiln does not know."""
    parameters = inspect.signature(module.forward).parameters
    has_decoder = "decoder_input_ids" in parameters and (module.can_generate() or module.base_model is module)
    # A model that compares pictures with texts takes any number of each.
    has_two_towers = hasattr(module, "get_text_features") and "pixel_values" in parameters
    inputs, batch = Inputs(), suggested_dim("batch")
    if module.main_input_name == "input_ids" or has_two_towers:
        _add_text(inputs, module, repository, batch, sentences)
    if has_two_towers:
        _add_image(inputs, module, repository, suggested_dim("images"), 2)
    elif module.main_input_name == "pixel_values":
        is_alone = not has_decoder and "pixel_mask" not in parameters
        _add_image(inputs, module, repository, suggested_hint("batch", None) if is_alone else batch, 2 - is_alone)
    elif module.main_input_name in SOUND_INPUTS:
        _add_sound(inputs, module, repository, batch)
    if has_decoder and inputs.tensors:
        length = suggested_dim("decoder_length", position_limit(module.config, decoder=True))
        inputs.add("decoder_input_ids", made_up_tokens(module.config, _DECODER_LENGTH, True), {0: batch, 1: length})
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in inputs.tensors.keys() - parameters.keys():
            del inputs.tensors[name], inputs.sizes[name]
    return inputs


def labels_for(module: Any, inputs: Inputs) -> tuple[Any, str] | None:
    """For the kinds of model whose own loss takes one tensor: an example, and the input whose sizes it shares."""
    kind, config = type(module).__name__, module.config
    like = "decoder_input_ids" if "decoder_input_ids" in inputs.tensors else module.main_input_name
    shape = inputs.tensors[like].shape
    if "labels" not in inspect.signature(module.forward).parameters:
        return None
    if module.can_generate() or kind.endswith(("ForMaskedLM", "ForTokenClassification")):
        return torch.zeros(shape, dtype=torch.int64), like
    if not kind.endswith("Classification"):
        return None
    if config.problem_type in ("multi_label_classification", "regression") and config.num_labels > 1:
        return None
    return torch.zeros(shape[:1], dtype=torch.int64 if config.num_labels > 1 else torch.float32), like
