"""From a model, in any of the forms that Kiln takes, to a program."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchkiln import _core, _options, models
from torchkiln import precision as precisions
from torchkiln._extras import is_transformer, need
from torchkiln._stages import Stages, log
from torchkiln.errors import CaptureError, InputError, UnsupportedError
from torchkiln.example import Method
from torchkiln.program import Program
from torchkiln.training import data_parallel as parallel
from torchkiln.training.trainer import Trainer

if TYPE_CHECKING:
    from torchkiln.capture.eager import EagerCall


def compile(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    methods: Mapping[str, Any] | None = None,
    task: str | None = None,
    cache_length: int | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    calibration: Any = None,
    max_error: float | None = None,
    metadata: Mapping[str, str] | None = None,
    winograd: bool = True,
    low_memory: bool = False,
    seed: int | None = None,
    verify: bool = True,
    dump: str | os.PathLike[str] | None = None,
) -> Program:
    """Compiles a model for Kiln's engine. The weights are copied, and nothing of the caller's changes.

    Args:
        model: An `nn.Module`, an `ExportedProgram` or a dict of them by method name, the path of a .pt2 or .kiln
            file, or a name such as "torchvision:resnet18" or "hf:OWNER/NAME@REVISION".
        args: Example positional arguments. Only a module needs them, and not one from `transformers`.
        kwargs: Example keyword arguments.
        dynamic_shapes: As for `torch.export`, or "auto". Without it the program takes only the example's shapes.
        methods: Example arguments, or a `Method`, for each method to compile. They share weights and state.
        task: For an "hf:" model, what to use it for, such as "fill-mask". By default its configuration says.
        cache_length: How many tokens a Hugging Face language model's KV cache holds for `generate`. By default 2048,
            or the model's own limit if that is less; 0 for no cache.
        threads: By default KILN_THREADS, or else the cores that the process may use.
        precision: "bf16x3", "bf16", "fp16", "int8" or "int4". The error is logged, and is `program.precision_report`.
        calibration: For "int8" or "int4", typical batches: each a tensor, a tuple of arguments or a dict of keyword
            arguments. They make int8 static, and guide int4's rounding. A model that can `prepare` also takes texts,
            pictures and sounds, and any model the path of a file or a folder of samples.
        max_error: Keeps the most sensitive layers wider until the relative root mean square error on held-out
            calibration batches is within it. The report names them.
        metadata: Strings to keep with the program and its file.
        winograd: False convolves directly, which is slower and rounds a little less.
        low_memory: True keeps no Winograd transforms beside the weights, at some cost in speed.
        seed: For dropout and other random operators. By default each program draws its own when first called.
        verify: Runs a module's example twice in PyTorch and in the program, and raises CaptureError if they differ.
        dump: A folder to write the graph to after each stage.
    """
    stages = Stages(dump)
    options = _options.compile_options(_options.run_options(threads, winograd, low_memory), stages, metadata, seed)
    precisions.check(precision, calibration, max_error)
    example = Method(args, kwargs, dynamic_shapes)

    def at_precision(program: Program) -> Program:
        if precision == "fp32":
            return program
        name = program._main_method().name
        has_inputs = example.args is not None or example.kwargs is not None
        given = example if has_inputs else (methods or {}).get(name)
        return program.with_precision(precision, calibration, max_error=max_error, example=given, method=name)

    models.check_task(model, task)
    is_named = isinstance(model, str) and not models.is_file(model)
    if cache_length is not None and not (is_named or is_transformer(model)):
        raise InputError("cache_length applies only to a Hugging Face language model that is yet to be captured.")
    if models.is_file(model):
        if dynamic_shapes is not None or methods:
            raise InputError(f"'{model}' is already captured, so its shapes and methods cannot be chosen here.")
        return at_precision(Program(_core.compile_file(os.fspath(model), options)))
    need("torch", "Compiling a PyTorch model")

    has_example = args is not None or kwargs is not None or bool(methods)
    if is_named or (is_transformer(model) and (cache_length is not None or not has_example)):
        named = models.describe(model, task, precision=precision)
        model, example = named.module, example if methods else named.example_or(example)
        methods = {**(methods or {}), **named.methods_to_generate(cache_length)}
        options.metadata = {**named.metadata, **options.metadata}
    options.metadata = models.metadata_of(model) | options.metadata
    return at_precision(_compile_module(model, example, methods or {}, options, stages, verify))


def _compile_module(
    model: Any,
    example: Method,
    methods: Mapping[str, Any],
    options: _core.CompileOptions,
    stages: Stages,
    verify: bool,
) -> Program:
    from torchkiln.capture.eager import one_at_a_time
    from torchkiln.verify.replay import replay

    with one_at_a_time:  # another thread's replay would change the state that this one is reading
        core, calls = _compile_methods(model, example, methods, options, stages)
        if verify and calls:
            replay(core, calls)
            stages.finished("verify")
    return Program(core)


def _compile_methods(
    model: Any,
    example: Method,
    methods: Mapping[str, Any],
    options: _core.CompileOptions,
    stages: Stages,
) -> tuple[_core.Program, list["EagerCall"]]:
    """The methods that Kiln adds for `generate` only make it faster, so the model compiles without them if it must."""
    from torchkiln import capture
    from torchkiln.capture.wrappers import OtherModule

    added = {name: given for name, given in methods.items() if isinstance(given, OtherModule)}
    own = {name: given for name, given in methods.items() if name not in added}
    exported = capture.capture_methods(model, example, own, every_path=True)
    if added:
        try:
            both = exported + capture.capture_methods(model, Method(None), added)
            stages.finished("capture")
            return _core.compile(both, options), exported.calls
        except (CaptureError, UnsupportedError) as error:
            core = _core.compile(exported, options)
            log.warning("The KV cache is left out, so generate() will read every token at each step. %s", error)
            return core, exported.calls
    stages.finished("capture")
    return _core.compile(exported, options), exported.calls


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    winograd: bool = True,
    low_memory: bool = False,
    data_parallel: bool | None = None,
) -> Any:
    """Opens a .kiln file as a `Program` or, if it is a checkpoint, a `Trainer`. It needs no PyTorch."""
    core = _core.load(os.fspath(path), _options.run_options(threads, winograd, low_memory))
    if isinstance(core, _core.Program):
        return Program(core)
    parallel.join(core, data_parallel)
    return Trainer(core)
