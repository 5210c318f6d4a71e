"""Releases of other libraries that Kiln does not work with."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch
import torchkiln
from helpers import Function
from torchkiln import _torch_internals
from torchkiln._extras import OLDEST


def test_the_extras_declare_the_bounds_that_are_checked():
    declared = dict(re.findall(r'"(\w+)>=([\d.]+)', (Path(__file__).parents[2] / "pyproject.toml").read_text()))
    assert {name: declared[name.partition(".")[0]] for name in OLDEST} == OLDEST


@pytest.mark.parametrize("version", ["2.10.0+cpu", "2.9.1", "1.13.0"])
def test_an_old_pytorch_is_named(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(torchkiln.Error, match=re.escape(f"needs torch 2.11 or later, but this is {version}")):
        torchkiln.compile(Function(torch.sin), (torch.ones(2),))


def test_an_old_transformers_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.import_module("transformers"), "__version__", "4.57.6")
    with pytest.raises(torchkiln.Error, match=r"needs transformers 5\.5 or later, but this is 4\.57\.6"):
        torchkiln.compile(f"hf:{tmp_path}")


def test_a_pytorch_without_one_of_the_private_names_is_named(monkeypatch):
    monkeypatch.delattr(torch._guards, "TracingContext")
    spec = importlib.util.spec_from_file_location("internals", _torch_internals.__file__)
    with pytest.raises(ImportError, match=f"but this is {re.escape(torch.__version__)}.*TracingContext"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
