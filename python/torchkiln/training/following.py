"""Passes to a trainer whatever the user changes in the model's parameters and the optimiser after compiling."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.training.optimizer_state import SharedState, before_own_step, holds_weights_of, version_of
from torchkiln.training.optimizers import TorchOptimizer
from torchkiln.training.own_step import OwnStep


class Follower:
    def __init__(
        self,
        trainer: _core.Trainer,
        optimizer: TorchOptimizer | None = None,
        parameters: Mapping[str, Any] | None = None,
        check_backward: Callable[[], object] = lambda: None,
        check_hooks: Callable[[], object] = lambda: None,
    ) -> None:
        """`check_backward` refuses a model whose backward pass, with the present parameters, cannot be derived."""
        self._trainer = trainer
        self._optimizer = optimizer
        self._check_backward = check_backward
        self._check_hooks = check_hooks
        flags = trainer.requires_grad()
        self._parameters = {name: weakref.ref(p) for name, p in (parameters or {}).items() if name in flags}
        self._requires_grad = {name: flags[name] for name in self._parameters}
        self._versions = self._model_versions()
        self._has_new_weights = False
        self._own_step = OwnStep(trainer, optimizer.optimizer) if optimizer and optimizer.steps_itself else None
        if optimizer:
            optimizer.require_whole(sum(flags.values()))
            self._settings, self._trained = optimizer.settings(), optimizer.parameters()
        if optimizer and not self._own_step:
            self._state = self._shared_state(optimizer.optimizer)

    def _model_versions(self) -> dict[str, int]:
        return {name: version_of(held()) for name, held in self._parameters.items()}

    def _shared_state(self, optimizer: Any) -> SharedState:
        if before_own_step not in optimizer._optimizer_step_pre_hooks.values():
            optimizer.register_step_pre_hook(before_own_step)
        if not isinstance(optimizer.state, SharedState):
            optimizer.state = SharedState(optimizer.state)
            optimizer.state.follow(self._trainer, self._trained, has_stepped=False)
        return optimizer.state

    def _changed_flags(self) -> dict[str, bool]:
        changed = {
            name: parameter.requires_grad
            for name, reference in self._parameters.items()
            if (parameter := reference()) is not None and parameter.requires_grad != self._requires_grad[name]
        }
        if changed:
            self._check_backward()
        return changed

    def _has_new_state(self, state: Any) -> bool:
        if state is not self._state:
            return True
        return self._state.was_edited() if self._state.trainer is self._trainer else self._has_new_weights

    def _refuse_half_a_resume(self) -> None:
        alive = {name: parameter for name, held in self._parameters.items() if (parameter := held()) is not None}
        loaded = {name: parameter for name, parameter in alive.items() if version_of(parameter) != self._versions[name]}
        if loaded and not self._has_new_weights and not holds_weights_of(self._trainer, loaded):
            raise InputError(
                "The optimiser has been given new state and the model new weights, but the trainer has its own copy of "
                "those. Call trainer.load_state_dict(model.state_dict()) too."
            )

    def prepare_step(self) -> None:
        self._check_hooks()
        self.pass_changes()

    def step(self, inputs: list[Array]) -> list[Array]:
        return self._own_step.step(self._trained or {}, inputs) if self._own_step else self._trainer.step(inputs)

    def profile(self, inputs: list[Array]) -> list[_core.ProfileStep]:
        return self._own_step.profile(self._trained or {}, inputs) if self._own_step else self._trainer.profile(inputs)

    def pass_changes(self) -> None:
        flags = self._changed_flags()
        if self._optimizer:
            self._pass_optimizer(self._optimizer, flags)
        elif flags:
            self._trainer.set_optimizer(self._trainer.optimizer(), flags)
        self._requires_grad |= flags

    def _pass_optimizer(self, optimizer: TorchOptimizer, flags: dict[str, bool]) -> None:
        settings, state = optimizer.settings(), {} if self._own_step else optimizer.optimizer.state
        is_new = not self._own_step and self._has_new_state(state)
        if not (flags or is_new or settings != self._settings):
            return
        if is_new and state is not self._state and any(state.values()):
            self._refuse_half_a_resume()
        described = optimizer.describe(self._trainer.optimizer())
        self._trainer.set_optimizer(described, flags, optimizer.arrays_of(state) if is_new else None)
        self._settings = settings
        if (trained := optimizer.parameters()) is not None and trained.keys() != (self._trained or {}).keys():
            self._trained = trained
        if is_new:
            self._state = self._shared_state(optimizer.optimizer)
            self._state.follow(self._trainer, self._trained, has_stepped=False)

    def note_step(self) -> None:
        self._has_new_weights = False
        if self._optimizer and not self._own_step:
            self._versions = self._model_versions()
            self._state.follow(self._trainer, self._trained, has_stepped=True)
        if self._optimizer:
            self._optimizer.optimizer._opt_called = True  # or a scheduler would warn that it ran first

    def note_new_weights(self) -> None:
        self._has_new_weights = True

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.optimizer.param_groups if self._optimizer else ():
            group["lr"] = rate
