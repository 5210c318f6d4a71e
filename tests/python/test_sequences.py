"""Packed sequences and ctc_loss, with lengths from the data."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Net, assert_same, check, check_training, each_of
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torchkiln import InputError

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, 2, bias=False, nonlinearity="relu"),
}


def batch(*lengths, steps=5):
    x, lengths = torch.randn(len(lengths), steps, 3), torch.tensor(lengths)
    return x.masked_fill((torch.arange(steps) >= lengths[:, None])[..., None], torch.nan), lengths


def encode(self, x, lengths):
    steps, last = self.layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(steps, padding_value=-1.0), last


@pytest.mark.parametrize("name", each_of(LAYERS, quick=[1]))
def test_any_lengths_in_any_shape(name):
    rows, steps = Dim("rows", max=8), Dim("steps", max=9)
    calls = batch(2, 5, 3), batch(1, 2, 2, 1), batch(7, steps=9), batch(1, 1, steps=1)
    check(Net(encode, layer=LAYERS[name]()), *calls, dynamic_shapes=(({0: rows, 1: steps}, {0: rows}),))


def test_the_packed_form_is_read_and_trained_through():
    def step(self, x, lengths):
        packed = pack_padded_sequence(x.transpose(0, 1), lengths)
        packed = PackedSequence(self.embed(packed.data), packed.batch_sizes)
        steps, last = self.layer(packed, tuple(self.start[:, :, None].repeat(1, 1, x.shape[0], 1)))
        padded = pad_packed_sequence(steps, total_length=4)[0]
        return steps.data.cumsum(0).sin().mean() + padded.mean() + sum(each.square().mean() for each in last)

    parts = {"embed": nn.Linear(3, 3), "start": nn.Parameter(torch.randn(2, 2, 4))}
    model = Net(step, layer=nn.LSTM(3, 4, bidirectional=True), **parts)
    trainer = check_training(model, batch(4, 3, 1), batch(2, 2), batch(3, 2, 1))
    for lengths, complaint in (((1, 2), "sorted"), ((2, 0), "below 1"), ((5, 1), "4")):
        with pytest.raises(InputError, match=complaint):
            trainer.step(*batch(*lengths))


@pytest.mark.parametrize("suffix", each_of([".onnx", ".pte"], quick=[0]))
def test_a_padded_result_needs_no_size_from_the_data(suffix, tmp_path):
    def step(self, x, lengths):
        steps, last = self.layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(steps, total_length=5)[0], *last

    model, other = Net(step, layer=nn.LSTM(3, 2, bidirectional=True)), batch(4, 1, 2)
    exported = torchkiln.export(model, batch(2, 5, 3), tmp_path / f"m{suffix}").load(threads=1)
    assert_same(tree_leaves(exported(*other)), model(*other))


def spelled(steps, inputs, targets, joined):
    labels = torch.randint(1, 3, (sum(targets),) if joined else (len(targets), 4))
    return torch.randn(steps, len(inputs), 3), labels, torch.tensor(inputs), torch.tensor(targets)


@pytest.mark.parametrize(("joined", "reduction"), [(True, "mean"), pytest.param(False, "sum", marks=pytest.mark.slow)])
def test_ctc_loss_trains(joined, reduction):
    def step(self, x, *rest):
        scores = self.head(x).log_softmax(2) + self.head.bias / 10  # PyTorch's gradient counts on a softmax
        return F.ctc_loss(scores, *rest, reduction=reduction, zero_infinity=True) / 4

    calls = [spelled(*sizes, joined) for sizes in ((7, (7, 5), (3, 2)), (9, (9, 2, 4), (4, 3, 0)), (3, (1, 3), (1, 2)))]
    free = Dim.AUTO
    shapes = (({0: free, 1: free}, {0: free}, {0: free}, {0: free}),)
    check_training(Net(step, head=nn.Linear(3, 4)), *calls, dynamic_shapes=shapes)


def test_ctc_loss_of_what_cannot_be_spelled_is_infinite():
    def losses(x, labels, inputs, targets):
        x = x.log_softmax(2)
        lone = F.ctc_loss(x[:, 0], labels[0], (5,), (4,), blank=0, reduction="none")
        return F.ctc_loss(x, labels - 1, inputs, targets, blank=2, reduction="none"), lone

    program = check(losses, spelled(6, (6, 2), (2, 3), False), spelled(6, (0, 6), (0, 4), False))
    with pytest.raises(InputError, match="input lengths"):
        program(*spelled(6, (7, 2), (2, 3), False))


@pytest.mark.parametrize("batch", [Dim.AUTO, Dim("batch", max=16)])
def test_a_batch_first_tagger_admits_a_batch_of_one(batch):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(3, 4, batch_first=True, bidirectional=True), nn.Linear(8, 5)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    model, x = Tagger().eval(), torch.randn(4, 6, 3)
    program = torchkiln.compile(model, (x,), dynamic_shapes=({0: batch},))
    for rows in (x[:1], x[:3]):
        assert_same(program(rows), model(rows))
