import json
import pickle
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
import torchkiln
from helpers import assert_same, run_without_pytorch
from torch import nn
from torchkiln import FileError


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 2), nn.ReLU())


@pytest.fixture
def kiln_file(model, tmp_path):
    shapes = ({0: torch.export.Dim("batch", max=9)},)
    torchkiln.compile(model, (torch.ones(2, 3),), dynamic_shapes=shapes, metadata={"clé": "a\nb"}).save(
        tmp_path / "m.kiln"
    )
    return tmp_path / "m.kiln"


@pytest.fixture
def pt2_file(model, tmp_path):
    torch.export.save(torch.export.export(model, (torch.ones(2, 3),)), tmp_path / "m.pt2")
    return tmp_path / "m.pt2"


def rewrite_archive(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, change(data) if name.endswith(suffix) else data)


def test_a_saved_program_is_the_same_program(model, kiln_file):
    program, x = torchkiln.load(kiln_file), torch.randn(7, 3)
    assert_same(program(x), model(x))
    assert (program.metadata, str(program.inputs[0])) == ({"clé": "a\nb"}, "input: float32[batch:0..9, 3]")
    program.save(kiln_file.with_name("again.kiln"))
    assert kiln_file.with_name("again.kiln").read_bytes() == kiln_file.read_bytes()


def test_compile_save_load_and_run_need_no_pytorch(model, pt2_file):
    code = """
torchkiln.compile(sys.argv[1]).save(sys.argv[1] + ".kiln")
print(torchkiln.load(sys.argv[1] + ".kiln")(np.ones((2, 3), np.float32)).tolist())
"""
    assert_same(torch.tensor(json.loads(run_without_pytorch(code, pt2_file))), model(torch.ones(2, 3)))


def test_every_truncation_and_bit_flip_is_refused(kiln_file):
    data = kiln_file.read_bytes()
    flips = (data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for i in range(len(data)) for bit in range(8))
    with kiln_file.open("r+b", buffering=0) as file:
        for damaged in (*flips, data + b"\0", *(data[:length] for length in range(len(data)))):
            file.seek(0)
            file.write(damaged)
            file.truncate()
            with pytest.raises(FileError, match=r"m\.kiln"):
                torchkiln.load(kiln_file)


def with_header(data, version=2, edit=lambda text: text):
    """Follows docs/file-format.md, and keeps the checksums right. The edit must keep the length."""
    magic, _, _, length, total, tensors, _ = struct.unpack_from("<8sIIqqII", data)
    description = edit(data[40 : 40 + length])
    header = struct.pack("<8sIIqqI", magic, version, zlib.crc32(description), length, total, tensors)
    return header + struct.pack("<I", zlib.crc32(header)) + description + data[40 + length :]


def test_a_newer_version_and_an_ill_typed_graph_are_refused(kiln_file):
    data = kiln_file.read_bytes()
    assert with_header(data) == data
    kiln_file.write_bytes(with_header(data, version=99))
    with pytest.raises(FileError, match="format version 99"):
        torchkiln.load(kiln_file)
    kiln_file.write_bytes(with_header(data, edit=lambda text: text.replace(b'["batch",3]', b'["batch",7]')))
    with pytest.raises(FileError, match="inner sizes differ"):
        torchkiln.load(kiln_file)


def test_a_failed_save_keeps_the_old_file(kiln_file):
    code = """
import resource, signal
program = torchkiln.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    program.save(sys.argv[1])
except torchkiln.FileError as error:
    print(error)
"""
    before = kiln_file.read_bytes()
    assert "Cannot write" in run_without_pytorch(code, kiln_file)
    assert kiln_file.read_bytes() == before and list(kiln_file.parent.iterdir()) == [kiln_file]


def test_tied_and_strided_weights_in_an_archive(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(torch.randn(3, 3).T)
    x = torch.randn(2, 3)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    assert_same(torchkiln.compile(tmp_path / "m.pt2")(x), model(x))


def test_a_damaged_archive_is_refused(model, pt2_file):
    data = pt2_file.read_bytes()
    weights = data.index(model[0].weight.detach().numpy().tobytes())
    for damaged in (data[: len(data) // 2], data[:-1], b"", data[:weights] + b"oops" + data[weights + 4 :]):
        pt2_file.write_bytes(damaged)
        with pytest.raises(FileError, match=r"m\.pt2"):
            torchkiln.compile(pt2_file)


@pytest.mark.parametrize(
    ("entry", "old", "new", "complaint"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "as a pickle"),
        (
            "weights_config.json",
            b'"storage_offset": {"as_int": 0}',
            b'"storage_offset": {"as_int": 1}',
            "beyond its data",
        ),
        ("model.json", b'"nodes"', b'"nods"', "damaged"),
        ("model.json", b'"major": 8', b'"major": 9', r"schema 9\.\d+, but this release of Kiln reads 8"),
    ],
)
def test_an_edited_archive_is_refused(pt2_file, entry, old, new, complaint):
    rewrite_archive(pt2_file, entry, lambda data: data.replace(old, new))
    with pytest.raises(torchkiln.Error, match=complaint):
        torchkiln.compile(pt2_file)


def test_nothing_is_unpickled(pt2_file, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    rewrite_archive(pt2_file, "sample_inputs/model.pt", lambda _: pickle.dumps(Trap()))
    assert torchkiln.compile(pt2_file).inputs[0].shape == (2, 3)
    torch.save({"weight": Trap()}, tmp_path / "checkpoint.pt")
    with pytest.raises(FileError, match=r"checkpoint\.pt' is not a \.pt2 file"):
        torchkiln.compile(tmp_path / "checkpoint.pt")
    assert not (tmp_path / "sprung").exists()


def test_foreign_and_missing_files_are_named(pt2_file, tmp_path):
    (tmp_path / "notes.kiln").write_text("hello")
    for path, complaint in [
        (tmp_path / "notes.kiln", "not a .kiln"),
        (pt2_file, "compile it first"),
        (tmp_path, "regular file"),
        (tmp_path / "no", "No such"),
    ]:
        with pytest.raises(FileError, match=complaint):
            torchkiln.load(path)
