import logging
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function
from language_models import tiny
from torch import nn
from torchkiln import InputError
from torchkiln.cli import main


def error_of(got, expected):
    return float((got - expected).abs().max() / expected.abs().max())


def kernels_of(program, *args):
    return " ".join(step.kernel for step in program.profile(*args))


class Words(nn.Module):
    """Its embedding and its head share one weight."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(500, 64)
        self.block = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)

    def forward(self, tokens):
        return F.linear(self.block(self.table(tokens)), self.table.weight)


@pytest.fixture(scope="module")
def images():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, 1, 1, groups=32),
        nn.Conv2d(32, 96, 3, 2),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(96 * 9, 50),
    ).eval()
    batches = list(torch.randn(9, 4, 3, 16, 16))
    return model.requires_grad_(False), batches, torchkiln.compile(model, (batches[0],))


@pytest.mark.parametrize(
    ("precision", "calibrates", "kernel", "shrinks", "tolerance"),
    [
        ("bf16", False, "bf16", 1.9, 0.01),
        ("int8", False, "int8", 3.5, 0.02),
        ("int8", True, "int8", 3.4, 0.05),
    ],
)
def test_a_reduced_program_is_smaller_close_and_saved_whole(
    images, tmp_path, precision, calibrates, kernel, shrinks, tolerance
):
    model, (x, *batches), plain = images
    program = plain.with_precision(precision, batches if calibrates else None, example=x)
    assert 1e-4 < error_of(program(x), model(x)) < tolerance
    assert kernel in kernels_of(program, x)
    assert program.weight_bytes < plain.weight_bytes / shrinks

    measured = torch.cat(batches if calibrates else [x])
    got, expected = torch.cat([program(batch) for batch in measured.split(4)]), model(measured)
    report = program.precision_report
    assert report.batches == (8 if calibrates else 1)
    assert report.largest_error == pytest.approx(error_of(got, expected), rel=0.01)
    assert report.rms_error == pytest.approx(float((got - expected).norm() / expected.norm()), rel=0.01)
    assert report.agreement == float((got.argmax(1) == expected.argmax(1)).double().mean())

    program.save(tmp_path / "model.kiln")
    loaded = torchkiln.load(tmp_path / "model.kiln")
    assert (loaded.precision, loaded.precision_report) == (precision, report)
    assert torch.equal(loaded(x), program(x))
    assert (plain.precision, plain.precision_report) == ("fp32", None)


def test_compile_reports_the_error_and_keeps_tied_weights_tied(caplog):
    torch.manual_seed(0)
    model, tokens = Words().eval().requires_grad_(False), torch.randint(500, (2, 9))
    with caplog.at_level(logging.WARNING, "torchkiln"):
        program = torchkiln.compile(model, (tokens,), dynamic_shapes="auto", precision="int8")
    assert "differ from float32's by" in caplog.text
    assert program.weight_bytes < 1.2 * sum(weight.numel() for weight in model.parameters())
    for shape in [(1, 2), (3, 70)]:
        tokens = torch.randint(500, shape)
        assert error_of(program(tokens), model(tokens)) < 0.02
    with pytest.raises(InputError, match="500"):
        program(torch.tensor([[1, 500]]))


def test_calibration_changes_neither_state_nor_batches():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 8)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.layer(x.mul_(2))

    x = torch.randn(4, 32)
    before = x.clone()
    program = torchkiln.compile(Counter(), (x,), precision="int8", calibration=[{"x": x}, (x,), x.numpy()])
    assert torch.equal(x, before)
    assert program.state_dict()["calls"] == 0


def test_refusals(images):
    _, (x, *_), plain = images
    for arguments, complaint in [
        (("bf16", [x]), "only to precision='int8'"),
        (("int8", []), "no batches"),
        (("int8", 3), "iterable"),
        (("int8", [x, (x, x)]), "Calibration batch 1"),
        (("int8", [x[:1]]), "shape"),
        (("int8", [x, x * torch.nan]), "batch 1 brings a NaN"),
    ]:
        with pytest.raises(InputError, match=complaint):
            plain.with_precision(*arguments)
    reduced = plain.with_precision("bf16")
    with pytest.raises(InputError, match="already bf16"):
        reduced.with_precision("int8")
    with pytest.raises(InputError, match="would change nothing"):
        torchkiln.compile(Function(torch.relu), (x,), precision="int8")
    with pytest.raises(torchkiln.UnsupportedError, match="int8 is for inference"):
        torchkiln.compile_training(nn.Linear(2, 1), (torch.ones(1, 2),), precision="int8")


def test_bf16_training_follows_float32_and_resumes(tmp_path):
    torch.manual_seed(0)
    model, batch = (
        nn.Sequential(nn.Linear(64, 48), nn.SiLU(), nn.Linear(48, 5)),
        (torch.randn(32, 64), torch.randint(5, (32,))),
    )
    plain, trainer = (
        torchkiln.compile_training(
            model, batch, loss=F.cross_entropy, optimizer=torchkiln.Optimizer("sgd", 0.1), precision=precision
        )
        for precision in ("fp32", "bf16")
    )
    for _ in range(10):
        assert float(trainer.step(*batch)[0]) == pytest.approx(float(plain.step(*batch)[0]), rel=0.01)
    trainer.save(tmp_path / "checkpoint.kiln")
    resumed = torchkiln.load(tmp_path / "checkpoint.kiln")
    assert torch.equal(resumed.step(*batch)[0], trainer.step(*batch)[0])
    assert ("bf16_gemm" in kernels_of(resumed, *batch)) == torchkiln._core.has_bf16_products()
    program = resumed.to_program()
    assert program.precision == "bf16"
    assert program.weight_bytes < 0.6 * plain.to_program().weight_bytes


def test_the_command_line(images, tmp_path, capsys):
    _, batches, plain = images
    plain.save(tmp_path / "plain.kiln")
    files = [str(tmp_path / f"{number}.npy") for number in range(3)]
    for file, batch in zip(files, batches, strict=False):
        np.save(file, batch.numpy())
    source, output = str(tmp_path / "plain.kiln"), str(tmp_path / "small.kiln")
    assert main(["compile", source, "--precision", "int8", "--calibration", *files, "-o", output]) == 0
    assert torchkiln.load(output).precision_report.batches == 3
    assert main(["run", output, "--input", files[0], "--check"]) == 0
    assert main(["run", source, "--precision", "bf16", "--check"]) == 0
    assert main(["run", source, "--calibration", files[0]]) == 1
    assert "only with --precision int8" in capsys.readouterr().err


def test_a_layer_whose_outliers_leave_too_few_steps_has_no_fixed_range():
    torch.manual_seed(0)
    layer, (x, usual) = nn.Linear(64, 32, bias=False).requires_grad_(False), torch.rand(2, 50, 64)
    usual[0, 0] = 1000
    program = torchkiln.compile(layer, (x,), precision="int8", calibration=[usual])
    assert " quantize(" not in program.graph_text()
    assert error_of(program(x), layer(x)) < 0.02


def test_channels_that_a_gelu_kept_quiet_in_calibration_have_room():
    torch.manual_seed(0)
    model = nn.Sequential(nn.GELU(), nn.Linear(64, 32, bias=False)).requires_grad_(False)
    x, quiet = torch.randn(2, 50, 64)
    quiet *= 0.3
    quiet[:, 0] = torch.linspace(0, 8, 50)
    model[1].weight[:, 0] *= 0.1
    program = torchkiln.compile(model, (x,), precision="int8", calibration=[quiet])
    assert " quantize(" in program.graph_text()
    assert error_of(program(x), model(x)) < 0.05


def test_calibration_does_not_depend_on_whether_the_program_has_run(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).requires_grad_(False)
    x, files = torch.randn(64, 32), []
    for verify in (False, True):
        program = torchkiln.compile(model, (x,), precision="int8", calibration=[x], verify=verify)
        assert program.graph_text().count(" quantize(") == 6
        program.save(tmp_path / "model.kiln")
        files.append((tmp_path / "model.kiln").read_bytes())
    assert files[0] == files[1]


def test_layers_that_calibration_cannot_know_find_their_range_as_they_run():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.again, self.shared, self.head = (nn.Linear(32, 32) for _ in range(4))
            self.register_buffer("hidden", torch.zeros(40, 32))

        def forward(self, x):
            self.hidden.copy_(torch.tanh(self.first(x) + self.again(self.hidden)))
            return self.hidden * 1, self.shared(x * 100), self.shared(x / 100), self.head(x[:1] * x[1:2])

    torch.manual_seed(0)
    model, (x, *batches) = Recurrent().requires_grad_(False), torch.randn(6, 40, 32)
    program = torchkiln.compile(model, (x,), precision="int8", calibration=batches[:2])
    assert program.graph_text().count(" quantize(") == 1
    for batch in batches:
        for got, expected in zip(program(batch), model(batch), strict=True):
            assert (got - expected).norm() < 0.03 * expected.norm()


def test_a_nan_stays_in_its_own_row_and_image(images):
    model, (x, *batches), plain = images
    x = x.clone()
    x[2, 1, 5, 5] = torch.nan
    for calibration in (None, batches):
        assert torch.equal(plain.with_precision("int8", calibration)(x).isnan(), model(x).isnan())


def test_calibration_helps_int4():
    torch.manual_seed(0)
    layer, sizes = nn.Linear(256, 64, bias=False).requires_grad_(False), torch.randn(256).exp()
    x, usual = torch.randn(2, 200, 256) * sizes
    plain = torchkiln.compile(layer, (x,))
    blind, informed = ((plain.with_precision("int4", batches)(x) - layer(x)).norm() for batches in (None, [usual]))
    assert informed < 0.9 * blind


def test_bf16x3_is_nearly_float32(images, tmp_path):
    model, (x, *_), plain = images
    plain.with_precision("bf16x3").save(tmp_path / "model.kiln")
    program = torchkiln.load(tmp_path / "model.kiln")
    assert program.precision == "bf16x3"
    assert error_of(program(x), model(x)) < 1e-4


@pytest.mark.parametrize("name", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_reduced_language_model_has_a_narrow_cache_and_reads_only_chosen_experts(name):
    model = tiny(name)
    plain = torchkiln.compile(model, cache_length=48)
    tokens, start = torch.randint(3, 61, (1, 9)), torch.tensor(0)
    for precision, tolerance in [("bf16", 0.05), ("int8", 0.1)]:
        program = plain.with_precision(precision)
        assert "experts_" in kernels_of(program.decode, tokens, start)
        assert error_of(program.decode(tokens, start), plain.decode(tokens, start)) < tolerance
        if name == "mixtral":
            assert set(re.findall(r"(\w+)\[[^\]]*\] = state\(name=.[\w.]*keys", program.graph_text())) == {"bfloat16"}


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_loud_pixel_costs_the_others_nothing(calibrates):
    torch.manual_seed(0)
    layer, x = nn.Conv1d(64, 64, 3, 2, bias=False).requires_grad_(False), torch.randn(1, 64, 200)
    x[0, :, 0] *= 300
    program = torchkiln.compile(layer, (x,), precision="int8", calibration=[x] if calibrates else None)
    assert error_of(program(x)[..., 1:], layer(x)[..., 1:]) < 0.03


@pytest.mark.parametrize("outputs", [4, 16, 24, 64])
def test_a_rows_result_does_not_depend_on_the_batch(outputs):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, outputs).requires_grad_(False), torch.randn(32, 256)
    program = torchkiln.compile(layer, (x,), dynamic_shapes="auto", precision="int8")
    for rows in (1, 2, 13):
        assert error_of(program(x[:rows]), program(x)[:rows]) < 1e-5


def test_tables_and_fourier_transforms_are_not_weights():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 8)
            self.register_buffer("angles", torch.randn(20, 64) * 100)

        def forward(self, x, position):
            return self.angles[position].cos(), torch.fft.rfft(x).abs(), self.layer(x)

    model, batch = Tables().requires_grad_(False), (torch.randn(5, 64), torch.tensor([3, 19]))
    plain = torchkiln.compile(model, batch)
    for precision in ("bf16", "int8", "int4"):
        assert max(map(error_of, plain.with_precision(precision)(*batch)[:2], model(*batch))) < 1e-5
