import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from torch import nn
from torchkiln.cli import main


@pytest.fixture
def inspected(tmp_path, capsys):
    def run(saved, *flags):
        if not isinstance(saved, Path):
            saved.save(tmp_path / "m.kiln")
            saved = tmp_path / "m.kiln"
        assert main(["inspect", str(saved), *flags]) == 0
        return capsys.readouterr().out

    return run


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        for index in range(12):
            self.register_buffer(f"keys_{index}", torch.zeros(2, 50))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        return [buffer.add_(1) * x for buffer in self.buffers()]


def test_state_and_results_are_summed_up(inspected):
    classes = json.dumps([f"class {index}" for index in range(1000)])
    program = torchkiln.compile(Caches(), (torch.ones(()),), metadata={"classes": classes})
    shown = inspected(program)
    assert shown.endswith("state: 13 tensors, 4.81 kB\n  keys_*: float32[2, 50], 12 of them\n  position: int64[]\n")
    assert "class 4, ... (1,000 in all)" in shown and len(shown.splitlines()) < 15
    assert len(json.loads(inspected(program, "--json"))["state"]) == 13


@pytest.mark.parametrize("kind, accumulation_steps", [("adam", 1), ("sgd", 1), ("sgd", 2)])
def test_a_checkpoint_shows_its_step_and_how_many_were_taken(inspected, tmp_path, kind, accumulation_steps):
    model, batch = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), (torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1]))
    model[0].bias.requires_grad = False
    settings = {"optimizer": torchkiln.Optimizer(kind, 0.02), "accumulation_steps": accumulation_steps}
    trainer = torchkiln.compile_training(model, batch, loss=F.cross_entropy, **settings)
    assert "steps taken: 0\n" in inspected(trainer)
    trainer.step(*batch)
    trainer.profile(*batch)
    with pytest.raises(torchkiln.InputError):
        trainer.step(batch[0], batch[1] + 7)
    trainer.load_state_dict(trainer.state_dict())
    trainer.save(tmp_path / "first.kiln")
    resumed = torchkiln.load(tmp_path / "first.kiln")
    resumed.step(*batch)
    shown = inspected(resumed)
    assert "steps taken: 3\n" in shown and f"optimiser: {kind}, learning rate 0.02" in shown
    assert "trains: 22 parameters in 3 tensors; 1 other frozen" in shown
    assert ("optimiser's state: 6 tensors, 176 bytes (exp_avg, exp_avg_sq)" in shown) == (kind == "adam")
    assert f"step()\n  input  {trainer.inputs[0]}\n  input  {trainer.inputs[1]}\n  output {trainer.outputs[0]}" in shown
    facts = json.loads(inspected(resumed, "--json"))
    assert facts["training"]["steps"] == 3 and "step" in facts["training"]["methods"] and "forward" in facts["methods"]


def test_a_checkpoint_with_no_count_is_not_called_untrained(inspected):
    shown = inspected(Path(__file__).parents[1] / "files/version1/release/checkpoint.kiln")
    assert "steps taken: not recorded, but its optimiser has made " in shown
