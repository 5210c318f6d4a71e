"""What the runners of several formats share."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln.errors import BackendError, Error, InputError


@contextlib.contextmanager
def failures_of(runtime: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise BackendError(f"{runtime} failed: {error}") from error


def check_inputs(spec: _core.MethodSpec, inputs: Sequence[Array]) -> None:
    """Some runtimes convert a wrong dtype or take a wrong shape without a word. The file checks the dynamic sizes."""
    for wanted, given in zip(spec.inputs, inputs, strict=True):
        fits = given.ndim == len(wanted.shape) and all(
            size.name or size.min == extent for size, extent in zip(wanted.shape, given.shape, strict=True)
        )
        if not fits or given.dtype.name != wanted.dtype.replace("bfloat16", "uint16"):
            shape = ", ".join(size.name or str(size.min) for size in wanted.shape)
            raise InputError(
                f"{spec.name}(): '{wanted.name}' is {given.dtype}{list(given.shape)}, but this file takes "
                f"{wanted.dtype}[{shape}]."
            )


def updated_state(state: Mapping[str, Array], values: Mapping[str, Array]) -> dict[str, Array]:
    """`state`, with copies of `values` in place of the tensors that they name."""
    for name, value in values.items():
        if name not in state:
            raise InputError(f"This file has no state called '{name}'.")
        if (value.dtype, value.shape) != (state[name].dtype, state[name].shape):
            wanted = f"{state[name].dtype}{list(state[name].shape)}"
            raise InputError(f"'{name}' is {value.dtype}{list(value.shape)}, but must be {wanted}.")
    return {name: values[name].copy() if name in values else value for name, value in state.items()}


def split_results(
    spec: _core.MethodSpec, inputs: Sequence[Array], results: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Stores the new values of the inputs that the method changes. Gives the results before and after those."""
    count, changed = len(spec.outputs), spec.changed_inputs
    for index, value in zip(changed, results[count:], strict=False):
        inputs[index][...] = value
    return list(results[:count]), list(results[count + len(changed) :])
