"""The keywords that `transformers` and its callers pass to any model, for a program that was compiled without them."""

from collections.abc import Collection, Mapping
from typing import Any

from torchkiln.errors import InputError
from torchkiln.structure import Output, Tree

# Each asks for the result's fields whose names end so.
_FIELDS = {"output_hidden_states": "hidden_states", "output_attentions": "attentions"}
# None stands for leaving one of these out.
_OPTIONAL = frozenset(
    (
        *("attention_mask", "token_type_ids", "position_ids", "inputs_embeds", "pixel_values", "pixel_mask", "labels"),
        *("decoder_input_ids", "decoder_attention_mask", "decoder_inputs_embeds", "head_mask"),
        *("encoder_outputs", "encoder_hidden_states", "encoder_attention_mask", "interpolate_pos_encoding"),
        *("cache", "past_key_values", "cache_position", "use_cache", "return_dict", *_FIELDS),
    )
)
_OF_GENERATE = ("cache", "past_key_values", "cache_position", "use_cache", "encoder_outputs")


def is_model_output(result: Tree) -> bool:
    """Whether the result is a `transformers.ModelOutput`, which is what tells that the library's conventions hold."""
    return str(result.get("type")).startswith("transformers.") and "keys" in result


def _has_fields(result: Tree, name: str) -> bool:
    return any(str(key).endswith(_FIELDS[name]) for key in result["keys"])


def _is_honoured(result: Tree, taken: Collection[str], name: str, value: Any) -> bool:
    if value is None:
        return name in _OPTIONAL
    if name == "attention_mask":  # only for sound: some text models make their own from the padding token
        return "input_values" in taken and getattr(value, "ndim", 0) == 2 and bool((value == 1).all())
    if name in _FIELDS:
        return value is _has_fields(result, name)
    if name == "logits_to_keep":
        return type(value) is int and value >= 0 and "CausalLM" in result["type"] and "loss" not in result["keys"]
    return (name == "return_dict" and isinstance(value, bool)) or (name == "use_cache" and value is False)


def _advice(result: Tree, name: str) -> str:
    if not is_model_output(result):
        return (
            " Its result is no transformers ModelOutput. For a sentence embedder's transformer alone, compile with "
            "task='feature-extraction'."
            if name == "return_dict"
            else ""
        )
    if name in _FIELDS:
        return f" For {name}={not _has_fields(result, name)}, set that in the model's config before compiling."
    if name in _OF_GENERATE:
        return " It neither takes nor gives a KV cache. For the model's generate(), use torchkiln.drop_in(model)."
    return " Compile it with an example that has this one too."


def check(method: str, taken: Collection[str], result: Tree, name: str, value: Any) -> None:
    """Refuses a keyword that the method lacks, unless it changes nothing or `applied` honours it."""
    if not (is_model_output(result) and _is_honoured(result, taken, name, value)):
        expected, advice = ", ".join(taken), _advice(result, name)
        raise InputError(f"{method}() was compiled without an argument '{name}'. It takes: {expected}.{advice}")


def applied(output: Any, keywords: Mapping[str, Any]) -> Any:
    """The result in the form that these checked keywords ask for."""
    if count := keywords.get("logits_to_keep"):
        fields = dict(output.items()) | {"logits": output.logits[:, -count:]}
        output = Output(output._type_name, fields) if isinstance(output, Output) else type(output)(**fields)
    if keywords.get("return_dict") is False:
        return output.values() if isinstance(output, Output) else output.to_tuple()
    return output
