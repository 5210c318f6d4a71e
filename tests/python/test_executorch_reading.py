"""Files from the stock exporter on Kiln's engine, and files that are damaged or foreign."""

import contextlib
import copy
import random

import export_cases as cases
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from helpers import Function, assert_same
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward
from torchkiln.cli import main

BOTH = pytest.mark.parametrize("delegates", [True, False], ids=["xnnpack", "portable"])


def write_stock(program, path, delegates=False, constants=None, **settings):
    partitioners = [XnnpackPartitioner()] if delegates else None
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    lowered = to_edge_transform_and_lower(
        program, partitioner=partitioners, compile_config=unchecked, constant_methods=constants
    )
    path.write_bytes(lowered.to_executorch(ExecutorchBackendConfig(**settings)).buffer)
    return path


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, 2, (1, 0)), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(3, 1, 1)),
            *(nn.Conv2d(4, 8, 3, padding=1, groups=4), nn.PReLU(8), nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2)),
            *(nn.Hardswish(), nn.AvgPool2d(2), nn.Upsample((5, 4), mode="bilinear"), nn.LeakyReLU(0.2)),
        ).eval()
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        image = self.images(x)
        tokens = self.norm(image.flatten(2).transpose(1, 2))
        mixed = (F.gelu(self.head(tokens)) @ tokens.transpose(1, 2)).softmax(-1)[:, 2:7]
        return {"mixed": F.pad(torch.cat([mixed, F.elu(-mixed)], 1), (1, 2), value=0.5), "mean": image.mean((2, 3))}


@BOTH
def test_a_model_with_a_dynamic_batch(delegates, tmp_path):
    model, shapes = Mixed(), ({0: Dim("batch", min=1, max=5)},)
    exported = torch.export.export(model, (torch.randn(2, 3, 12, 13),), dynamic_shapes=shapes)
    program = torchkiln.compile(write_stock(exported, tmp_path / "m.pte", delegates))
    for x in (torch.randn(batch, 3, 12, 13) for batch in (2, 5, 1)):
        assert_same(program(x), model(x), 1e-4)
        assert program(x).keys() == {"mixed", "mean"}
    with pytest.raises(torchkiln.InputError, match="is 6, but this program takes"):
        program(torch.randn(6, 3, 12, 13))


def test_a_range_of_dynamic_length_with_a_negative_or_fractional_step(tmp_path):
    model = Function(lambda x: (torch.arange(x.shape[0], 0, -1), torch.arange(0, x.shape[0], 0.5)))
    exported = torch.export.export(model, (torch.ones(4),), dynamic_shapes={"args": ({0: Dim("n", min=2, max=8)},)})
    program = torchkiln.compile(write_stock(exported, tmp_path / "m.pte"))
    for x in (torch.ones(5), torch.ones(8)):
        assert_same(program(x), model(x))


def test_state_branches_and_channels_last(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.tensor([5.0, -1.0]))

        def forward(self, x, scale):
            self.total.add_(x[0, :, 0, 0])
            y = x.contiguous(memory_format=torch.channels_last) * scale
            return torch.cond(self.total.sum() > 0, torch.sin, lambda t: t * 2 + 1, (self.total * 2,)), y

    model, x = Model(), torch.randn(1, 2, 3, 4) - 2
    exported = torch.export.export(copy.deepcopy(model), (x, 3))
    program = torchkiln.compile(
        write_stock(exported, tmp_path / "m.pte", passes=[InitializedMutableBufferPass(["total"])])
    )
    for step in (x / 9, x, x, -5 * x):
        assert_same(program(step, 3), model(step, 3))


def test_a_joint_graph_gives_what_the_stock_runtime_does(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, target):
            return F.cross_entropy(super().forward(x).softmax(0), target)

    args = torch.randn(3), torch.tensor([1.0, 0.0, 0.0])
    path = write_stock(_export_forward_backward(torch.export.export(Model(3, 3), args)), tmp_path / "m.pte")
    assert_same(torchkiln.compile(path)(*args), Runtime.get().load_program(path).load_method("forward").execute(args))


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("name", [name for name in cases.STATIC if name != "control_flow"])
def test_each_operator(name, delegates, tmp_path):
    program, args, expected = cases.captured(name)
    try:
        path = write_stock(copy.deepcopy(program), tmp_path / "m.pte", delegates)
        method = Runtime.get().load_program(path).load_method("forward")
    except Exception:
        pytest.skip("ExecuTorch cannot export or load it")
    if name == "resize" and delegates:  # XNNPACK's graph keeps the new size but not the scale factor, unlike eager
        expected = method.execute(args)
    assert_same(torchkiln.compile(path)(*args), expected, cases.TOLERANCES.get(name, 1e-4))


@pytest.fixture
def small_file(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), Function(lambda x: x.cumsum(1)[:, :1]), nn.Linear(2, 2))
    return torchkiln.export(model, (torch.ones(1, 2, 3, 3),), tmp_path / "m.pte").path


def test_another_delegate_or_kernel_is_refused_by_name_but_can_be_inspected(small_file, capsys):
    contents = small_file.read_bytes()
    small_file.write_bytes(
        contents.replace(b"XnnpackBackend", b"ElsewhereAccel").replace(b"aten::cumsum", b"mine::cumsum")
    )
    with pytest.raises(torchkiln.UnsupportedError, match=r'delegate "ElsewhereAccel"\n.*kernel "mine::cumsum.out"'):
        torchkiln.compile(small_file)
    assert main(["inspect", str(small_file)]) == 0
    assert "2 ElsewhereAccel" in capsys.readouterr().out


def test_a_damaged_file_is_refused_or_harmless(small_file):
    contents, chance = small_file.read_bytes(), random.Random(0)
    for length in (8, 30, 200, len(contents) // 2, len(contents) - 200):
        small_file.write_bytes(contents[:length])
        with pytest.raises(torchkiln.FileError, match="damaged or truncated"):
            torchkiln.compile(small_file)
    for _ in range(1500):
        damaged = bytearray(contents)
        damaged[chance.randrange(len(contents))] = chance.choice((0, 1, 2, 5, 127, 255))
        small_file.write_bytes(damaged)
        with contextlib.suppress(torchkiln.Error):
            torchkiln.compile(small_file, threads=1)(torch.ones(1, 2, 3, 3))
