"""Kiln's own engine."""

import functools
from typing import Any

from torchkiln import compiler
from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.precision import BFLOAT16_RTOL, BFLOAT16X3_RTOL, INT8_RTOL
from torchkiln.training.compiler import compile_training
from torchkiln.training.optimizers import Optimizer


def _prepare(job: Job, **settings: Any) -> Runner:
    program = compiler.compile(job.model, job.inputs, threads=job.threads, **settings)
    program.save(job.file("model.kiln"))
    return program.method()


def _prepare_calibrated(job: Job) -> Runner:
    return _prepare(job, precision="int8", calibration=[job.inputs])


def _prepare_training(job: Job, precision: str = "fp32") -> Runner:
    optimizer = Optimizer("sgd", job.learning_rate)
    static = (tuple(None for _ in job.inputs),)
    return compile_training(
        job.model, job.inputs, optimizer=optimizer, dynamic_shapes=static, threads=job.threads, precision=precision
    ).step


BACKENDS = [
    Backend("kiln", "Kiln's engine", _prepare, _prepare_training),
    Backend("kiln_low_memory", "Kiln's engine with low_memory", functools.partial(_prepare, low_memory=True)),
    Backend(
        "kiln_bf16x3",
        "Kiln's engine with float32 split in two bfloat16 parts, where the CPU has AMX",
        functools.partial(_prepare, precision="bf16x3"),
        functools.partial(_prepare_training, precision="bf16x3"),
        rtol=BFLOAT16X3_RTOL,
    ),
    Backend(
        "kiln_bf16",
        "Kiln's engine with bfloat16 weights, and products where the CPU has them",
        functools.partial(_prepare, precision="bf16"),
        functools.partial(_prepare_training, precision="bf16"),
        rtol=BFLOAT16_RTOL,
    ),
    Backend("kiln_int8", "Kiln's engine in int8, calibrated on the inputs", _prepare_calibrated, rtol=INT8_RTOL),
    Backend(
        "kiln_int8_weights",
        "Kiln's engine in int8 with no calibration",
        functools.partial(_prepare, precision="int8"),
        rtol=INT8_RTOL,
    ),
]
