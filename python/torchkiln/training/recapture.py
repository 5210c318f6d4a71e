"""Captures a model again when other parameters are trained, to see that the compiled forward pass still holds."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torchkiln.capture.audit import Capture
from torchkiln.errors import InputError


class Recapture:
    def __init__(
        self, model: Any, parameters: Mapping[str, Any], first: Capture, capture: Callable[[Any], Capture]
    ) -> None:
        self._model, self._capture = weakref.ref(model), capture
        self._modes = {name: module.training for name, module in model.named_modules()}
        self._parameters = weakref.WeakValueDictionary(parameters)
        self._first = frozenset(name for name, parameter in parameters.items() if parameter.requires_grad)
        self._checked = {self._first}
        self._is_asked = any(first.steps_by_requires_grad)

    def _steps(self, trained: frozenset[str]) -> list[str | None]:
        """In the modes that it was compiled in."""
        if (model := self._model()) is None:
            raise InputError("A parameter was frozen or unfrozen after its model was deleted. Compile the model again.")
        flags = [(p, "requires_grad", name in trained) for name, p in self._parameters.items()]
        flags += [
            (module, "training", self._modes.get(name, module.training)) for name, module in model.named_modules()
        ]
        before = [(owner, flag, getattr(owner, flag)) for owner, flag, _ in flags]
        try:
            _set(flags)
            return self._capture(model).steps_by_requires_grad
        finally:
            _set(before)

    def check(self) -> None:
        """A custom backward behind frozen parameters shows only once they are unfrozen."""
        trained = frozenset(name for name, parameter in self._parameters.items() if parameter.requires_grad)
        if trained in self._checked or not (self._is_asked or trained.difference(*self._checked)):
            return
        steps = self._steps(trained)
        if self._is_asked and steps != self._steps(self._first):
            raise InputError(
                f"requires_grad of '{min(trained ^ self._first)}' has changed, and the model reads that flag and now "
                "takes other steps. Call model.load_state_dict(trainer.state_dict()), and compile it again."
            )
        self._checked.add(trained)


def _set(flags: list[tuple[Any, str, bool]]) -> None:
    for owner, flag, value in flags:
        if getattr(owner, flag) != value:
            setattr(owner, flag, value)
