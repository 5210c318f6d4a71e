"""From a model, a loss and an optimiser to a trainer."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torchkiln import _core, _heap, _options, models
from torchkiln._extras import is_transformer, need
from torchkiln._stages import Stages, log
from torchkiln.data import text
from torchkiln.defaults import IGNORED
from torchkiln.errors import CaptureError, InputError, UnsupportedError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.training import data_parallel as parallel
from torchkiln.training.following import Follower
from torchkiln.training.memory import limit_memory
from torchkiln.training.optimizers import Optimizer, TorchOptimizer, describe_plain
from torchkiln.training.trainer import Trainer

if TYPE_CHECKING:
    from torchkiln.models.tuning import Tuning

CLASSIFY = "classify"


def _training_options(
    optimizer: Any,
    names: Mapping[int, str] | None,
    max_grad_norm: float | None,
    accumulation_steps: int,
    may_step_itself: bool = False,
) -> tuple[_core.TrainingOptions, TorchOptimizer | None]:
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InputError(f"max_grad_norm is {max_grad_norm!r}, but must be above zero.")
    if not isinstance(accumulation_steps, int) or not 1 <= accumulation_steps < 2**31:
        raise InputError(f"accumulation_steps is {accumulation_steps!r}, but must be a whole number from 1 up.")
    followed = (
        None
        if optimizer is None or isinstance(optimizer, Optimizer)
        else TorchOptimizer(optimizer, names, may_step_itself)
    )
    described = followed.describe(_core.Optimizer()) if followed else describe_plain(optimizer or Optimizer())
    described.max_gradient_norm = max_grad_norm or 0.0
    described.accumulation_steps = accumulation_steps
    options = _core.TrainingOptions(described)
    if followed:
        followed.hand_over_state(options)
    return options, followed


def _is_plain_cross_entropy(loss: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and type(loss) is torch.nn.CrossEntropyLoss:
        return (loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing) == (None, IGNORED, "mean", 0.0)
    return torch is not None and loss is torch.nn.functional.cross_entropy


def _note_already_captured(what: str, example: Method, loss: Any) -> None:
    if loss is not None or example.dynamic_shapes is not None:
        raise InputError(
            f"{what} is already captured, so this loss= or dynamic_shapes= cannot apply. "
            "Pass the nn.Module, or export a model that returns its loss."
        )
    if not what.endswith(".kiln'"):
        log.warning(
            "%s trains in the mode that it was exported in: after .eval(), it has no dropout and BatchNorm is frozen. "
            "Export has also dropped any custom autograd.Function's backward.",
            what,
        )


def _loss_after_capture(what: str, example: Method, loss: Any, summarize: Any) -> _core.AddedLoss:
    """A captured graph can be given only a loss that Kiln writes itself."""
    added = _core.AddedLoss.CLASSIFY_IF_SCORES if loss == CLASSIFY else _core.AddedLoss.NONE
    if _is_plain_cross_entropy(loss):
        added = _core.AddedLoss.CROSS_ENTROPY
    _note_already_captured(what, example, loss if added is _core.AddedLoss.NONE or summarize else None)
    return added


def _follower(
    core: _core.Trainer,
    optimizer: TorchOptimizer | None,
    model: Any,
    captured: Any,
    example: Method,
    loss: Any,
    summarize: Any,
) -> Follower:
    from torchkiln.capture.custom_backward import RegisteredHooks
    from torchkiln.capture.training import capture_training, parameter_names
    from torchkiln.training.recapture import Recapture

    torch, names = sys.modules["torch"], parameter_names(model, loss)
    if not isinstance(model, torch.nn.Module):
        return Follower(core, optimizer, {names[id(p)]: p for p in model.parameters() if id(p) in names})
    held = [*model.parameters(), *(loss.parameters() if isinstance(loss, torch.nn.Module) else ())]
    parameters = {names[id(parameter)]: parameter for parameter in held}
    hooks = RegisteredHooks(model).check
    if all(parameter.requires_grad for parameter in held) and not any(captured.steps_by_requires_grad):
        return Follower(core, optimizer, parameters, check_hooks=hooks)
    recapture = Recapture(model, parameters, captured, lambda alive: capture_training(alive, example, loss, summarize))
    return Follower(core, optimizer, parameters, recapture.check, hooks)


def _opened(
    model: Any, given: Method, loss: Any, tokenizer: Any, cache_length: int | None
) -> tuple[Any, Method, "Tuning"]:
    """The module, its example, and what a model that Kiln knows brings besides."""
    from torchkiln.models import adapters, tuning

    named = model if isinstance(model, NamedModel) else None
    if isinstance(model, str):
        named = models.describe(model, to_train=True)
        named.module.train()
    elif is_transformer(model):
        named = tuning.describe_module(model, given)
    example = models.training_example(named, given, with_labels=loss is not None) if named else given
    is_own = given.args is None and given.kwargs is None
    found = tuning.tuning_of(named, example, loss is not None, is_own, cache_length) if named else tuning.Tuning()
    if cache_length is not None and not (named and named.generation_methods):
        raise InputError("cache_length applies only to a Hugging Face language model that is yet to be captured.")
    module = named.module if named else model
    found.metadata = models.metadata_of(module) | adapters.metadata_of(module) | found.metadata
    found.metadata |= text.as_metadata(tokenizer)
    return module, example, found


def _compile_captured(
    model: Any, methods: Any, for_generate: Mapping[str, Method], training: _core.TrainingOptions, options: Any
) -> _core.Trainer:
    """The methods for `generate` only make it faster, so the model compiles without them if it must."""
    if not for_generate or len(methods) == 1:
        return _core.compile_training(methods, training, options)
    from torchkiln import capture
    from torchkiln.capture.eager import evaluating

    try:
        with evaluating(model):
            more = capture.capture_methods(model, Method(None), for_generate)
        return _core.compile_training(methods + more, training, options)
    except (CaptureError, UnsupportedError) as error:
        core = _core.compile_training(methods, training, options)
        log.warning("The KV cache is left out, so generate() will read every token at each step. %s", error)
        return core


def compile_training(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any, Any], Any] | str | None = None,
    optimizer: Any = None,
    dynamic_shapes: Any = None,
    max_grad_norm: float | None = None,
    accumulation_steps: int = 1,
    memory_limit: int | None = None,
    summarize: Callable[[Any], Any] | None = None,
    data_parallel: bool | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    tokenizer: Any = None,
    cache_length: int | None = None,
    metadata: Mapping[str, str] | None = None,
    winograd: bool = True,
    seed: int | None = None,
    verify: bool = True,
    dump: str | os.PathLike[str] | None = None,
) -> Trainer:
    """Compiles a whole training step. Each module trains in the mode that it is in now.

    Args:
        model: As for `torchkiln.compile`. A model given by name is put in training mode.
        args: Example positional arguments. With `loss`, the last one is the target. A module from
            `transformers` or `peft` needs none, and then takes `labels` for its own loss.
        kwargs: Example keyword arguments.
        loss: A function of the model's result and the target. Without it, the model's first result is the loss.
            "classify" is cross-entropy that needs no PyTorch, with the best class as the second result.
        optimizer: A `torch.optim` optimiser over the model's parameters, or a `torchkiln.Optimizer`. SGD, Adam and
            AdamW are compiled into the step. By default, plain SGD at a rate of 0.001.
        dynamic_shapes: As for `torchkiln.compile`. Without it, the batch size may vary and nothing else.
        max_grad_norm: Clips as `torch.nn.utils.clip_grad_norm_` does, before each update.
        accumulation_steps: Updates once in this many steps, with the mean of their gradients.
        memory_limit: The most bytes that `Trainer.memory_needed` may be for the example. The backward pass
            recomputes what it must for that.
        summarize: A function of the model's result that `step` and `evaluate` return in its place. Without `loss`,
            it must keep the loss first. A language model that is given no example returns only its loss.
        data_parallel: Whether to average gradients over `torch.distributed`'s processes. By default, if there are any.
        precision: With "bf16", products round their operands on a CPU that multiplies bfloat16, as under autocast,
            and `to_program` gives bfloat16 weights. The trained parameters stay float32. "int8" and "int4" hold the
            frozen weights in that format, and so does "bf16" for a model with adapters.
        tokenizer: From `transformers`, for the program to keep. By default, the one that came with the model.
        cache_length, threads, metadata, winograd, seed, verify, dump: As for `torchkiln.compile`.
    """
    stages = Stages(dump)
    options = _options.compile_options(_options.run_options(threads, winograd), stages, metadata, seed)
    _core.precision_named(str(precision))
    if precision == "bf16" and not _core.has_bf16_products():
        log.warning("This CPU has no bfloat16 products, so the steps will multiply in float32.")
    example = Method(args, kwargs, dynamic_shapes)
    if models.is_file(model):
        if cache_length is not None:
            raise InputError(f"'{model}' is already captured, so cache_length cannot apply.")
        options.metadata = text.as_metadata(tokenizer) | options.metadata
        training, followed = _training_options(optimizer, None, max_grad_norm, accumulation_steps)
        training.loss = _loss_after_capture(f"'{model}'", example, loss, summarize)
        training.precision = _core.precision_named(precision)
        limit_memory(training, memory_limit, example)
        core = _core.compile_training_file(os.fspath(model), training, options)
        follower = Follower(core, followed)
    else:
        torch = need("torch", "Compiling a PyTorch model")
        from torchkiln.capture.audit import Capture
        from torchkiln.capture.serialize import serialize
        from torchkiln.capture.training import capture_training, parameter_names
        from torchkiln.training import classifiers
        from torchkiln.verify.replay import replay_training

        by_name, has_example = isinstance(model, str), example.args is not None or example.kwargs is not None
        if memory_limit is not None and not (has_example or isinstance(model, torch.export.ExportedProgram)):
            raise InputError(
                "memory_limit holds for the example's sizes, so give your largest batch as the example: "
                "compile_training(model, kwargs=batch, dynamic_shapes='auto', memory_limit=...)."
            )
        model, example, brought = _opened(model, example, loss, tokenizer, cache_length)
        options.metadata = brought.metadata | options.metadata
        if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
            raise InputError(
                "The model must be an nn.Module, an ExportedProgram, a file or a model's name, "
                f"but is a {type(model).__name__}."
            )
        training, followed = _training_options(
            optimizer,
            None if by_name else parameter_names(model, loss),
            max_grad_norm,
            accumulation_steps,
            may_step_itself=True,
        )
        if isinstance(model, torch.nn.Module):
            if loss == CLASSIFY:
                loss, summarize = classifiers.cross_entropy, summarize or classifiers.best_class
            summarize = summarize or brought.summarize
            methods = capture_training(model, example, loss, summarize, brought.prediction)
        else:
            training.loss = _loss_after_capture("An ExportedProgram", example, loss, summarize)
            methods, training.same_in_both_modes = Capture([serialize("step", model)]), True
        stages.finished("capture")
        training.precision = _core.precision_named(precision)
        limit_memory(training, memory_limit, example)
        core = _compile_captured(model, methods, brought.generation_methods, training, options)
        if verify and isinstance(model, torch.nn.Module):
            replay_training(methods)
            stages.finished("verify")
        follower = (
            Follower(core, followed) if by_name else _follower(core, followed, model, methods, example, loss, summarize)
        )
    _heap.release_freed()
    parallel.join(core, data_parallel)
    return Trainer(core, follower)
