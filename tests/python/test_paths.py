"""Python branches that are captured on both sides: those on a size, and those that only a first call takes."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Net, assert_same, check, check_training, each_of, random_calls
from torch import nn
from torch.export import Dim
from torchkiln import CaptureError, InputError


def padded_to_fit(self, x):
    if x.shape[1] % 4:
        x = F.pad(x, (0, 0, 0, 4 - x.shape[1] % 4))
    return self.layer(x).unflatten(1, (-1, 4)).amax(2)


def three_ways(self, x):
    y = self.layer(x)
    if x.shape[1] > 6:
        y = y.sin()
    elif x.shape[0] < x.shape[1]:
        y = y.flip(1) * 2
    return self.layer(y)


def squeezed(self, x):
    if x.shape[1] == 1:
        return self.layer(x.squeeze(1))
    self.count += 1
    return self.layer(x).mean(1) * self.count


def selected(self, x):
    return self.layer(x[x[..., 0] > -0.5] if x.shape[1] > 4 else x[:, 0]).sum(0) / 8  # or steps magnify rounding


SHAPES = (2, 5), (3, 8), (4, 1), (2, 3), (5, 4), (1, 7)
FREE = (({0: Dim.AUTO, 1: Dim.AUTO},),)


@pytest.mark.parametrize("step", each_of([padded_to_fit, three_ways, squeezed, selected], quick=[0, 2]))
def test_each_side_of_a_branch_on_a_size(step, tmp_path):
    calls = [(torch.randn(*shape, 3),) for shape in SHAPES]
    model = Net(step, layer=nn.Linear(3, 3), count=nn.Buffer(torch.zeros(())))
    program = check(model, *calls, dynamic_shapes=FREE)
    program.save(tmp_path / "m.kiln")
    assert_same(torchkiln.load(tmp_path / "m.kiln")(*calls[2]), program(*calls[2]), 0)
    model.step = lambda self, x: step(self, x).sin().mean()
    check_training(model, *calls, dynamic_shapes=FREE)


def halved(self, x):
    return self.layer(x[:, ::2] if x.shape[1] > 4 else x).cumsum(1)


BRANCHES = [
    (step, suffix) for suffix in ("onnx", "vmfb") for step in (padded_to_fit, three_ways, squeezed, selected, halved)
]


@pytest.mark.parametrize("case", each_of(BRANCHES, quick=[2, 4]), ids=lambda case: f"{case[0].__name__}-{case[1]}")
def test_a_file_holds_each_side_of_a_branch_on_a_size(case, tmp_path):
    step, suffix = case
    calls = [(torch.randn(*shape, 3),) for shape in SHAPES]
    model = Net(step, layer=nn.Linear(3, 3), count=nn.Buffer(torch.zeros(())))
    file = torchkiln.export(model, calls[0], tmp_path / f"m.{suffix}", dynamic_shapes=FREE, check=True).load(threads=1)
    with torch.no_grad():
        for call in calls:
            assert_same(file(*call), model(*call))


@pytest.mark.parametrize("suffix", each_of(["tflite", "pte"], quick=[]))
def test_a_file_with_one_side_refuses_the_sizes_of_the_other(suffix, tmp_path, caplog):
    model, x = Net(lambda self, x: x.sin() if x.shape[0] % 3 else x.cos()), torch.randn(9, 3)
    options = {"dynamic_shapes": (({0: Dim.AUTO},),), "max_size": 16}
    for example, same, other in ((8, 4, 6), (9, 6, 4)):
        file = torchkiln.export(model, (x[:example],), tmp_path / f"{example}.{suffix}", **options).load(threads=1)
        assert_same(file(x[:same]), model(x[:same]))
        with pytest.raises(torchkiln.Error):
            file(x[:other])
    assert "refuse inputs such as [9, 3]. Export a second file" in caplog.text


def test_a_range_over_both_sides_is_refused_by_a_file_with_one(tmp_path):
    model, x = Net(lambda self, x: x.sin() if x.shape[0] > 6 else x.cos()), torch.randn(4, 3)
    with pytest.raises(torchkiln.UnsupportedError, match=r"branches on a size.*Narrow it to one side"):
        torchkiln.export(model, (x,), tmp_path / "m.tflite", dynamic_shapes=(({0: Dim("n", max=12)},),))
    file = torchkiln.export(model, (x,), tmp_path / "m.tflite", dynamic_shapes=(({0: Dim("n", max=6)},),)).load()
    assert_same(file(x[:3]), model(x[:3]))


def test_the_layers_around_a_branch_stay_outside_it():
    model, shapes = Net(three_ways, layer=nn.Linear(16, 16)), (({1: Dim("steps", max=9)},),)
    calls = [(torch.randn(4, n, 16),) for n in (8, 5, 2)]
    program = check(model, *calls, dynamic_shapes=shapes)
    assert_same(program.with_precision("int8", example=calls[0])(*calls[1]), model(*calls[1]), 0.05)
    with pytest.raises(InputError, match="to 9"):
        program(torch.ones(4, 10, 16))


def long_or_short():
    parts = {name: nn.Linear(128, 128) for name in ("shared", "long", "short")}
    model = Net(lambda self, x: self.shared(self.long(x) if x.shape[1] > 6 else self.shared(self.short(x))), **parts)
    return model, [(torch.randn(64, n, 128),) for n in (8, 5)]


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_layers_within_a_branch_take_the_precision(calibrated, tmp_path):
    model, calls = long_or_short()
    options = {"precision": "int8", "calibration": calls if calibrated else None}
    program = check(model, *calls, dynamic_shapes=(({1: Dim.AUTO},),), tolerance=0.05, **options)
    program.save(tmp_path / "m.kiln")
    assert 3 * 128 * 128 < program.weight_bytes < 4 * 128 * 128
    for call in calls:
        assert_same(torchkiln.load(tmp_path / "m.kiln")(*call), program(*call), 0)


@pytest.mark.parametrize("suffix", each_of(["onnx", "vmfb"], quick=[]))
def test_the_layers_within_a_branch_are_exported_narrow(suffix, tmp_path):
    (model, calls), path = long_or_short(), tmp_path / f"m.{suffix}"
    options = {"dynamic_shapes": (({1: Dim.AUTO},),), "precision": "int8", "calibration": calls, "check": True}
    file = torchkiln.export(model, calls[0], path, **options).load(threads=1)
    assert suffix == "vmfb" or path.stat().st_size < 4 * 128 * 128
    for call in calls:
        assert_same(file(*call), model(*call), 0.05)


def test_a_budget_widens_a_layer_within_a_branch():
    model, calls = long_or_short()
    # The first input is zero and its weights are large, so this layer alone loses its other weights.
    model.long.weight.data[:, 0] = 100
    calls = [(x * (torch.arange(128) > 0),) for (x,) in calls]
    options = {"precision": "int8", "calibration": [*calls, *calls[::-1]], "max_error": 0.02}
    program = check(model, *calls, dynamic_shapes=(({1: Dim.AUTO},),), tolerance=0.05, **options)
    assert 6 * 128 * 128 < program.weight_bytes < 7 * 128 * 128


@pytest.mark.parametrize(
    "other", [lambda self, x: x[7], lambda self, x: x.sum(), lambda self, x: x @ torch.linalg.eigvalsh(x.T @ x).diag()]
)
def test_a_side_that_cannot_be_joined_is_refused_when_it_is_called(other):
    model = Net(lambda self, x: x.sin() if x.shape[0] > 4 else other(self, x))
    program = check(model, (torch.randn(6, 3),), (torch.randn(5, 3),), dynamic_shapes=(({0: Dim.AUTO},),))
    with pytest.raises(InputError):
        program(torch.ones(4, 3))


def test_a_side_that_trains_other_parameters_is_refused_when_it_is_called():
    model = Net(lambda self, x: (self.a if x.shape[0] > 4 else self.b)(x).sum(), a=nn.Linear(3, 1), b=nn.Linear(3, 1))
    with pytest.raises(InputError):
        check_training(model, (torch.ones(6, 3),)).step(torch.ones(4, 3))


def streaming(self, x):
    y, self.hidden = self.layer(x, self.hidden)
    self.hidden = tuple(each.detach() for each in self.hidden)
    return y


def smoothed(self, x):
    y = self.layer(x)[0]
    self.level = y.detach().mean(0) if self.level is None else 0.9 * self.level + 0.1 * y.detach().mean(0)
    return y - self.level


def fitted_to_the_first_batch(self, x):
    if not self.is_ready:
        self.shift.data.copy_(-x.mean(0))
        self.is_ready = True
    return self.layer(x + self.shift)[0]


def made_when_missing(self, x):
    if not hasattr(self, "total"):
        self.total = torch.zeros(3)
    self.total += x.sum(0)
    return self.layer(self.total * x)[0]


def lazy(step):
    model = Net(step, layer=nn.LSTM(3, 2), hidden=None, is_ready=False, shift=nn.Parameter(torch.zeros(3)))
    model.register_buffer("level", None)
    return model


@pytest.mark.parametrize(
    "step", each_of([streaming, smoothed, fitted_to_the_first_batch, made_when_missing], quick=[1])
)
def test_state_that_the_first_call_makes(step, tmp_path):
    model, calls = lazy(step), random_calls(4, 3, count=4)
    before = repr(vars(model))
    program = check(model, *calls[:3], verify=False)
    exported = torchkiln.export(model, calls[3], tmp_path / "m.onnx").load(threads=1)
    assert repr(vars(model)) == before
    program.reset_state()
    for args in calls[::-1]:
        with torch.no_grad():
            assert_same([program(*args), exported(*args)], [model(*args)] * 2)
    check_training(lazy(lambda self, x: (step(self, x) + 1).square().mean()), *calls)


def test_methods_share_the_first_call():
    class Memory(nn.Module):
        last = None

        def recall(self, x):
            return x if self.last is None else x + self.last

        def forward(self, x):
            self.last = x * 2
            return x

    model, (x, y) = Memory(), torch.randn(2, 3)
    program, eager = torchkiln.compile(model, methods={"recall": (x,), "forward": (x,)}), copy.deepcopy(model)
    for name in ("recall", "recall", "forward", "recall"):
        assert_same(getattr(program, name)(y), getattr(eager, name)(y))


def test_state_that_starts_in_anothers_memory_is_refused():
    def step(self, x):
        if self.first is None:
            self.first = self.total[:]
            return x + 1
        return self.total.add_(x) + self.first

    with pytest.raises(CaptureError, match="'first' share memory with 'total'"):
        torchkiln.compile(Net(step, first=None, total=nn.Buffer(torch.zeros(3))), (torch.ones(3),))


def test_a_table_that_grows_on_another_path_leaves_that_path_out():
    def step(self, x):
        if x.shape[0] > self.table.shape[0]:
            self.table = torch.arange(x.shape[0]).sin()
        return x * self.table[: x.shape[0]]

    model = Net(step, table=torch.arange(8).sin())
    program = check(model, (torch.randn(4),), (torch.randn(8),), dynamic_shapes=(({0: Dim.AUTO},),))
    with pytest.raises(InputError):
        program(torch.ones(9))
