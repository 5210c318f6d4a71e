"""The `state` of a `torch.optim` object whose steps a trainer takes."""

import sys
import weakref
from collections import UserDict, defaultdict
from collections.abc import Mapping
from typing import Any

from torchkiln import _arrays, _core
from torchkiln.errors import InputError
from torchkiln.structure import as_complex


def holds_weights_of(trainer: _core.Trainer, parameters: Mapping[str, Any]) -> bool:
    weights = _arrays.named_results(trainer.state_dict())
    return all(in_form_of(p, weights[name]).equal(p) for name, p in parameters.items() if name in weights)


def version_of(parameter: Any) -> int:
    """Counts the writes to it. One that is deleted, or was made in inference mode, has no count."""
    try:
        return parameter._version  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError):
        return 0


def in_form_of(parameter: Any, tensor: Any) -> Any:
    return as_complex(tensor) if parameter.is_complex() else tensor


def _same(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return a.keys() == b.keys() and all(_arrays.is_torch_tensor(a[key]) and a[key].equal(b[key]) for key in a)


class SharedState(UserDict[Any, Any]):
    """Fetches the trainer's tensors when it is read, so that a step copies nothing.

    The optimiser may also step the model itself. It then goes on from the trainer's state if the model has been given
    the trainer's weights, and from its own if not, since moments belong to the weights that they were made for.
    """

    def __init__(self, own: Mapping[Any, Any]) -> None:
        self.own: dict[Any, Any] = dict(own)
        # Who took the last step, or None for the optimiser itself.
        self.trainer: _core.Trainer | None = None
        self._parameters: Mapping[str, Any] | None = None
        self._versions: list[int] = []
        self._is_behind = self._was_read = False
        # What `own` held when it fell behind, and the count of writes to each tensor that has been handed out.
        self._entries: list[tuple[dict[str, Any], list[Any]]] = []
        self._handed_out: list[tuple[weakref.ref[Any], int]] = []

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        if self._is_behind:
            self._refuse_stale_edits()
            for parameter, entry in self._fetched().items():
                self.own.setdefault(parameter, {}).update(entry)
                self._handed_out += [(weakref.ref(tensor), version_of(tensor)) for tensor in entry.values()]
        self._is_behind, self._was_read = False, True
        return self.own

    def _mark(self) -> None:
        self._entries = [(entry, list(entry.values())) for entry in self.own.values()]
        self._handed_out = [(held, version_of(held())) for held, _ in self._handed_out if held() is not None]

    def _refuse_stale_edits(self) -> None:
        """It is refused once, and then dropped."""
        entries = self._entries if self._is_behind else []
        fresh = set() if self._is_behind else {id(value) for entry in self.own.values() for value in entry.values()}
        written = (t for held, version in self._handed_out if (t := held()) is not None and version_of(t) != version)
        is_replaced = any(list(map(id, entry.values())) != list(map(id, values)) for entry, values in entries)
        if is_replaced or not fresh.issuperset(map(id, written)):
            self._mark()
            raise InputError(
                "The optimiser's state was changed through a reference from before the trainer's last step, which "
                "holds old values, so the change has no effect. Read optimizer.state again after each step, and give "
                "another optimiser a copy.deepcopy() of it."
            )

    def __missing__(self, key: Any) -> dict[str, Any]:
        return self.own.setdefault(key, {})  # type: ignore[no-any-return]

    def copy(self) -> Any:
        return defaultdict(dict, self.data)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def _fetched(self) -> dict[Any, dict[str, Any]]:
        assert self.trainer is not None
        if self._parameters is None:
            raise InputError(
                "The optimiser only lends its settings to a model that is a file or a name, so it has no state. "
                "trainer.save() keeps that."
            )
        torch, counts = sys.modules["torch"], self.trainer.optimizer().kind is _core.OptimizerKind.ADAM
        fetched: dict[Any, dict[str, Any]] = defaultdict(dict)
        for (name, role), array in self.trainer.optimizer_state().items():
            if (parameter := self._parameters.get(name)) is None:
                continue
            if role != "step":
                fetched[parameter][role] = in_form_of(parameter, _arrays.to_torch(array))
            elif counts:
                fetched[parameter][role] = torch.tensor(float(array), device="cpu")
        return dict(fetched)

    def _model_versions(self) -> list[int]:
        return [version_of(parameter) for parameter in (self._parameters or {}).values()]

    def follow(self, trainer: _core.Trainer, parameters: Mapping[str, Any] | None, has_stepped: bool) -> None:
        """From now on the state is this trainer's. `parameters` is None if they are not the trainer's own."""
        is_new = not self._is_behind or parameters is not self._parameters
        self.trainer, self._parameters = trainer, parameters
        if is_new:
            self._versions = self._model_versions()
        if has_stepped and not self._is_behind:
            self._mark()
        self._is_behind, self._was_read = has_stepped, False

    def was_edited(self) -> bool:
        self._refuse_stale_edits()
        if not self._was_read:
            return False
        own = {parameter: entry for parameter, entry in self.own.items() if entry}
        fetched = {} if self._parameters is None else self._fetched()
        return own.keys() != fetched.keys() or not all(_same(own[key], fetched[key]) for key in own)

    def for_model(self) -> dict[Any, Any]:
        """The state that belongs to the weights which the model has now."""
        if not (self._is_behind and self.trainer and self._parameters):
            return self.own
        was_loaded = self._model_versions() != self._versions or holds_weights_of(self.trainer, self._parameters)
        return self.data if was_loaded else self.own

    def leave_to_optimizer(self) -> None:
        self.for_model()
        self.trainer, self._is_behind = None, False


def before_own_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A step hook. A step with no gradients, as is taken to quieten a scheduler, changes nothing."""
    has_gradients = any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
    if has_gradients and isinstance(optimizer.state, SharedState):
        optimizer.state.leave_to_optimizer()
