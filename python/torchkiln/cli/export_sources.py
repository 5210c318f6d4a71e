"""What `kiln export` writes its files from."""

import argparse
from typing import Any

from torchkiln import models
from torchkiln._extras import need
from torchkiln.cli import compiling, model_options, trainers
from torchkiln.example import Method
from torchkiln.exporting.source import Reduction, Source, Training
from torchkiln.models.named import NamedModel
from torchkiln.program import CompiledMethod, Program
from torchkiln.training.compiler import CLASSIFY
from torchkiln.training.optimizers import Optimizer
from torchkiln.verify.calls import copy_of


def _with_labels(example: Method) -> Method:
    """BatchNorm cannot train on one value, so a batch of one becomes two."""
    torch = need("torch", "Training")
    from torchkiln.capture.tracing import example_call

    args, kwargs = example_call(example)
    batch = len((*args, *kwargs.values())[0])
    if batch == 1 and example.dynamic_shapes is None and len(args) == 1 and not kwargs:
        args, batch = (torch.cat([args[0], args[0].flip(-1)]),), 2
    shapes = example.dynamic_shapes
    labels = torch.zeros(batch, dtype=torch.int64)
    if isinstance(shapes, torch.export.ShapesCollection):
        shapes[labels] = {axis: dim for axis, dim in (shapes[args[0]] or {}).items() if axis == 0}
    elif shapes is not None:
        shapes = "auto"
    return Method((*args, labels), kwargs, shapes)


def _reduction(options: argparse.Namespace, named: NamedModel | None, example: Method | None) -> Reduction | None:
    def batches(program: Program, method: CompiledMethod) -> tuple[Any, Method]:
        return compiling.batches_for(compiling.CompiledModel(program, {}, named, example), options, method)

    return None if options.precision == "fp32" else Reduction(options.precision, options.max_error, batches)


def source_for(name: str, suffixes: list[str], options: argparse.Namespace) -> Source:
    optimizer = options.optimizer and Optimizer(options.optimizer, options.lr, options.momentum, options.weight_decay)
    training = Training(None if options.loss == "own" else CLASSIFY, optimizer) if options.train else None
    models.check_seeded(name, options.seeded)
    if models.is_file(name):
        model_options.refuse_for_captured(name, options, "shape", "task", "cache_length")
        reduction = _reduction(options, None, None)
        return Source(
            name, Method(None), None, training, reduction=reduction, suffixes=suffixes, max_size=options.max_size
        )
    named = compiling.open_named(name, options.task, not options.seeded, options.train, options.precision)
    from torchkiln.models import examples  # needs PyTorch, which a file does not

    example = examples.example_for(named, "forward", options.shape, {})
    if training and options.loss is None:
        scores = trainers.scores_for(copy_of(named.module)[0], example)
        training = training if scores is not None and scores.shape[1] > 1 else Training(None, optimizer)
    if training and training.loss:
        example = _with_labels(example)
    named.module.train(options.train)
    return Source(
        named.module if training else named,
        example,
        training=training,
        metadata={"source": name, **named.metadata},
        reduction=_reduction(options, named, example),
        cache_length=options.cache_length,
        suffixes=suffixes,
        max_size=options.max_size,
    )
