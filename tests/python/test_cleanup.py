"""Temporary folders go even if the process is killed."""

import os
import signal
import subprocess
import sys
import time

import pytest

SCRIPT = """
import glob, os, signal, tempfile, torch, torchkiln
from torchkiln.benchmark import runner

def die(*_):
    assert len(glob.glob(tempfile.gettempdir() + "/kiln-*")) >= 2
    os.kill(os.getpid(), signal.SIGKILL)

model, x = torch.nn.Linear(2, 2).requires_grad_(False), torch.ones(2)
torch.compile(lambda x: model(x), backend="kiln", options={"runtime": "torchscript"})(x)
runner.Comparison.prepare = die
torchkiln.compare(model, (x,), backends=["eager"])
"""


@pytest.mark.slow
def test_a_killed_comparison_and_another_runtime_leave_no_folder(tmp_path):
    child = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"TMPDIR": str(tmp_path)}, check=False)
    assert child.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 60
    while (left := list(tmp_path.glob("kiln-*"))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left
