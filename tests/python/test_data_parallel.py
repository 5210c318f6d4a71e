"""Several processes that train one model."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import assert_same
from torch import nn


def network(norm=nn.SyncBatchNorm):
    torch.manual_seed(0)
    images = [nn.Conv2d(2, 4, 3, bias=False), norm(4) if norm is nn.SyncBatchNorm else nn.BatchNorm2d(4), nn.Tanh()]
    return nn.Sequential(*images, nn.Flatten(), nn.Linear(16, 8, bias=False), norm(8, momentum=None), nn.Linear(8, 3))


def samples(count):
    random = np.random.default_rng(0)
    return random.standard_normal((count, 2, 4, 4), np.float32) + 3, random.integers(3, size=count)


def trainer_of(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return torchkiln.compile_training(model, batch, loss=F.cross_entropy, optimizer=optimizer, threads=1)


def train_a_share(rank, folder):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torchkiln.training.data_parallel._BUCKET_BYTES = 256
    batch = tuple(torch.from_numpy(each[rank::2]) for each in samples(8))
    trainer = trainer_of(network(), batch)
    for _ in range(3):
        trainer.step(*batch)
    torch.save(trainer.state_dict(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_with_sync_batch_norm_match_eager_on_the_whole_batch(tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    children = [subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=variables) for rank in "01"]
    model, (x, labels) = network(nn.BatchNorm1d), map(torch.from_numpy, samples(8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert [child.wait(600) for child in children] == [0, 0]
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), dict(model.state_dict()), rtol=1e-3, atol=1e-5)


def test_gradients_leave_while_the_backward_pass_still_runs():
    batch, events, early = tuple(map(torch.from_numpy, samples(8))), [], []
    trainer = trainer_of(network(), batch)

    def ready(index, gradient):
        assert index == len(early)
        events.append("gradient")
        early.append(gradient.copy())

    def exchange(sums):
        assert len(sums) == 8 and all(np.array_equal(*pair) for pair in zip(sums, early, strict=True))

    trainer._core.set_exchange(exchange, 0, ready, lambda values: events.append("statistics"))
    trainer.step(*batch)
    assert events.count("statistics") == 4
    assert events[: -events[::-1].index("statistics")].count("gradient") >= 3


@contextlib.contextmanager
def two_hosts():
    """The start of a command for each of two network namespaces, which reach only each other."""
    hold = ["unshare", "--net", "sh", "-c", "echo made; read line"]
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(subprocess.Popen(hold, stdin=-1, stdout=-1)) for _ in range(2)]
        if not all(holder.stdout.readline() for holder in holders):
            pytest.skip("making a network namespace needs root")
        hosts = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
        wire = f"link add name wire type veth peer name wire netns {holders[1].pid}"
        subprocess.run([*hosts[0], "ip", *wire.split()], check=True)
        for number, host in enumerate(hosts, 1):
            for setting in (f"address add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.run([*host, "ip", *setting.split()], check=True)
        yield hosts


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("unshare", "nsenter", "ip"))), reason="needs util-linux and iproute2")
def test_two_hosts_survive_a_kill_and_match_one_process(tmp_path, monkeypatch):
    from torchkiln.cli import main

    monkeypatch.chdir(tmp_path)
    x, y = samples(64)
    np.savez("samples.npz", x=x, y=y, x_val=x, y_val=y)
    trainer_of(network(), (torch.from_numpy(x[:8]), torch.from_numpy(y[:8]))).save("start.kiln")
    command = ["train", f"{tmp_path}/start.kiln", "--data", f"{tmp_path}/samples.npz", "--batch-size", "32"]
    command += ["--lr", "0.002", "--resume", "-o", "out.kiln"]

    def launch(rank, host, epochs):
        (folder := Path(f"host{rank}")).mkdir(exist_ok=True)
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 192.0.2.1 -m torchkiln"
        arguments = [*host, sys.executable, *torchrun.split(), *command, "--epochs", str(epochs)]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
        return subprocess.Popen(arguments, cwd=folder, env=variables, stdout=-1, stderr=subprocess.STDOUT, text=True)

    with two_hosts() as hosts:
        first, second = (launch(rank, host, 10**6) for rank, host in enumerate(hosts))
        while not Path("host0/out.kiln").exists():
            assert first.poll() is None, first.stdout.read()
            time.sleep(0.01)
        for worker in Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split():
            os.kill(int(worker), signal.SIGKILL)
        assert "another may have stopped" in first.communicate(timeout=600)[0] and first.returncode != 0
        second.communicate(timeout=600)
        done = json.loads(torchkiln.load("host0/out.kiln").metadata["progress"])["epochs"]
        again = [launch(rank, host, done + 2) for rank, host in enumerate(hosts)]
        printed = [child.communicate(timeout=600)[0] for child in again]
    assert [child.returncode for child in again] == [0, 0], printed
    assert printed[0].count("epoch ") == 2 and not Path("host1/out.kiln").exists()
    assert main([*command, "--epochs", str(done + 2)]) == 0
    assert_same(torchkiln.load("host0/out.kiln").state_dict(), torchkiln.load("out.kiln").state_dict(), 1e-3)


if __name__ == "__main__":
    train_a_share(int(sys.argv[1]), Path(sys.argv[2]))
