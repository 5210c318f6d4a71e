"""Files from other PyTorch releases, and files that are already Core ATen."""

import json
import zipfile

import pytest
import torch
import torchkiln
from archived_models import FOLDER, build
from helpers import assert_same


def assert_follows_eager(program, name):
    eager = build(name)
    for x in (torch.rand(3, 2, 7, 7), -torch.rand(2, 2, 7, 7)):
        assert_same(program(x), eager(x))


@pytest.mark.parametrize("form", ["plain", "decomposed"])
@pytest.mark.parametrize("name", ["layers", "control"])
def test_a_file_from_pytorch_2_9(name, form):
    assert_follows_eager(torchkiln.compile(FOLDER / f"{name}-{form}-torch-2.9.pt2"), name)


def test_a_decomposed_file_from_this_release(tmp_path):
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    program = torch.export.export(build("layers"), (torch.ones(2, 2, 7, 7),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions(), tmp_path / "core.pt2")
    assert_follows_eager(torchkiln.compile(tmp_path / "core.pt2"), "layers")


@pytest.mark.parametrize(("major", "minor"), [(8, 21), (9, 0)])
def test_a_newer_schema_is_refused_with_both_versions(major, minor, tmp_path):
    with (
        zipfile.ZipFile(FOLDER / "layers-plain-torch-2.9.pt2") as old,
        zipfile.ZipFile(tmp_path / "new.pt2", "w") as new,
    ):
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("/model.json"):
                data = json.dumps(json.loads(data) | {"schema_version": {"major": major, "minor": minor}})
            new.writestr(name, data)
    with pytest.raises(torchkiln.UnsupportedError, match=rf"schema {major}\.{minor}, but .* reads 8\.0 to 8\.20"):
        torchkiln.compile(tmp_path / "new.pt2")
