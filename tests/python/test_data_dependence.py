"""Sizes that come from the data, branches and loops, forward and backward."""

import copy

import pytest
import torch
import torchkiln
import torchvision
from helpers import Function, assert_same, check
from torch import nn
from torch.export import Dim


def test_selections_of_some_all_and_none():
    def select(x):
        kept = x[x[:, 0] > 0]
        return kept.exp(), kept.sum(0), (x > 0).nonzero(), x.masked_select(x > 0), torch.where(x > 0)

    check(select, (torch.randn(5, 3),), (torch.rand(5, 3) + 1,), (-torch.rand(5, 3),))


def test_counting_operators():
    def count(x):
        return x.unique(return_inverse=True, return_counts=True), x.bincount(), x.repeat_interleave(x)

    check(count, (torch.tensor([3, 1, 3, 0, 1]),), (torch.tensor([2, 2, 2, 2, 7]),))


def test_a_number_from_the_data_as_a_size_an_index_and_a_factor():
    def use(x, length):
        n = length.item()
        torch._check(n >= 1)
        torch._check(n < 6)
        return x[:n] * n, x[n], torch.arange(n)

    program = check(use, (torch.randn(6, 2), torch.tensor(2)), (torch.randn(6, 2), torch.tensor(5)))
    with pytest.raises(torchkiln.InputError):
        program(torch.randn(6, 2), torch.tensor(9))


def test_box_suppression():
    def call():
        corners = torch.rand(30, 2) * 10
        return torch.cat([corners, corners + 2 + torch.rand(30, 2) * 6], 1), torch.rand(30)

    one_survives = torch.tensor([[0.0, 0, 5, 5]]).repeat(30, 1), torch.rand(30)
    check(lambda boxes, scores: boxes[torchvision.ops.nms(boxes, scores, 0.3)], call(), call(), one_survives)
    check(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.3), (torch.zeros(0, 4), torch.zeros(0)))


def test_branches_may_differ_in_shape():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x.cos(), (x,)) + 1

    check(branch, (torch.rand(4, 3),), (-torch.rand(4, 3),))


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3) * 0.5 + torch.randn(3, 3) * 0.05)

    def step(self, x):
        return (x @ self.weight,)

    def forward(self, x):
        (x,) = torch.while_loop(lambda x: x.abs().sum() > 1, self.step, (x * self.weight[0],))
        return torch.cond(x.sum() > 0, lambda x: x.sum().log(), lambda x: (-x).sum().sqrt(), (x * 1,))

    def in_python(self, x):
        x = x * self.weight[0]
        while x.abs().sum() > 1:
            (x,) = self.step(x)
        return x.sum().log() if x.sum() > 0 else (-x).sum().sqrt()


def assert_same_gradients(trainer, model, loss, *args):
    model.zero_grad()
    loss(*args).backward()
    gradients = trainer.gradients(*args)
    for name, parameter in model.named_parameters():
        assert_same(gradients[name], parameter.grad, 5e-5)


def test_a_loop_and_a_branch_with_their_gradients():
    model, calls = Halving(), [torch.rand(2, 3) * scale for scale in (30, -200, 0.1)]
    exported = torch.export.export(model, (calls[0],))
    program, trainer = torchkiln.compile(exported), torchkiln.compile_training(exported)
    for x in calls:
        assert_same(program(x), model.in_python(x))
        assert_same_gradients(trainer, model, model.in_python, x)


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.layers = nn.Linear(3, 3), kind(3, 4, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        outputs, last = self.layers(self.embed(x))
        return outputs.sin().sum() + last[-1].square().sum()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_of_any_length(kind):
    model, calls = Tagger(kind), [(torch.randn(2, length, 3),) for length in (5, 2, 11)]
    shapes = ({1: Dim("length", min=2, max=64)},)
    check(copy.deepcopy(model), *calls, dynamic_shapes=shapes)
    trainer = torchkiln.compile_training(model, calls[0], dynamic_shapes=shapes)
    for call in calls:
        assert_same_gradients(trainer, model, model, *call)


def test_an_index_out_of_range_in_the_branch_not_taken_is_no_error():
    def guarded(x, index):
        return torch.cond(index[0] < 3, lambda x, i: x[i], lambda x, i: x[:1] * 0, (x, index))

    check(Function(guarded), (torch.randn(3), torch.tensor([2])), (torch.randn(3), torch.tensor([8])))
