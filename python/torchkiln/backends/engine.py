"""Kiln's own engine."""

import functools

from torchkiln import compiler
from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.training.compiler import compile_training
from torchkiln.training.optimizers import Optimizer


def _prepare(job: Job, low_memory: bool = False) -> Runner:
    program = compiler.compile(job.model, job.inputs, threads=job.threads, low_memory=low_memory)
    program.save(job.file("model.kiln"))
    return program.method()


def _prepare_training(job: Job) -> Runner:
    optimizer = Optimizer("sgd", job.learning_rate)
    static = (tuple(None for _ in job.inputs),)
    return compile_training(job.model, job.inputs, optimizer=optimizer, dynamic_shapes=static, threads=job.threads).step


BACKENDS = [
    Backend("kiln", "Kiln's engine", _prepare, _prepare_training),
    Backend("kiln_low_memory", "Kiln's engine with no packed weights", functools.partial(_prepare, low_memory=True)),
]
