"""What a `transformers` model says about generating, as the options that `generate` reads from a program."""

from typing import Any

import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from torchkiln.data.text import GENERATION_KEY
from torchkiln.generation.options import USUAL_TOP_K, as_json
from torchkiln.models import adapters
from torchkiln.models.hub_inputs import position_limit


def rope_thresholds(config: Any) -> list[int]:
    """The lengths past which LongRoPE changes the rotation or the scale of every position."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    changing = [each for each in by_layer_type if each.get("rope_type") == "longrope" or "long_mscale" in each]
    return sorted({each["original_max_position_embeddings"] for each in changing})


def _speech_options(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What a multitask speech model's own `generate` takes from elsewhere than its generation configuration."""
    encoder, tokens = model.get_encoder(), options.get("lang_to_id", {})
    return {
        "do_sample": False,  # it samples only when the call gives a temperature
        "forced_decoder_ids": options.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None),
        "window_frames": model.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0],
        "language_names": {name: tokens[f"<|{c}|>"] for name, c in TO_LANGUAGE_CODE.items() if f"<|{c}|>" in tokens},
    }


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
    model = adapters.transformer_of(model) if adapters.is_all_in_layers(model) else model
    stated = vars(model.generation_config).items()
    options = {name: value for name, value in stated if value is not None and not name.startswith("_")}
    options.setdefault("top_k", USUAL_TOP_K)
    options.setdefault("decoder_start_token_id", options.pop("bos_token_id", None))
    if options.get("cache_implementation") != "quantized":
        options.pop("cache_config", None)
    else:
        options["cache_config"] = "quantized"
    options["own_method"] = _own_method(model)
    options["rope_thresholds"] = rope_thresholds(model.config) or None
    options["position_limit"] = position_limit(model.config, decoder=True)
    if hasattr(model, "detect_language"):
        options |= _speech_options(model, options)
    elif model.config.is_encoder_decoder and not options["own_method"]:
        options["adds_start_token"] = _adds_start_token(model)
    # Options that Kiln lacks are kept too, so that a saved program refuses them as a fresh one does.
    return {GENERATION_KEY: as_json({name: value for name, value in options.items() if value is not None})}
