"""What a model changes in itself is state, is harmless, or is refused by name and line."""

import array
import collections
import itertools
import pickle
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torchkiln
from helpers import Function, assert_same, check, in_a_library
from torch import default_generator, manual_seed, nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint
from torchkiln import CaptureError, InputError

Pair = collections.namedtuple("Pair", "first second")
CALLS = 0
DICE = np.random.default_rng(0)
TABLES = {}


class Holder(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def calls(count=3):
    return [(torch.randn(3),) for _ in range(count)]


def nested(value, depth):
    return nested(types.SimpleNamespace(inner=value), depth - 1) if depth else value


def swap(self, x):
    self.a, self.b = self.b + x, self.a
    return self.a * self.b


def in_tuple(self, x):
    self.pair = Pair(self.pair.second + x, self.pair.first * 2)
    return self.pair.first


def window(self, x):
    self.recent.append(x * 1)
    return self.recent[0] - self.recent[1]


def deep(self, x):
    holder = self.root
    while not isinstance(holder.inner, torch.Tensor):
        holder = holder.inner
    holder.inner = holder.inner + x
    return holder.inner


def by_data(self, x):
    earlier = self.a.data
    self.a.data = self.a + x
    return self.a * earlier


def local_data(self, x):
    y = x * 2
    y.data = y.sign()
    return y + 1


def lazy_table(self, x):
    if self.table is None:
        self.table = torch.arange(8.0)
    self.last, self.was_called = x * 2, True
    return x + self.table[: len(x)]


def global_table(self, x):
    return x + TABLES.setdefault("steps", torch.arange(3.0))


def seeded_generators(self, x):
    return x + np.random.default_rng(1).random() + np.random.RandomState(2).rand() + random.Random(3).random()


def forked_for_nothing(self, x):
    with torch.random.fork_rng(devices=[]):
        return checkpoint(torch.dropout, x + 1, 0.5, False, use_reentrant=False)


def first_batch(self, x):
    if self.mean is None:
        self.mean = x.mean()
    return x - self.mean


def flagged(self, x):
    if not self.ready:
        self.shift.copy_(x)
        self.ready = True
    return x - self.shift


def shared_start():
    start = torch.ones(3)
    return Holder(swap, {"a": start, "b": start})


KEPT = {
    "swap in a submodule": lambda: nn.Sequential(nn.Tanh(), Holder(swap, {"a": torch.ones(3), "b": torch.randn(3)})),
    "after a buffer of None": lambda: Holder(swap, {"none": None, "a": torch.ones(3), "b": torch.randn(3)}),
    "one tensor at the start": shared_start,
    "expanded": lambda: Holder(swap, a=torch.ones(1).expand(3), b=torch.randn(3)),
    "tuple": lambda: Holder(in_tuple, pair=Pair(torch.ones(3), torch.randn(3))),
    "deque": lambda: Holder(window, recent=collections.deque([torch.ones(3)] * 2, maxlen=2)),
    "deep": lambda: Holder(deep, root=nested(torch.zeros(3), 9)),
    "data": lambda: Holder(by_data, {"a": torch.ones(3)}),
    "data of a plain tensor": lambda: Holder(by_data, a=torch.ones(3)),
    "data of a local": lambda: Holder(local_data),
    "first batch": lambda: Holder(first_batch, {"mean": None}),
    "flag": lambda: Holder(flagged, {"shift": torch.zeros(3)}, ready=False),
    "lazy table": lambda: Holder(lazy_table, table=None),
    "global table": lambda: Holder(global_table),
    "seeded generators": lambda: Holder(seeded_generators),
    "fork with no draw": lambda: Holder(forked_for_nothing),
    "unused iterator": lambda: Holder(local_data, unused=iter([1])),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_change_is_kept_or_harmless(name):
    model = KEPT[name]()
    before = repr([vars(module) for module in model.modules()])
    check(model, *calls(), verify=False)
    assert repr([vars(module) for module in model.modules()]) == before


def counting(self, x):
    self.calls += 1
    return x * (self.calls > 100)


def first_number(self, x):
    if self.mean is None:
        self.mean = x.max().item()
    return x - self.mean


def growing(self, x):
    self.seen = torch.cat([self.seen, x])
    return self.seen.sum()


def logging_calls(self, x):
    self.log.append(x)
    return x + 1


def in_array(self, x):
    self.counts[0] += 1
    return x + 1


def joined(self, x):
    self.b.add_(x)
    earlier, self.a = self.a, self.b
    return earlier * 1


def reset_to_a_view(self, x):
    y = self.a.add_(x) * 1
    self.a = self.start[:]
    return y


def rotating(self, x):
    self.turns.move_to_end(key := next(iter(self.turns)))
    return x + self.turns[key]


def on_a_function(self, x):
    on_a_function.calls += 1
    return x + 1


on_a_function.calls = 0


def on_a_tensor(self, x):
    self.a.calls = getattr(self.a, "calls", 0) + 1
    return x + 1


class InADefault(nn.Module):
    def count(self, calls=[0]):  # noqa: B006
        calls[0] += 1

    def forward(self, x):
        self.count()
        return x + 1


def count_globally():
    global CALLS
    CALLS += 1


def forked(self, x):
    with torch.random.fork_rng(devices=[]):
        return torch.rand_like(x)


def rewound(self, x):
    state = default_generator.get_state()
    noise = torch.rand_like(x)
    default_generator.set_state(state)
    return noise


REFUSED = {
    "iterator 'turns'.*next": lambda: Holder(lambda self, x: x * next(self.turns), turns=itertools.cycle([1, 1, 2])),
    "iterator 'turns.0'": lambda: Holder(lambda self, x: x * self.turns[0].send(None), turns=[(i for i in range(9))]),
    "'turns.*move_to_end": lambda: Holder(rotating, turns=collections.OrderedDict(a=1, b=1, c=2)),
    "'step.calls'.*calls \\+= 1": lambda: Holder(on_a_function),
    "'a.calls'": lambda: Holder(on_a_tensor, a=torch.ones(1)),
    "'a.calls' on every": lambda: Holder(on_a_tensor, {"a": torch.ones(1)}),
    "'InADefault.count.__defaults__.*calls": InADefault,
    "'counts'.*counts.0. ": lambda: Holder(in_array, counts=array.array("d", [0])),
    "CALLS'.*CALLS \\+= 1": lambda: Holder(lambda self, x: count_globally() or x + 1),
    "DICE'.*DICE.random": lambda: Holder(lambda self, x: x * (DICE.random() < 2)),
    "no seed.*default_rng": lambda: Holder(lambda self, x: x * np.random.default_rng().random()),
    "no seed.*RandomState": lambda: Holder(lambda self, x: x * np.random.RandomState().rand()),
    "no seed.*random.Random": lambda: Holder(lambda self, x: x * random.Random().random()),
    "seeds PyTorch's.*x: .manual_seed": lambda: Holder(lambda self, x: (manual_seed(5), torch.rand_like(x))[1]),
    "sets its state.*fork_rng": lambda: Holder(forked),
    "sets its state.*set_state": lambda: Holder(rewound),
    "'a'.*shares memory with 'start'": lambda: Holder(reset_to_a_view, {"a": torch.zeros(3)}, start=torch.ones(3)),
    "'calls'.*self.calls \\+= 1": lambda: Holder(counting, calls=0),
    "'mean'.*self.mean = x.max": lambda: Holder(first_number, mean=None),
    "'seen'.*self.seen = ": lambda: Holder(growing, seen=torch.zeros(2)),
    "'log.0'.*self.log.append": lambda: Holder(logging_calls, log=[]),
    "'counts'.*self.counts": lambda: Holder(in_array, counts=np.zeros(2)),
    "'a'.*shares memory with 'b'": lambda: Holder(joined, {"a": torch.zeros(3), "b": torch.ones(3)}),
    "'dice'.*dice.normal": lambda: Holder(lambda self, x: x * self.dice.normal(), dice=np.random.default_rng(0)),
    "Python's random.*random.uniform": lambda: Holder(lambda self, x: x * random.uniform(0, 1)),
    "NumPy's random.*np.random.rand": lambda: Holder(lambda self, x: x * np.random.rand()),
    "seeds PyTorch's.*manual_seed": lambda: Holder(lambda self, x: (torch.manual_seed(5), torch.rand_like(x))[1]),
}


def generators():
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()


@pytest.mark.parametrize("message", REFUSED)
def test_any_other_change_is_refused_by_name_and_line(message):
    model = REFUSED[message]()
    before = repr(vars(model)), generators()
    with pytest.raises(CaptureError, match=f"(?s){message}"):
        torchkiln.compile(model, (torch.ones(3),), verify=False)
    assert (repr(vars(model)), generators()) == before


def test_a_branch_on_a_plain_counter_is_not_fixed_at_capture():
    def every_fifth(self, x):
        self.count += 1
        return x * 2 if (self.count + 1).item() == 5 else x

    with pytest.raises(CaptureError, match="depends on a tensor's value"):
        torchkiln.compile(Holder(every_fifth, count=torch.tensor(0)), (torch.ones(3),))


def test_one_method_reads_what_another_assigns():
    class Memory(nn.Module):
        def __init__(self, start):
            super().__init__()
            self.last = start

        def recall(self, x):
            return x if self.last is None else x + self.last

        def forward(self, x):
            self.last = x * 2
            return x

    x = torch.ones(3)
    program = torchkiln.compile(Memory(torch.zeros(3)), methods={"recall": (x,), "forward": (x,)})
    program(x)
    assert_same(program.recall(x), 3 * x)


@pytest.mark.parametrize("kind", [lambda t: t, nn.Buffer, lambda t: nn.Parameter(t, requires_grad=False)])
def test_a_frozen_tensor_in_a_parameters_memory_takes_no_gradient(kind):
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(3)
    model = Holder(lambda self, x: (self.weight * self.frozen * x).sum(), weight=weight, frozen=kind(weight.detach()))
    assert_same(torchkiln.compile_training(model, (x,)).gradients(x), [weight * x])


def test_part_of_a_parameter_under_another_name_is_refused_in_training():
    weight = nn.Parameter(torch.randn(2, 3))
    model = Holder(lambda self, x: (self.weight * self.row * x).sum(), {"row": weight.detach()[1]}, weight=weight)
    with pytest.raises(CaptureError, match="'weight' shares memory with 'row'"):
        torchkiln.compile_training(model, (torch.ones(3),))


def test_data_assigned_to_a_result_keeps_its_gradient():
    def binarized(self, x):
        y = self.weight * x
        y.data = y.data.sign()
        return y.square().sum()

    model, x = Holder(binarized, weight=nn.Parameter(torch.randn(3))), torch.randn(3)
    gradients = torchkiln.compile_training(model, (x,)).gradients(x)
    assert_same(gradients, torch.autograd.grad(model(x), model.weight))


@pytest.mark.parametrize("size", [Dim("n"), Dim("n", min=2), Dim.AUTO], ids=["Dim", "from 2", "AUTO"])
@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: x / (x.shape[0] - 1 if x.shape[0] > 1 else 1), 2),
        (lambda x: x.mean() if x.shape[0] else x.new_zeros(()), 1),
        (lambda x: x + (x.flip(0) if x.shape[0] > 1 else torch.flip(x, [0])), 1),
    ],
)
def test_a_size_that_takes_another_branch_is_refused(function, least, size):
    calls = (torch.randn(5, 3),), (torch.randn(least, 3),)
    program = check(in_a_library(function), *calls, dynamic_shapes=(({0: size},),))
    with pytest.raises(InputError, match="dimension 0"):
        program(torch.ones(least - 1, 3))


@pytest.mark.parametrize(
    "is_large", [lambda h, w: h * w > 1, lambda h, w: h > 1 or w > 1, lambda h, w: h + w > 2, lambda h, w: h * w > 2]
)
def test_a_branch_on_several_sizes_of_one(is_large):
    taken = [(torch.randn(shape),) for shape in ((5, 4), (1, 3), (3, 1))]
    function = lambda x: x + 1 if is_large(*x.shape) else x * 0  # noqa: E731
    check(function, *taken, (torch.ones(1, 1),), (torch.ones(1, 2),), dynamic_shapes="auto")
    program = check(in_a_library(function), *taken, dynamic_shapes="auto")
    for shape in ((1, 1), (1, 2)):
        if not is_large(*shape):
            with pytest.raises(InputError, match="captured on a path"):
                program(torch.ones(shape))


@pytest.mark.parametrize("copied", [lambda y: y.T.contiguous(), lambda y: y.T.flatten()])
def test_a_copy_that_is_a_view_at_a_size_of_one(copied):
    def function(x, reads_original):
        y = x * 2
        with torch.no_grad():
            z = copied(y).add_(1)
        return y if reads_original else z

    rows, dynamic = [(torch.randn(n, 3),) for n in (4, 2, 1)], (({0: Dim.AUTO},),)
    check(lambda x: function(x, False), *rows, dynamic_shapes=dynamic)
    program = check(lambda x: function(x, True), *rows[:2], dynamic_shapes=dynamic)
    with pytest.raises(InputError, match="captured on a path"):
        program(*rows[2])


def test_an_error_within_pytorchs_own_layers_cites_no_line_of_kilns():
    program = torchkiln.compile(nn.Sequential(nn.Embedding(3, 2)), (torch.tensor([1]),))
    with pytest.raises(InputError, match=r"sparse\.py"):
        program(torch.tensor([7]))


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, ::2]])
def test_a_strided_example_keeps_its_strides(view):
    x, model = view(torch.zeros(3, 4)), Function(lambda x: x.contiguous().add_(1) + x.reshape(-1).sum())
    assert_same(torchkiln.compile(model, (x,), verify=False)(x), torch.ones_like(x))
    assert not x.any()


def test_one_model_compiles_from_several_threads_while_another_draws_numbers():
    model, x, stderr = KEPT["swap in a submodule"](), torch.ones(3), sys.stderr
    results, done = [], threading.Event()

    def draw():
        while not done.wait(0.001):
            random.random()

    drawing = threading.Thread(target=draw)
    threads = [threading.Thread(target=lambda: results.append(torchkiln.compile(model, (x,))(x))) for _ in range(3)]
    for thread in (drawing, *threads):
        thread.start()
    for thread in threads:
        thread.join()
    done.set()
    drawing.join()
    assert_same(results, [model(x)] * 3)
    assert sys.stderr is stderr
