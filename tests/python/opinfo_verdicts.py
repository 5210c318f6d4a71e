"""Runs a captured OpInfo sample through Kiln, and says how it fared."""

import contextlib
import dataclasses
import functools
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


FAILS_GRADCHECK_IN_PYTORCH = {"as_strided_scatter"}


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


def assert_results(program, capture):
    inputs = [tensor.clone() for tensor in capture.inputs]
    results = program(*inputs)[capture.has_loss :]
    for got, expected in zip([*results, *inputs], [*capture.results, *capture.inputs_after], strict=True):
        assert_matches(got, expected, capture.values_are_defined)


def assert_gradients(gradients, capture):
    for name, expected in capture.gradients.items():
        if name in gradients or expected is not None:
            got = torch.as_tensor(gradients[name]) if name in gradients else torch.zeros_like(expected)
            assert_matches(got, torch.zeros_like(got) if expected is None else expected, capture.values_are_defined)


def check_forward(path, capture):
    assert_results(torchkiln.compile(path, threads=1), capture)


@contextlib.contextmanager
def without_warnings():
    """Such as that a file trains in the mode that it was exported in."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@without_warnings()
def check_gradients(path, capture):
    trainer = torchkiln.compile_training(path, threads=1)
    assert_gradients(trainer.gradients(*(tensor.clone() for tensor in capture.inputs)), capture)


@without_warnings()
def check_exported(suffix, train, path, capture):
    """With the runtime's optimiser on and off, where it has one."""
    with tempfile.TemporaryDirectory() as folder:
        written = torchkiln.export(path, f"{folder}/model.{suffix}", train=train)
        for options in ({"optimize": True}, {"optimize": False}) if suffix in ("onnx", "tflite") else ({},):
            file = written.load(1, **options)
            if not train:
                assert_results(file, capture)
                continue
            results = file.runner.run("forward", [tensor.numpy().copy() for tensor in capture.inputs])
            assert_gradients(dict(zip((port.name for port in file.methods[0].outputs), results, strict=True)), capture)


def checks_for(suffix):
    if suffix is None:
        return {"forward": check_forward, "gradient": check_gradients}
    directions = ("forward",) if suffix == "tflite" else ("forward", "gradient")
    return {way: functools.partial(check_exported, suffix, way == "gradient") for way in directions}


def rerun_by_pytorch(path, capture, widen):
    """The capture with PyTorch's own answers for this very file, worked out in float64 if `widen`."""
    module = torch.export.load(path).module()
    module = module.double() if widen else module
    inputs = [x.double() if widen and x.is_floating_point() else x.clone() for x in capture.inputs]
    results = module(*inputs)
    gradients = capture.gradients
    if gradients:
        results[0].backward()
        found = {name: parameter.grad for name, parameter in module.named_parameters()}
        gradients = {name: like if like is None else found[name].to(like.dtype) for name, like in gradients.items()}
    results = [y.detach().to(like.dtype) for y, like in zip(results[capture.has_loss :], capture.results, strict=True)]
    return dataclasses.replace(capture, results=results, gradients=gradients)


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


def outcome_on_appeal(check, path, capture, form):
    """Eager may be the one that rounded badly, and PyTorch's decomposition may mean something else than the call."""
    outcome = outcome_of(check, path, capture)
    grounds = {"agrees with float64": True} | ({"agrees with the decomposition": False} if form == "decomposed" else {})
    for ground, widen in reversed(grounds.items()) if outcome[0] == "wrong" else ():
        with contextlib.suppress(Exception):  # PyTorch cannot run it so
            if outcome_of(check, path, rerun_by_pytorch(path, capture, widen))[0] == "passed":
                return "passed", ground
    return outcome


def judge(operator, capture, suffix=None):
    """On Kiln's engine, or as a file of that format in its own runtime."""
    checks = checks_for(suffix)
    if not capture.gradients or operator in FAILS_GRADCHECK_IN_PYTORCH:
        checks.pop("gradient", None)
    for form, archive in capture.archives.items():
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            file.write(archive)
            file.flush()
            for direction, check in checks.items():
                outcome = outcome_on_appeal(check, file.name, capture, form)
                sample = operator, capture.index, capture.summary, capture.is_core
                yield Verdict(*sample, form, direction, *outcome, not capture.values_are_defined)
