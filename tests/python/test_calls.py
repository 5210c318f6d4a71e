import collections
import copy
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchkiln
from helpers import Function, assert_same, check, in_a_library
from torch import nn
from torch.export import Dim
from torchkiln import InputError

Pair = collections.namedtuple("Pair", ["low", "high"])


class Nested(nn.Module):
    def forward(self, x, scale=2.0, *, extras, unused=None):
        return {"sum": x * scale + extras["shift"][0], "rest": (Pair(x.min(), x.max()), None, 3, x.shape[0])}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total += self.layer(x)
        return self.total

    def peek(self, factor):
        return self.layer(self.total) * factor


@pytest.fixture
def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)).eval()


def test_any_layout_gives_the_same_answer(small_cnn):
    x = torch.randn(2, 3, 6, 6)
    program = torchkiln.compile(small_cnn, (x.contiguous(memory_format=torch.channels_last),))
    strided = torch.randn(2, 3, 12, 13)[:, :, ::2, 1::2]
    for given in (
        x,
        x.mT,
        strided,
        x[:1].expand(2, -1, -1, -1),
        x.contiguous(memory_format=torch.channels_last),
        x.clone().requires_grad_(),
    ):
        assert_same(program(given), small_cnn(given))
    for given in (x.numpy()[..., ::-1], x.numpy().astype(">f4"), np.asfortranarray(x.numpy())):
        result = program(given)
        assert isinstance(result, np.ndarray)
        assert_same(result, small_cnn(torch.tensor(given.astype("f4"))))


def test_one_tensor_as_two_examples_stays_two_inputs():
    x = torch.randn(3)
    check(lambda a, b: a - 2 * b, (x, x), (x, torch.randn(3)))


def test_nested_and_keyword_arguments():
    x, extras = torch.randn(3), {"shift": [torch.randn(3)]}
    program = torchkiln.compile(Nested(), (x,), kwargs={"extras": extras, "scale": 3.0})
    expected = Nested()(x, 3.0, extras=extras)
    for result in (program(x, 3.0, extras=extras), program(extras=extras, x=x)):
        assert_same(result, expected)
        assert isinstance(result["rest"][0], Pair)
    assert [spec.name for spec in program.inputs] == ["x", "extras.shift.0"]
    with pytest.raises(InputError, match=r"'scale' was fixed at 3.0.*0-d tensor"):
        program(x, 4.0, extras=extras)
    with pytest.raises(InputError, match=r"'extras' has the keys \['other'\]"):
        program(x, extras={"other": 1})


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((torch.zeros(2, 3, 6, 7),), r"'input' has the shape \[2, 3, 6, 7\], but this program takes \[2, 3, 6, 6\]"),
        ((torch.zeros(3, 6, 6),), r"'input' has the shape \[3, 6, 6\]"),
        ((np.zeros((2, 3, 6, 6)),), "'input' is float64, but this program takes float32"),
        ((np.zeros((2, 3, 6, 6), np.uint16),), "'input' is uint16"),
        ((torch.zeros(2, dtype=torch.complex64),), "'input' is torch.complex64"),
        (([1.0],), "'input' must be a PyTorch tensor or a NumPy array, but is a list"),
        ((), "missing the argument 'input'"),
        ((torch.zeros(1), torch.zeros(1)), r"takes 1 positional arguments \(input\), but got 2"),
    ],
)
def test_a_wrong_argument_is_named(small_cnn, args, complaint):
    with pytest.raises(InputError, match=complaint):
        torchkiln.compile(small_cnn, (torch.randn(2, 3, 6, 6),))(*args)


def test_dynamic_sizes_keep_their_names_bounds_and_relations():
    rows = Dim("rows", max=8)
    calls = [(torch.randn(n, 2), torch.randn(2 * n)) for n in (1, 8, 3)]
    program = check(lambda x, y: x.flatten() + y, *calls, dynamic_shapes=(({0: rows}, {0: 2 * rows}),))
    assert program.inputs[0].shape == (torchkiln.Dim("rows", 0, 8), 2)
    assert program.outputs[0].shape[0].name == "2*rows"
    with pytest.raises(InputError, match=r"dimension 0 of 'args_0' is 9, but this program takes 0 to 8"):
        program(torch.randn(9, 2), torch.randn(18))
    with pytest.raises(
        InputError, match=r"has the shape \[5\], but this program takes \[2\*rows\]. On this call rows = 3"
    ):
        program(torch.randn(3, 2), torch.randn(5))


def test_a_librarys_branch_on_a_size_is_guarded():
    program = check(
        in_a_library(lambda x: x + 1 if x.shape[0] % 4 == 0 else x),
        (torch.randn(8),),
        (torch.randn(12),),
        dynamic_shapes="auto",
    )
    with pytest.raises(InputError, match=r"captured on a path that needs .*%4"):
        program(torch.randn(6))


@pytest.mark.parametrize("example", [1, 5])
def test_a_length_of_one_is_admitted_only_if_the_model_treats_it_alike(example):
    def alike(x):
        return x.cumsum(1) if x.shape[1] > 1 or x.dim() == 2 else x

    shapes = (({1: Dim("length", max=9)},),)
    check(alike, *[(torch.randn(2, n),) for n in (example, 1, 9)], dynamic_shapes=shapes)
    with pytest.raises(torchkiln.Error):
        unalike = Function(in_a_library(lambda x: x.cumsum(1) if x.shape[1] > 1 else -x))
        torchkiln.compile(unalike, (torch.randn(2, example),), dynamic_shapes=shapes)(torch.randn(2, 6 - example))


@pytest.mark.parametrize("part", [lambda table, n: table[:, :n], lambda table, n: table[:, 12 - n :]])
def test_a_length_of_one_is_admitted_with_a_slice_that_leaves_out_a_bound(part):
    def positions(x):
        table = torch.arange(12.0)[None]
        return x + part(table, x.shape[1]) if x.shape[1] > 1 or x.dim() == 2 else x

    calls = [(torch.randn(2, n),) for n in (5, 1, 9)]
    check(in_a_library(positions), *calls, dynamic_shapes=(({1: Dim("length", max=9)},),))


def test_an_empty_batch(small_cnn):
    check(small_cnn, (torch.randn(2, 3, 6, 6),), (torch.randn(0, 3, 6, 6),), dynamic_shapes=({0: Dim("batch")},))


def test_compiling_copies_the_weights_and_changes_nothing(small_cnn):
    x = torch.randn(2, 3, 6, 6)
    before, generator = copy.deepcopy(small_cnn.train()), torch.get_rng_state()
    program = torchkiln.compile(small_cnn, (x,))
    assert small_cnn.training and torch.equal(generator, torch.get_rng_state())
    assert_same(small_cnn.state_dict(), before.state_dict(), 0)
    small_cnn[0].weight.data.zero_()
    assert_same(program(x), before(x))
    assert_same(program.state_dict()["1.running_var"], before[1].running_var)


def test_state_carries_over_resets_and_clones():
    model, x = Counter(), torch.randn(3)
    program = torchkiln.compile(model, methods={"forward": (x,), "peek": torchkiln.Method((), {"factor": x})})
    first = program(x)
    twin = program.clone()
    expected = [model(x).clone() for _ in range(2)]
    assert_same([first, program(x), twin(x)], [*expected, expected[1]])
    assert_same(program.peek(x), model.peek(x))
    program.reset_state()
    assert_same(program.state_dict(), {"total": torch.ones(3)})
    assert_same(twin.state_dict(), {"total": expected[1]})


def test_a_refused_call_leaves_state_as_it_was():
    class Lookup(Counter):
        def forward(self, x, index):
            return super().forward(x)[index]

    program = torchkiln.compile(Lookup(), (torch.randn(3), torch.tensor([0])))
    with pytest.raises(InputError, match=r"index 3 is out of range.*test_calls.py"):
        program(torch.randn(3), torch.tensor([3]))
    assert_same(program.state_dict(), {"total": torch.ones(3)})


def test_a_changed_input_reaches_the_caller():
    program = check(lambda x, y: x.copy_(x.flip(0) + y) * 2, (torch.randn(3, 3), torch.randn(3, 3)))
    x = torch.randn(3, 3)
    expected = x.T.flip(0) + 1
    program(x.T, torch.ones(3, 3))
    assert_same(x.T, expected)
    with pytest.raises(InputError, match="own memory"):
        program(x, x)


def test_exported_programs_compile_as_they_are(small_cnn):
    x = torch.randn(2, 3, 6, 6)
    exported = torch.export.export(small_cnn, (x,))
    assert_same(torchkiln.compile(exported)(x), small_cnn(x))
    assert_same(torchkiln.compile({"core": exported.run_decompositions()}).core(x), small_cnn(x))


def test_threads_get_the_same_bits(small_cnn):
    x = torch.randn(64, 3, 6, 6)
    program = torchkiln.compile(small_cnn, (x,), threads=2)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, program(x)) for result in pool.map(program, [x] * 200))


def test_a_contiguous_input_is_not_copied():
    x = np.ones(1_000_000, np.float32)
    program = torchkiln.compile(Function(torch.sum), (x,))
    tracemalloc.start()
    assert program(x) == program(torch.from_numpy(x)) == x.size
    assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    tracemalloc.stop()


def test_python_runs_during_a_call():
    x = np.ones((800, 800), np.float32)
    program = torchkiln.compile(Function(lambda x: x @ x @ x), (x,), threads=1)
    finished = []
    caller = threading.Thread(target=lambda: finished.extend([program(x) for _ in range(20)]))
    # With so long an interval, this thread gets its turn back only when the other gives it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    caller.start()
    ran_meanwhile = not finished
    sys.setswitchinterval(interval)
    caller.join()
    assert ran_meanwhile


def test_the_profile_names_modules_and_kernels(small_cnn):
    x = torch.randn(2, 3, 6, 6)
    step = torchkiln.compile(small_cnn, (x,)).profile(x)[0]
    assert (step.module, step.operators, step.flops) == ("0", "conv+add+clamp", 2 * 2 * 16 * 8 * 27)
    assert step.kernel.startswith("conv_gemm")


def test_settings_are_checked(monkeypatch):
    model, args = Function(torch.relu), (torch.ones(1),)
    with pytest.raises(InputError, match="threads is 0"):
        torchkiln.compile(model, args, threads=0)
    with pytest.raises(torchkiln.UnsupportedError, match="precision"):
        torchkiln.compile(model, args, precision="fp4")
    monkeypatch.setenv("KILN_THREADS", "3")
    assert torchkiln.compile(model, args).threads == 3
    monkeypatch.setenv("KILN_ISA", "mmx")
    with pytest.raises(InputError, match="KILN_ISA is 'mmx'"):
        torchkiln.compile(model, args)
