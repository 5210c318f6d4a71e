"""Random stateful modules give PyTorch's results or are refused, even with no replay."""

import pytest
import torch
import torchkiln
from helpers import assert_same
from stateful_modules import WIDTH, Stateful
from torch.export import Dim

SHAPES = ({0: Dim("rows", max=8)},)


def on_the_engine(model, eager, x, folder):
    return torchkiln.compile(model, (x,), dynamic_shapes=SHAPES, verify=False), torch.no_grad()(eager)


def in_training(model, eager, x, folder):
    optimizer = torch.optim.SGD([eager.weight], 0.01)

    def step(x):
        results = eager(x)
        results[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        return results

    ours = torch.optim.SGD([model.weight], 0.01)
    return torchkiln.compile_training(model, (x,), optimizer=ours, dynamic_shapes=SHAPES, verify=False).step, step


def in_an_export(model, eager, x, folder):
    file = torchkiln.export(model, (x,), folder / "model.onnx", dynamic_shapes=SHAPES, verify=False)
    return file.load(threads=1), torch.no_grad()(eager)


def is_accepted(route, seed, folder):
    model, eager, untouched = Stateful(seed), Stateful(seed), Stateful(seed)
    try:
        ours, theirs = route(model, eager, torch.randn(4, WIDTH), folder)
    except (torchkiln.CaptureError, torchkiln.UnsupportedError):
        return False
    finally:
        assert_same(*([place.get() for place in each.places] for each in (model, untouched)), 0)
    for rows in (4, 1, 2, 0, 8, 1, 3):
        x = torch.randn(rows, WIDTH)
        try:
            got = ours(x)
        except (torchkiln.InputError, torchkiln.BackendError):
            assert rows < 2
            continue
        try:
            expected = theirs(x)
        except (RuntimeError, TypeError):  # PyTorch refuses a write to an expanded tensor, or over a parameter
            break
        try:
            assert_same(got, expected, 1e-3)
        except AssertionError as error:
            pytest.fail(f"Seed {seed} with {rows} rows, {[p.kind for p in model.places]}, {model.steps}: {error}")
    return True


ROUTES = [on_the_engine, in_training, in_an_export]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("count", [6, pytest.param(300, marks=pytest.mark.slow)])
def test_stateful_modules_are_right_or_refused(route, count, tmp_path):
    first = 1000 * ROUTES.index(route)
    accepted = [is_accepted(route, seed, tmp_path) for seed in range(first, first + count)]
    assert sum(accepted) >= count / 4


def test_a_fill_through_an_expanded_view_is_undone():
    class Filling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("row", torch.arange(3.0))

        def forward(self, x):
            y = x + self.row
            self.row.expand(2, 3).fill_(7)
            return y

    model = Filling()
    with pytest.raises(torchkiln.UnsupportedError, match="expanded"):
        torchkiln.compile(model, (torch.ones(3),))
    assert model.row.tolist() == [0, 1, 2]
