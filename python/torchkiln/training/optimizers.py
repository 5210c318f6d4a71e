"""Between the user's optimiser and the trainer's description of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torchkiln import _arrays, _core
from torchkiln.errors import InputError, UnsupportedError

# Kiln's name for each of PyTorch's settings, where it has one.
_SETTINGS = (
    {"lr": "learning_rate"} | {name: name for name in ("weight_decay", "momentum", "dampening")} | {"eps": "epsilon"}
)
_SWITCHES = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")


@dataclass(frozen=True)
class Optimizer:
    """An optimiser over every trainable parameter, for a model that is a file or a name and so has none to hand."""

    kind: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0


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
    if optimizer.kind not in ("sgd", "adam", "adamw"):
        raise UnsupportedError(f"Kiln has no optimiser '{optimizer.kind}'. It has sgd, adam and adamw.")
    described = _core.Optimizer()
    described.kind = _core.OptimizerKind.SGD if optimizer.kind == "sgd" else _core.OptimizerKind.ADAM
    described.groups = [_group_of(vars(optimizer) | {"decoupled_weight_decay": optimizer.kind == "adamw"}, [])]
    return described


class TorchOptimizer:
    """Follows a `torch.optim` object, so that whatever a scheduler sets there applies to the next step."""

    def __init__(self, optimizer: Any, names: Mapping[int, str] | None) -> None:
        """`names` is None when the model has no parameter objects; the optimiser then only lends its settings."""
        kind = type(optimizer)
        if not kind.__module__.startswith("torch.optim") or kind.__name__ not in ("SGD", "Adam", "AdamW"):
            raise UnsupportedError(f"Kiln has no optimiser {kind.__name__}. It has torch.optim's SGD, Adam and AdamW.")
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise UnsupportedError(
                "The optimiser has step hooks, which Kiln's compiled step would not call. Remove them."
            )
        if names is None and len(optimizer.param_groups) > 1:
            raise InputError(
                "Parameter groups need the nn.Module whose parameters they hold, but the model is a file or a name."
            )
        self._optimizer = optimizer
        self._names = names
        self._seen = self._settings()

    def _settings(self) -> list[Any]:
        groups = self._optimizer.param_groups
        return [
            (
                len(g["params"]),
                *(float(g.get(key, 0)) for key in (*_SETTINGS, *_SWITCHES)),
                *map(float, g.get("betas", ())),
            )
            for g in groups
        ]

    def _name_of(self, parameter: Any) -> str:
        assert self._names is not None
        if id(parameter) not in self._names:
            raise InputError(
                f"The optimiser holds a parameter of the shape {list(parameter.shape)} that is not the model's."
            )
        return self._names[id(parameter)]

    def describe(self, described: _core.Optimizer) -> _core.Optimizer:
        """Fills in the kind and the groups."""
        described.kind = (
            _core.OptimizerKind.SGD if type(self._optimizer).__name__ == "SGD" else _core.OptimizerKind.ADAM
        )
        described.groups = [
            _group_of(group, [] if self._names is None else list(map(self._name_of, group["params"])))
            for group in self._optimizer.param_groups
        ]
        return described

    def hand_over_state(self, options: _core.TrainingOptions) -> None:
        """An optimiser that has already run goes on from where it is."""
        counts = []
        for group in self._optimizer.param_groups:
            states = [
                (p, self._optimizer.state.get(p))
                for p in group["params"]
                if self._names and self._optimizer.state.get(p)
            ]
            steps = {int(state.get("step", 1)) for _, state in states}
            if len(steps) > 1:
                raise UnsupportedError(
                    "The parameters of one group have had different numbers of steps. Put them in separate groups."
                )
            counts.append(max(steps, default=0))
            for parameter, state in states:
                for role, value in state.items():
                    if role != "step" and value is not None:
                        options.add_state(self._name_of(parameter), role, _arrays.dense(_arrays.view_of(value, role)))
        options.updates_so_far = counts

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate

    def pass_changes_to(self, trainer: _core.Trainer) -> None:
        if (settings := self._settings()) != self._seen:
            trainer.set_optimizer(self.describe(trainer.optimizer()))
            self._seen = settings

    def note_step(self) -> None:
        self._optimizer._opt_called = True  # or a scheduler would warn that it ran first
