import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchkiln
import torchvision
from helpers import assert_same, run_without_pytorch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint


def small_cnn(dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(72, 4),
    )


def batch(size=6):
    return torch.randn(size, 3, 6, 6), torch.randint(0, 4, (size,))


def trainer_for(model, optimizer=None, **options):
    return torchkiln.compile_training(model, batch(), loss=F.cross_entropy, optimizer=optimizer, **options)


def assert_same_state(trainer, model, tolerance=1e-4):
    state = trainer.state_dict()
    assert state.keys() == model.state_dict().keys()
    for name, expected in model.state_dict().items():
        assert_same(state[name], expected, tolerance)


def eager_step(model, optimizer, x, target, loss=F.cross_entropy):
    optimizer.zero_grad()
    value = loss(logits := model(x), target)
    value.backward()
    optimizer.step()
    return value, logits


def two_groups(parameters):
    parameters = list(parameters)
    return optim.AdamW([{"params": parameters[:1], "lr": 0.03, "weight_decay": 0}, {"params": parameters[1:]}], lr=0.01)


OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.05),
    "nesterov": functools.partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True, maximize=True),
    "adam": functools.partial(optim.Adam, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, amsgrad=True),
    "groups": two_groups,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_follow_pytorch_with_a_scheduler_and_any_batch_size(name):
    models = [model := small_cnn(), copy.deepcopy(model)]
    ours, theirs = (OPTIMIZERS[name](each.parameters()) for each in models)
    schedulers = [optim.lr_scheduler.CosineAnnealingLR(each, 6) for each in (ours, theirs)]
    untouched = copy.deepcopy(model.state_dict())
    trainer = trainer_for(model, ours)
    for size in (6, 6, 9, 1, 4):
        x, labels = batch(size)
        assert_same(trainer.step(x, labels), eager_step(models[1], theirs, x, labels), 1e-4)
        for scheduler in schedulers:
            scheduler.step()
    assert_same_state(trainer, models[1])
    assert_same(model.state_dict(), untouched, 0)
    logits = models[1].eval()(x)
    assert_same(trainer.evaluate(x, labels), (F.cross_entropy(logits, labels), logits), 1e-4)
    assert_same((trainer.predict(x), trainer.to_program()(x)), (logits, logits), 1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_large_layers_take_their_update_with_the_gradient(name):
    model = nn.Sequential(nn.Linear(900, 700), nn.Tanh(), nn.Linear(700, 4))
    x, labels, twin = torch.randn(5, 900), torch.arange(5) % 4, copy.deepcopy(model)
    ours, theirs = (
        OPTIMIZERS[name](each.parameters(), **({"eps": 1e-3} if name == "adam" else {})) for each in (model, twin)
    )
    trainer = torchkiln.compile_training(model, (x, labels), loss=F.cross_entropy, optimizer=ours)
    for _ in range(3):
        steps = trainer.profile(x, labels)
        eager_step(twin, theirs, x, labels)
    assert_same_state(trainer, twin)
    assert sum(step.shape == (700, 900) for step in steps) == 1


def test_an_optimiser_that_has_run_goes_on_and_the_rate_can_be_set():
    model, (x, labels) = small_cnn(), batch()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    eager_step(model, optimizer, x, labels)
    trainer = trainer_for(model, optimizer)
    trainer.learning_rate = 0.03
    assert trainer.learning_rate == optimizer.param_groups[0]["lr"] == 0.03
    trainer.step(x, labels)
    eager_step(model, optimizer, x, labels)
    assert_same_state(trainer, model)


def test_clipping_and_accumulation():
    model = small_cnn()
    optimizer = optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    trainer = trainer_for(model, optimizer, max_grad_norm=0.3, accumulation_steps=3)
    for _ in range(2):
        optimizer.zero_grad()
        for x, labels in (batch(), batch(), batch()):
            trainer.step(x, labels)
            (F.cross_entropy(model(x), labels) / 3).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        optimizer.step()
    assert_same_state(trainer, model)


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.unused = nn.Embedding(7, 5), nn.Linear(5, 7), nn.Linear(2, 2)
        self.frozen, self.norm = nn.Linear(5, 5).requires_grad_(False), nn.BatchNorm1d(5).eval()
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.norm(self.frozen(self.embedding(tokens))))


def test_tied_frozen_and_unused_parameters_and_a_norm_in_evaluation_mode():
    model, tokens = Tangled(), torch.tensor([0, 3, 3, 6])
    optimizer = optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.5)
    trainer = torchkiln.compile_training(model, (tokens, tokens), loss=F.cross_entropy, optimizer=optimizer)
    assert trainer.gradients(tokens, tokens).keys() == {"embedding.weight", "head.bias", "norm.weight", "norm.bias"}
    for _ in range(3):
        trainer.step(tokens, tokens.flip(0))
        eager_step(model, optimizer, tokens, tokens.flip(0))
    assert_same_state(trainer, model)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1, 2, 0.5, 3]), ignore_index=1, label_smoothing=0.1), torch.arange(6) % 4),
        (F.cross_entropy, torch.full((6, 4), 0.25)),
        (nn.MSELoss(), torch.ones(6, 4)),
        (F.binary_cross_entropy_with_logits, torch.eye(6, 4)),
    ],
)
def test_losses(loss, target):
    model, x = small_cnn(), batch()[0]
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    trainer = torchkiln.compile_training(model, (x, target), loss=loss, optimizer=optimizer)
    assert_same(trainer.step(x, target), eager_step(model, optimizer, x, target, loss), 1e-4)
    assert_same_state(trainer, model)


class Dropping(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.drop, self.weight = drop, nn.Parameter(torch.ones(400, 50))

    def forward(self, x):
        kept = self.drop(self.weight * x)
        return kept.sum(), kept


def test_dropout_has_its_rate_its_scale_a_new_mask_each_step_and_the_same_mask_backward():
    x, model = torch.tensor(1.0), Dropping(nn.Dropout(0.3))
    trainer = torchkiln.compile_training(model, (x,), optimizer=optim.SGD(model.parameters(), lr=0))
    masks = []
    for _ in range(2):
        gradient, kept = trainer.gradients(x)["weight"], trainer.step(x)[1]
        assert torch.equal(gradient, kept)
        assert_same(kept.unique(), torch.tensor([0, 1 / 0.7]))
        masks.append(kept != 0)
        assert masks[-1].float().mean() == pytest.approx(0.7, abs=0.015)
    assert (masks[0] & masks[1]).float().mean() == pytest.approx(0.49, abs=0.015)
    assert torch.equal(trainer.evaluate(x)[1], torch.ones(400, 50))


def test_stochastic_depth_drops_whole_samples_and_the_seed_decides_which():
    x, model = torch.tensor(1.0), Dropping(torchvision.ops.StochasticDepth(0.25, "row"))
    first, again, other = (torchkiln.compile_training(model, (x,), seed=seed).step(x)[1] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(first, first[:, :1].expand_as(first))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.08)


def test_a_checkpoint_resumes_bit_for_bit_even_with_no_pytorch(tmp_path):
    model, (x, labels) = small_cnn(dropout=0.4), batch()
    trainer = trainer_for(model, two_groups(model.parameters()), accumulation_steps=2, max_grad_norm=1.0)
    for _ in range(3):
        trainer.step(x, labels)
    trainer.save(tmp_path / "third.kiln")
    np.savez(tmp_path / "batch.npz", x=x, target=labels)
    run_without_pytorch(
        """
trainer, batch = torchkiln.load(sys.argv[1] + "/third.kiln"), np.load(sys.argv[1] + "/batch.npz")
for _ in range(3):
    trainer.step(batch["x"], batch["target"])
trainer.save(sys.argv[1] + "/resumed.kiln")
trainer.to_program().save(sys.argv[1] + "/model.kiln")
""",
        tmp_path,
    )
    for _ in range(3):
        trainer.step(x, labels)
    trainer.save(tmp_path / "sixth.kiln")
    assert (tmp_path / "sixth.kiln").read_bytes() == (tmp_path / "resumed.kiln").read_bytes()
    model.load_state_dict(trainer.state_dict())
    assert_same(torchkiln.load(tmp_path / "model.kiln")(x), model.eval()(x))


@pytest.mark.parametrize("training", [True, False])
def test_a_pt2_trains_in_the_mode_it_was_exported_in_and_kiln_says_so(training, tmp_path, caplog):
    model, (x, labels) = small_cnn().train(training), batch()
    labels[0] = -100
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    trainer = torchkiln.compile_training(tmp_path / "model.pt2", loss=F.cross_entropy, optimizer=optimizer)
    assert "the mode that it was exported in" in caplog.text
    assert_same(trainer.step(x, labels), eager_step(model, optimizer, x, labels), 1e-4)
    assert_same_state(trainer, model)


def test_a_refused_step_leaves_the_weights_as_they_were():
    model, (x, labels) = small_cnn(), batch()
    trainer = trainer_for(model, optim.Adam(model.parameters()))
    with pytest.raises(torchkiln.InputError, match=r"class label.* 4\b"):
        trainer.step(x, torch.full_like(labels, 4))
    with pytest.raises(torchkiln.InputError, match="target"):
        trainer.step(x, labels[:2])
    assert_same_state(trainer, model, 0)


def hooked(logits, labels):
    logits.register_hook(lambda gradient: -gradient)
    return F.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("loss", "complaint"),
    [
        (functools.partial(F.cross_entropy, reduction="none"), r"one floating-point number, but is float32\["),
        (lambda logits, labels: (logits.argmax(1) == labels).float().mean(), "only through argmax"),
        (hooked, "backward hook"),
    ],
)
def test_a_loss_that_cannot_train_is_refused(loss, complaint):
    with pytest.raises(torchkiln.Error, match=complaint):
        torchkiln.compile_training(small_cnn(), batch(), loss=loss)


class Around(nn.Module):
    def __init__(self, call, layer):
        super().__init__()
        self.call, self.layer, self.head = call, layer, nn.Linear(3, 3)

    def forward(self, x):
        return (self.head(x) - self.call(self.layer, x)).square().mean()


def inferred(layer, x):
    with torch.inference_mode(), torch.enable_grad():
        return layer(x)


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize("call", [torch.inference_mode()(lambda layer, x: layer(x)), inferred, checkpointed])
def test_inference_mode_stops_gradients_and_a_checkpoint_does_not(call):
    model, x = Around(call, nn.Linear(3, 3)), torch.randn(4, 3)
    gradients = torchkiln.compile_training(model, (x,)).gradients(x)
    model(x).backward()
    torch.testing.assert_close(gradients, {n: p.grad for n, p in model.named_parameters() if p.grad is not None})


def test_state_that_a_checkpoint_would_change_twice_is_refused():
    model, x = Around(checkpointed, nn.BatchNorm1d(3)), torch.randn(4, 3)
    with pytest.raises(torchkiln.CaptureError, match=r"'layer\.\w+' within an activation checkpoint"):
        torchkiln.compile_training(model, (x,))
    model.layer.requires_grad_(False)  # so nothing is computed again
    trainer = torchkiln.compile_training(model, (x,))
    trainer.step(x)
    model(x).backward()
    assert_same(trainer.state_dict()["layer.running_mean"], model.layer.running_mean)


def test_foreign_parameters_and_module_hooks_are_refused():
    model = small_cnn()
    with pytest.raises(torchkiln.InputError, match="not the model's"):
        trainer_for(model, optim.SGD(small_cnn().parameters()))
    model[6].register_full_backward_hook(lambda *_: None)
    with pytest.raises(torchkiln.UnsupportedError, match="'6' has a backward hook"):
        trainer_for(model)


@pytest.mark.parametrize("example", [1, 2])
def test_torchs_own_attention_layer_takes_a_batch_of_one_and_larger_ones(example):
    model = torchvision.models.VisionTransformer(6, 3, 1, 2, 16, 16, num_classes=4)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    trainer = torchkiln.compile_training(model, batch(example), loss=F.cross_entropy, optimizer=optimizer)
    for x, labels in (batch(3), batch(1), batch(2)):
        assert_same(trainer.step(x, labels), eager_step(model, optimizer, x, labels), 1e-4)
