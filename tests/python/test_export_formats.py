"""What ONNX, IREE and LiteRT files each keep of a model: state, changed inputs, names, checks and training."""

import copy
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from ai_edge_litert import schema_py_generated as litert_schema
from helpers import MODELS, Function, assert_same, smooth, zoo_model
from torch import nn
from torchkiln.cli import main

ODD = 'a"b\\\n}é名'
EVERY_FORMAT = pytest.mark.parametrize("suffix", ["onnx", "vmfb", "tflite"])
TRAINED_FORMATS = pytest.mark.parametrize("suffix", ["onnx", "vmfb"])


def opened(model, args, path, optimize=True, **options):
    """IREE optimises as it compiles, and the others as they load."""
    if path.suffix == ".vmfb":
        return torchkiln.export(model, args, path, optimize=optimize, **options).load(1)
    return torchkiln.export(model, args, path, **options).load(1, optimize=optimize)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(ODD, nn.Linear(5, 5))
        self.register_buffer(f"mean {ODD}", torch.randn(5))
        self.register_buffer("calls", torch.tensor(4))
        self.register_buffer("seen", torch.tensor([False, True]))

    def forward(self, x, slot):
        mean = self.get_buffer(f"mean {ODD}")
        surprise = self.get_submodule(ODD)(x) - mean
        self.calls.add_(1)
        self.seen[slot] = ~self.seen[slot]
        mean.add_(surprise.mean(0) / self.calls)
        x.copy_(x.flip(-1) + 1)
        return {ODD: surprise, "seen": self.seen.clone()}


@EVERY_FORMAT
@pytest.mark.parametrize("optimize", [True, False])
def test_state_changed_inputs_and_odd_names_survive(tmp_path, suffix, optimize):
    model, args = Stateful(), (torch.randn(3, 5), torch.tensor([1]))
    shapes = ({0: torch.export.Dim("rows", min=2, max=8)}, None)
    file = opened(
        model, args, tmp_path / f"m.{suffix}", optimize, dynamic_shapes=shapes, metadata={ODD: ODD, "by kiln:": "{"}
    )
    for rows, slot in ((3, 0), (8, 1), (2, -2)):
        ours, slot = torch.randn(rows, 5), torch.tensor([slot])
        theirs = ours.clone()
        with torch.no_grad():
            assert_same((file(ours, slot), ours), (model(theirs, slot), theirs))
        # A refused call changes nothing, as the next round shows.
        for refused in ((torch.randn(9, 5), slot), (ours, torch.tensor([2]))):
            with pytest.raises(torchkiln.BackendError):
                file(*refused)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        return x * self.total

    def add(self, x):
        self.total.add_(x)


@EVERY_FORMAT
def test_methods_share_state_and_may_return_nothing(tmp_path, suffix):
    x, model = torch.randn(3), Counter()
    setattr(model, ODD, model.add)
    file = opened(model, (x,), tmp_path / f"m.{suffix}", methods={ODD: (x,)})
    assert file.call(ODD, x) is None
    assert_same(file(x), x * (1 + x))


@EVERY_FORMAT
def test_a_method_with_no_tensors_at_all(tmp_path, suffix):
    assert opened(Function(lambda count: count + 1), (2,), tmp_path / f"m.{suffix}")(2) == 3


@pytest.mark.parametrize("suffix", ["onnx", "vmfb"])
def test_long_scatters_take_little_memory(tmp_path, suffix):
    size = 2**19  # every pair of a value and a place would be a terabyte
    model = Function(lambda x, places: (x.scatter_reduce(0, places, x.flip(0), "amax"), x.index_add(0, places, x)))
    args = torch.randn(size), torch.randint(size, (size,))
    assert_same(opened(model, args, tmp_path / f"m.{suffix}")(*args), model(*args))


def classifier():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)
    ), (torch.randn(6, 2, 5, 5), torch.arange(6) % 3)


@pytest.mark.parametrize(("suffix", "run"), [("onnx", {}), ("onnx", {"runtime": "openvino"}), ("vmfb", {})])
def test_a_step_with_an_optimizer_trains_as_pytorch_does(tmp_path, suffix, run):
    model, args = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    written = torchkiln.export(model, args, tmp_path / f"m.{suffix}", train=True, loss="classify", optimizer=optimizer)
    file = written.load(1, **run)
    for _ in range(4):
        optimizer.zero_grad()
        scores = model(args[0])
        loss = F.cross_entropy(scores, args[1])
        assert_same(file(*args), (loss, scores.argmax(1)), 1e-4)
        loss.backward()
        optimizer.step()
    state = file.runner.state()
    assert_same([state[key] for key in model.state_dict()], list(model.state_dict().values()), 1e-3)


@TRAINED_FORMATS
def test_the_caller_can_apply_the_gradients(tmp_path, suffix):
    model, args = nn.Linear(4, 3), (torch.randn(6, 4), torch.arange(6) % 3)
    written = torchkiln.export(model, args, tmp_path / f"m.{suffix}", train=True, loss=F.cross_entropy, check=True)
    runner, arrays = written.load(1).runner, [arg.numpy() for arg in args]
    before, _, *gradients = runner.run("forward", arrays)
    state, names = runner.state(), [spec.name for spec in written.methods[0].outputs[2:]]
    runner.set_state({name: state[name] - 0.5 * gradient for name, gradient in zip(names, gradients, strict=True)})
    assert runner.run("forward", arrays)[0] < before
    with pytest.raises(torchkiln.InputError, match="'bias'"):
        runner.set_state({"bias": np.zeros(4, np.float32)})


@EVERY_FORMAT
def test_random_numbers_are_the_engines(tmp_path, suffix):
    model, x = nn.Dropout().train(), torch.randn(50)
    file, program = opened(model, (x,), tmp_path / f"m.{suffix}", seed=7), torchkiln.compile(model, (x,), seed=7)
    assert_same([file(x), file(x)], [program(x), program(x)])


def test_a_classifier_captured_without_its_loss_gets_one(tmp_path, capsys):
    model, (x, labels) = classifier()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    assert (
        main(
            ["export", str(tmp_path / "m.pt2"), "--to", "onnx,tflite", "--outdir", str(tmp_path), "--train", "--check"]
        )
        == 1
    )
    printed = capsys.readouterr()
    assert "matches" in printed.out and "cannot hold a training step" in printed.err
    outputs = [port.name for port in onnx.load(tmp_path / "m/train.onnx").graph.output]
    assert outputs[:2] == ["loss", "prediction"] and {"grad.0.weight", "new.1.running_mean"} <= set(outputs)
    file = torchkiln.export(tmp_path / "m.pt2", tmp_path / "m.onnx", train=True, loss=F.cross_entropy).load(1)
    assert_same(file(x, labels)[0], F.cross_entropy(model(x), labels))


def test_onnx_names_its_dynamic_sizes_and_keeps_composites_whole(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Softmax(-1)), torch.randn(3, 64)
    path = tmp_path / "m.onnx"
    torchkiln.export(model, (x,), path, dynamic_shapes=({0: torch.export.Dim("rows")},), external_data=True, check=True)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [port.type.tensor_type.shape.dim[0].dim_param for port in (*graph.input, *graph.output)] == ["rows"] * 2
    assert {"Gemm", "LayerNormalization", "Gelu", "Softmax"} <= {node.op_type for node in graph.node}
    assert path.stat().st_size < 4 * 64 * 64 <= (tmp_path / "m.onnx.data").stat().st_size


def litert_steps(path):
    file = litert_schema.ModelT.InitFromPackedBuf(path.read_bytes())
    names = {number: name for name, number in vars(litert_schema.BuiltinOperator).items() if name.isupper()}
    return [names[file.operatorCodes[step.opcodeIndex].builtinCode] for step in file.subgraphs[0].operators]


def test_a_residual_stream_is_not_transposed_at_each_layer(tmp_path):
    class Blocks(nn.Sequential):
        def forward(self, x):
            x = x.transpose(1, 2)
            for layer in self:
                x = x + layer(x.tanh())
            return x

    model = Blocks(*(nn.Linear(4, 4) for _ in range(4)))
    written = torchkiln.export(model, (torch.randn(2, 4, 6),), tmp_path / "m.tflite", check=True)
    assert litert_steps(written.path).count("TRANSPOSE") <= 2  # the stream, and what the first layer reads


def test_litert_transposes_only_the_image(tmp_path):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU6(), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU(), nn.AvgPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 4))
    torchkiln.export(model, (torch.randn(2, 3, 12, 12),), tmp_path / "m.tflite", check=True)
    steps = litert_steps(tmp_path / "m.tflite")
    assert " ".join(steps) == "PAD TRANSPOSE CONV_2D DEPTHWISE_CONV_2D AVERAGE_POOL_2D RESHAPE FULLY_CONNECTED"


@pytest.mark.parametrize("suffix", ["vmfb", "tflite"])
def test_what_a_format_lacks_is_refused_by_name(tmp_path, suffix):
    model = Function(lambda boxes, scores: torch.ops.torchvision.nms(boxes, scores, 0.5))
    with pytest.raises(torchkiln.UnsupportedError, match="suppress"):
        torchkiln.export(model, (torch.rand(5, 4), torch.rand(5)), tmp_path / f"m.{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [
        ("onnx", "onnxruntime", "onnx"),
        ("vmfb", "iree.compiler.tools.binaries", "iree"),
        ("tflite", "ai_edge_litert.interpreter", "litert"),
    ],
)
def test_a_missing_runtime_names_its_extra(tmp_path, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(torchkiln.Error, match=rf"pip install 'torchkiln\[{extra}\]'"):
        torchkiln.export(nn.Tanh(), (torch.randn(2),), tmp_path / f"m.{suffix}", check=True)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_weights_past_two_gigabytes(tmp_path, suffix):
    tables = nn.ModuleList(nn.Embedding(70_000, 4096, _weight=torch.empty(70_000, 4096)) for _ in range(2))
    tables.forward = lambda ids: tables[0](ids) + tables[1](ids)
    ids = torch.tensor([0, 69_999])
    for table in tables:
        table.weight.data[ids] = torch.randn(2, 4096)
    assert_same(torchkiln.export(tables, (ids,), tmp_path / f"m.{suffix}").load(1)(ids), tables(ids))
    assert max(path.stat().st_size for path in tmp_path.iterdir()) > 2**31


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_whole_models(tmp_path, name):
    model, args = zoo_model(name), (torch.randn(1, 3, 224, 224), torch.tensor([3]))
    expected = model(args[0])
    for suffix, runs in (("onnx", [{}, {"runtime": "openvino"}]), ("vmfb", [{}]), ("tflite", [{}])):
        written = torchkiln.export(model, args[:1], tmp_path / f"inf.{suffix}")
        for run in runs:
            assert_same(written.load(**run)(args[0]), expected, 1e-4)
    twin = smooth(copy.deepcopy(model)).train()
    for suffix in ("onnx", "vmfb"):
        torchkiln.export(twin, args, tmp_path / f"train.{suffix}", train=True, loss="classify", check=True)
