"""State and inputs that a call changes in part."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check
from torch import nn
from torch.export import Dim
from torchkiln import InputError

LAYERS, GROUPS, LENGTH, DEPTH = 3, 2, 11, 8


def by_index_copy(cache, layer, rows, positions):
    cache[layer].index_copy_(2, positions, rows)


def by_subscript(cache, layer, rows, positions):
    cache[layer, :, :, positions] = rows


def by_scatter(cache, layer, rows, positions):
    cache[layer].scatter_(2, positions[:, None].expand_as(rows), rows)


def by_slice(cache, layer, rows, positions):
    start = positions[0].item()
    torch._check(start >= 0)
    torch._check(start + rows.shape[2] <= LENGTH)
    cache[layer].narrow(2, start, rows.shape[2]).copy_(rows)


class Decoder(nn.Module):
    """All layers share one cache tensor, and each checks positions of its own."""

    def __init__(self, write):
        super().__init__()
        self.write = write
        self.layers = nn.ModuleList(nn.Linear(DEPTH, DEPTH) for _ in range(LAYERS))
        self.register_buffer("cache", torch.zeros(LAYERS, 1, GROUPS, LENGTH, DEPTH))
        self.register_buffer("filled", torch.zeros(LAYERS, dtype=torch.int64))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            positions = self.filled[index] + torch.arange(x.shape[2])
            self.write(self.cache, index, layer(x[:, :GROUPS]), positions)
            mask = torch.arange(LENGTH) <= positions[:, None]
            x = F.scaled_dot_product_attention(x, self.cache[index], self.cache[index], mask, enable_gqa=True)
        self.filled += x.shape[2]
        return x


def decoder_calls():
    return [(torch.randn(1, 3 * GROUPS, count, DEPTH),) for count in (6, 1, 3, 1)]


def written_in_place(folder):
    """What the plan's steps write the whole of a cache to."""
    plan = next(folder.glob("*plan*")).read_text()
    return re.findall(rf"writes (\w+)#\d+ \[[^\]]*{LENGTH}, {DEPTH}\]", plan)


@pytest.mark.parametrize("write", [by_index_copy, by_subscript, by_scatter, by_slice])
def test_a_cache_is_never_copied(write, tmp_path):
    shapes = ({2: Dim("count", min=1, max=LENGTH - 1)},)
    program = check(Decoder(write), *decoder_calls(), dynamic_shapes=shapes, dump=tmp_path)
    if write is not by_slice:  # each layer's start may refuse the call, after the layers before it have run
        assert written_in_place(tmp_path) == ["state"] * LAYERS
    full = program.state_dict()
    with pytest.raises(
        InputError, match=f"'cache' is full at its limit of {LENGTH}" if write is not by_slice else None
    ):
        program(*decoder_calls()[1])
    assert_same(program.state_dict(), full, 0)


def test_a_cache_passed_in_is_changed_where_it_lies(tmp_path):
    def append(cache, rows, positions):
        by_subscript(cache, 1, rows, positions)
        return cache[1].sum((0, 1, 2))

    cache = torch.randn(LAYERS, 1, GROUPS, LENGTH, DEPTH)
    check(append, (cache, torch.randn(1, GROUPS, 2, DEPTH), torch.tensor([3, -1])), dump=tmp_path)
    assert "arena" not in written_in_place(tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        lambda cache, x, at: (cache * 1, cache.index_copy_(0, at, x) * 1),
        lambda cache, x, at: (cache.clone(), cache.index_copy_(0, at, x).sum(), cache.index_add_(0, at + 1, x) * 1),
        lambda cache, x, at: (cache.index_copy(0, at, x), cache.add_(1).sum()),
        lambda cache, x, at: (cache[:-1].copy_(cache[1:].clone()).sum(), cache[-1:].copy_(x) * 2),
        lambda cache, x, at: (cache.T[1:].index_add_(1, at, x[:, 1:].T).sum(), cache[::2, 0].zero_().sum()),
        lambda cache, x, at: (cache.index_copy_(0, at, x)[cache[:, 0].argmax()[None]],),
    ],
)
def test_old_and_new_contents_stay_apart(body):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.randn(5, 3))

        def forward(self, x, at):
            return body(self.cache, x, at), self.cache + 0

    calls = [(torch.randn(1, 3), torch.tensor([at])) for at in (1, 3, 1)]
    check(Holder(), *calls)
    check(body, (torch.randn(5, 3), *calls[0]))


class Notebook:
    """No module, so `torch.export` does not look after it."""

    def __init__(self):
        self.calls, self.previous, self.pages = torch.tensor(0), torch.ones(3), 0


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.notebook, self.hidden, self.levels = Notebook(), torch.zeros(3), [torch.zeros(3)]

    def forward(self, x):
        earlier, self.notebook.previous, self.hidden = self.hidden, self.hidden, self.notebook.previous + x
        return earlier, self.notebook.calls.add_(1) * self.levels[0].add_(2)


def test_tensors_outside_buffers_are_state_too():
    model = Remembering()
    check(model, *[(torch.randn(3),) for _ in range(4)])
    assert_same(
        [vars(model.notebook), model.hidden, model.levels], [vars(Notebook()), torch.zeros(3), [torch.zeros(3)]]
    )
