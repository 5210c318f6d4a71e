"""A model in the one form that every back end takes, with PyTorch's results to check them against."""

import contextlib
import copy
import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from torchkiln import models
from torchkiln._arrays import Array
from torchkiln._torch_internals import pytree
from torchkiln.capture.tracing import copied_call, example_call
from torchkiln.capture.wrappers import WithLoss
from torchkiln.errors import Error, InputError
from torchkiln.example import Method
from torchkiln.training import classifiers
from torchkiln.training.compiler import CLASSIFY
from torchkiln.verify.arrays import as_numpy, relative_error

# The first step is sized to take this share off the loss: far above rounding, and slow enough to time many more.
_FIRST_DROP = 0.005
_DROP_TOLERANCE = 0.1


class Flat(torch.nn.Module):
    """Takes a call's tensors by position, and gives the tensors among its results."""

    def __init__(self, model: Any, call: Any) -> None:
        super().__init__()
        self.model = model
        leaves, self._nesting = pytree.tree_flatten(call)
        self._fixed = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self._is_flat = not call[1] and all(isinstance(argument, torch.Tensor) for argument in call[0])

    def extra_repr(self) -> str:
        return f"{self._nesting}, {self._fixed}"

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, kwargs = tensors, {}
        if not self._is_flat:
            leaves = list(tensors)
            for place, leaf in self._fixed.items():
                leaves.insert(place, leaf)
            args, kwargs = pytree.tree_unflatten(leaves, self._nesting)
        return tuple(leaf for leaf in pytree.tree_leaves(self.model(*args, **kwargs)) if isinstance(leaf, torch.Tensor))


def _source_files(model: Any) -> list[Path]:
    """Of its layers' classes, but for Kiln's own wrappers."""
    homes = {type(module).__module__ for module in model.modules()}
    files = [getattr(sys.modules.get(home), "__file__", None) for home in homes if not home.startswith("torchkiln.")]
    return [Path(file) for file in sorted(filter(None, files)) if Path(file).is_file()]


@dataclass
class Case:
    model: Flat
    # Made in this order. In inference the second has other values, and in training it shows the first's update.
    calls: list[tuple[Any, ...]]
    expected: list[list[Array]]
    learning_rate: float | None

    def fingerprint(self) -> str:
        """Of the model's layers, their source files, its weights and its inputs."""
        digest = hashlib.sha256(repr((self.model, self.learning_rate is None)).encode())
        for module in self.model.modules():
            plain = {key: value for key, value in vars(module).items() if isinstance(value, bool | int | float | str)}
            digest.update(repr(sorted(plain.items())).encode())
        for source in _source_files(self.model):
            digest.update(source.read_bytes())
        for tensor in (*self.model.parameters(), *self.model.buffers(), *self.calls[0]):
            digest.update(repr((tensor.dtype, tensor.shape, tensor.requires_grad)).encode())
            digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        """Classes that a worker could not import, such as those of `file.py:Class`, go by value."""
        names = {type(module).__module__ for module in self.model.modules()} & sys.modules.keys()
        homeless = [
            sys.modules[name]
            for name in names - cloudpickle.list_registry_pickle_by_value()
            if not any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
        ]
        try:
            for module in homeless:
                cloudpickle.register_pickle_by_value(module)
            with path.open("wb") as file:
                cloudpickle.dump((self.model, self.calls, self.learning_rate), file)
        except Exception as error:  # whatever the model holds
            raise InputError(f"The model cannot be sent to the back ends' processes: {error}") from error
        finally:
            for module in homeless:
                cloudpickle.unregister_pickle_by_value(module)

    def check(self, got: Sequence[Sequence[Array]], atol: float, rtol: float) -> tuple[float, str]:
        """The largest error, and what is wrong if anything is."""
        if any(len(results) != len(wanted) for results, wanted in zip(got, self.expected, strict=True)):
            return np.inf, f"it gives {len(got[0])} results, and eager {len(self.expected[0])}"
        trains = self.learning_rate is not None
        worst, complaint, worst_miss = 0.0, "", 0.0
        for results, wanted in zip(got, self.expected[:1] if trains else self.expected, strict=False):
            for index, (result, expected) in enumerate(zip(results, wanted, strict=True)):
                error, scale = relative_error(result, expected), np.abs(expected[np.isfinite(expected)]).max(initial=0)
                if not (error <= rtol + atol / (float(scale) or 1) or error <= worst_miss):
                    worst_miss = error
                    complaint = f"result {index} differs from eager's by {error:.2g} of its largest value"
                worst = max(worst, error)
        if trains and not complaint:
            ours, theirs = (losses[0][0].item() - losses[1][0].item() for losses in (got, self.expected))
            rounding = atol + rtol * abs(self.expected[0][0].item())
            if not abs(ours - theirs) <= _DROP_TOLERANCE * abs(theirs) + rounding:
                complaint = f"a step lowers the loss by {ours:.3g}, and in eager by {theirs:.3g}"
        return worst, complaint


@contextlib.contextmanager
def failing_in_pytorch() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise InputError(f"The model fails on these inputs in PyTorch itself: {error}") from error


def _answer(results: Sequence[Any]) -> list[Array]:
    return [as_numpy(result).copy() for result in results]


def _step(model: Flat, loss: Any) -> float:
    """Chooses the learning rate, makes a step with it, and gives it."""
    if loss.numel() != 1 or not loss.requires_grad:
        raise InputError("To compare training, give loss=, or a model whose first result is a loss with a gradient.")
    loss.backward()
    squared = sum(float(p.grad.norm(dtype=torch.float64)) ** 2 for p in model.parameters() if p.grad is not None)
    rate: float = _FIRST_DROP * abs(loss.item()) / squared if squared else 0.0
    torch.optim.SGD(model.parameters(), lr=rate).step()
    return rate


def _with_expected(model: Flat, calls: list[tuple[Any, ...]], train: bool) -> Case:
    own = copy.deepcopy(model)
    first, second = ([tensor.clone() for tensor in call] for call in calls)
    with torch.set_grad_enabled(train):
        results = own(*first)
    if not results:
        raise InputError("The model gives no tensor, so there is nothing to check the runtimes by.")
    answer = _answer(results)
    rate = _step(own, results[0]) if train else None
    with torch.no_grad():
        return Case(model, calls, [answer, _answer(own(*second))], rate)


def _other_values(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """So that a constant answer is wrong. Whole numbers may be indices, so they only change places."""
    if any(tensor.is_floating_point() for tensor in inputs) or not inputs or inputs[0].dim() == 0:
        return tuple(tensor * 0.75 if tensor.is_floating_point() else tensor for tensor in inputs)
    return inputs[0].roll(1, -1), *inputs[1:]


def _with_two_calls(model: Flat, inputs: tuple[Any, ...], train: bool) -> Case:
    """A model that refuses other values is called twice with the same ones."""
    if not train:
        with contextlib.suppress(InputError), failing_in_pytorch():
            return _with_expected(model, [inputs, _other_values(inputs)], train)
    with failing_in_pytorch():
        return _with_expected(model, [inputs, inputs], train)


def _without_dropout(model: Any) -> Any:
    model = copy.deepcopy(model)
    for module in model.modules():
        is_attention = isinstance(module, torch.nn.MultiheadAttention) or "Attention" in type(module).__name__
        if any(word in type(module).__name__ for word in ("Dropout", "DropPath", "StochasticDepth")):
            module.training = False
        elif is_attention and isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
        elif is_attention and isinstance(getattr(module, "dropout", None), torch.nn.Dropout):
            module.dropout.p = 0.0
    return model


def _open(model: Any, example: Method, train: bool, loss: Any) -> tuple[Any, Method]:
    if models.is_file(model):
        raise InputError(f"'{model}' holds no PyTorch model to compare with. Give the module, or the model's name.")
    if isinstance(model, str):
        if train:
            return models.open_for_training(model, example, with_labels=loss is not None)[:2]
        return models.open_with_example(model, example)[:2]
    if isinstance(model, torch.export.ExportedProgram):
        is_given = example.args is not None or example.kwargs is not None
        return model.module(), example if is_given else Method(*model.example_inputs or (None,))
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"The model must be an nn.Module, an ExportedProgram or a name, but is a {type(model).__name__}."
        )
    return model, example


def _nothing(results: Any) -> tuple[()]:
    return ()


def _only_loss(model: Any, loss: Any) -> Any:
    if loss != CLASSIFY and not callable(loss):
        raise InputError(f"loss= must be a function of the model's result and a target, but is {loss!r}.")
    return WithLoss(model, classifiers.cross_entropy if loss == CLASSIFY else loss, None, _nothing)


def _on_host(value: Any) -> Any:
    """Every back end starts from the CPU, and a GPU's moves its own copy."""
    if isinstance(value, torch.nn.Module):
        is_there = all(tensor.is_cpu for tensor in (*value.parameters(), *value.buffers()))
        return value if is_there else copy.deepcopy(value).cpu()
    if isinstance(value, Mapping):  # a tokenizer's result is no container that PyTorch knows
        return pytree.tree_map(_on_host, dict(value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def make_case(model: Any, example: Method, train: bool, loss: Any) -> Case:
    model, example = _open(model, example, train, loss)
    if example.args is None and example.kwargs is None:
        raise InputError("Comparing needs inputs, as in torchkiln.compare(model, (x,)).")
    with failing_in_pytorch():  # a tensor on the meta device has no values to move
        model, loss, call = pytree.tree_map(_on_host, (model, loss, example_call(example)))
    call = copied_call(Method(*call))
    inputs = tuple(leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor))
    model = _without_dropout(model) if train else model
    flat = Flat(model if loss is None else _only_loss(model, loss), call)
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        case = _with_two_calls(flat, inputs, train)
        if not torch.equal(before, torch.get_rng_state()):
            raise InputError(
                "The model draws random numbers, so runtimes cannot be checked against it. Turn dropout off."
            )
    return case
