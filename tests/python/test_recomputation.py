"""Checkpoints, `memory_limit` and chunked losses save memory, and change no gradient."""

import re

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Net, assert_same, check_training
from torch import nn
from torch.utils.checkpoint import checkpoint


class Residual(nn.Module):
    def __init__(self, reentrant=None, rate=0.0, blocks=6):
        super().__init__()
        self.stem, self.reentrant = nn.Linear(16, 16), reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Dropout(rate), nn.Linear(64, 16))
            for _ in range(blocks)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return x.square().mean()


def eager_gradients(model, *args):
    model.zero_grad()
    model(*args).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(got, expected):
    assert got.keys() == expected.keys()
    assert_same([got[name] for name in expected], list(expected.values()), 1e-4)


def products(trainer, *args):
    return sum("matmul" in step.operators for step in trainer.profile(*args))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_draws(reentrant):
    model, x = Residual(rate=0.3, blocks=4), torch.randn(512, 16)
    plain = torchkiln.compile_training(model, (x,), seed=1)
    model.reentrant = reentrant
    trainer = torchkiln.compile_training(model, (x,), seed=1)
    assert_same_gradients(trainer.gradients(x), plain.gradients(x))
    assert trainer.memory_needed(x) < 0.6 * plain.memory_needed(x)
    assert products(trainer, x) == products(plain, x) + 4
    assert_same_gradients(trainer.state_dict(), plain.state_dict())


def test_a_reentrant_checkpoint_passes_no_gradient_where_pytorch_does_not():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            x = self.second(checkpoint(self.first, x, use_reentrant=True))
            y, listed = checkpoint(lambda z: (z.tanh(), [self.third(z)]), x, use_reentrant=True)
            return (y * listed[0]).sum()

    model, x = Model(), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="None of the inputs"):
        expected = eager_gradients(model, x)
    assert_same_gradients(torchkiln.compile_training(model, (x,)).gradients(x), expected)


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, incoming):
        return 2 * incoming * context.saved_tensors[0].cos()


@pytest.mark.parametrize(
    "inner", [Steeper.apply, lambda x: checkpoint(torch.sin, x, use_reentrant=False)], ids=["function", "checkpoint"]
)
def test_gradients_go_on_after_a_tensor_is_saved_within_a_checkpoint(inner):
    def step(self, x):
        y = checkpoint(lambda z: self.second(inner(z)), self.first(x), use_reentrant=False)
        with torch.no_grad():
            target = x.cos()
        return F.mse_loss(self.third(y), target)

    check_training(Net(step, **{name: nn.Linear(4, 4) for name in ("first", "second", "third")}), (torch.randn(3, 4),))


def test_a_gradient_inside_forward_passes_a_checkpoint():
    def step(self, x):
        x = x.clone().requires_grad_()
        loss = checkpoint(self.body, x, use_reentrant=False).square().mean()
        return loss + self.body(x + torch.autograd.grad(loss, x, retain_graph=True)[0]).sin().mean()

    check_training(Net(step, body=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))), (torch.randn(3, 4),))


def test_memory_limit_recomputes_no_more_than_it_must(tmp_path):
    model, x = Residual(), torch.randn(512, 16)
    expected, plain = eager_gradients(model, x), torchkiln.compile_training(model, (x,))
    whole, least_products = plain.memory_needed(x), products(plain, x)
    extra = []
    for share in (0.75, 0.4):
        trainer = torchkiln.compile_training(model, (x,), memory_limit=int(whole * share))
        assert trainer.memory_needed(x) <= whole * share
        assert_same_gradients(trainer.gradients(x), expected)
        extra.append(products(trainer, x) - least_products)
    assert extra[0] == 0 < extra[1] <= 12
    trainer.save(tmp_path / "m.kiln")
    assert torchkiln.load(tmp_path / "m.kiln").memory_needed(x) == trainer.memory_needed(x)
    assert "segment" not in trainer.to_program().graph_text()
    with pytest.raises(torchkiln.InputError, match=r"a step on the example needs \d+") as refusal:
        torchkiln.compile_training(model, (x,), memory_limit=1000)
    assert int(re.search(r"needs (\d+)", str(refusal.value))[1]) <= trainer.memory_needed(x)


def test_memory_limit_updates_batch_norm_once():
    blocks = (part for _ in range(6) for part in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()))
    model, batch = nn.Sequential(*blocks), (torch.randn(8, 8, 16, 16), torch.randn(8, 8, 16, 16))
    plain = torchkiln.compile_training(model, batch, loss=F.mse_loss)
    limit = int(plain.memory_needed(*batch) * 0.75)
    trainer = torchkiln.compile_training(model, batch, loss=F.mse_loss, memory_limit=limit)
    assert_same(trainer.step(*batch), plain.step(*batch))
    assert_same_gradients(trainer.state_dict(), plain.state_dict())


class LanguageModel(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(2048, 8), nn.Linear(8, 2048), loss
        self.head.weight = self.table.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.table(ids).tanh()), labels)


CLASS_WEIGHTS = torch.linspace(0.5, 2, 2048)
LOSSES = {
    "shifted": lambda y, labels: F.cross_entropy(y[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten()),
    "capped": lambda y, labels: F.cross_entropy((y / 3).tanh().mul(3).transpose(1, 2), labels, reduction="sum"),
    "smoothed": lambda y, labels: F.cross_entropy(y.transpose(1, 2), labels, label_smoothing=0.2),
    "weighted": lambda y, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten(), CLASS_WEIGHTS),
    "weighted and smoothed": lambda y, labels: F.cross_entropy(
        y.transpose(1, 2), labels, CLASS_WEIGHTS, label_smoothing=0.2
    ),
    "squared": lambda y, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten(), reduction="none").square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_holds_only_some_of_the_logits(name):
    model, ids = LanguageModel(LOSSES[name]), torch.randint(2048, (16, 65))
    labels = ids.roll(1).masked_fill(ids % 5 == 0, -100)
    trainer = torchkiln.compile_training(model, (ids, labels))
    assert trainer.memory_needed(ids, labels) < 0.7 * ids.numel() * 2048 * 4
    for rows in (16, 3, 1):
        batch = ids[:rows], labels[:rows]
        assert_same(trainer.evaluate(*batch), model(*batch))
        expected = eager_gradients(model, *batch)
        assert_same(
            sorted(trainer.gradients(*batch).values(), key=torch.numel),
            [expected["head.bias"], expected["table.weight"]],
            1e-4,
        )
    assert products(trainer, ids, ids) == 8 * (4 if name == "squared" else 3)


def test_the_head_leaves_out_the_rows_whose_label_is_ignored():
    model, ids = LanguageModel(LOSSES["shifted"]), torch.randint(2048, (8, 65))
    limit = 7 << 20
    trainer = torchkiln.compile_training(model, (ids, ids), memory_limit=limit)
    needed = [trainer.memory_needed(ids[:rows], ids[:rows]) for rows in range(1, 9)]
    assert 0 < needed[0] < max(needed) <= limit
    work = []
    for kept in (0, 1, 16, 65):
        labels = ids.masked_fill(torch.arange(65) < 65 - kept, -100)
        assert_same(trainer.evaluate(ids, labels), model(ids, labels))
        expected, got = eager_gradients(model, ids, labels), trainer.gradients(ids, labels)
        assert_same(sorted(got.values(), key=torch.numel), [expected["head.bias"], expected["table.weight"]], 1e-4)
        work.append(sum(step.flops for step in trainer.profile(ids, labels) if "matmul" in step.operators))
        model.load_state_dict(trainer.state_dict())
    assert work == [work[-1] // share for share in (32, 32, 4, 1)]
