"""What writing a file must not lose or leak."""

import os
import pickle
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchkiln
from torch import nn
from torchkiln._files import replacing
from torchkiln.cli import main


class Private(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh().sum()  # a trade secret


@pytest.fixture(scope="module")
def program():
    return torchkiln.compile(Private(4, 4), (torch.ones(1, 4),))


def write_from_python(path):
    with replacing(path) as file:
        file.write(b"\x89KILN")


@pytest.fixture(params=["extension", "python"])
def save(request, program):
    return program.save if request.param == "extension" else write_from_python


def test_links_and_permissions_are_kept(save, tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "link").symlink_to("store/second")
    (tmp_path / "store/second").symlink_to("../target")
    save(link)
    (target := tmp_path / "target").chmod(0o640)
    if os.geteuid() == 0:
        os.chown(target, 1234, 5678)
    before = target.stat()
    save(link)
    after = target.stat()
    assert link.is_symlink() and target.read_bytes().startswith(b"\x89KILN") and after.st_ino != before.st_ino
    assert (stat.S_IMODE(after.st_mode), after.st_uid, after.st_gid) == (0o640, before.st_uid, before.st_gid)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "store", "target"]


def test_a_read_only_file_and_a_loop_of_links_are_refused(save, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(torchkiln.FileError, match="loop"):
        save(tmp_path / "loop")
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").touch(0o444)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anything
    try:
        with pytest.raises(torchkiln.FileError, match="Permission denied"):
            save("kept")
        save("new")
    finally:
        os.seteuid(user)
    assert (tmp_path / "kept").stat().st_size == 0 and (tmp_path / "new").stat().st_size > 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files with no name")
def test_a_kill_while_writing_leaves_nothing(tmp_path):
    code = """
import os, sys, torchkiln._files
with torchkiln._files.replacing(sys.argv[1]) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    (path := tmp_path / "old").write_text("old")
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_name_need_not_be_utf8(program, tmp_path):
    program.save(path := tmp_path / os.fsdecode(b"\xff.kiln"))
    x = torch.ones(1, 4)
    assert torchkiln.load(path)(x) == torchkiln.compile(path)(x) == program(x)


def test_no_file_holds_source_text(program, tmp_path):
    model, args = Private(4, 4), (torch.ones(1, 4),)
    files = [torchkiln.export(model, args, tmp_path / f"m.{to}") for to in ("kiln", "onnx", "mlir", "pte", "tflite")]
    contents = [pickle.dumps(program), pickle.dumps(torchkiln.compile_training(model, args))]
    for data in (*contents, *(file.path.read_bytes() for file in files)):
        assert b"secret" not in data and b"super()" not in data
    assert b"test_saving.py:" in contents[0]


@pytest.mark.parametrize(
    "command",
    [
        "compile m.kiln -o m.kiln",
        "compile m.kiln -o link.kiln",
        "compile net.py:Net -o net.py",
        "compile m.kiln --precision int8 --calibration x.npy -o x.npy",
        "run m.kiln --input x=x.npy --output ./x.npy",
        "export link.kiln -o m.kiln",
        "train m.kiln --data x.npy -o x.npy --resume",
    ],
)
def test_an_output_may_not_be_an_input(program, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program.save("m.kiln")
    (tmp_path / "link.kiln").symlink_to("m.kiln")
    (tmp_path / "net.py").write_text("Net = None")
    np.save("x.npy", np.ones((1, 4), np.float32))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) == 1 and "overwrite" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_an_export_may_not_replace_its_source(program, tmp_path):
    program.save(path := tmp_path / "m.kiln")
    with pytest.raises(torchkiln.InputError, match="overwrite"):
        torchkiln.export(path, path=path)
