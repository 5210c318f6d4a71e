"""A `transformers` model's `generate`, with the library's arguments, defaults and results, on Kiln's decoding loop."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from torchkiln import _arrays, _core
from torchkiln._arrays import Array
from torchkiln.data.text import GENERATION_KEY
from torchkiln.errors import InputError, UnsupportedError
from torchkiln.generation.options import USUAL_TOP_K, as_json
from torchkiln.program import Program

# The library's, where neither the call nor the model says.
_USUAL_NEW_TOKENS = 20
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_REPORTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"After drop_in(), generate() runs Kiln's decoding loop, which lacks {what}.")


def _array(tensor: Any) -> Array:
    return _arrays.dense(_arrays.view_of(tensor, "An input of generate()"))


def _stated(config: Any) -> dict[str, Any]:
    fields = vars(config).items() if config is not None else ()
    return {name: value for name, value in fields if value is not None and not name.startswith("_")}


def _options(model: Any, config: Any, given: Mapping[str, Any], is_speech: bool) -> dict[str, Any]:
    """Every option is named, since None is what takes away one that the program was compiled with."""
    options: dict[str, Any] = {name: None for name in vars(GenerationConfig()) if not name.startswith("_")}
    options |= {"top_k": USUAL_TOP_K} | _stated(model.generation_config) | _stated(config)
    options |= {name: value for name, value in given.items() if value is not None or not is_speech}
    if is_speech:  # it samples only at a temperature from the call, and then without beams
        options["do_sample"] = bool(given.get("temperature"))
        options["num_beams"] = 1 if options["do_sample"] else options["num_beams"]
    options["do_sample"] = bool(options["do_sample"])
    if options["do_sample"]:
        options["seed"] = int(torch.randint(2**62, ()))
    else:
        options |= dict.fromkeys(_OF_SAMPLING)
    if options["decoder_start_token_id"] is None:
        options["decoder_start_token_id"] = options["bos_token_id"]
    return options


def _refuse_what_is_lacking(options: Mapping[str, Any], is_speech: bool) -> None:
    """Those that the loop itself would pass over, or refuse less clearly."""
    for name, value in options.items():
        is_data = torch.is_tensor(value) and not name.endswith("_token_id")
        is_code = callable(value) and not (isinstance(value, list) and not value)
        if is_data or is_code or (name in ("return_segments", "return_token_timestamps") and value):
            raise _unsupported(name)
    if options["cache_implementation"] == "quantized":
        raise _unsupported("a quantized KV cache")
    if options["return_dict_in_generate"] and is_speech:
        raise _unsupported("return_dict_in_generate for speech")
    if options["return_dict_in_generate"] and (asked := [name for name in _REPORTS if options[name]]):
        raise _unsupported(asked[0])
    if (options["num_return_sequences"] or 1) > 1 and not options["do_sample"]:
        raise _unsupported("num_return_sequences without sampling")


def _prompt(model: Any, inputs: Any, start: Any, options: Mapping[str, Any]) -> Any:
    """The tokens that the results begin with."""
    if not model.config.is_encoder_decoder:
        return inputs
    given, first = {} if start is None else {"decoder_input_ids": start}, options["decoder_start_token_id"]
    return model._prepare_decoder_input_ids_for_generation(
        len(inputs), model.main_input_name, given, torch.tensor(first)
    )[0]


def _listener(prompt: Any, streamer: Any, criteria: Any) -> Callable[[int, int], bool]:
    tokens = prompt[0].tolist()
    if streamer is not None:
        streamer.put(prompt)

    def listen(row: int, token: int) -> bool:
        tokens.append(token)
        if streamer is not None:
            streamer.put(torch.tensor([token]))
        return any(bool(criterion(torch.tensor([tokens]), None)) for criterion in criteria or ())

    return listen


def _speech_prompts(program: Program, features: Any, options: Mapping[str, Any]) -> Any:
    """The library detects each row's language on a whole window, also where the row's mask ends sooner."""
    window = json.loads(program.metadata[GENERATION_KEY])["window_frames"]
    if len(features) == 1 or features.shape[-1] <= window or options.get("language"):
        return None
    first = {**options, "max_new_tokens": 0, "return_timestamps": False}
    prompts = _core.generate(program._core, _array(features[..., :window]), None, None, as_json(first), None).sequences
    return torch.from_numpy(prompts)[:, :-1]  # without the token that forbids timestamps


def _transcripts(result: _core.Generation, options: Mapping[str, Any]) -> Any:
    """A speech model's own `generate` leaves out the prompt and the end token."""
    end = options["eos_token_id"]
    rows = [torch.tensor(row[:-1] if row[-1:] == [end] else row, dtype=torch.int64) for row in result.new_tokens]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=options["pad_token_id"])


def generate(
    model: Any,
    program: Program,
    /,
    inputs: Any = None,
    generation_config: Any = None,
    *,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    stopping_criteria: Any = None,
    streamer: Any = None,
    tokenizer: Any = None,  # for stop_strings, and the program has its own
    **given: Any,
) -> Any:
    is_speech = hasattr(model, "detect_language")
    inputs = given.pop(model.main_input_name, None) if inputs is None else inputs
    options = _options(model, generation_config, given, is_speech)
    _refuse_what_is_lacking(options, is_speech)
    first, count = options.pop("bos_token_id"), options.pop("num_return_sequences") or 1
    if inputs is None and (first is None or model.config.is_encoder_decoder):
        raise InputError(f"generate() needs {model.main_input_name}.")
    inputs = torch.tensor([[first]]) if inputs is None else inputs
    if is_speech and decoder_input_ids is None:
        decoder_input_ids = _speech_prompts(program, inputs, options)
    prompt = _prompt(model, inputs, decoder_input_ids, options)
    if options["max_new_tokens"] is None and options["max_length"] is None:
        limit = getattr(model.config, "max_position_embeddings", None) or 2**31
        options["max_length"] = _USUAL_NEW_TOKENS if is_speech else min(prompt.shape[1] + _USUAL_NEW_TOKENS, limit)

    listener = None
    if streamer is not None or stopping_criteria:
        if is_speech or len(inputs) * count * (options["num_beams"] or 1) > 1:
            raise _unsupported("a streamer and stopping_criteria for speech, beams or several rows")
        listener = _listener(prompt, streamer, stopping_criteria)
    source = _array(inputs.repeat_interleave(count, 0))
    mask, start = (
        None if tensor is None else _array(tensor.repeat_interleave(count, 0))
        for tensor in (attention_mask, decoder_input_ids)
    )
    try:
        result = _core.generate(program._core, source, mask, start, as_json(options), listener)
    finally:
        if streamer is not None:  # another thread may be waiting on it
            streamer.end()
    sequences = _transcripts(result, options) if is_speech else torch.from_numpy(result.sequences)
    if not options["return_dict_in_generate"]:
        return sequences
    return (GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput)(sequences)
