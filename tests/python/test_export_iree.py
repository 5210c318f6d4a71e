"""How Kiln drives `iree-compile`, and what it keeps of its work."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torchkiln
from helpers import Function, assert_same
from torch import nn
from torchkiln.cli import main
from torchkiln.exporting import iree_compiler, iree_runner

ARM_MACHINE = 183  # in an ELF header
FUSION_FAULT = 'echo "m.mlir:1: error: operand #0 does not dominate this use"; exit 1'


@pytest.fixture(scope="module")
def program():
    return torch.export.export(nn.Sequential(nn.Linear(16, 8), nn.Tanh()), (torch.randn(2, 16),))


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a shell script in the compiler's place, and gives a function that counts its runs."""

    def install(body):
        script = tmp_path / "compiler"
        script.write_text(f'#!/bin/sh\necho >> "$0.runs"\nruns=$(wc -l < "$0.runs")\n{body}\n')
        script.chmod(0o755)
        monkeypatch.setattr(iree_compiler, "find_compiler", lambda: str(script))
        return lambda: len((tmp_path / "compiler.runs").read_text())

    return install


@pytest.mark.parametrize(
    ("body", "complaint", "runs"),
    [
        ('echo part > "$3"; kill -SEGV $$', r"crashed \(signal 11\)", 3),
        ('echo part > "$3"; sleep 60', "ran past its limit of 1 s", 3),
        ('echo part > "$3"; echo "m.mlir:1: error: no such op"; exit 1', "no such op", 1),
        ("exit 0", "wrote no file", 1),
        (FUSION_FAULT, "does not dominate", 2),
    ],
)
def test_a_failure_leaves_the_old_file(program, stand_in, tmp_path, body, complaint, runs):
    count, path = stand_in(body), tmp_path / "m.vmfb"
    path.write_text("old")
    with pytest.raises(torchkiln.BackendError, match=complaint):
        torchkiln.export(program, path, compile_timeout=1 if "sleep" in body else 60)
    assert (count(), path.read_text()) == (runs, "old")


def test_a_killed_export_leaves_no_files_and_no_compiler(program, stand_in, tmp_path):
    stand_in('echo part > "$3"; echo part > "$TMPDIR/linked"; exec 3> "$0.pipe"; sleep 1; kill -KILL $PPID; sleep 600')
    torch.export.save(program, tmp_path / "m.pt2")
    (temporary := tmp_path / "temporary").mkdir()
    os.mkfifo(tmp_path / "compiler.pipe")
    code = """
import torchkiln, torchkiln.exporting.iree_compiler as compiler
compiler.find_compiler = lambda: "./compiler"
torchkiln.export("m.pt2", "m.vmfb")
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}
    ) as child:
        subprocess.run(["cat", tmp_path / "compiler.pipe"], timeout=120, check=True)  # until the compiler has gone
    assert child.returncode == -signal.SIGKILL and not (tmp_path / "m.vmfb").exists()
    subprocess.run(["sh", "-c", 'until rmdir "$0"; do sleep 0.1; done', temporary], timeout=120, check=True)


def test_a_crash_is_tried_again(program, stand_in, tmp_path):
    stand_in('[ $runs -lt 3 ] && kill -ABRT $$; echo whole > "$3"')
    assert torchkiln.export(program, tmp_path / "m.vmfb").path.read_text() == "whole\n"


def test_a_fault_in_fusion_is_tried_again_without_it_unless_the_user_chose(program, stand_in, tmp_path):
    flag, path = "--iree-dispatch-creation-fuse-multi-use", tmp_path / "m.vmfb"
    count = stand_in(f'case "$*" in *{flag}=false*) echo whole > "$3";; *) {FUSION_FAULT};; esac')
    with pytest.raises(torchkiln.BackendError, match="does not dominate"):
        torchkiln.export(program, path, compiler_flags=[f"{flag}=true"])
    assert count() == 1
    assert torchkiln.export(program, path).path.read_text() == "whole\n"


@pytest.mark.parametrize(
    "options", [{"device": "tpu"}, {"cuda_arch": "sm_90"}, {"compile_timeout": 0}, {"compiler_flags": "--x"}]
)
def test_bad_options_are_refused(program, tmp_path, options):
    with pytest.raises(torchkiln.InputError, match=next(iter(options))):
        torchkiln.export(program, tmp_path / "m.vmfb", **options)


def test_a_reduction_of_a_reduction_over_other_axes(tmp_path):
    def spread(x):
        shares = x.sigmoid() / x.sigmoid().sum(1, keepdim=True)
        return (shares - x).square().mean(), shares

    torchkiln.export(Function(spread), (torch.randn(2, 5, 5, 5),), tmp_path / "m.vmfb", check=True)


def test_truth_values_and_bytes_stay_unsigned_in_a_product(tmp_path):
    def products(x, mask, pixels):
        return (x > 0).float() @ x, mask.float() @ x, mask.int() @ x.int(), pixels.int() @ x.int()

    x = torch.randint(-3, 4, (6, 6)).float()
    args = x, x < 1, torch.randint(256, (6, 6), dtype=torch.uint8)
    torchkiln.export(Function(products), args, tmp_path / "m.vmfb", check=True)


def test_products_of_an_expanded_and_of_a_masked_value(tmp_path):
    def products(row, weights, x, mask):
        y = mask.float() * x
        return row.expand(2, 3) @ weights.T, y.relu() @ y.mT

    args = torch.randn(1, 3), torch.randn(17, 3), torch.randn(2, 3, 3), torch.rand(2, 3, 3) > 0.5
    torchkiln.export(Function(products), args, tmp_path / "m.vmfb", check=True)


def test_a_window_with_one_place_and_a_choice_of_one_value(tmp_path):
    def layers(x, weights):
        part = x[0, 0, 1::2]
        chosen = part.maximum(part)[[2, 0]]
        return torch.max_pool2d(x, 3, 2, 1), torch.conv2d(x, weights, None, 2, 1), chosen

    args = torch.randn(1, 1, 7, 2), torch.randn(2, 1, 3, 3)
    torchkiln.export(Function(layers), args, tmp_path / "m.vmfb", check=True)


def test_a_value_that_is_gathered_in_part_and_also_read_whole(tmp_path):
    def readers(x):
        y = (x * x).clamp(-9, 9)
        return y.index_select(1, torch.zeros(4, dtype=torch.long)), y[1].relu()

    torchkiln.export(Function(readers), (torch.rand(5, 2) + 1,), tmp_path / "m.vmfb", check=True)


def test_a_residual_that_a_norm_also_reads(tmp_path):
    def block(x, y, up, down):
        x = x + y
        return x + (torch.layer_norm(x, x.shape[1:]) @ up).relu() @ down

    args = torch.randn(49, 1024), torch.randn(49, 1024), torch.randn(1024, 32), torch.randn(32, 1024)
    torchkiln.export(Function(block), args, tmp_path / "m.vmfb", check=True)


@pytest.mark.parametrize("rows", [3, 7])
def test_computed_operands_of_a_batched_product(rows, tmp_path):
    def products(x, y, others, weights):
        return (
            x @ others + x @ weights.T,
            (y @ weights.T) @ others,
            (x + weights[0]) @ others,
            y @ others + (x * weights[1]).exp(),
        )

    args = torch.randn(2, rows, 64), torch.randn(2, rows, 64), torch.randn(2, 64, 64), torch.randn(64, 64)
    torchkiln.export(Function(products), args, tmp_path / "m.vmfb", check=True)


def test_a_sum_of_two_products_that_is_kept_twice(tmp_path):
    def block(x, y, first, second, bias):
        total = (x @ first + bias) + (y @ second + bias)
        return total, total.relu()

    args = torch.randn(576, 128), torch.randn(576, 64), torch.randn(128, 128), torch.randn(64, 128), torch.randn(128)
    written = torchkiln.export(Function(block), args, tmp_path / "m.vmfb")
    assert_same(written.load(threads=2)(*args), block(*args))  # only a worker's stack is small


def test_other_systems(program, tmp_path):
    contents = torchkiln.export(program, tmp_path / "m.vmfb", triple="aarch64-linux-gnu").path.read_bytes()
    assert contents[contents.index(b"\x7fELF") + 18] == ARM_MACHINE


def test_cuda(program, tmp_path):
    written = torchkiln.export(program, tmp_path / "m.vmfb", device="cuda")
    assert b".target sm_80" in written.path.read_bytes() and iree_runner.device_of(written.path) == "cuda"
    if torch.cuda.is_available():
        x = torch.randn(2, 16)
        assert_same(written.load()(x), program.module()(x), 1e-3)


@pytest.mark.parametrize("external_data", [False, True])
def test_weights_stay_out_of_the_functions(program, tmp_path, external_data):
    (tmp_path / "m.safetensors").write_text("a checkpoint")
    text = torchkiln.export(program, tmp_path / "m.mlir", external_data=external_data, check=True).path.read_text()
    functions, _, resources = text.partition("{-#")
    assert "stablehlo.dot_general" in functions and max(map(len, functions.splitlines())) < 300
    assert bool(resources) != external_data == (tmp_path / "m.mlir.safetensors").exists()
    assert (tmp_path / "m.safetensors").read_text() == "a checkpoint"


def test_dumped_dispatches_compile_as_they_stand_and_are_ranked(program, tmp_path, capsys):
    torch.export.save(program, tmp_path / "m.pt2")
    assert main(["export", str(tmp_path / "m.pt2"), "--to", "vmfb", "--outdir", str(tmp_path), "--dump"]) == 0
    assert (tmp_path / "m/inf_graph.txt").exists() and list((tmp_path / "m/inf_phases").glob("*.flow.mlir"))
    benchmarks = list((tmp_path / "m/inf_dispatch").iterdir())
    subprocess.run([iree_compiler.find_compiler(), benchmarks[0], "-o", tmp_path / "one.vmfb"], check=True)
    capsys.readouterr()
    assert main(["dispatches", str(tmp_path / "m/inf_dispatch")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "%" in line]
    times = [float(row[0]) for row in rows]
    assert len(rows) >= len(benchmarks) and times == sorted(times, reverse=True)
    assert main(["dispatches", str(tmp_path)]) == 1
