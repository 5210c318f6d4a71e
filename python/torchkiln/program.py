"""A compiled model."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

from torchkiln import _arrays, _complex, _core, defaults
from torchkiln import precision as precisions
from torchkiln._arrays import Array
from torchkiln.data.preparation import TakesRawInputs
from torchkiln.errors import InputError
from torchkiln.profiles import Profile, profile_of
from torchkiln.signature import Signature
from torchkiln.specs import TensorSpec


def instruction_sets() -> list[str]:
    """The instruction sets that the engine can use on this CPU, the best last."""
    return _core.instruction_sets()


class CompiledMethod:
    """One method of a program. Call it as you would the model's."""

    def __init__(self, core: _core.Program, spec: _core.MethodSpec) -> None:
        self._core = core
        self.signature = Signature(spec, defaults.from_metadata(core.metadata()))
        self.name = spec.name
        self.inputs = self.signature.inputs
        self.outputs = self.signature.outputs
        self._run = functools.partial(core.run, spec.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.signature.call(self._run, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Program.method, (Program(self._core), self.name)

    def run_flat(self, tensors: Sequence[Any]) -> list[Array]:
        """A call with one tensor for each of `inputs`, which gives one array for each of `outputs`."""
        return [_arrays.to_numpy(result) for result in self.signature.run(self._run, tensors)]

    def run_reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same call on Kiln's slow, plain interpreter."""
        return self.signature.call(functools.partial(self._core.run_reference, self.name), args, kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call and times each step of it."""
        tensors = self.signature.flatten(args, kwargs)
        return profile_of(self.signature.run(functools.partial(self._core.profile, self.name), tensors))

    def input_shapes(self, sizes: Sequence[int]) -> list[list[int]] | None:
        """The inputs' shapes at these values of `signature.sizes`, or None if a call would refuse them."""
        return self._core.input_shapes(self.name, list(sizes))


class Program(TakesRawInputs):
    """Made by `torchkiln.compile` or `torchkiln.load`. Calling it calls `forward`; other methods are attributes."""

    def __init__(self, core: _core.Program) -> None:
        self._core = core
        self.methods = {spec.name: CompiledMethod(core, spec) for spec in core.methods()}

    def method(self, name: str = "forward") -> CompiledMethod:
        """The compiled method of that name."""
        try:
            return self.methods[name]
        except KeyError:
            raise InputError(f"This program has no method '{name}'. It has: {', '.join(self.methods)}.") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method()(*args, **kwargs)

    def __getattr__(self, name: str) -> CompiledMethod:
        method: CompiledMethod | None = self.__dict__.get("methods", {}).get(name)
        if method is None:
            raise AttributeError(f"This program has no method or attribute '{name}'.")
        return method

    def _main_method(self) -> CompiledMethod:
        return self.methods.get("forward") or next(iter(self.methods.values()))

    def _inputs_to_prepare(self) -> Sequence[TensorSpec]:
        return self._main_method().inputs

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The flat input tensors of `forward`, with their dtypes and shapes."""
        return self.method().inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The flat output tensors of `forward`."""
        return self.method().outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The strings that are kept with the program and its file."""
        return self._core.metadata()

    @property
    def threads(self) -> int:
        """How many threads a call uses."""
        return self._core.threads()

    @property
    def instruction_set(self) -> str:
        """Which of `instruction_sets()` the kernels use."""
        return self._core.instruction_set()

    @property
    def weight_bytes(self) -> int:
        """The size of the weights, as they are stored."""
        return self._core.weight_bytes()

    @property
    def precision(self) -> str:
        """The precision of the weights, such as "fp32" or "int8"."""
        return _core.precision_of(self._core)

    @property
    def precision_report(self) -> precisions.PrecisionReport | None:
        """How far the results were from float32's, if that was measured when the precision was reduced."""
        return precisions.report_of(self._core)

    def with_precision(
        self,
        precision: str,
        calibration: Any = None,
        *,
        max_error: float | None = None,
        example: Any = None,
        method: str | None = None,
    ) -> "Program":
        """A new program with narrower weights. `precision`, `calibration` and `max_error` are as for `compile`.

        Args:
            example: One batch to measure the error on, where there is no calibration.
            method: The method that the batches are for. By default `forward`, or else the first.
        """
        precisions.check(precision, calibration, max_error)
        signature = (self.method(method) if method else self._main_method()).signature
        return Program(precisions.reduce(self._core, signature, precision, calibration, example, max_error))

    def graph_text(self) -> str:
        """The graph of each method, as text."""
        return self._core.graph_text()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call of `forward` and times each step of it."""
        return self.method().profile(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .kiln file, with the state as it is now. An existing file is replaced atomically."""
        self._core.save(os.fspath(path))

    def state_dict(self) -> dict[str, Any]:
        """Copies of what the model writes and keeps between calls. Weights that never change are not state."""
        return _complex.restored(_arrays.named_results(self._core.state_dict()), self.metadata)

    def reset_state(self) -> None:
        """Goes back to the state that the program was compiled or loaded with."""
        self._core.reset_state()

    def clone(self) -> "Program":
        """A program with its own copy of the present state, over the same weights."""
        return Program(self._core.clone())

    def manual_seed(self, seed: SupportsIndex) -> None:
        """Starts the random operators again from this seed, as if the program had been compiled with it."""
        self._core.manual_seed(operator.index(seed) % 2**63)

    def __repr__(self) -> str:
        methods = (f"{method.name}({', '.join(map(str, method.inputs))})" for method in self.methods.values())
        return f"<Program {'; '.join(methods)}>"
