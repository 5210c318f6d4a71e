"""The replay refuses a program that differs from PyTorch on its example, and no other."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, assert_same
from torch import nn
from torchkiln import CaptureError

tick = itertools.count(1).__next__  # out of the audit's sight
TOTAL = torch.zeros(3)


class Ticking(nn.Module):
    def forward(self, x):
        return x * tick()


class TwoFaced(nn.Module):
    def forward(self, x):
        return x * (1.01 if torch.compiler.is_exporting() else 1)


ROUTES = {
    "compile": lambda model, x, folder, **options: torchkiln.compile(model, (x,), **options),
    "train": lambda model, x, folder, **options: torchkiln.compile_training(model, (x, x), loss=F.mse_loss, **options),
    "export": lambda model, x, folder, **options: torchkiln.export(model, (x,), folder / "m.onnx", **options),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("layer", [Ticking, TwoFaced])
def test_a_difference_names_its_module(layer, route, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 3), layer(), nn.Linear(3, 3, bias=False)), torch.randn(2, 3)
    with pytest.raises(CaptureError, match=rf"that of '1' \({layer.__name__}\)"):
        ROUTES[route](model, x, tmp_path)
    assert not list(tmp_path.iterdir())
    assert ROUTES[route](model, x, tmp_path, verify=False)


def test_state_and_changed_arguments_are_compared():
    model = Function(lambda x: (model.total.add_(TwoFaced()(x)), x + 1)[1])
    model.total = nn.Buffer(torch.zeros(3))
    with pytest.raises(CaptureError, match="the state 'total' is off"):
        torchkiln.compile(model, (torch.ones(3),))
    with pytest.raises(CaptureError, match="tensor argument 0 is off"):
        torchkiln.compile(Function(lambda x: x.copy_(TwoFaced()(x)).sign()), (torch.ones(3),))


def test_random_numbers_do_not_hide_a_counter():
    with pytest.raises(CaptureError, match="other steps"):
        torchkiln.compile(nn.Sequential(nn.Dropout(), Ticking()), (torch.ones(3),))


def chaotic(x):
    for _ in range(40):
        x = 3.99 * x.sin() * (1 - x.sin())
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (F.dropout(x), torch.rand(()) < 0.5, x[torch.rand_like(x) < 0.5]),
        lambda x: ((x > 0.5).long().topk(5).indices, (x - 0.9).relu().topk(40).indices, (x * 4).round().argsort()),
        lambda x: (x.log().exp() == x, (x.log().exp() - x).sign(), (x - x.mean()).sum()),
        lambda x: (x.bfloat16().softmax(0).cumsum(0).float(), torch.empty_like(x)),
        chaotic,
    ],
    ids=["random", "ties", "rounding", "narrow", "chaotic"],
)
def test_a_right_program_is_not_refused(function, caplog):
    x = torch.rand(64)
    generator = torch.get_rng_state()
    torchkiln.compile(Function(function), (x,))
    assert torch.equal(torch.get_rng_state(), generator) and "could not be verified" not in caplog.text


def test_an_equality_that_rounding_decides_is_not_refused():
    def nearly_one(x):
        return x + (0 if torch.compiler.is_exporting() else 2**-23) == 1

    torchkiln.compile(Function(nearly_one), (torch.ones(1),))


def test_a_sum_on_which_pytorch_drifts_is_not_refused_but_hides_no_fault():
    x, y = torch.full((1, 1 << 20), 0.1), torch.full((1 << 20, 2), 0.7)
    assert_same(torchkiln.compile(Function(torch.mm), (x, y))(x, y), (x.double() @ y.double()).float())
    with pytest.raises(CaptureError, match="the result is off"):
        torchkiln.compile(Function(lambda x, y: x @ y * (1.2 if torch.compiler.is_exporting() else 1)), (x, y))


def test_the_model_and_the_program_start_afresh():
    model = nn.Sequential(nn.BatchNorm1d(3), Function(lambda x: TOTAL.add_(x[0]) * 1))
    x, before = torch.randn(4, 3), {name: value.clone() for name, value in model.state_dict().items()}
    program = torchkiln.compile(model, (x,))
    assert_same([model.state_dict(), TOTAL], [before, torch.zeros(3)], 0)
    assert_same(program(x), model(x))


def test_padding_is_judged_without_the_nested_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    program = torchkiln.compile(encoder, (x,), {"src_key_padding_mask": padding})
    assert_same(program(x, src_key_padding_mask=padding), encoder(x, src_key_padding_mask=padding))
