"""What a trainer is compiled from: a model, its example with labels, and the calls of the program that it will give."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from torchkiln import defaults
from torchkiln._extras import is_transformer
from torchkiln.capture.eager import evaluating
from torchkiln.capture.tracing import example_call, positional_parameters
from torchkiln.data import labels as class_names
from torchkiln.example import Method
from torchkiln.models import adapters
from torchkiln.models.named import NamedModel


@dataclasses.dataclass
class Tuning:
    """What a `transformers` or `peft` model adds to a trainer."""

    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    # The example for `predict`, where that is not the step's own.
    prediction: Method | None = None
    generation_methods: dict[str, Method] = dataclasses.field(default_factory=dict)
    summarize: Callable[[Any], Any] | None = None


def _by_name(model: Any, example: Method) -> dict[str, Any]:
    args, kwargs = example_call(example)
    return dict(zip(positional_parameters(model), args, strict=False)) | kwargs


def describe_module(model: Any, given: Method) -> NamedModel | None:
    """With the tokenizer that lies beside its weights. None if it is given inputs that Kiln knows nothing of."""
    from torchkiln.models import hub

    inner = adapters.transformer_of(model)
    has_example = given.args is not None or given.kwargs is not None
    if has_example and not (
        type(inner).__module__.startswith("transformers.") and inner.main_input_name in _by_name(model, given)
    ):
        return None
    return hub.describe_module(model)


def by_keywords(model: Any, example: Method, left_out: Collection[str] = ()) -> Method:
    arguments, shapes = _by_name(model, example), example.dynamic_shapes
    if isinstance(shapes, tuple | list):
        shapes = dict(zip(arguments, shapes, strict=False))
    if isinstance(shapes, Mapping):
        shapes = {name: sizes for name, sizes in shapes.items() if name not in left_out}
    return Method((), {name: value for name, value in arguments.items() if name not in left_out}, shapes)


def _loss_alone(results: Any) -> Any:
    return type(results)(loss=results.loss) if hasattr(results, "loss") else results[:1]


def _decoder_default(model: Any, given: Mapping[str, Any]) -> dict[str, defaults.Default]:
    """How the model itself makes its decoder's input from labels, if that is the usual shift. mBART's is not."""
    seen: list[Any] = []
    labels = torch.arange(5, 9).repeat(len(given["labels"]), 1)
    labels[0, 2:] = defaults.IGNORED
    arguments = {name: value for name, value in given.items() if not name.startswith("decoder_")} | {"labels": labels}
    decoder = adapters.transformer_of(model).get_decoder()
    watching = decoder.register_forward_pre_hook(
        lambda _, __, kwargs: seen.append(kwargs.get("input_ids")), with_kwargs=True
    )
    with watching, evaluating(model), torch.no_grad(), contextlib.suppress(Exception):  # it may need that input too
        model(**arguments)
    if not seen or seen[0] is None or seen[0].shape != labels.shape:
        return {}
    default = defaults.Default(int(seen[0][0, -1]), "labels", (0, 1), first=int(seen[0][0, 0]))
    is_usual = default.beside(labels, "int64").tolist() == seen[0].tolist() and default.first not in labels
    return {"decoder_input_ids": default} if is_usual else {}


def tuning_of(
    named: NamedModel, example: Method, has_target: bool, is_own_example: bool, cache_length: int | None
) -> Tuning:
    """`has_target` says that the example's last positional argument is for a loss of the user's."""
    model, inner = named.module, adapters.transformer_of(named.module)
    tuning = Tuning(dict(named.metadata))
    if not is_transformer(model):
        return tuning
    tuning.metadata = class_names.as_metadata(named.classes) | tuning.metadata
    args, kwargs = example_call(example)
    given = _by_name(model, Method(args[: len(args) - has_target], kwargs))
    labels = {
        name for name in sys.modules["transformers"].utils.find_labels(type(inner)) if given.get(name) is not None
    }
    if "labels" in labels and "decoder_input_ids" in given:
        tuning.metadata |= defaults.as_metadata(
            defaults.from_metadata(tuning.metadata) | _decoder_default(model, given)
        )
    own = _by_name(model, named.example) if named.example else {}
    if named.generation_methods and given.keys() - labels - {"use_cache"} <= own.keys():
        tuning.prediction = named.example
        with evaluating(model):
            tuning.generation_methods = named.methods_to_generate(cache_length)
    elif labels and not has_target and (not inner.config.is_encoder_decoder or "decoder_input_ids" in given):
        tuning.prediction = by_keywords(model, example, labels)
    # The scores of every token are often larger than all else that a step holds.
    if labels and is_own_example and inner.can_generate():
        tuning.summarize = _loss_alone
    return tuning
