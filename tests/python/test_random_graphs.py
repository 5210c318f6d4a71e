"""Generated graphs agree exactly between PyTorch, the reference, each instruction set and each export target."""

import functools

import numpy as np
import pytest
import torch
import torchkiln
from helpers import assert_same, run_without_pytorch
from random_graphs import RandomGraph

BEYOND_IREE = {56, 87, 123, 145, 277, 283, 292, 314}


def seeds(quick, slow):
    return pytest.mark.parametrize(
        "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(slow)]
    )


@functools.cache
def captured(seed):
    model = RandomGraph(seed)
    return torch.export.export(model, model.inputs), model.inputs, model(*model.inputs)


@seeds(10, 400)
def test_in_process_runtimes(seed, tmp_path):
    exported, inputs, expected = captured(seed)
    program = torchkiln.compile(exported)
    assert_same(program(*inputs), expected, 0)
    assert_same(program.forward.run_reference(*inputs), expected, 0)
    for suffix in ("onnx", "tflite", "pte"):
        assert_same(torchkiln.export(exported, tmp_path / f"m.{suffix}").load(threads=1)(*inputs), expected, 0)
    assert_same(torchkiln.compile(tmp_path / "m.pte")(*inputs), expected, 0)


@seeds(1, 400)
def test_iree(seed, tmp_path, request):
    if seed in BEYOND_IREE:
        request.applymarker(pytest.mark.xfail(raises=torchkiln.BackendError, reason="iree-compile fails"))
    exported, inputs, expected = captured(seed)
    assert_same(torchkiln.export(exported, tmp_path / "m.vmfb").load(threads=1)(*inputs), expected, 0)


@pytest.mark.parametrize("count", [10, pytest.param(150, marks=pytest.mark.slow)])
def test_each_instruction_set(count, tmp_path, monkeypatch):
    for seed in range(count):
        exported, inputs, expected = captured(seed)
        torchkiln.compile(exported).save(tmp_path / f"{seed}.kiln")
        np.savez(tmp_path / f"{seed}.npz", *(value.numpy() for value in (*inputs, *expected)))
    code = f"""
for seed in range({count}):
    program = torchkiln.load(f"{{sys.argv[1]}}/{{seed}}.kiln", threads=1 + seed % 3)
    first, second, *expected = np.load(f"{{sys.argv[1]}}/{{seed}}.npz").values()
    assert all(map(np.array_equal, program(first, second), expected)), seed
print(program.instruction_set)
"""
    for name in torchkiln.instruction_sets():
        monkeypatch.setenv("KILN_ISA", name)
        assert run_without_pytorch(code, tmp_path).strip() == name
