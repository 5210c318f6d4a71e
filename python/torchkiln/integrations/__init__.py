"""Puts a program in the place of a `transformers` model, inside the libraries that call one."""

from collections.abc import Mapping
from typing import Any

from torchkiln._extras import is_transformer
from torchkiln.errors import InputError
from torchkiln.program import Program


def _model_in(target: Any) -> Any:
    holder: Any = target if hasattr(target, "modules") else getattr(target, "model", None)
    found = [module for module in holder.modules() if is_transformer(module)] if hasattr(holder, "modules") else []
    if not found:
        raise InputError(
            "drop_in() takes a transformers model or pipeline, or a sentence-transformers model, but found no "
            f"transformers model in a {type(target).__name__}."
        )
    if not set(found) <= set(found[0].modules()):
        raise InputError(f"This {type(target).__name__} has several transformers models. Call drop_in() on each.")
    return found[0]


def drop_in(
    target: Any, program: Program | None = None, *, example: Mapping[str, Any] | None = None, **options: Any
) -> Program:
    """Makes a Hugging Face model run on Kiln, in place, and frees PyTorch's copy of its weights.

    The model's `forward` becomes the program, and its `generate` Kiln's decoding loop. Whatever else would read the
    weights, such as training or `save_pretrained`, then raises an error. If this call fails, nothing has changed.

    Args:
        target: A `transformers` pipeline or model, a `SentenceTransformer`, a `CrossEncoder`, or another module that
            holds one `transformers` model.
        program: One that was compiled from this model, perhaps loaded from a file. It must agree with the model on an
            example, unless the model is on the meta device. By default the model is compiled here.
        example: The keyword arguments of one call, for a model whose inputs Kiln cannot tell. Every size may vary.
        options: Those of `torchkiln.compile`, such as `precision`, `threads` and `cache_length`.

    Returns:
        The program, which can be saved for next time.
    """
    model = _model_in(target)
    if program is not None and not isinstance(program, Program):
        raise InputError(f"drop_in() takes a Program from compile() or load(), but got a {type(program).__name__}.")
    if program is not None and options:
        raise InputError(f"The program is already compiled, so {', '.join(options)} cannot be chosen here.")
    from torchkiln.integrations import programs, replacing

    replacing.check_replaceable(model)
    named = programs.describe(target, model, example)
    if program is None:
        # The modules that hold a model, such as a cross-encoder, never generate.
        is_held = target is not model and hasattr(target, "modules")
        program = programs.compiled(
            named, {"cache_length": 0} | options if is_held and model.can_generate() else options
        )
    else:
        programs.check_match(named, program)
    replacing.replace(model, program)
    return program
