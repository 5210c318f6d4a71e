"""Files from other PyTorch releases, files that are already Core ATen, and files that contradict themselves."""

import json
import zipfile

import pytest
import torch
import torchkiln
from archived_models import FOLDER, build
from helpers import Function, assert_same


def assert_follows_eager(program, name):
    eager = build(name)
    for x in (torch.rand(3, 2, 7, 7), -torch.rand(2, 2, 7, 7)):
        assert_same(program(x), eager(x))


def edited(source, target, edit):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("/model.json"):
                program = json.loads(data)
                edit(program)
                data = json.dumps(program)
            new.writestr(name, data)
    return target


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
    version = {"schema_version": {"major": major, "minor": minor}}
    path = edited(FOLDER / "layers-plain-torch-2.9.pt2", tmp_path / "new.pt2", lambda program: program.update(version))
    with pytest.raises(torchkiln.UnsupportedError, match=rf"schema {major}\.{minor}, but .* reads 8\.0 to 8\.20"):
        torchkiln.compile(path)


def test_a_recorded_shape_with_too_few_axes_is_an_error(tmp_path):
    model = Function(lambda x: torch.fft.irfft2(torch.fft.rfft2(x)))
    torch.export.save(torch.export.export(model, (torch.ones(2, 4, 4),)), tmp_path / "good.pt2")

    def without_axes(program):
        program["graph_module"]["graph"]["tensor_values"]["fft_irfft2"]["sizes"] = []

    with pytest.raises(torchkiln.UnsupportedError, match="fft_irfft2"):
        torchkiln.compile(edited(tmp_path / "good.pt2", tmp_path / "bad.pt2", without_axes))
