"""What `torchkiln.export` and `kiln export` do for every format."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same
from torch import nn
from torchkiln.cli import main
from torchkiln.example import Method
from torchkiln.exporting import checking, native, onnx_runner
from torchkiln.exporting.source import Source

SOURCE = """
import torch

class Good(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def get_random_inputs(self):
        return (torch.randn(4, 3),)
"""


def small_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def test_every_kind_of_model_is_taken(tmp_path):
    model, x = small_model(), torch.randn(2, 4)
    exported = torch.export.export(model, (x,))
    torch.export.save(exported, tmp_path / "m.pt2")
    assert_same(torchkiln.export(model, (x,), tmp_path / "a.kiln", check=True).load()(x), model(x))
    for given in (exported, tmp_path / "m.pt2", torchkiln.compile(model, (x,))):
        assert_same(torchkiln.load(torchkiln.export(given, tmp_path / "b.kiln", check=True))(x), model(x))


def test_a_kiln_file_for_training_is_a_checkpoint(tmp_path):
    model, args = small_model(), (torch.randn(6, 4), torch.randint(3, (6,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    written = torchkiln.export(
        model, args, tmp_path / "m.kiln", train=True, loss=F.cross_entropy, optimizer=optimizer, check=True
    )
    trainer = torchkiln.load(written)
    losses = [trainer.step(*args)[0] for _ in range(5)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("m.zip", {}, "must be one of"),
        ("m.kiln", {"opset": 18}, "no option 'opset'"),
        ("m.kiln", {"loss": F.mse_loss}, "need train=True"),
        ("missing/m.kiln", {}, "folder does not exist"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(tmp_path, name, options, complaint):
    with pytest.raises(torchkiln.Error, match=complaint):
        torchkiln.export(None, (), tmp_path / name, **options)


def test_the_check_catches_a_wrong_file(tmp_path, monkeypatch):
    right = native.EngineRunner.run
    monkeypatch.setattr(native.EngineRunner, "run", lambda *args: [result * 1.001 for result in right(*args)])
    with pytest.raises(torchkiln.BackendError, match="differs from PyTorch"):
        torchkiln.export(small_model(), (torch.randn(2, 4),), tmp_path / "m.kiln", check=True)


def test_the_check_misses_no_gradient_but_allows_tied_weights(tmp_path, monkeypatch):
    model, args = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), (torch.randn(6, 4), torch.randn(6, 4))
    model[1].weight = model[0].weight
    options = {"train": True, "loss": F.mse_loss, "check": True}
    torchkiln.export(model, args, tmp_path / "m.onnx", **options)
    right = checking._InRuntime.__call__

    def without_a_gradient(*call):
        outcome = right(*call)
        del outcome.changes["1.bias"]
        return outcome

    monkeypatch.setattr(checking._InRuntime, "__call__", without_a_gradient)
    with pytest.raises(torchkiln.BackendError, match="the gradient"):
        torchkiln.export(model, args, tmp_path / "m.onnx", **options)


def test_an_export_reads_the_weights_in_place_and_changes_none(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), torch.randn(6, 4)
    before = copy.deepcopy(model.state_dict())
    torchkiln.export(model, (x,), tmp_path / "m.onnx", check=True)  # which runs the engine, for the dropout
    assert_same(model.state_dict(), before, 0)
    model = nn.Linear(64, 64, bias=False)
    program, weight = torchkiln.compile(model, (torch.ones(1, 64),)), model.weight.detach().numpy()
    borrowed, expected = Source(model, Method((torch.ones(1, 64),))).model, model(torch.ones(1, 64))
    weight[...] = 1
    del model, weight
    gc.collect()
    assert_same(program(torch.ones(1, 64)), expected)
    native.write(borrowed, tmp_path / "m.kiln", None)
    assert_same(torchkiln.load(tmp_path / "m.kiln")(torch.ones(1, 64)), torch.full((1, 64), 64.0))


def test_an_option_of_another_format_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["export", "m.pt2", "-o", str(tmp_path / "m.tflite"), "--opset", "18"])
    assert "'opset' is for .onnx files" in capsys.readouterr().err


def test_one_failure_does_not_stop_the_other_models(tmp_path, capsys):
    (tmp_path / "models.py").write_text(SOURCE)
    names = [f"{tmp_path}/models.py:{name}" for name in ("Missing", "Good")]
    assert main(["export", *names, "--to", "kiln", "--outdir", str(tmp_path / "out"), "--check", "--dump"]) == 1
    printed = capsys.readouterr()
    assert "FAILED" in printed.out and "matches PyTorch" in printed.out and "no class 'Missing'" in printed.err
    assert sorted(path.name for path in (tmp_path / "out").rglob("*")) == ["Good", "inf.kiln", "inf_graph.txt"]


def test_the_check_tries_other_integers(tmp_path, monkeypatch):
    model, ids = nn.Embedding(9, 2), torch.tensor([1, 8, 8, 3])
    torchkiln.export(model, (ids,), tmp_path / "m.kiln", check=True)
    right = native.EngineRunner.run
    monkeypatch.setattr(native.EngineRunner, "run", lambda runner, name, _: right(runner, name, [ids.numpy()]))
    with pytest.raises(torchkiln.BackendError, match="with new random inputs"):
        torchkiln.export(model, (ids,), tmp_path / "m.kiln", check=True)


def test_the_check_keeps_to_integers_that_the_model_takes(tmp_path):
    model, args = Function(lambda x, ids: x[ids - 1000]), (torch.randn(3), torch.tensor([1000, 1001, 1002, 1002]))
    assert_same(torchkiln.export(model, args, tmp_path / "m.kiln", check=True).load()(*args), model(*args))


@pytest.mark.parametrize("optimizes", [False, True])
def test_a_relu_excuses_no_wrong_gradient(optimizes, tmp_path, monkeypatch):
    model, args = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), (torch.randn(6, 4), torch.arange(6) % 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if optimizes else None
    options = {"train": True, "loss": F.cross_entropy, "optimizer": optimizer, "check": True}
    torchkiln.export(model, args, tmp_path / "m.onnx", **options)
    right = checking._InRuntime.__call__

    def one_percent_off(*call):
        outcome = right(*call)
        return checking.Outcome(outcome.tensors, {name: 1.01 * value for name, value in outcome.changes.items()})

    monkeypatch.setattr(checking._InRuntime, "__call__", one_percent_off)
    with pytest.raises(torchkiln.BackendError, match="the update" if optimizes else "the gradient"):
        torchkiln.export(model, args, tmp_path / "m.onnx", **options)


def test_the_check_allows_a_relu_that_rounding_flips(tmp_path, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2000))

        def forward(self, x):
            return (self.weight * x - 1).relu().sum()

    x = torch.tensor([1.0] + [2.0] * 1999)
    right = onnx_runner.OnnxRunner.run
    monkeypatch.setattr(onnx_runner.OnnxRunner, "run", lambda file, name, xs: right(file, name, [xs[0] * 1.0000002]))
    assert torchkiln.export(Model(), (x,), tmp_path / "m.onnx", train=True, check=True).path.exists()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("options", [{}, {"train": True, "loss": F.mse_loss}])
def test_the_check_takes_weight_norm(options, tmp_path):
    model, x = nn.utils.weight_norm(nn.Linear(4, 4)), torch.randn(2, 4)
    args = (x, torch.randn(2, 4)) if options else (x,)
    got = torchkiln.export(model, args, tmp_path / "m.onnx", check=True, **options).load()(*args)
    assert_same(got[1] if options else got, model(x))
