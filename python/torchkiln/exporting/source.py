"""A model captured once, from which any number of files can be written."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchkiln import _core, _options, _seeds, models
from torchkiln import precision as precisions
from torchkiln._extras import is_transformer, need
from torchkiln._stages import Stages, log
from torchkiln.errors import CaptureError, InputError, UnsupportedError
from torchkiln.example import Method
from torchkiln.exporting.targets import FORMATS
from torchkiln.models.named import NamedModel
from torchkiln.program import CompiledMethod, Program
from torchkiln.training.compiler import CLASSIFY, _loss_after_capture, _training_options, compile_training
from torchkiln.training.trainer import Trainer

if TYPE_CHECKING:
    from torchkiln.capture.audit import Capture

# The batches that a .pte file is planned for, unless the user says. A generator's scores are large.
_ROWS = 8
_GENERATOR_ROWS = 3
# The formats that run only the chosen side of a branch. The others compute both, which the sizes may not allow.
_BRANCHING = {".kiln", ".onnx", ".mlir", ".vmfb"}


@dataclass(frozen=True)
class Training:
    """Without an optimiser, the step returns gradients."""

    loss: Callable[[Any, Any], Any] | str | None = None
    optimizer: Any = None
    max_grad_norm: float | None = None


@dataclass(frozen=True)
class Reduction:
    """How the model is brought to a narrower precision."""

    precision: str
    max_error: float | None
    # For one of the float32 program's methods: the calibration and the example, as `with_precision` takes them.
    batches: Callable[[Program, CompiledMethod], tuple[Any, Any]]


class Source:
    def __init__(
        self,
        model: Any,
        example: Method,
        methods: Mapping[str, Any] | None = None,
        training: Training | None = None,
        metadata: Mapping[str, str] | None = None,
        seed: int | None = None,
        verify: bool = True,
        reduction: Reduction | None = None,
        cache_length: int | None = None,
        suffixes: Collection[str] = (),
        max_size: int | None = None,
    ) -> None:
        """`model` may also be a `NamedModel` for inference. `suffixes` are those of the files to be written."""
        if training and (reduction or cache_length is not None):
            raise InputError("A training step takes neither a precision nor a cache_length.")
        if max_size is not None and not (isinstance(max_size, int) and 0 < max_size < 2**31):
            raise InputError(f"max_size is {max_size!r}, but must be a whole number from 1 to 2^31 - 1.")
        self._max_size = max_size
        self._verify = verify
        self._reduction = reduction
        self._cache_length = cache_length
        self._suffixes = {suffix.lower() for suffix in suffixes}
        self._by_name = isinstance(model, str)
        self._named = model if isinstance(model, NamedModel) else None
        own: dict[str, str] = {}
        is_named = self._by_name and not models.is_file(model)
        has_example = example.args is not None or example.kwargs is not None or bool(methods)
        if is_named and training:
            model, example, own = models.open_for_training(model, example, with_labels=training.loss is not None)
        elif is_named or (not training and is_transformer(model) and (cache_length is not None or not has_example)):
            self._named = models.describe(model, precision=reduction.precision if reduction else "fp32")
        if self._named:
            model, example, own = self._named.module, self._named.example_or(example), self._named.metadata
        elif cache_length is not None:
            raise InputError("cache_length applies only to a Hugging Face language model that is yet to be captured.")
        metadata = {**models.metadata_of(model), **own, **(metadata or {})}
        if isinstance(model, Trainer | Program) and training:
            raise InputError(
                f"A {type(model).__name__} cannot be exported for training. Export the model, or a checkpoint's file."
            )
        # What the caller gave, or the module that it names.
        self.original = model.to_program() if isinstance(model, Trainer) else model
        self.example = example
        self.methods = methods
        self.training = training
        self._stages = Stages()
        seed = _seeds.spare() if seed is None and training else seed  # a step's file and its check must agree
        self._options = _options.compile_options(_options.run_options(1, True), self._stages, metadata, seed)

    @property
    def is_module(self) -> bool:
        """Whether it is still to be captured."""
        return "torch" in sys.modules and isinstance(self.original, sys.modules["torch"].nn.Module)

    def example_for(self, method: str) -> Method | None:
        """None if nothing gives that method's inputs."""
        example = (self.methods or {}).get(method, self.example)
        example = example if isinstance(example, Method) else Method(example)
        if example.args is None and example.kwargs is None and not (self.training and self.training.loss):
            example = Method(*getattr(self.original, "example_inputs", None) or (None,))
        return None if example.args is None and example.kwargs is None else example

    @functools.cached_property
    def model(self) -> _core.Model:
        """What the files hold."""
        model = self._reduced(self._reduction) if self._reduction else self.unreduced
        return model if self._max_size is None else _core.with_max_size(model, self._max_size)

    def _reduced(self, reduction: Reduction) -> _core.Model:
        program = Program(self.unreduced.to_program(_options.run_options(None, False, low_memory=True)))
        method = program.methods.get("forward") or next(iter(program.methods.values()))
        precision, (calibration, example) = reduction.precision, reduction.batches(program, method)
        formats = list({FORMATS[suffix] for suffix in self._suffixes & FORMATS.keys()})
        reduced = precisions.reduce(
            program._core, method.signature, precision, calibration, example, reduction.max_error, formats
        )
        self._stages.finished(f"reduce to {precision}")
        return _core.Model(reduced)

    @functools.cached_property
    def unreduced(self) -> _core.Model:
        """Optimised, and with its backward pass if it is for training. It reads a module's weights where they lie."""
        imported = self._imported()
        if not self.training:
            return imported.for_inference(self._options)
        if not self.is_module:
            what = f"'{self.original}'" if models.is_file(self.original) else "An ExportedProgram"
            imported = imported.with_loss(_loss_after_capture(what, self.example, self.training.loss, None))
        if self.training.optimizer is None:
            return imported.with_gradients(self._options)
        names = None
        if not (self._by_name or models.is_file(self.original)):
            from torchkiln.capture.training import parameter_names

            names = parameter_names(self.original, self.training.loss)
        options, _ = _training_options(self.training.optimizer, names, self.training.max_grad_norm, 1)
        return imported.with_optimizer(options, self._options)

    def trainer(self) -> Trainer:
        """For a .kiln file, which holds training as a checkpoint."""
        assert self.training
        trainer = compile_training(
            self.original,
            self.example.args,
            self.example.kwargs,
            dynamic_shapes=self.example.dynamic_shapes,
            metadata=self._options.metadata,
            seed=self._options.seed,
            verify=self._verify,
            **vars(self.training),
        )
        if trainer._core.optimizer().kind is _core.OptimizerKind.EXTERNAL:
            raise UnsupportedError(f"No file can hold this {type(self.training.optimizer).__name__}'s step.")
        return trainer

    def _imported(self) -> _core.Model:
        model = self.original
        if not (isinstance(model, Program) or models.is_file(model)):
            exported = self._captured()
            self._stages.finished("capture")
            imported = _core.Model.from_methods(exported, self._options)
            if self._verify and self.is_module:
                from torchkiln.verify.replay import replay_model

                replay_model(imported, exported.calls)
                self._stages.finished("verify")
            return imported
        what = "A Program" if isinstance(model, Program) else f"'{model}'"
        if self.example.dynamic_shapes is not None or self.methods:
            raise InputError(f"{what} is already captured, so its shapes and methods cannot be chosen here.")
        if isinstance(model, Program):
            return _core.Model(model._core)
        return _core.Model.from_file(os.fspath(model), self.training is not None, self._options)

    def _captured(self) -> "Capture":
        need("torch", "Exporting a PyTorch model")
        from torchkiln.capture.custom_backward import refusing_custom_backward

        if self._named:
            return self._captured_with_cache(self._named)
        if not (self.training and self.is_module):
            return self._capture(self.original, self.example)
        step = self.step_of(self.original, self.training.loss)
        with refusing_custom_backward(step, self.original):
            return self._capture(step, self.example, for_training=True)

    def _capture(self, model: Any, example: Method, for_training: bool = False) -> "Capture":
        from torchkiln.capture import capture_methods
        from torchkiln.capture.dynamic import tensors_of

        captured = capture_methods(model, example, self.methods, for_training, every_path=True)
        branching = next((call for call in captured.calls if call.other_examples), None)
        if branching is None or self._suffixes <= _BRANCHING:
            return captured
        kinds = " or ".join(sorted(self._suffixes - _BRANCHING))
        cause = f"{branching.name}() branches on a size, and a {kinds} file holds only the example's side"
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_of(branching.other_examples[0]))
        advice = "Export a second file from an example of that size, or write .kiln, .onnx or .vmfb for every side."
        try:
            captured = capture_methods(model, example, self.methods, for_training)
        except CaptureError as error:
            raise UnsupportedError(
                f"{cause}, but dynamic_shapes also asks for inputs such as {shapes}. Narrow it to one side, or use "
                f"Dim.AUTO. {advice}"
            ) from error
        log.warning("%s, so it will refuse inputs such as %s. %s", cause, shapes, advice)
        return captured

    def _captured_with_cache(self, named: NamedModel) -> "Capture":
        from torchkiln.capture import capture_methods
        from torchkiln.capture.bounds import bounded

        example, added = self.example, named.methods_to_generate(self._cache_length, self._suffixes != {".kiln"})
        if ".pte" in self._suffixes:
            example = bounded(named.module, example, _GENERATOR_ROWS if named.generation_methods else _ROWS)
            added = {name: bounded(named.module, given, 1) for name, given in added.items()}
        captured = self._capture(named.module, example)
        if self._cache_length and not added:
            raise UnsupportedError(f"'{named.name}' cannot be given a KV cache. Leave the cache's length out.")
        try:
            captured.extend(capture_methods(named.module, Method(None), added) if added else ())
        except (CaptureError, UnsupportedError) as error:
            if self._cache_length:
                raise
            log.warning("The KV cache is left out, so generate() will read every token at each step. %s", error)
        return captured

    def step_of(self, module: Any, loss: Any) -> Any:
        """The module whose first result is the loss."""
        from torchkiln.capture.tracing import example_call
        from torchkiln.capture.wrappers import MethodOf, WithLoss
        from torchkiln.training import classifiers

        if loss is None:
            return module if self.methods else MethodOf(module, "forward")
        args, _ = example_call(self.example)
        loss, summarize = (classifiers.cross_entropy, classifiers.best_class) if loss == CLASSIFY else (loss, None)
        if self.methods or not (callable(loss) and args):
            raise InputError(
                "loss= must be a function of the model's result and a target, which is the last positional example. "
                "With methods=, each method must return its own loss instead."
            )
        return WithLoss(module, loss, len(args) - 1, summarize)
