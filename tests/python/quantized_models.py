"""Small models for the tests of quantisation that was done outside Kiln."""

import functools
import re

import pytest
import torch
import torchkiln
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, groups=32), nn.ReLU6(), nn.Conv2d(32, 32, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def pt2e_prepared(model, x, **config):
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(**config))
    prepare = prepare_qat_pt2e if config.get("is_qat") else prepare_pt2e
    return prepare(torch.export.export(model, (x,)).module(), quantizer)


def integer_layers(program, *args):
    return sum(bool(re.match(r"(dynamic_)?int\d+_", step.kernel)) for step in program.profile(*args))


@functools.cache
def has_integer_kernels():
    x = torch.randn(48, 128)
    return integer_layers(torchkiln.compile(mlp(), (x,), precision="int8"), x) > 0
