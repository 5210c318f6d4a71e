"""How a program holds its weights: in four bits, and apart from the file that they came from."""

import pytest
import torch
import torchkiln
from helpers import assert_same, run_without_pytorch
from torch import nn
from torch.export import Dim

GROUP = 32
ROWS = ({0: Dim("rows", max=64)},)


def relative_rms(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def network():
    return nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 70)).eval()


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 16), (64, 37), (160, 130)])
def test_int4_multiplies_by_sixteen_levels_in_each_group(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    groups = layer.weight.view(-1, GROUP)
    groups *= 10 ** torch.randint(-2, 3, (len(groups), 1)).float()
    program = torchkiln.compile(layer, (torch.randn(4, inputs),), dynamic_shapes=ROWS, precision="int4")
    held = torch.cat([program(rows) for rows in torch.eye(inputs).split(GROUP)]).T
    for ours, theirs in zip(held.reshape(-1, GROUP), groups, strict=True):
        assert len(ours.unique()) <= 16 and relative_rms(ours, theirs) < 0.15
    for rows in (1, 2, 7, 64):
        x = torch.randint(-127, 128, (rows, inputs)).float()
        x[:, ::GROUP] = 127  # so that rounding the input loses nothing
        assert_same(program(x), x @ held.T, 1e-2 if torchkiln._core.has_bf16_products() else 1e-5)


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: nn.Linear(48, 32), (4, 48)), (lambda: nn.Conv2d(32, 32, 3), (1, 32, 6, 6))]
)
def test_int4_leaves_other_layers_in_eight_bits(make, shape):
    x = torch.randn(shape)
    program = torchkiln.compile(make(), (x,))
    assert_same(program.with_precision("int4")(x), program.with_precision("int8")(x), 0)


def test_an_int4_file_is_small_and_gives_the_same_bits(tmp_path):
    model, x = network(), torch.randn(8, 128)
    plain, program = torchkiln.compile(model, (x,)), torchkiln.compile(model, (x,), precision="int4")
    assert 1e-2 < relative_rms(program(x), model(x)) < 0.15
    plain.save(tmp_path / "plain.kiln")
    program.save(tmp_path / "small.kiln")
    assert (tmp_path / "small.kiln").stat().st_size < (tmp_path / "plain.kiln").stat().st_size / 5
    loaded = torchkiln.load(tmp_path / "small.kiln")
    assert_same(loaded(x), program(x), 0)
    assert loaded.precision_report == program.precision_report


def test_int4_refuses_to_train_its_weights():
    model, x = network(), torch.randn(8, 128)
    with pytest.raises(torchkiln.Error, match=r"int4|integer"):
        torchkiln.compile_training(model, (x, model(x).detach()), loss=nn.functional.mse_loss, precision="int4")


# In a process of its own, since reading a mapped file past its end is a signal.
DAMAGE_AFTER_OPENING = """
import os, pathlib
path, x = pathlib.Path(sys.argv[1]), np.random.default_rng(0).standard_normal((9, 128), np.float32)
whole, again = path.read_bytes(), path.with_name("again.kiln")
open_file = torchkiln.load if path.suffix == ".kiln" else torchkiln.compile

def answers(opened):
    if isinstance(opened, torchkiln.Trainer):
        return [opened.step(x, x[:, :70])[0] for _ in range(2)]
    return [opened(x[:1]), opened(x), opened.clone()(x[:3])]

def overwrite():
    with path.open("r+b") as file:
        file.write(b"\\xff" * len(whole))

for damage in (overwrite, lambda: os.truncate(path, 0)):
    for is_warm in (False, True):
        path.write_bytes(whole)
        intact, opened = open_file(path), open_file(path)
        if is_warm:
            answers(intact), answers(opened)
        expected = answers(intact)
        damage()
        opened.save(again)
        for each in (opened, torchkiln.load(again)):
            assert all(map(np.array_equal, answers(each), expected))
print("unharmed")
"""


@pytest.mark.parametrize("kind", ["fp32", "bf16", "int8", "int4", "checkpoint", "pt2"])
def test_overwriting_or_truncating_a_file_after_opening_it_is_harmless(kind, tmp_path):
    model, x, path = network(), torch.randn(9, 128), tmp_path / ("m.pt2" if kind == "pt2" else "m.kiln")
    if kind == "pt2":
        torch.export.save(torch.export.export(model, (x,), dynamic_shapes=ROWS), path)
    elif kind == "checkpoint":
        optimizer = torch.optim.AdamW(model.parameters())
        torchkiln.compile_training(
            model, (x, torch.randn(9, 70)), loss=nn.functional.mse_loss, optimizer=optimizer
        ).save(path)
    else:
        torchkiln.compile(model, (x,), dynamic_shapes=ROWS, precision=kind).save(path)
    assert run_without_pytorch(DAMAGE_AFTER_OPENING, path) == "unharmed\n"
