"""Compiles the trainer for `kiln train` and `kiln compile --train`."""

import argparse
import copy
from typing import Any

from torchkiln import _core, compiler, models
from torchkiln._extras import is_transformer
from torchkiln._stages import log
from torchkiln.cli import compiling, model_options, resuming, terminal, text_training, training_options
from torchkiln.data import image_formats, image_probing, labels
from torchkiln.errors import FileError, InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.specs import ShapeOption
from torchkiln.training.compiler import CLASSIFY, compile_training
from torchkiln.training.datasets import Data
from torchkiln.training.optimizers import Optimizer, kind_of
from torchkiln.training.texts import Texts
from torchkiln.training.trainer import Trainer

_USUAL_IMAGE = (3, 224, 224)


def _example(named: NamedModel, options: argparse.Namespace, data: Data | None) -> Method:
    """A model that brings its own image size keeps it; any other takes the data as they are."""
    from torchkiln.models import examples

    shapes = options.shape
    if data and not shapes and not (data.holds_images and named.example):
        is_whole = not data.holds_images and getattr(data.samples, "dtype", None) in ("int32", "int64")
        shapes = [ShapeOption(None, (2, *(data.sample_shape or _USUAL_IMAGE)), "int64" if is_whole else "float32")]
    return examples.example_for(named, "forward", shapes, {})


def scores_for(module: Any, example: Method) -> Any:
    """The module's first result if that is a row of scores for each sample, and else None."""
    import torch

    from torchkiln.capture.diagnosis import explain
    from torchkiln.capture.tracing import example_call
    from torchkiln.training.classifiers import scores_of

    args, kwargs = copy.deepcopy(example_call(example))
    try:
        with torch.no_grad():
            scores = scores_of(module(*args, **kwargs))
    except Exception as error:  # whatever the user's model raises
        raise explain("forward", error) from error
    return scores if isinstance(scores, torch.Tensor) and scores.dim() == 2 else None


def _classes_wanted(options: argparse.Namespace, data: Data | None, present: int) -> int | None:
    """None if the model's own head will do."""
    if data is None or data.classes is None:
        return None if options.classes in (None, present) else int(options.classes)
    if options.classes is not None and options.classes < len(data.classes):
        raise InputError(f"--classes is {options.classes}, but the data have {len(data.classes)} class folders.")
    wanted = options.classes or len(data.classes)
    return None if wanted == present else wanted


def _choose_parameters(named: NamedModel, options: argparse.Namespace, fresh: list[str]) -> None:
    """Puts the model in training mode. `fresh` are its parameters that start from nothing."""
    from torchkiln.models import adapters, tuning
    from torchkiln.training import classifiers

    present = dict(named.module.named_parameters())
    fresh = [name for name in fresh if name in present]
    if options.lora:
        if options.trainable or not is_transformer(named.module):
            raise InputError("--lora applies only to an hf: model from transformers, and not with --trainable.")
        # peft's own forward() has its parameters in another order.
        named.example = named.example and tuning.by_keywords(named.module, named.example)
        named.module = adapters.with_lora(named.module, options.lora, fresh, options.seed or 0, named.revision).train()
        return
    named.module.train()
    if options.trainable:
        classifiers.train_only(named.module, options.trainable)
    if frozen := [name for name in fresh if not present[name].requires_grad]:
        raise InputError(f"--trainable leaves out '{frozen[0]}', which is new and so would stay random.")


def _compile_for_text(named: NamedModel, options: argparse.Namespace, texts: Texts | None) -> Trainer:
    if options.shape:
        raise InputError("--shape does not apply to text, which may have any length.")
    _choose_parameters(named, options, text_training.fit_to_texts(named, options, texts))
    named.metadata |= {"source": options.model} | labels.as_metadata(named.classes)
    rate = Optimizer.lr if options.seeded else text_training.usual_rate(named)
    with terminal.working(f"Compiling {options.model}"):
        return compile_training(named, cache_length=options.cache_length, **training_options.settings(options, rate))


def _compile_named(options: argparse.Namespace, data: Data | None) -> Trainer:
    texts = data if isinstance(data, Texts) else None
    if texts and not options.model.startswith("hf:"):
        raise InputError(f"Training on text needs an hf: model with a tokenizer, and '{options.model}' is none.")
    task = options.task or (text_training.CLASSIFICATION if texts and texts.classes else None)
    named = compiling.open_named(options.model, task, not options.seeded, to_train=True)
    for key in (image_formats.KEY, labels.KEY, labels.SCORING_KEY):  # training decides these
        named.metadata.pop(key, None)
    if texts or (data is None and named.tokenizer is not None and named.labels and not options.shape):
        return _compile_for_text(named, options, texts)
    if options.cache_length is not None:
        raise InputError("--cache-length applies only to a language model that is trained on text.")
    import torch

    from torchkiln.capture.tracing import example_call
    from torchkiln.training import classifiers

    example = _example(named, options, data)
    args, kwargs = example_call(example)
    scores = scores_for(named.module, example)
    is_classifier = scores is not None
    if not is_classifier and options.classes:
        raise InputError(f"--classes needs a model that gives [batch, classes] scores, and '{named.name}' does not.")

    classes, fresh = named.classes if named.scoring == "softmax" else None, []
    if is_classifier and (wanted := _classes_wanted(options, data, scores.shape[1])):
        classes, fresh = None, classifiers.replace_head(named.module, scores.shape[1], wanted)
        log.warning("A new head with %d classes takes the place of the model's own: %s.", wanted, ", ".join(fresh))
        if is_transformer(named.module):
            named.module.config.num_labels = wanted
    _choose_parameters(named, options, [*fresh, *named.new_weights])

    is_image = bool(args) and image_formats.takes_images(args[0].shape[1:])
    image_format = image_probing.format_to_train(tuple(args[0].shape[1:]), named.preprocess) if is_image else None
    if is_classifier:
        if len(scores) == 1 and len(args) == 1 and not kwargs:  # BatchNorm cannot train on one value
            args = (torch.cat([args[0]] * 2),)
        args = (*args, torch.zeros(len(args[0]) if args else len(scores), dtype=torch.int64))
    with terminal.working(f"Compiling {options.model}"):
        return compile_training(
            named.module,
            args,
            kwargs,
            loss=CLASSIFY if is_classifier else None,
            dynamic_shapes=None if is_classifier else example.dynamic_shapes,
            metadata={"source": options.model, **named.metadata}
            | image_formats.as_metadata(image_format)
            | labels.as_metadata(None if data else classes),
            **training_options.settings(options),
        )


def _compile_file(options: argparse.Namespace) -> Trainer:
    """A checkpoint brings its own optimiser and precision, for the options to amend."""
    saved = _saved_settings(options.model)
    if saved is None:
        return compile_training(options.model, loss=CLASSIFY, **training_options.settings(options))
    optimizer, precision = saved
    kind, precision = options.optimizer or kind_of(optimizer), options.precision or precision
    amended = argparse.Namespace(**vars(options) | {"optimizer": kind, "precision": precision})
    trainer = compile_training(options.model, loss=CLASSIFY, **training_options.settings(amended))
    if kind != kind_of(optimizer):
        chosen = trainer._core.optimizer()
        group = chosen.groups[0]
        group.parameters = [name for old in optimizer.groups for name in old.parameters]
        optimizer.kind, optimizer.groups = chosen.kind, [group]
    trainer._core.set_optimizer(resuming.with_given_numbers(optimizer, options))
    return trainer


def _saved_settings(path: str) -> tuple[_core.Optimizer, str] | None:
    try:
        saved = compiler.load(path, 1, data_parallel=False)
    except FileError:  # another format, or a fault that compiling names
        return None
    if not isinstance(saved, Trainer):
        return None
    return saved._core.optimizer(), saved.metadata.get("kiln:precision", "fp32")


def compile_trainer(options: argparse.Namespace, data: Data | None = None) -> Trainer:
    models.check_task(options.model, options.task)
    models.check_seeded(options.model, options.seeded)
    if not models.is_file(options.model):
        return _compile_named(options, data)
    model_options.refuse_for_captured(options.model, options, "classes", "trainable", "lora", "shape", "cache_length")
    with terminal.working(f"Compiling {options.model}"):
        return _compile_file(options)
