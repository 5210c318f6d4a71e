import os
import re
import signal
import socket
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import timm
import torch
import torchkiln
from helpers import assert_same, run_without_pytorch
from PIL import Image
from torchkiln.cli import main
from torchkiln.training import datasets

SOURCE = """
    from torch import nn

    def Plain():
        return nn.Sequential(nn.Flatten(), nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))

    def Noisy():
        return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2))
"""


@pytest.fixture
def kiln(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(textwrap.dedent(SOURCE))
    x = np.random.default_rng(0).standard_normal((200, 4))
    np.savez("points.npz", x=x, y=(x[:, 0] > x[:, 1]).astype(np.uint8))

    def run(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


@pytest.fixture
def photos(tmp_path):
    """A small model in the hub's layout, and dark and light pictures as people keep them."""
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    upright = Image.Exif()
    upright[0x0112] = 6
    for name, level in (("dark", 30), ("light é", 220)):
        folder = tmp_path / "photos" / name
        (folder / "more").mkdir(parents=True)
        for i in range(3):
            Image.new("RGB", (50, 30), (level + i,) * 3).save(folder / f"{i}.JPG", exif=upright)
            Image.new("L", (20, 40), level - i).save(folder / f"{i}.png")
            Image.new("RGBA", (9, 9), (level, level, level - i, 255)).save(folder / "more" / f"{i}.PNG")
        (folder / "._0.jpg").write_text("a resource fork")
        (folder / "Thumbs.db").write_text("not an image")
    (tmp_path / "photos" / ".ipynb_checkpoints").mkdir()
    return tmp_path / "photos"


def last_accuracy(report):
    return float(re.findall(r"validation loss [0-9.]+, accuracy ([0-9.]+)%", report)[-1])


def test_learns_and_resumes_bit_for_bit(kiln, tmp_path):
    command = "train net.py:Noisy --data points.npz --lr 0.02 --batch-size 16"
    assert last_accuracy(kiln(f"{command} -o whole.kiln --epochs 4")) >= 90
    assert "starts afresh" in kiln(f"{command} -o parts.kiln --epochs 2 --resume")
    report = kiln(f"{command} -o parts.kiln --epochs 4 --resume")
    assert "epoch 3/4" in report and "epoch 2/4" not in report
    assert (tmp_path / "whole.kiln").read_bytes() == (tmp_path / "parts.kiln").read_bytes()
    assert "has had 4 epochs" in kiln(f"{command} -o parts.kiln --epochs 4 --resume")


def test_a_compiled_checkpoint_gives_loss_and_class_and_trains_with_no_pytorch(kiln):
    kiln("compile net.py:Noisy --train --shape 8,4 --lr 0.02 -o start.kiln")
    loss, classes = torchkiln.load("start.kiln").step(torch.randn(5, 4), torch.ones(5, dtype=torch.int64))
    assert (loss.shape, classes.shape, classes.dtype) == ((), (5,), torch.int64)
    command = "train start.kiln --data points.npz --val points.npz --lr 0.02 -o tuned.kiln"
    assert last_accuracy(run_without_pytorch(f"from torchkiln.cli import main; exit(main({command.split()}))")) >= 90


def test_a_pt2_classifier_trains_at_its_own_batch_size(kiln):
    torch.export.save(torch.export.export(torch.nn.Linear(4, 2), (torch.randn(7, 4),)), "linear.pt2")
    assert last_accuracy(kiln("train linear.pt2 --data points.npz --lr 0.05 -o tuned.kiln")) >= 90
    assert "exactly 7" in kiln("train linear.pt2 --data points.npz --batch-size 8 -o other.kiln", status=1)


def test_fine_tunes_on_a_folder_with_a_frozen_trunk(kiln, photos):
    report = kiln("train hf:./model --data photos --val photos --trainable fc.* --lr 0.05 --epochs 8 -o tuned.kiln")
    assert "Training on 18 samples" in report and "Leaving out 2 files" in report
    assert last_accuracy(report) == 100
    tuned, before = torchkiln.load("tuned.kiln").state_dict(), timm.create_model("local-dir:model", pretrained=True)
    assert tuned.pop("fc.bias").shape == (2,) and len(tuned.pop("fc.weight")) == 2
    assert_same(tuned, {name: before.state_dict()[name] for name in tuned}, 0)

    (photos / "dark" / "cut.jpeg").write_bytes((photos / "dark" / "0.JPG").read_bytes()[:200])
    assert "cut.jpeg" in kiln("train tuned.kiln --data photos -o again.kiln", status=1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--data nowhere", "no such file or folder"),
        ("--data .", "has no images in class folders"),
        ("--data labels.npz", "have the label 5"),
        ("--data uneven.npz", "one whole-number label for each sample"),
        ("--data points.npz --trainable head.*", "No parameter matches 'head.*'. The model has: 1.*, 3.*"),
        ("--data points.npz --classes 3 --trainable 1.*", "would stay random"),
        ("--data points.npz --optimizer sgd --lr 1e38", "Try a lower --lr"),
    ],
)
def test_refusals_write_nothing(kiln, tmp_path, options, complaint):
    np.savez("labels.npz", x=np.zeros((4, 4)), y=np.array([0, 1, 5, 1]))
    np.savez("uneven.npz", x=np.zeros((4, 4)), y=np.zeros(3))
    assert complaint in kiln(f"train net.py:Plain -o out.kiln {options}", status=1)
    assert not (tmp_path / "out.kiln").exists()


@pytest.fixture
def trained(kiln, tmp_path):
    """The command that made out.kiln, and that file's bytes."""
    torch.export.save(torch.export.export(torch.nn.Linear(4, 2), (torch.randn(180, 4),)), "linear.pt2")
    command = "train linear.pt2 --data points.npz -o out.kiln"
    kiln(f"{command} --epochs 1")
    return command, (tmp_path / "out.kiln").read_bytes()


def test_a_checkpoint_is_kept_from_whatever_would_lose_it(kiln, trained, tmp_path):
    command, before = trained
    for options, complaint in {
        "": "--resume",
        "--resume --lr 1e39": "finite|loss became",
        "--resume --optimizer sgd": "--optimizer",
        "--resume --momentum 0.5": "--momentum",
        "--resume --seed 4": "--seed",
        "--resume --precision bf16": "--precision",
        "--resume --classes 7": "--classes",
        "--resume --trainable bias": "--trainable",
        "--resume --shape 180,5": "--shape",
        "--resume --cache-length 4": "--cache-length",
    }.items():
        assert re.search(complaint, kiln(f"{command} --epochs 2 {options}", status=1))
    assert "other.pt2" in kiln("train other.pt2 --data points.npz -o out.kiln --resume", status=1)
    assert (tmp_path / "out.kiln").read_bytes() == before


def test_weights_that_overflow_in_an_epochs_last_step_are_not_saved(kiln, tmp_path):
    np.savez("few.npz", x=np.ones((4, 4)), y=np.zeros(4))
    assert "no longer finite" in kiln("train net.py:Plain --data few.npz -o few.kiln --lr 1e39", status=1)
    assert not (tmp_path / "few.kiln").exists()


def test_options_amend_a_checkpoints_own_optimiser(kiln, trained):
    def settings(path):
        group = torchkiln.load(path)._core.optimizer().groups[0]
        return group.learning_rate, group.momentum, group.weight_decay

    assert settings("out.kiln") == (0.001, 0, 0.01)
    kiln("train out.kiln --data points.npz -o out.kiln --resume --epochs 2 --weight-decay 0.5 --lr 0.25")
    assert settings("out.kiln") == (0.25, 0, 0.5)
    kiln("train out.kiln --data points.npz -o sgd.kiln --epochs 1 --optimizer sgd --lr 0.125")
    assert settings("sgd.kiln") == (0.125, 0.9, 0)
    kiln("train sgd.kiln --data points.npz -o more.kiln --epochs 1 --momentum 0.5")
    assert settings("more.kiln") == (0.125, 0.5, 0)


def test_linked_folders_are_read_and_loops_are_not(tmp_path):
    for name in ("photos/a/1.png", "photos/b/2.png", "elsewhere/3.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for link, target in {"b/more": "elsewhere", "c": "elsewhere", "a/loop": "photos"}.items():
        (tmp_path / "photos" / link).symlink_to(tmp_path / target)
    data, _ = datasets.read_data(tmp_path / "photos")
    assert [path.stem for path in data.samples] == ["1", "2", "3", "3"] and list(data.labels) == [0, 1, 1, 2]


def test_compile_replaces_only_a_checkpoint_that_has_not_been_trained(kiln, tmp_path):
    for _ in range(2):
        kiln("compile net.py:Plain --train --shape 8,4 -o start.kiln")
    trainer = torchkiln.load("start.kiln")
    trainer.step(torch.ones(8, 4), torch.zeros(8, dtype=torch.int64))
    trainer.save("start.kiln")
    before = (tmp_path / "start.kiln").read_bytes()
    for option in ("--train", ""):
        assert "has been trained" in kiln(f"compile net.py:Plain {option} --shape 8,4 -o start.kiln", 1)
    assert (tmp_path / "start.kiln").read_bytes() == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_its_last_checkpoint_whole(kiln, ending):
    kiln("compile net.py:Plain --train --shape 8,4 -o start.kiln")
    command = [sys.executable, "-m", "torchkiln", "train", "start.kiln", "--data", "points.npz", "-o", "out.kiln"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen([*command, "--epochs", "1000000"], stdout=subprocess.PIPE, preexec_fn=restore) as child:
        next(line for line in child.stdout if line.startswith(b"epoch 5/"))
        child.send_signal(ending)
        child.stdout.read()
    assert child.returncode == (130 if ending == signal.SIGINT else -signal.SIGKILL)
    assert int(re.search(r'"epochs": (\d+)', torchkiln.load("out.kiln").metadata["progress"])[1]) >= 5


def test_two_processes_with_half_the_batch_each_match_one(kiln):
    command = "train net.py:Plain --data points.npz --batch-size 20 --epochs 2 --optimizer sgd --lr 0.1"
    alone = kiln(f"{command} -o one.kiln")
    # The processes get what torchrun gives them. Its own store would listen on every interface, so this one stands in.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    arguments = [sys.executable, "-m", "torchkiln", *command.split(), "-o", "two.kiln"]
    children = [
        subprocess.Popen(arguments, env=shared | {"RANK": rank}, stdout=subprocess.PIPE, text=True) for rank in "01"
    ]
    first, second = (child.communicate(timeout=600)[0] for child in children)
    assert [child.returncode for child in children] == [0, 0]
    assert last_accuracy(first) == last_accuracy(alone) and not second
    assert_same(torchkiln.load("two.kiln").state_dict(), torchkiln.load("one.kiln").state_dict())
