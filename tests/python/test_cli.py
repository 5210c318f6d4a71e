import json
import re
import textwrap

import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
import torchkiln
import torchvision
from PIL import Image
from torchkiln.cli import main
from torchkiln.data import image_formats, labels

SOURCE = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 2)

        def forward(self, x, shift):
            return self.layer(x) + shift

        def get_random_inputs(self):
            return torch.randn(4, 3), torch.randn(2)

    class Suppressor(torch.nn.Module):
        def forward(self, boxes):
            import torchvision

            return torchvision.ops.nms(boxes, boxes[:, 0], 0.5)

    class Liar(torch.nn.Module):
        def forward(self, x):
            return x + (0 if torch.compiler.is_exporting() or x.shape[0] < 9 else 1)
"""


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(textwrap.dedent(SOURCE))

    def run(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


def test_compile_inspect_and_run(kiln, tmp_path):
    log = kiln("compile net.py:Net --shape x=batch:1..8,3 -o net.kiln --dump stages -v")
    assert "fold-constants" in log
    assert "matmul" in (tmp_path / "stages" / "01-import.txt").read_text()
    assert "x: float32[batch:1..8, 3]" in kiln("inspect net.kiln")
    facts = json.loads(kiln("inspect net.kiln --json"))
    assert facts["methods"]["forward"]["inputs"][0]["shape"] == [{"name": "batch", "min": 1, "max": 8}, 3]
    report = kiln("run net.kiln --check --profile")
    assert all(part in report for part in ("reference interpreter", "batch = 1; batch = 8", "GFLOP/s", "layer"))


def test_every_kind_of_input_file_gives_the_same_result(kiln):
    tensors = {"shift": np.ones(2, np.float32), "x": np.arange(15, dtype=np.float32).reshape(5, 3)}
    np.save("x.npy", tensors["x"])
    np.save("shift.npy", tensors["shift"].astype(np.float64))
    np.savez("both.npz", **tensors)
    safetensors.numpy.save_file(tensors, "both.safetensors")
    torch.manual_seed(0)
    expected = torch.nn.Linear(3, 2)(torch.tensor(tensors["x"])).detach().numpy() + 1
    for given in ("x.npy shift.npy", "shift=shift.npy --input x.npy", "both.npz", "both.safetensors"):
        kiln(f"run net.py:Net --input {given} --output y.npz")
        np.testing.assert_allclose(np.load("y.npz")["output"], expected, rtol=1e-5)


def test_check_catches_a_difference_at_a_bound(kiln):
    assert "matches PyTorch" in kiln("run net.py:Liar --shape n:1..8 --check")
    assert "With n = 9, the result differs from PyTorch" in kiln("run net.py:Liar --shape n:1..9 --check", status=1)


def test_a_zoo_model_out_of_reach_is_refused_unless_seeded(kiln, monkeypatch):
    def unreachable(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", unreachable)
    assert "(no route). For random ones, give --seeded" in kiln("run torchvision:resnet18 --check", status=1)
    report = kiln("run torchvision:resnet18 --check --seeded")
    assert all(part in report for part in ("seeded random weights", "matches PyTorch", "PyTorch eager"))


def test_an_image_gets_its_classes_by_name(kiln, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    model.get_classifier().bias.data = torch.tensor([0.0, 30.0, 0.0])
    labels = {"label_names": ["ash", "birch", "cedar"]}
    timm.models._hub.save_for_hf(model, tmp_path / "trees", model_config=labels, safe_serialization=True)
    Image.new("RGBA", (90, 60), "green").save("leaf.PNG")
    assert "100.0%  birch" in kiln("run hf:./trees --input leaf.PNG")


def test_a_trained_file_prepares_pictures_and_names_classes(kiln):
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    described = image_formats.as_metadata(image_formats.ImageFormat((3, 8, 8), deviation=(0.05,)))
    described |= labels.as_metadata(["red", "lime", "blue"])
    torchkiln.compile(model, (torch.zeros(1, 3, 8, 8),), metadata=described).save("tuned.kiln")
    Image.new("RGB", (90, 60), "lime").save("photo.jpg")
    assert "100.0%  lime" in kiln("run tuned.kiln --input photo.jpg")


def test_the_profile_says_what_ran_on_the_reference_interpreter(kiln):
    report = kiln("run net.py:Suppressor --shape 3,4:float64 --profile")
    assert re.search(r"\b1 of \d+ steps, with [\d.]+% of the time, have no tuned kernel", report)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("run missing.kiln", "Cannot open 'missing.kiln'"),
        ("inspect net.py", "'net.py' is not a .pt2 or .kiln file"),
        ("run torchvision:resnet19", "Did you mean resnet18"),
        ("run net.py:Nit", "Its modules are: Net, Suppressor, Liar"),
        ("run net.py:Liar", "--shape"),
        ("run net.py:Net --shape y=3", "forward() takes: x, shift"),
        ("run net.py:Net --method other", "no method 'other'"),
        ("run net.py:Net --input objects.npy", "never unpickles"),
        ("run net.py:Net --input cut.npz", "Cannot read 'cut.npz'"),
        ("compile net.py:Net -o nowhere/net.kiln", "its folder does not exist"),
    ],
)
def test_a_refusal_is_one_message(kiln, tmp_path, command, complaint):
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04 and no more")
    printed = kiln(command, status=1)
    assert complaint in printed and printed.startswith("kiln: ") and "Traceback" not in printed


@pytest.mark.parametrize(
    "command",
    [
        "",
        "run",
        "run net.py:Net --shape x=3,,4",
        "run net.py:Net --shape x=n:5..2",
        "chat m.kiln --shape x=3",
        "train net.py:Net --data d -o m.kiln --max-error 1",
    ],
)
def test_wrong_usage_exits_with_two(kiln, command):
    with pytest.raises(SystemExit) as caught:
        kiln(command)
    assert caught.value.code == 2
