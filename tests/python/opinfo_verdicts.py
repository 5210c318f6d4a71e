"""Runs a captured OpInfo sample through Kiln, and says how it fared."""

import dataclasses
import logging
import tempfile

import torch
import torchkiln

# Each element may be off by the first share of itself plus the second share of the largest in its tensor.
TOLERANCES = {
    torch.float64: (1e-7, 1e-8),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (5e-2, 5e-2),
}


@dataclasses.dataclass
class Verdict:
    operator: str
    sample: int
    summary: str
    is_core: bool
    form: str
    direction: str
    outcome: str  # passed, refused, wrong or crashed
    detail: str = ""
    shape_only: bool = False


def assert_matches(got, expected, values_are_defined=True):
    if not torch.is_tensor(expected):
        assert got == expected or (got != got and expected != expected), f"{got} is not {expected}"
        return
    got = torch.as_tensor(got)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{got.dtype}{got.shape} is the wrong type"
    if values_are_defined and expected.numel():
        relative, absolute = TOLERANCES.get(expected.dtype, (0, 0))
        largest = max(expected.double().nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(got, expected, rtol=relative, atol=absolute * largest, equal_nan=True)


def check_forward(path, capture):
    inputs = [tensor.clone() for tensor in capture.inputs]
    results = torchkiln.compile(path, threads=1)(*inputs)[capture.has_loss :]
    for got, expected in zip([*results, *inputs], [*capture.results, *capture.inputs_after], strict=True):
        assert_matches(got, expected, capture.values_are_defined)


def check_gradients(path, capture):
    logging.disable(logging.WARNING)  # that a file trains in the mode that it was exported in
    try:
        trainer = torchkiln.compile_training(path, threads=1)
    finally:
        logging.disable(logging.NOTSET)
    gradients = trainer.gradients(*(tensor.clone() for tensor in capture.inputs))
    for name, expected in capture.gradients.items():
        if name in gradients or expected is not None:
            got = torch.as_tensor(gradients[name]) if name in gradients else torch.zeros_like(expected)
            assert_matches(got, torch.zeros_like(got) if expected is None else expected, capture.values_are_defined)


def outcome_of(check, path, capture):
    try:
        check(path, capture)
    except AssertionError as error:
        return "wrong", str(error)
    except (torchkiln.UnsupportedError, torchkiln.InputError) as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return "passed", ""


def judge(operator, capture):
    checks = {"forward": check_forward} | ({"gradient": check_gradients} if capture.gradients else {})
    for form, archive in capture.archives.items():
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            file.write(archive)
            file.flush()
            for direction, check in checks.items():
                outcome = outcome_of(check, file.name, capture)
                sample = operator, capture.index, capture.summary, capture.is_core
                yield Verdict(*sample, form, direction, *outcome, not capture.values_are_defined)
