"""A trainer follows the user's optimiser as eager training would."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import assert_same
from torch import nn, optim

KINDS = {
    "adam": lambda parameters: optim.AdamW(parameters, lr=0.05),
    "sgd": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.5),
}


class Run:
    """A model and its optimiser, stepped by eager or by a trainer."""

    def __init__(self, kind="adam"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
        self.batch = torch.randn(5, 4), torch.arange(5) % 3
        self.optimizer = KINDS[kind](self.model.parameters())
        self.trainer = None

    def compile(self, **options):
        self.trainer = torchkiln.compile_training(
            self.model, self.batch, loss=F.cross_entropy, optimizer=self.optimizer, **options
        )
        return self

    def step(self, count=1, eager=False):
        for _ in range(count):
            if self.trainer and not eager:
                self.trainer.step(*self.batch)
                continue
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(self.batch[0]), self.batch[1]).backward()
            self.optimizer.step()


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.trainer.state_dict(), dict(theirs.model.state_dict()), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*(run.optimizer.state_dict()["state"] for run in (ours, theirs)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_changes_after_compiling_apply_as_in_eager(kind):
    ours, theirs = runs = Run(kind), Run(kind)
    for run in runs:
        run.model[0].requires_grad_(False)
        run.optimizer = KINDS[kind](run.model[2].parameters())
        run.step(2)
    ours.compile()
    saved = {}
    for change in (
        lambda run: None,
        lambda run: run.optimizer.add_param_group({"params": run.model[0].requires_grad_().parameters(), "lr": 0.2}),
        lambda run: saved.update({run: copy.deepcopy(run.optimizer.state_dict())}),
        lambda run: run.model[2].bias.requires_grad_(False),
        lambda run: run.model[2].bias.requires_grad_(True),
        lambda run: run.optimizer.load_state_dict(saved[run]),
        lambda run: [value.data.mul_(2) for value in run.optimizer.state[run.model[0].bias].values()],
        lambda run: run.optimizer.state.clear(),
    ):
        for run in runs:
            change(run)
            run.step(2)
        assert_alike(ours, theirs)


def test_state_goes_with_the_weights_to_eager_another_trainer_and_a_file(tmp_path):
    ours, theirs = Run(), Run()
    for run in (ours, theirs):
        run.model[0].requires_grad_(False)
        run.step(3)
        run.model[0].requires_grad_(True)
    ours.compile().step(2)
    ours.model.load_state_dict(ours.trainer.state_dict())
    ours.step(2, eager=True)
    ours.trainer.load_state_dict(ours.model.state_dict())
    ours.step(2)
    ours.model.load_state_dict(ours.trainer.state_dict())
    ours.compile().step(2)
    theirs.step(8)
    torch.testing.assert_close(*(pickle.loads(pickle.dumps(r.optimizer)).state_dict()["state"] for r in (ours, theirs)))
    assert_alike(ours, theirs)
    resumed = pickle.loads(pickle.dumps(ours.trainer))
    assert_same([resumed.step(*ours.batch) for _ in range(2)], [ours.trainer.step(*ours.batch) for _ in range(2)], 0)


def test_momentum_that_is_turned_on_late_starts_from_the_gradient():
    ours, theirs = runs = Run("sgd").compile(), Run("sgd")
    for momentum in (0, 0.9):
        for run in runs:
            run.optimizer.param_groups[0]["momentum"] = momentum
            run.step(2)
    assert_alike(ours, theirs)


def test_what_cannot_be_followed_is_refused(tmp_path):
    ours, theirs = Run().compile(accumulation_steps=2), Run()
    ours.step()
    ours.model[0].requires_grad_(False)
    with pytest.raises(torchkiln.InputError, match="just after"):
        ours.step()
    ours.model[0].requires_grad_(True)
    theirs.step()
    ours.model.load_state_dict(theirs.model.state_dict())
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    with pytest.raises(torchkiln.InputError, match=r"trainer\.load_state_dict"):
        ours.step()

    ours.trainer.load_state_dict(ours.model.state_dict())
    ours.trainer.save(path := tmp_path / "m.kiln")
    for optimizer, complaint in [
        (optim.SGD(ours.model[2].parameters()), "holds 2 trainable"),
        (optim.SGD([{"params": []}]), "no parameters"),
        (theirs.optimizer, "has state"),
        (torchkiln.Optimizer("adam", momentum=0.9), "momentum"),
    ]:
        with pytest.raises(torchkiln.InputError, match=complaint):
            torchkiln.compile_training(path, optimizer=optimizer)
    lender = optim.Adam(ours.model.parameters())
    torchkiln.compile_training(path, optimizer=lender).step(*ours.batch)
    with pytest.raises(torchkiln.InputError, match="lends"):
        lender.state_dict()


def test_unfreezing_does_not_lose_a_custom_backward():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    run = Run()
    run.model[0].requires_grad_(False).register_forward_hook(lambda module, args, result: Reversal.apply(result))
    run.compile().step()
    run.model[0].requires_grad_(True)
    with pytest.raises(torchkiln.InputError, match="compile it again"):
        run.step()


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_model_that_branches_on_requires_grad_is_not_followed_in_silence(is_trained):
    run = Run()
    run.model[0].requires_grad_(is_trained).register_forward_hook(lambda m, _, y: y * (1 + m.weight.requires_grad))
    run.compile().model[2].bias.requires_grad_(False)
    run.step()
    run.model[0].requires_grad_(not is_trained)
    with pytest.raises(torchkiln.InputError, match="reads that flag"):
        run.step()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda run: run.model[0].weight.register_hook(torch.neg), "'0.weight' has a backward hook"),
        (lambda run: run.model[2].register_full_backward_hook(print), "'2' has a backward hook"),
        (lambda run: setattr(run.optimizer, "step", print), "step has been replaced"),
        (lambda run: run.optimizer.param_groups[0]["params"].append(run.model[0].bias), "'0.bias' twice"),
        (lambda run: run.held["exp_avg"].zero_(), "reference from before"),
        (lambda run: run.held.update(exp_avg=torch.zeros(6)), "reference from before"),
    ],
)
def test_a_late_change_that_a_step_would_miss_is_refused(change, complaint):
    run = Run().compile()
    run.step()
    run.held = run.optimizer.state[run.model[0].bias]
    run.step()
    change(run)
    with pytest.raises(torchkiln.Error, match=complaint):
        run.step()


def test_a_plain_optimiser_has_pytorchs_defaults_and_follows_freezing():
    ours, theirs = runs = Run(), Run()
    ours.optimizer = torchkiln.Optimizer("adamw", lr=0.05)
    ours.compile()
    for run in runs:
        run.step(2)
        run.model[0].requires_grad_(False)
        run.step()
    torch.testing.assert_close(ours.trainer.state_dict(), dict(theirs.model.state_dict()))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        return (self.weight * x + 1).abs().square().sum()


def test_complex_parameters_come_back_complex():
    model, x = Spectral(), torch.randn(2, 3)
    twin = copy.deepcopy(model)
    ours, theirs = (optim.Adam(each.parameters(), lr=0.1) for each in (model, twin))
    trainer = torchkiln.compile_training(model, (x,), optimizer=ours)
    twin(x).backward()
    torch.testing.assert_close(trainer.gradients(x)["weight"], twin.weight.grad)
    theirs.step()
    trainer.load_state_dict(twin.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    trainer.step(x)
    theirs.zero_grad()
    twin(x).backward()
    theirs.step()
    torch.testing.assert_close(pickle.loads(pickle.dumps(trainer)).state_dict(), dict(twin.state_dict()))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_an_update_that_fails_leaves_the_sums_and_the_buffers(accumulation_steps):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
    batch = torch.randn(5, 4), torch.arange(5)
    trainer = torchkiln.compile_training(model, batch, loss=F.cross_entropy, accumulation_steps=accumulation_steps)

    def lose_a_process(sums):
        sums[0][...] = 7
        raise torchkiln.BackendError("gone")

    trainer._core.set_exchange(lose_a_process, 0)
    for _ in range(accumulation_steps - 1):
        trainer.step(*batch)
    before = pickle.dumps(trainer)
    with pytest.raises(torchkiln.BackendError):
        trainer.step(*batch)
    assert pickle.dumps(trainer) == before


def test_a_frozen_layer_that_was_made_in_inference_mode():
    ours, theirs = Run(), Run()
    theirs.model[0].requires_grad_(False)
    with torch.inference_mode():
        ours.model[0] = copy.deepcopy(theirs.model[0])
    ours.optimizer, theirs.optimizer = (KINDS["adam"](run.model[2].parameters()) for run in (ours, theirs))
    ours.compile().step(2)
    theirs.step(2)
    assert_alike(ours, theirs)
