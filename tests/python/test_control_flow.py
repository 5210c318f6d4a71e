"""Branches, loops and sizes from the data, on the engine."""

import pytest
import torch
import torchkiln
from helpers import Function, assert_same, check, run_without_pytorch
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim
from torchkiln import InputError


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.narrow = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 3)
        self.register_buffer("taken", torch.zeros(3))

    def forward(self, x):
        hidden = self.first(x).tanh()
        y = torch.cond(x.sum() > 0, lambda h: self.wide(h).relu(), lambda h: -self.narrow(h), (hidden,))
        self.taken += y.sum(0)
        return y + hidden[:, :3], self.taken * 2


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        def step(rounds, size, y):
            y = torch.cond(rounds % 2 == 0, lambda y: self.layer(y).tanh(), lambda y: y + 1, (y,))
            return rounds + 1, size / 2, y

        return while_loop(lambda rounds, size, y: size > 1, step, (torch.tensor(0), x.abs().max(), x))


def test_only_the_chosen_branch_runs():
    calls = [(torch.rand(n, 4) * sign,) for n, sign in ((2, 1), (5, -1), (1, 1))]
    program = check(Branching(), *calls, dynamic_shapes=({0: Dim("batch", min=2)},))
    for (x,), taken, other in ((calls[0], "wide", "narrow"), (calls[1], "narrow", "wide")):
        steps = program.profile(x)
        assert sum(step.operators.startswith("matmul") for step in steps) == 2
        assert not any(step.module == other or step.kernel == "reference" for step in steps), taken


def test_a_loop_runs_as_often_as_the_data_says(tmp_path):
    calls = [(torch.rand(3, 4) * scale,) for scale in (40, 0.5, 1000)]
    program = check(Halving(), *calls)
    few, many = (program.profile(*calls[index]) for index in (0, 2))
    assert len(few) == len(many) and sum(step.flops for step in few) < sum(step.flops for step in many)
    program.save(tmp_path / "loop.kiln")
    code = "print(torchkiln.load(sys.argv[1])(np.full((3, 4), 100, np.float32))[0])"
    assert run_without_pytorch(code, tmp_path / "loop.kiln") == "7\n"


def test_sizes_from_the_data_follow_one_another():
    def select(x, scores):
        kept = x[scores > 0.5]
        places = (kept > 0).nonzero()
        return kept @ kept.T, places, x.sum() + kept[kept > 0].sum(), places.shape[0]

    rows = Dim("rows", min=2, max=99)
    calls = [(torch.randn(n, 3), torch.rand(n) * top) for n, top in ((6, 1), (9, 1), (4, 0.4), (6, 1), (5, 100))]
    check(select, *calls, dynamic_shapes=(({0: rows}, {0: rows}),))


def test_a_late_refusal_leaves_state_and_inputs_as_they_were():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x, count):
            self.total += x
            x.mul_(2)
            size = count.item()
            torch._check(size >= 0)
            torch._check(size <= 4)
            return self.total[:size] + x[:size]

    program = check(Late(), (torch.randn(4), torch.tensor(2)), (torch.randn(4), torch.tensor(4)))
    before, x = program.state_dict(), torch.ones(4)
    with pytest.raises(InputError, match="4"):
        program(x, torch.tensor(5))
    assert_same([program.state_dict(), x], [before, torch.ones(4)], 0)


def test_a_loop_of_no_rounds_gives_its_input_as_it_was():
    def function(x):
        (y,) = while_loop(lambda y: y.sum() < 0, lambda y: (y + 1,), (x,))
        y = y.clone()
        x.mul_(2)
        return y + x

    check(function, (-torch.rand(3),), (torch.rand(3),))


def test_a_whole_number_may_vary():
    program = torchkiln.compile(
        Function(lambda x, n: x[:n] * n), (torch.arange(9.0), 3), dynamic_shapes=((None, Dim.DYNAMIC),)
    )
    assert_same(program(torch.arange(9.0), 5), torch.arange(5.0) * 5)
    with pytest.raises(InputError, match="must be a whole number"):
        program(torch.arange(9.0), 2.5)


def test_a_complex_result_is_complex():
    x = torch.randn(2, 8)
    program = torchkiln.compile(Function(torch.fft.rfft), (x,))
    for given in (x, x.numpy()):
        torch.testing.assert_close(torch.as_tensor(program(given)), torch.fft.rfft(x))
