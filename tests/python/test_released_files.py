"""Files that earlier releases saved, against PyTorch's answers. They are never remade."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchkiln
from helpers import assert_same

FOLDER = Path(__file__).parents[1] / "files/version1/release"
with np.load(FOLDER / "expected.npz") as arrays:
    EXPECTED = {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.fixture(params=["as saved", "saved again"])
def opened(request, tmp_path):
    def load(name):
        loaded = torchkiln.load(FOLDER / f"{name}.kiln")
        if request.param == "as saved":
            return loaded
        loaded.save(tmp_path / "again.kiln")
        return torchkiln.load(tmp_path / "again.kiln")

    return load


@pytest.mark.parametrize(
    ("name", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2), ("int8_weights", 2e-2), ("int8", 3e-2)]
)
def test_a_classifier_at_each_precision(opened, name, tolerance):
    assert_same(opened(name)(EXPECTED["x"]), EXPECTED["logits"], tolerance)


def test_a_program_with_state(opened):
    program = opened("state")
    assert_same(torch.stack([program(EXPECTED["x"]) for _ in range(2)]), EXPECTED["totals"], 1e-4)


def test_a_language_model(opened):
    assert_same(torchkiln.generate(opened("language"), EXPECTED["tokens"][:, :3], 8), EXPECTED["tokens"])


def test_a_checkpoint_goes_on_with_its_step_counts(opened):
    trainer = opened("checkpoint")
    (earlier,) = {int(value) for (_, role), value in trainer._core.optimizer_state().items() if role == "step"}
    losses = [trainer.step(EXPECTED["x"], EXPECTED["labels"])[0].item() for _ in EXPECTED["losses"]]
    assert earlier > 0 and losses == pytest.approx(EXPECTED["losses"].tolist(), rel=1e-3)
