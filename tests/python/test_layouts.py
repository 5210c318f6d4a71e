"""Views whose meaning depends on a size or on how a tensor lies in memory."""

import pytest
import torch
import torchkiln
from helpers import Function, assert_same, check


@pytest.mark.parametrize("squeeze", [lambda x: x.squeeze(0), lambda x: x.squeeze(), lambda x: x.squeeze((0, 1))])
def test_squeezing_a_dynamic_size_of_one_is_refused(squeeze):
    shapes = {"args": ({0: torch.export.Dim("batch")},)}
    program = check(lambda x: squeeze(x).sum(0), (torch.randn(7, 4),), (torch.randn(2, 4),), dynamic_shapes=shapes)
    with pytest.raises(torchkiln.InputError, match="batch"):
        program(torch.randn(1, 4))


def test_squeezing_another_axis_admits_a_batch_of_one():
    shapes = {"args": ({0: torch.export.Dim("batch")},)}
    check(lambda x: x.squeeze(1), (torch.randn(7, 1),), (torch.randn(1, 1),), dynamic_shapes=shapes)


def test_writes_through_the_parts_of_a_split():
    class Gate(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            gate, value = y.chunk(2, -1)
            torch.split(y, [1, 7], -1)[1].sub_(0.25)
            y.unbind()[1].mul_(2)
            y.tensor_split([3], 1)[0].neg_()
            return gate.relu_() * value, y

    check(Gate(4, 8).eval(), (torch.randn(2, 4),))


def through_reshape(x):
    y = x * 2
    y.reshape(-1).add_(1)
    return y


def before_contiguous(x):
    y = x * 2
    z = y.contiguous()
    with torch.no_grad():
        y[0] = 5
    return z


def through_to(x):
    y = x * 2
    y.to(torch.float32, memory_format=torch.contiguous_format).add_(1)
    return y


@pytest.mark.parametrize(
    "function",
    [
        through_reshape,
        through_to,
        before_contiguous,
        lambda x: x.contiguous().add_(1),
        lambda x: x.as_strided((2,), (1,)) + 1,
        lambda x: x + 1 if x.is_contiguous() else x - 1,
        lambda x: x * x.stride(0),
    ],
)
def test_another_layout_is_refused_where_it_would_change_the_result(function, tmp_path):
    check(function, (torch.randn(2, 3),)).save(tmp_path / "program.kiln")
    x = torch.zeros(3, 2).T
    with pytest.raises(torchkiln.InputError, match="Pass it contiguous"):
        torchkiln.load(tmp_path / "program.kiln")(x)
    assert not x.any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(1) * 2,
        lambda x: x.contiguous() + x.reshape(2, 3),
        lambda x: (x * 2).flatten().relu_(),
        lambda x: through_reshape(x @ torch.ones(3, 3)),
    ],
)
def test_any_layout_serves_elsewhere(function):
    program = torchkiln.compile(Function(function), (torch.randn(2, 3),))
    ours = torch.randn(3, 2).T
    theirs = ours.clone()
    assert_same(program(ours), function(theirs))
    assert_same(ours, theirs)
