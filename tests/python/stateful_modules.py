"""Small seeded modules that keep state in every way that Python allows. One seed always gives the same module."""

import collections
import random
import types

import torch
from torch import nn

WIDTH = 3
KINDS = ("buffer", "volatile buffer", "attribute", "frozen", "list", "tuple", "dict", "deque", "object")
TENSOR_STEPS = ("assign", "assign", "assign", "add", "add", "item", "data", "move", "swap", "read", "input")
SIZE_STEPS = ("if one", "if empty", "squeeze")
PYTHON_STEPS = ("flag", "count", "unset", "draw", "append", "table")


class Place(nn.Module):
    """Holds one tensor."""

    def __init__(self, kind, tensor):
        super().__init__()
        self.kind = kind
        if kind.endswith("buffer"):
            self.register_buffer("nothing", None)
            self.register_buffer("held", tensor, persistent=kind == "buffer")
        elif kind == "frozen":
            self.held = nn.Parameter(tensor, requires_grad=False)
        else:
            self.held = {
                "attribute": tensor,
                "list": [0, tensor],
                "tuple": ("a", (tensor,)),
                "dict": {1: tensor},
                "deque": collections.deque([None, tensor], 2),
                "object": types.SimpleNamespace(inner=types.SimpleNamespace(tensor=tensor)),
            }[kind]

    def get(self):
        if self.kind in ("list", "dict", "deque"):
            return self.held[1]
        if self.kind == "tuple":
            return self.held[1][0]
        return self.held.inner.tensor if self.kind == "object" else self.held

    def set(self, tensor):
        if self.kind in ("list", "dict", "deque"):
            self.held[1] = tensor
        elif self.kind == "tuple":
            self.held = ("a", (tensor,))
        elif self.kind == "object":
            self.held.inner = types.SimpleNamespace(tensor=tensor)
        elif self.kind == "frozen":
            self.held.data = tensor
        else:
            self.held = tensor


class Stateful(nn.Module):
    def __init__(self, seed):
        super().__init__()
        dice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(WIDTH, generator=generator))
        tensors, places = [], []
        for _ in range(dice.randint(2, 4)):
            tensor = torch.randn(WIDTH, generator=generator)
            if dice.random() < (0.2 if tensors else 0.05):
                other = dice.choice(tensors or [self.weight.detach()])
                tensor = dice.choice([other, other, other.view(WIDTH), other[:1].expand(WIDTH)])
            tensors.append(tensor)
            places.append(Place(dice.choice(KINDS), tensor))
        self.places = nn.ModuleList(places) if dice.random() < 0.7 else places
        names = dice.choices(TENSOR_STEPS, k=dice.randint(2, 5))
        for steps, chance in ((SIZE_STEPS, 0.4), (PYTHON_STEPS, 0.25)):
            if dice.random() < chance:
                names.insert(dice.randrange(len(names)), dice.choice(steps))
        self.steps = [(name, *dice.sample(range(len(places)), 2)) for name in names]
        self.flag, self.count, self.unset, self.table, self.history, self.dice = False, 0, None, None, [], dice

    def forward(self, x):
        y = (x * self.weight).sum(0).tanh()
        for name, first, second in self.steps:
            a, b = self.places[first], self.places[second]
            if name in TENSOR_STEPS:
                y = y + self.change(name, a, b, x, y.detach()).sin() / 4  # any more, and rounding grows chaotically
            else:
                y = y + (self.by_size(name, x) if name in SIZE_STEPS else self.in_python(name, y.detach()))
        return (y.square().sum(), *(place.get() * 1 for place in self.places))

    def change(self, name, a, b, x, y):
        earlier = a.get()
        if name == "assign":
            a.set(0.5 * b.get() + y)
        elif name == "add":
            a.get().add_(y)
        elif name == "item":
            a.get()[1:] = b.get()[:-1] * 0.5
        elif name == "data":
            a.get().data = 0.5 * a.get() + y
        elif name == "move":
            a.set(b.get())
        elif name == "swap":
            a.set(b.get())
            b.set(earlier)
        elif name == "input":
            a.set(x.sum(0))
        return earlier + b.get()

    def by_size(self, name, x):
        if name == "if one":
            return x.sum(0) / (x.shape[0] - 1 if x.shape[0] > 1 else 4)
        if name == "if empty":
            return 1.0 if x.shape[0] == 0 else x.sum(0)
        return x.squeeze(0).sum(0)

    def in_python(self, name, y):
        if name == "flag":
            earlier, self.flag = self.flag, True
            return float(earlier)
        if name == "count":
            self.count += 1
            return float(self.count > 3)
        if name == "unset":
            self.unset = y if self.unset is None else self.unset
            return self.unset
        if name == "append":
            self.history.append(y)
            return self.history[0]
        if name == "table":
            self.table = torch.arange(WIDTH) if self.table is None else self.table
            return self.table
        return self.dice.random()
