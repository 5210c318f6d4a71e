"""The program for a model that a library has loaded: compiled for what its processors give, or checked against it."""

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from torchkiln import compiler, defaults, keywords
from torchkiln._torch_internals import pytree
from torchkiln.capture.eager import returning_no_cache
from torchkiln.capture.tracing import copied_call, example_call, positional_parameters
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models import adapters, formats, hub
from torchkiln.models.hub_files import Repository
from torchkiln.models.named import NamedModel
from torchkiln.program import Program

_PROCESSORS = ("tokenizer", "image_processor", "feature_extractor")
# The relative root mean square error past which a program is another model's: in float32, and in narrower formats.
_FLOAT32_ERROR = 1e-3
_NARROW_ERROR = 0.5


def _usual_example(named: NamedModel) -> Method:
    if named.example is None:
        raise InputError(f"Kiln cannot tell what inputs a {named.name} takes. Give drop_in() an example.")
    model, shapes = named.module, named.example.dynamic_shapes
    args, kwargs = pytree.tree_map(
        lambda tensor: tensor.to(model.dtype) if tensor.is_floating_point() else tensor, example_call(named.example)
    )
    # The pipeline for speech masks a batch's padding even where the feature extractor would not.
    if shapes.keys() == {"input_values"} and args[0].dim() == 2 and "attention_mask" in positional_parameters(model):
        kwargs["attention_mask"] = torch.ones_like(args[0], dtype=torch.int32)
        shapes = shapes | {"attention_mask": shapes["input_values"]}
        named.metadata |= defaults.as_metadata({"attention_mask": defaults.Default(1, "input_values", (0, 1))})
    return Method(args, kwargs, shapes)


def _with_processors(model: Any, processors: list[Any]) -> NamedModel:
    with tempfile.TemporaryDirectory() as folder, hub.quietly(transformers):
        for part in (model.config, *processors):
            part.save_pretrained(folder)
        named = hub.describe_transformer("The model", model, repository := Repository(folder))
        named.metadata |= formats.metadata_of(adapters.transformer_of(model), repository, named.tokenizer)
    return named


def describe(target: Any, model: Any, example: Mapping[str, Any] | None) -> NamedModel:
    """Going by the target's own processors, which need not be those of the model's repository."""
    processors = [found for name in _PROCESSORS if hasattr(found := getattr(target, name, None), "save_pretrained")]
    named = _with_processors(model, processors) if processors else hub.describe_module(model)
    named.name = type(model).__name__
    named.example = _usual_example(named) if example is None else Method((), dict(example), "auto")
    return named


def compiled(named: NamedModel, options: Mapping[str, Any]) -> Program:
    if named.module.device.type == "meta":
        raise InputError(f"This {named.name} is on the meta device, so it has no weights to compile. Give a program.")
    example, rest = named.require_example(), dict(options)
    rest["methods"] = named.methods_to_generate(rest.pop("cache_length", None))
    rest["metadata"] = {**named.metadata, **(rest.get("metadata") or {})}
    rest.setdefault("dynamic_shapes", example.dynamic_shapes)
    return compiler.compile(named.module, example.args, example.kwargs, **rest)


def _layout(output: Any) -> str:
    fields = (f"{key}{list(value.shape) if torch.is_tensor(value) else ''}" for key, value in output.items())
    return f"{type(output).__name__}({', '.join(fields)})"


def check_match(named: NamedModel, program: Program) -> None:
    """A program for another task or from other weights would run, and give answers that look right."""
    model = named.module
    if not keywords.is_model_output(program.method().signature.result):
        raise InputError(
            f"The program does not give a {named.name}'s output class. If it pools a sentence embedding, compile the "
            "transformer alone, with task='feature-extraction'."
        )
    if model.device.type == "meta":
        return
    args, kwargs = copied_call(named.require_example())
    taken = {spec.name for spec in program.inputs}
    given = dict(zip(positional_parameters(model), args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if name in taken or not torch.is_tensor(value)}
    try:
        got = program(**given)
    except InputError as error:
        raise InputError(f"The program does not take a {named.name}'s usual inputs. {error}") from None
    with torch.no_grad(), returning_no_cache(model, ((), given)):
        expected = model(**given, return_dict=True)
    # A pooler that the checkpoint lacks is random in the library, and left out of a program.
    fields = {key: value for key, value in expected.items() if key in got or key != "pooler_output"}
    if _layout(got) != _layout(type(expected)(**fields)):
        raise InputError(
            f"The program gives {_layout(got)}, but a {named.name} gives {_layout(expected)}. Compile it for this task."
        )
    ours, theirs = (pytree.tree_leaves(output)[0].double().nan_to_num(0, 0, 0) for output in (got, expected))
    is_exact = program.precision == "fp32" and model.dtype is torch.float32
    difference = (ours - theirs).norm() / theirs.norm()
    if difference > (_FLOAT32_ERROR if is_exact else _NARROW_ERROR):
        raise InputError(
            f"The program's results differ from this {named.name}'s by {difference:.1%}, so it has other weights. "
            "To use them all the same, build the model on the meta device."
        )
