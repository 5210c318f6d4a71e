"""A model, its loss and an optimiser, compiled over one state."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchkiln import _arrays, _complex, _core, defaults
from torchkiln.data import adapter_files
from torchkiln.data.preparation import TakesRawInputs
from torchkiln.errors import InputError, UnsupportedError
from torchkiln.profiles import Profile, profile_of
from torchkiln.program import Program
from torchkiln.signature import Signature
from torchkiln.specs import TensorSpec
from torchkiln.training.following import Follower


class Trainer(TakesRawInputs):
    """Made by `torchkiln.compile_training`, or by `torchkiln.load` from a checkpoint.

    It holds its own copy of the weights. A call that is refused leaves them as they were.
    """

    def __init__(self, core: _core.Trainer, follower: Follower | None = None) -> None:
        self._core = core
        self._follower = follower or Follower(core)
        left_out = defaults.from_metadata(core.metadata())
        self.signatures = {spec.name: Signature(spec, left_out) for spec in core.methods()}

    def _signature(self, name: str) -> Signature:
        if name not in self.signatures:
            raise InputError(f"This trainer has no graph for evaluation mode, so it has no {name}().")
        return self.signatures[name]

    def _inputs_to_prepare(self) -> tuple[TensorSpec, ...]:
        return self.signatures.get("predict", self.signatures["step"]).inputs

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Forward, backward and update. Gives the loss and the model's results, or without `loss=` just the latter."""
        self._follower.prepare_step()
        results = self.signatures["step"].call(self._follower.step, args, kwargs)
        self._follower.note_step()
        return results

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes a step and times each part of it."""
        self._follower.prepare_step()
        signature = self.signatures["step"]
        steps = signature.run(self._follower.profile, signature.flatten(args, kwargs))
        self._follower.note_step()
        return profile_of(steps)

    def memory_needed(self, /, *args: Any, **kwargs: Any) -> int:
        """The bytes that a step on such a batch plans for: the weights, the optimiser's state and its own values."""
        signature = self.signatures["step"]
        return int(signature.run(self._core.memory_needed, signature.flatten(args, kwargs)))

    def gradients(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The unclipped gradient of each parameter that has one, by name. Nothing changes."""
        self._follower.prepare_step()
        signature = self.signatures["step"]
        tensors = signature.flatten(args, kwargs)
        convert = _arrays.converter_for(tensors)
        arrays = signature.run(self._core.gradients, tensors)
        return _complex.restored({name: convert(array) for name, array in arrays.items()}, self.metadata)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """What `step` gives, but in evaluation mode and with no update."""
        return self._signature("evaluate").call(self._core.evaluate, args, kwargs)

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own results in evaluation mode, with the present weights."""
        signature = self._signature("predict")
        if "labels" not in {spec.name for spec in signature.inputs} and "labels" in {spec.name for spec in self.inputs}:
            kwargs.pop("labels", None)  # so that a step's batch will do
        return signature.call(self._core.predict, args, kwargs)

    @property
    def learning_rate(self) -> float:
        """Reads the first group's; sets every group's."""
        self._follower.pass_changes()
        return self._core.optimizer().groups[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._follower.pass_changes()
        optimizer = self._core.optimizer()
        groups = optimizer.groups
        for group in groups:
            group.learning_rate = float(rate)
        optimizer.groups = groups
        self._core.set_optimizer(optimizer)
        self._follower.set_learning_rate(float(rate))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The flat input tensors of `step`, with their dtypes and shapes."""
        return self.signatures["step"].inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The flat output tensors of `step`."""
        return self.signatures["step"].outputs

    @property
    def steps_taken(self) -> int | None:
        """Since the model was compiled, across saves. None if it comes from a checkpoint that kept no count."""
        return self._core.steps_taken()

    @property
    def threads(self) -> int:
        """How many threads a step uses."""
        return self._core.threads()

    @property
    def metadata(self) -> dict[str, str]:
        """The strings that are kept with the checkpoint."""
        return self._core.metadata()

    def set_metadata(self, key: str, value: str) -> None:
        """Keeps a note, such as the epoch, with the checkpoints saved from now on."""
        self._core.set_metadata(key, value)
        vars(self).pop("_preparation", None)

    def state_dict(self) -> dict[str, Any]:
        """Copies of the parameters and buffers, for `model.load_state_dict`, but for frozen weights held narrow."""
        return _complex.restored(_arrays.named_results(self._core.state_dict()), self.metadata)

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Replaces the named parameters and buffers. The optimiser's state stays."""
        self._core.load_state_dict({name: _complex.real_array(value, f"'{name}'") for name, value in values.items()})
        self._follower.note_new_weights()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, atomically. `torchkiln.load` resumes it, optimiser and random state included."""
        self._follower.pass_changes()
        self._core.save(os.fspath(path))

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes a `peft` model's adapter as its `save_pretrained` would. It needs neither `peft` nor PyTorch."""
        if (adapter := adapter_files.from_metadata(self.metadata)) is None:
            raise InputError("This trainer has no adapter to save. Compile a peft model with one active adapter.")
        keys, values = set(adapter.keys.values()), self._core.state_dict(with_frozen=False)
        trained = {name for name, is_trained in self._core.requires_grad().items() if is_trained and name in values}
        if not values.keys() >= keys:
            values = self._core.state_dict()
        if lost := [name for name, key in adapter.keys.items() if key not in values]:
            raise UnsupportedError(
                f"The trainer does not hold the adapter's '{lost[0]}' as peft saves it. "
                "Load the trainer's state_dict() into the model, and call its save_pretrained()."
            )
        if others := trained - keys:
            raise InputError(f"'{min(others)}' is trained, but is no part of the adapter. List it in modules_to_save.")
        tensors = {name: _arrays.to_numpy(values[str(key)]) for name, key in adapter.keys.items()}
        adapter.write(Path(folder), tensors, self.labels)

    def to_program(self) -> Program:
        """The model with its present weights and its adapters merged, optimised for inference."""
        return Program(self._core.to_program())

    def __repr__(self) -> str:
        return f"<Trainer step({', '.join(map(str, self.inputs))})>"
