"""What a `transformers` model says about generating, as the options that `generate` reads from a program."""

from typing import Any

import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from torchkiln.errors import UnsupportedError
from torchkiln.generation import settings

# What `transformers` samples from where a configuration does not say.
_USUAL_TOP_K = 50


def rope_thresholds(config: Any) -> list[int]:
    """The lengths past which LongRoPE changes the rotation or the scale of every position."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    changing = [each for each in by_layer_type if each.get("rope_type") == "longrope" or "long_mscale" in each]
    return sorted({each["original_max_position_embeddings"] for each in changing})


def _take_speech_options(model: Any, options: dict[str, Any]) -> None:
    """Puts the tokens that a multitask speech model starts with in place of the options that imply them."""
    languages, tasks = options.pop("lang_to_id", {}), options.pop("task_to_id", {})
    language, task = options.pop("language", None), options.pop("task", None)
    forced = options.pop("forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None) or []
    no_timestamps = options.pop("no_timestamps_token_id", None)
    options.pop("is_multilingual", None)
    options["do_sample"] = False  # such a model samples only when the call gives a temperature
    tokens: list[int | None] = []
    if language is None and task is None:
        if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
            raise UnsupportedError(f"The model's forced_decoder_ids are {forced}, but must fill the places from 1 on.")
        tokens = [token for _, token in forced]
    if language is not None:
        name = str(language).lower()
        tokens = [languages.get(name, languages.get(f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"))]
        if tokens == [None]:
            raise UnsupportedError(f"The model's generation configuration has language={language!r}, which it lacks.")
    elif not tokens or tokens[0] is None:
        options["language_token_ids"] = sorted(languages.values())
    if task is not None and task not in tasks:
        raise UnsupportedError(f"The model's generation configuration has task={task!r}, which it lacks.")
    if task is not None or language is not None:
        tokens.append(tasks.get(task or "transcribe"))
    if tokens[-1:] != [no_timestamps]:
        tokens.append(no_timestamps)
    options["task_token_ids"] = [token for token in tokens if token is not None]
    if "max_length" in options:  # which here leaves out the prompt
        prompt = 1 + bool(options.get("language_token_ids")) + len(options["task_token_ids"])
        options["max_length"] = min(options["max_length"] + prompt, model.config.max_target_positions)


def _own_method(model: Any) -> str | None:
    """The method, if any, by which the model does something else than read its tokens and score the next."""
    usual = transformers.GenerationMixin
    if type(model).generate is not usual.generate and not hasattr(model, "detect_language"):
        return "generate"
    if type(model).prepare_inputs_for_generation is usual.prepare_inputs_for_generation:
        return None
    tokens = torch.tensor([[3, 4, 5]])
    try:
        prepared = model.prepare_inputs_for_generation(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        is_usual = torch.equal(
            prepared["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"], tokens
        )
    except Exception:  # whatever the model raises for want of other inputs
        is_usual = False
    return None if is_usual else "prepare_inputs_for_generation"


def _adds_start_token(model: Any) -> bool:
    given = {"decoder_input_ids": torch.tensor([[1]])}
    prompt, _ = model._prepare_decoder_input_ids_for_generation(1, model.main_input_name, given, torch.tensor(0))
    return bool(prompt.shape[1] > 1)


def metadata_of(model: Any) -> dict[str, str]:
    stated = vars(model.generation_config).items()
    options = {name: value for name, value in stated if value is not None and not name.startswith("_")}
    options.setdefault("top_k", _USUAL_TOP_K)
    options.setdefault("decoder_start_token_id", options.pop("bos_token_id", None))
    if options.get("cache_implementation") != "quantized":
        options.pop("cache_config", None)
    else:
        options["cache_config"] = "quantized"
    options["own_method"] = _own_method(model)
    options["rope_thresholds"] = rope_thresholds(model.config) or None
    if hasattr(model, "detect_language"):
        _take_speech_options(model, options)
    elif model.config.is_encoder_decoder and not options["own_method"]:
        options["adds_start_token"] = _adds_start_token(model)
    return settings.as_metadata(options)
