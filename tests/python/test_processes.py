"""Programs among processes: pickles, forks, signals and kills."""

import copy
import multiprocessing
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same, run_without_pytorch
from PIL import Image
from torch import nn
from torch.export import Dim


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, rounds):
        _, x = torch.while_loop(lambda i, x: i != rounds, lambda i, x: (i + 1, x + 1), (rounds * 0, self.total * 0))
        return self.total.add_(x + 1).clone()


@pytest.fixture(scope="module")
def tally():
    return torchkiln.compile(Tally(), (torch.tensor(2),))


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 30 * 30, 5)).eval()
    x = torch.randn(4, 3, 32, 32)
    return model, x, torchkiln.compile(model, (x,), dynamic_shapes=({0: Dim("batch")},), threads=2, winograd=False)


def test_a_pickle_keeps_results_and_options(classifier):
    _, x, program = classifier
    for again in (pickle.loads(pickle.dumps(program)), pickle.loads(pickle.dumps(program.forward))):
        assert torch.equal(again(x), program(x))
        assert [step.kernel for step in again.profile(x)] == [step.kernel for step in program.profile(x)]
    assert copy.deepcopy(program).threads == 2


def test_a_pickle_keeps_state_and_training(tally):
    program = tally.clone()
    program(torch.tensor(2))
    assert pickle.loads(pickle.dumps(program))(torch.tensor(0)) == 4
    batch = torch.randn(4, 3), torch.randn(4, 2)
    trainer = torchkiln.compile_training(nn.Linear(3, 2), batch, loss=F.mse_loss, optimizer=torchkiln.Optimizer("adam"))
    trainer.step(*batch)
    again = pickle.loads(pickle.dumps(trainer))
    assert_same([again.step(*batch) for _ in range(3)], [trainer.step(*batch) for _ in range(3)], 0)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_workers_forked_after_a_call_or_spawned(classifier):
    _, x, program = classifier
    expected = program(x.numpy())
    for start in ("fork", "spawn"):
        with multiprocessing.get_context(start).Pool(2) as pool:
            for result in pool.map_async(program, [x.numpy()] * 4).get(120):
                assert np.array_equal(result, expected)


def test_the_ray_example(classifier, tmp_path):
    pytest.importorskip("ray")
    model, _, program = classifier
    program.save(tmp_path / "model.kiln")
    (tmp_path / "photos").mkdir()
    pixels = torch.randint(256, (20, 32, 32, 3), dtype=torch.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image.numpy()).save(tmp_path / f"photos/{number:02}.png")
    example = Path(__file__).parents[2] / "examples/ray_scoring.py"
    command = [sys.executable, example, tmp_path / "model.kiln", tmp_path / "photos"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    rows = [line.split("\t") for line in done.stdout.splitlines() if ".png\t" in line]
    images = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    scores, best = model(images.permute(0, 3, 1, 2)).max(1)
    assert [int(row[1]) for row in rows] == best.tolist()
    assert_same(torch.tensor([float(row[2]) for row in rows]), scores, 1e-4)


SIGNAL_SOON = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
signal.alarm(120)
"""


@pytest.mark.parametrize("call", ["forward", "forward.run_reference"])
def test_ctrl_c_stops_an_endless_call_and_leaves_state(tally, tmp_path, call):
    tally.save(tmp_path / "tally.kiln")
    code = f"""
program = torchkiln.load(sys.argv[1])
try:
    {SIGNAL_SOON.strip().replace(chr(10), "; ")}
    program.{call}(np.array(-1))
except KeyboardInterrupt:
    print(program(np.array(2)))
"""
    assert float(run_without_pytorch(code, tmp_path / "tally.kiln")) == 3


def test_ctrl_c_stops_a_compile_inside_the_extension(tmp_path):
    torch.export.save(torch.export.export(Function(lambda x: x.sin()), (torch.ones(2),)), tmp_path / "m.pt2")
    code = """
import functools, operator, signal, _thread
signal.signal(signal.SIGINT, signal.default_int_handler)
stages, options = {}, torchkiln._core.CompileOptions(torchkiln._core.RunOptions(1, True, False))
options.on_stage = stages.__setitem__
compile = functools.partial(torchkiln._core.compile_file, sys.argv[1], options)
try:
    list(map(operator.methodcaller("__call__"), [_thread.interrupt_main, compile]))  # no bytecode runs between them
except KeyboardInterrupt:
    print(len(stages))
"""
    assert run_without_pytorch(code, tmp_path / "m.pt2").strip() == "0"


def test_a_handler_of_ones_own_waits_for_the_call_and_may_use_the_program(tally, tmp_path):
    tally.save(tmp_path / "tally.kiln")
    code = f"""
program, seen, calls = torchkiln.load(sys.argv[1]), [], 0
{SIGNAL_SOON.replace("signal.default_int_handler", "lambda *_: seen.append(program.state_dict())")}
while not seen:
    total, calls = program(np.array(199_999)), calls + 1
print(total == calls * 200_000)
"""
    assert run_without_pytorch(code, tmp_path / "tally.kiln").strip() == "True"


def test_a_kill_during_a_save_leaves_the_old_file_or_the_new(classifier, tally, tmp_path):
    classifier[2].save(tmp_path / "large.kiln")
    tally.save(tmp_path / "small.kiln")
    code = f"""
import os, pathlib, time
folder = pathlib.Path(sys.argv[1])
programs, whole = [torchkiln.load(folder / name) for name in ("large.kiln", "small.kiln")], []
for program in programs:
    program.save(folder / "out.kiln")
    whole.append((folder / "out.kiln").read_bytes())
left = 0
for delay in np.random.default_rng(0).uniform(0, 0.03, 60):
    if (child := os.fork()) == 0:
        while True:
            for program in programs:
                program.save(folder / "out.kiln")
    time.sleep(delay)
    os.kill(child, {int(signal.SIGKILL)})
    os.wait()
    assert (folder / "out.kiln").read_bytes() in whole
    left += len(list(folder.glob(".*")))
programs[0].save(folder / "out.kiln")
print(left, len(list(folder.glob(".*"))))
"""
    left, after_a_save = map(int, run_without_pytorch(code, tmp_path).split())
    assert left < 30 and after_a_save == 0  # only a kill between naming and renaming leaves one
