"""An optimiser that Kiln has no fused form of, which takes its own `step` on a trainer's weights and gradients."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchkiln import _arrays, _complex, _core
from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.training.optimizer_state import in_form_of


def _needs_closure(optimizer: Any) -> bool:
    """As L-BFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@contextlib.contextmanager
def _borrowed(parameters: Mapping[str, Any]) -> Iterator[None]:
    """The optimiser knows only the model's parameter objects, so for its step they hold the trainer's values."""
    own = [(parameter, parameter.data, parameter.grad) for parameter in parameters.values()]
    try:
        yield
    finally:
        for parameter, data, gradient in own:
            parameter.data, parameter.grad = data, gradient


class OwnStep:
    def __init__(self, trainer: _core.Trainer, optimizer: Any) -> None:
        self._trainer, self._optimizer = trainer, optimizer
        self._needs_closure = _needs_closure(optimizer)
        self._turn = threading.RLock()
        if self._needs_closure and trainer.optimizer().accumulation_steps > 1:
            raise InputError(
                f"{type(optimizer).__name__} runs its batch again for each closure, so accumulation_steps must be 1."
            )
        trainer.attach_external_optimizer()

    def step(self, parameters: Mapping[str, Any], inputs: list[Array]) -> list[Array]:
        with self._turn:
            results = self._trainer.step(inputs)
            if self._needs_closure:
                self._update(parameters, lambda trained: self._step_with_closure(trained, inputs, results[0]))
            else:
                self._update(parameters, lambda trained: self._optimizer.step())
            return results

    def profile(self, parameters: Mapping[str, Any], inputs: list[Array]) -> list[_core.ProfileStep]:
        """The optimiser's own time is not among the rows."""
        if self._needs_closure:
            raise InputError(f"profile() cannot time {type(self._optimizer).__name__}, whose step runs many passes.")
        with self._turn:
            rows = self._trainer.profile(inputs)
            self._update(parameters, lambda trained: self._optimizer.step())
            return rows

    def _update(self, parameters: Mapping[str, Any], step: Callable[[Mapping[str, Any]], object]) -> None:
        if not (pending := self._trainer.take_gradients()):
            return
        trained = {name: parameter for name, parameter in parameters.items() if name in pending}
        with _borrowed(parameters):
            for name, parameter in trained.items():
                parameter.data = in_form_of(parameter, _arrays.to_torch(pending[name][0]))
            self._set_gradients(parameters, pending)
            step(trained)
            self._set_weights(trained)

    def _set_gradients(self, parameters: Mapping[str, Any], pending: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            parameter.grad = in_form_of(parameter, _arrays.to_torch(pending[name][1])) if name in pending else None
        if limit := self._trainer.optimizer().max_gradient_norm:
            sys.modules["torch"].nn.utils.clip_grad_norm_(parameters.values(), limit)

    def _set_weights(self, weights: Mapping[str, Any]) -> None:
        self._trainer.set_weights({name: _complex.real_array(value, name) for name, value in weights.items()})

    def _step_with_closure(self, trained: Mapping[str, Any], inputs: list[Array], loss: Array) -> None:
        """The first call of the closure is the pass that has just been made, unless the weights have moved."""
        start = {name: parameter.detach().clone() for name, parameter in trained.items()}
        calls = 0

        def closure() -> Any:
            nonlocal calls, loss
            calls += 1
            if calls > 1 or not all(start[name].equal(parameter) for name, parameter in trained.items()):
                self._set_weights(trained)
                loss = self._trainer.step(inputs)[0]
                self._set_gradients(trained, self._trainer.take_gradients())
            return _arrays.to_torch(loss)

        try:
            self._optimizer.step(closure)
        except BaseException:
            self._set_weights(start)
            raise
