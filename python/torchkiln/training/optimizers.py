"""Between the user's optimiser and the trainer's description of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from torchkiln import _complex, _core
from torchkiln._arrays import Array
from torchkiln.errors import InputError, UnsupportedError
from torchkiln.training.optimizer_state import SharedState, before_own_step

# Kiln's name for each of PyTorch's settings, where it has one.
_SETTINGS = (
    {"lr": "learning_rate"} | {name: name for name in ("weight_decay", "momentum", "dampening")} | {"eps": "epsilon"}
)
_SWITCHES = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")


@dataclass(frozen=True)
class Optimizer:
    """An optimiser over every trainable parameter, for a model that is a file or a name and so has none to hand.

    Attributes:
        kind: "sgd" (the default), "adam" or "adamw".
        lr: The learning rate, by default 0.001.
        momentum: For "sgd" only, by default 0.
        weight_decay: By default as in `torch.optim`: 0.01 for "adamw", and otherwise none.
    """

    kind: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float | None = None


def _group_of(settings: Mapping[str, Any], parameters: list[str]) -> _core.ParameterGroup:
    group = _core.ParameterGroup()
    group.parameters = parameters
    for key, name in _SETTINGS.items():
        if key in settings:
            setattr(group, name, float(settings[key]))
    for name in _SWITCHES:
        setattr(group, name, bool(settings.get(name)))
    if "betas" in settings:
        group.beta1, group.beta2 = map(float, settings["betas"])
    return group


def describe_plain(optimizer: Optimizer) -> _core.Optimizer:
    if str(optimizer.kind) == "external":
        raise InputError("This checkpoint's optimiser is not in the file. Choose one with --optimizer.")
    if optimizer.kind not in ("sgd", "adam", "adamw"):
        raise UnsupportedError(f"Kiln has no optimiser '{optimizer.kind}'. It has sgd, adam and adamw.")
    if optimizer.momentum and optimizer.kind != "sgd":
        raise InputError(f"momentum applies to sgd, and not to {optimizer.kind}.")
    is_adamw = optimizer.kind == "adamw"
    decay = 0.01 * is_adamw if optimizer.weight_decay is None else optimizer.weight_decay
    described = _core.Optimizer()
    described.kind = _core.OptimizerKind.SGD if optimizer.kind == "sgd" else _core.OptimizerKind.ADAM
    described.groups = [_group_of(vars(optimizer) | {"weight_decay": decay, "decoupled_weight_decay": is_adamw}, [])]
    return described


def kind_of(optimizer: _core.Optimizer) -> str:
    """As `Optimizer` names it."""
    if optimizer.kind is not _core.OptimizerKind.ADAM:
        return optimizer.kind.name.lower()
    return "adamw" if optimizer.groups[0].decoupled_weight_decay else "adam"


def _has_own_step(optimizer: Any) -> bool:
    """A scheduler wraps it, but only to note that it was called."""
    step, own = optimizer.step, type(optimizer).step
    if hasattr(step, "_wrapped_by_lr_sched"):
        return getattr(step, "__wrapped__", None) is own
    return getattr(step, "__func__", None) is own


class TorchOptimizer:
    """Reads a `torch.optim` object."""

    def __init__(self, optimizer: Any, names: Mapping[int, str] | None, may_step_itself: bool = False) -> None:
        """`names` is None when the model has no parameter objects; the optimiser then only lends its settings."""
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
            raise InputError(
                f"optimizer= takes a torch.optim optimiser or a torchkiln.Optimizer, not a {type(optimizer).__name__}."
            )
        self.optimizer = optimizer
        self._names = names
        self.steps_itself = may_step_itself and names is not None and self._why_not_fused() is not None

    def _why_not_fused(self) -> str | None:
        optimizer, kind = self.optimizer, type(self.optimizer)
        if not kind.__module__.startswith("torch.optim") or kind.__name__ not in ("SGD", "Adam", "AdamW"):
            return f"{kind.__name__} is not torch.optim's SGD, Adam or AdamW"
        if {*optimizer._optimizer_step_pre_hooks.values()} - {before_own_step} or optimizer._optimizer_step_post_hooks:
            return "The optimiser has step hooks"
        if not _has_own_step(optimizer):
            return "The optimiser's step has been replaced"
        if len(set(map(id, held := self._held()))) < len(held):
            twice = next(p for index, p in enumerate(held) if any(p is other for other in held[:index]))
            return f"The optimiser holds {repr(self._name_of(twice)) if self._names else 'a parameter'} twice"
        return None

    def settings(self) -> list[Any]:
        """All that `describe` depends on, in a form that is quick to compare."""
        if self.steps_itself:
            return [(list(map(id, g["params"])), float(g.get("lr") or 0)) for g in self.optimizer.param_groups]
        hooks = len(self.optimizer._optimizer_step_pre_hooks), len(self.optimizer._optimizer_step_post_hooks)
        groups = (
            (
                list(map(id, g["params"])),
                *(float(g.get(key, 0)) for key in (*_SETTINGS, *_SWITCHES)),
                *map(float, g.get("betas", ())),
            )
            for g in self.optimizer.param_groups
        )
        return [hooks, vars(self.optimizer).get("step"), *groups]

    def _held(self) -> list[Any]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _name_of(self, parameter: Any) -> str:
        if self._names is None:
            raise InputError("The optimiser has state, which needs the nn.Module, but the model is a file or a name.")
        if id(parameter) not in self._names:
            raise InputError(
                f"The optimiser holds a parameter of the shape {list(parameter.shape)} that is not the model's."
            )
        return self._names[id(parameter)]

    def parameters(self) -> dict[str, Any] | None:
        return None if self._names is None else {self._name_of(parameter): parameter for parameter in self._held()}

    def require_whole(self, trainable: int) -> None:
        """One that lends its settings lends them to every parameter."""
        if self._names is None and (count := sum(p.requires_grad for p in self._held())) != trainable:
            raise InputError(
                f"The optimiser holds {count} trainable parameters, but a model that is a file or a name trains all of "
                f"its {trainable}. Pass the nn.Module, or a torchkiln.Optimizer."
            )

    def describe(self, described: _core.Optimizer) -> _core.Optimizer:
        """Fills in the kind and the groups."""
        optimizer = self.optimizer
        if not self.steps_itself and (reason := self._why_not_fused()):
            raise UnsupportedError(
                f"{reason}, so it cannot be compiled into the step. It takes its own steps in a trainer that "
                "compile_training makes from it, as it is now, and the nn.Module."
            )
        if self._names is None and len(optimizer.param_groups) > 1:
            raise InputError(
                "Parameter groups need the nn.Module whose parameters they hold, but the model is a file or a name."
            )
        if not self._held():
            raise InputError("The optimiser holds no parameters, so there is nothing to train.")
        kinds = _core.OptimizerKind
        fused = kinds.SGD if type(optimizer).__name__ == "SGD" else kinds.ADAM
        described.kind = kinds.EXTERNAL if self.steps_itself else fused
        described.groups = [
            _group_of(
                {"lr": group.get("lr") or 0} if self.steps_itself else group,
                [] if self._names is None else list(map(self._name_of, group["params"])),
            )
            for group in optimizer.param_groups
        ]
        return described

    def arrays_of(self, state: Mapping[Any, Any]) -> dict[tuple[str, str], Array]:
        """By parameter and key. SGD counts no steps, and needs only to know that there has been one."""
        arrays = {}
        for parameter in self._held():
            if entry := {role: value for role, value in state.get(parameter, {}).items() if value is not None}:
                name = self._name_of(parameter)
                arrays[name, "step"] = np.array(int(entry.pop("step", 1)), np.int64)
                arrays |= {(name, role): _complex.real_array(value, role) for role, value in entry.items()}
        return arrays

    def hand_over_state(self, options: _core.TrainingOptions) -> None:
        """An optimiser that has already run goes on from where it is."""
        if self.steps_itself:
            return
        state = self.optimizer.state
        options.set_optimizer_state(self.arrays_of(state.for_model() if isinstance(state, SharedState) else state))
