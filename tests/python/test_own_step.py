"""An optimiser that Kiln has no fused form of takes its own steps, and follows eager training."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from torch import nn, optim


class Smoothed(optim.Optimizer):
    """Keeps the gradient itself, views it as a row, and gives the parameter new memory."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                both = p.grad.view(-1) + self.state[p].get("last", p.grad).view(-1)
                p.data, self.state[p]["last"] = p.data - group["lr"] * both.view_as(p), p.grad


def hooked(parameters):
    optimizer = optim.SGD(parameters, lr=0.1, momentum=0.9)
    optimizer.register_step_post_hook(lambda own, *_: own.param_groups[0]["params"][1].data.clamp_(-0.1, 0.1))
    return optimizer


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    model.unused = nn.Parameter(torch.ones(2))
    return model, (torch.randn(6, 2, 4, 4), torch.arange(6) % 3)


def trainer_of(model, batch, optimizer, **options):
    return torchkiln.compile_training(model, batch, loss=F.cross_entropy, optimizer=optimizer, **options)


def assert_same_weights(trainer, model):
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda p: optim.RMSprop(p, momentum=0.5, weight_decay=0.1), {"accumulation_steps": 2, "max_grad_norm": 0.1}),
        (Smoothed, {}),
        (hooked, {}),
    ],
)
def test_follows_eager_with_a_scheduler_and_a_frozen_layer(make, options):
    ours, batch = small_model()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    optimizers = [make(model.parameters()) for model in (ours, theirs)]
    schedules = [optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in optimizers]
    trainer, count = trainer_of(ours, batch, optimizers[0], **options), options.get("accumulation_steps", 1)
    for update in range(4):
        optimizers[1].zero_grad()
        for model in (ours, theirs):
            model[4].bias.requires_grad_(update < 2)
        for part in range(count):
            x, label = batch[0] + part, batch[1]
            (trainer.profile if update == 1 else trainer.step)(x, label)
            (F.cross_entropy(theirs(x), label) / count).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), options.get("max_grad_norm", torch.inf))
        optimizers[1].step()
        for schedule in schedules:
            schedule.step()
    assert_same_weights(trainer, theirs)
    assert trainer.learning_rate == optimizers[1].param_groups[0]["lr"]
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(ours.state_dict(), start, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in ours.parameters())


def test_a_closure_runs_the_batch_again_and_a_failed_step_keeps_the_weights():
    ours, batch = small_model()
    theirs = copy.deepcopy(ours)
    own, optimizer = (optim.LBFGS(m.parameters(), max_iter=3, line_search_fn="strong_wolfe") for m in (ours, theirs))
    trainer = trainer_of(ours, batch, own)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(theirs(batch[0]), batch[1])
        loss.backward()
        return loss

    torch.testing.assert_close(trainer.step(*batch)[0], optimizer.step(closure).detach())
    assert_same_weights(trainer, theirs)
    before = trainer.state_dict()["0.weight"]
    own.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.step(*batch)
    assert torch.equal(trainer.state_dict()["0.weight"], before)


def test_no_file_steps_without_the_optimiser(tmp_path):
    model, batch = small_model()
    optimizer = optim.Adagrad(model.parameters())
    trainer = trainer_of(model, batch, optimizer)
    trainer.step(*batch)
    trainer.save(tmp_path / "saved.kiln")
    loaded = torchkiln.load(tmp_path / "saved.kiln")
    assert torch.equal(loaded.predict(batch[0]), trainer.predict(batch[0]))
    with pytest.raises(torchkiln.InputError, match="not in the file"):
        loaded.step(*batch)
    with pytest.raises(torchkiln.UnsupportedError, match="Adagrad"):
        trainer_of(tmp_path / "saved.kiln", None, optimizer)
    for name in ("m.onnx", "m.kiln"):
        with pytest.raises(torchkiln.UnsupportedError, match="Adagrad"):
            torchkiln.export(model, batch, tmp_path / name, train=True, loss="classify", optimizer=optimizer)
