"""Models that take gradients as they run, or state their own."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Net, assert_same, check, check_training, each_of, random_calls
from torch import nn
from torch.autograd import Function
from torch.export import Dim
from torch.utils.checkpoint import checkpoint
from torchkiln import UnsupportedError


def field():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3), nn.SiLU())


def slope(self, x, create_graph=True):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.body(x).square().sum(), x, create_graph=create_graph)[0]


def curvature(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(self.body(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)[0]


def with_constant_parts(self, x):
    with torch.no_grad():
        target = self.body(x)
    return slope(self, x) * target + self.body(x).detach() * self.body(x + slope(self, x, create_graph=False))


STEPS = {
    "autograd.grad": slope,
    "second derivative": curvature,
    "constant parts": with_constant_parts,
    "func.grad": lambda self, x: torch.func.grad(lambda x: self.body(x).sin().sum())(x),
    "jvp": lambda self, x: torch.mul(
        *torch.func.jvp(lambda x: F.layer_norm(self.body(x), [3], self.body[2].bias), (x,), (x.cos(),))
    ),
    "vmap": lambda self, x: torch.vmap(lambda row: self.body(row) @ torch.outer(row, row))(x),
    "vmap of hessian": lambda self, x: torch.vmap(torch.func.hessian(lambda row: self.body[:3](row).sum()))(x),
}


def as_loss(step):
    return lambda self, x: (step(self, x) - 0.1).square().mean()


@pytest.mark.parametrize("name", each_of(STEPS, quick=[2, 4]))
def test_a_gradient_inside_forward(name):
    check(Net(STEPS[name], body=field()), *random_calls(4, 3), tolerance=1e-4, verify=False)
    check_training(Net(as_loss(STEPS[name]), body=field()).eval(), *random_calls(4, 3), verify=False)


@pytest.mark.slow
def test_a_gradient_through_a_branch():
    def step(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = torch.cond(x.sum() > 0, lambda z: self.body(z).sin(), lambda z: self.body(z).cos(), (x,))
            return torch.autograd.grad(y.sum(), x, create_graph=self.training)[0].square().mean()

    model, x = Net(step, body=field()), torch.rand(4, 3)
    check(model.eval(), (x,), (-x,), tolerance=1e-4, verify=False)
    with pytest.raises(UnsupportedError, match=r"second derivative through torch\.cond"):
        torchkiln.compile_training(model.train(), (x,))


class Attending(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


CRITICS = {
    "norms": lambda: [nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.GELU(), nn.GroupNorm(2, 4), nn.LayerNorm(3)],
    "pools": lambda: [nn.Conv2d(2, 3, 1), nn.LeakyReLU(), nn.MaxPool2d(2, 1), nn.AvgPool2d(2), nn.Softmax(1)],
    "recurrent": lambda: [nn.Flatten(2), Net(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(16, 2))],
}


@pytest.mark.parametrize("name", each_of(CRITICS, quick=[0]))
def test_a_gradient_penalty(name):
    def penalty(self, x):
        return (slope(Net(None, body=lambda x: self.body(x).sin()), x).flatten(1).norm(dim=1) - 1).square().mean() / 20

    model = Net(penalty, body=nn.Sequential(*CRITICS[name]()))
    for parameter in model.parameters():
        parameter.data.normal_(0.5, 0.5)
    x = torch.randn(3, 2, 4, 4)
    got = torchkiln.compile_training(model, (torch.randn_like(x),), dynamic_shapes=((None,),)).gradients(x)
    model(x).backward()
    assert_same(
        *(
            torch.cat([each.flatten() for each in side])
            for side in ([got[n] for n, _ in model.named_parameters()], [p.grad for p in model.parameters()])
        ),
        1e-3,
    )


@pytest.mark.slow
def test_saliency_by_backward_for_any_batch(tmp_path):
    def saliency(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            self.body(x).amax(-1).sum().backward()
            return x.grad.abs()

    model, calls = Net(saliency, body=nn.Sequential(field(), Attending())), [(torch.randn(n, 2, 3),) for n in (4, 2, 7)]
    shapes = (({0: Dim("batch", min=2, max=8)},),)
    check(model, *calls, dynamic_shapes=shapes)
    exported = torchkiln.export(model, calls[0], tmp_path / "m.onnx", dynamic_shapes=shapes).load(threads=1)
    assert_same(exported(*calls[2]), model(*calls[2]))
    with pytest.raises(UnsupportedError, match=r"(?s)calls backward.*torch.autograd.grad"):
        torchkiln.compile_training(Net(as_loss(saliency), body=field()), calls[0])


class Reversal(Function):
    @staticmethod
    def forward(ctx, x, rate):
        ctx.rate = rate
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg() * ctx.rate, None


class Sign(Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        gradient[ctx.saved_tensors[0].abs() > 0.3] = 0
        return gradient


class Several(Function):
    """Its backward is not linear, and mixes the gradients of two results."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        ctx.mark_non_differentiable(size := a.abs())
        return a * b, a.argmax(1), size, a.sum(1)

    @staticmethod
    def backward(ctx, product, index, size, total):
        a, b = ctx.saved_tensors
        return (product * b).tanh() * total[:, None].cos(), (product * a).clamp(-0.01, 0.01).sum(0)


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    backward = staticmethod(lambda ctx, gradient: gradient * 5)


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    backward = staticmethod(lambda ctx, gradient: gradient * ctx.saved_tensors[0] * 0.5)


class Implicit(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, gradient)


class ForwardOnly(Function):
    forward = staticmethod(lambda ctx, x, layer: layer(x))


sign = Sign.apply


def several(self, x):
    product, index, size, total = Several.apply(self.body(x), self.body[2].bias)
    return product * size + (total * index)[:, None]


def in_place(self, x):
    y = self.body(x) * 1
    InPlace.apply(y[:, 1:])
    return y


CUSTOM = {
    "reversal": lambda self, x: Reversal.apply(y := self.body(x), 0.7) * y.cos(),
    "straight through": lambda self, x: F.linear(sign(self.body(x)), sign(self.body[0].weight)),
    "several": several,
    "in place": in_place,
    "twice": lambda self, x: slope(Net(None, body=lambda x: Exp.apply(self.body(x))), x),
    "by autograd": lambda self, x: Implicit.apply(self.body(x) * 3),
    "never called": lambda self, x: ForwardOnly.apply(x, self.body) * self.body(x),
}


@pytest.mark.parametrize("name", each_of(CUSTOM, quick=range(5)))
def test_a_custom_backward(name):
    calls = [(torch.randn(n, 3),) for n in (4, 6, 4)]
    check_training(Net(as_loss(CUSTOM[name]), body=field()), *calls)


def test_a_custom_backward_is_kept_in_a_checkpoint_file(tmp_path):
    model, x = Net(as_loss(several), body=field()), torch.randn(4, 3)
    trainer = torchkiln.compile_training(model, (x,))
    trainer.save(tmp_path / "m.kiln")
    assert_same(torchkiln.load(tmp_path / "m.kiln").gradients(x), trainer.gradients(x), 0)
    assert_same(trainer.to_program()(x), model(x))


class Noting(Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        ctx.owner.seen += gradient.sum()
        return gradient, None


class NotingInSaved(Function):
    forward = staticmethod(lambda ctx, x, seen: ctx.save_for_backward(seen) or x * 1)
    backward = staticmethod(lambda ctx, gradient: (gradient * ctx.saved_tensors[0].add_(1), None))


def changed_after_use(self, x):
    y = self.body(x)
    self.body[2].weight.data.clamp_(-0.1, 0.1)
    return y


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda self, x: Noting.apply(self.body(x), self), "Noting: it changes 'seen'"),
        (lambda self, x: NotingInSaved.apply(self.body(x), self.seen), "changes a saved tensor"),
        (lambda self, x: ForwardOnly.apply(self.body(x), torch.sin), "ForwardOnly: .*implement"),
        (
            lambda self, x: slope(Net(None, body=lambda x: checkpoint(self.body, x, use_reentrant=False)), x),
            "second deriv",
        ),
        (changed_after_use, "in place after using it"),
    ],
)
def test_a_backward_that_a_trainer_would_not_follow_is_refused(step, complaint):
    model = Net(as_loss(step), body=field(), seen=nn.Buffer(torch.zeros(())))
    with pytest.raises(UnsupportedError, match=complaint):
        torchkiln.compile_training(model, (torch.ones(2, 3),))


@pytest.mark.slow
def test_a_branch_trains():
    def step(self, x):
        y, z = torch.cond(
            x.sum() > 0, lambda h: (self.a(h).sqrt(), h * 2), lambda h: (self.b(h), h.cos()), (self.body(x),)
        )
        return (y * z).mean()

    model = Net(step, body=field(), a=nn.Sequential(nn.Linear(3, 3), nn.Softplus()), b=nn.Linear(3, 3))
    check_training(model, *((torch.rand(4, 3) * sign,) for sign in (1, -1, 1)), dynamic_shapes=((None,),))


def test_a_module_that_is_frozen_for_a_part_of_forward():
    def step(self, x):
        made = self.actor(x)
        for parameter in self.critic.parameters():
            parameter.requires_grad = False
        score = self.critic(made) @ self.critic.weight.T
        self.critic.requires_grad_(True)
        return score.square().mean() + self.critic(made.detach()).sin().mean()

    model = Net(step, actor=nn.Linear(3, 3), critic=nn.Linear(3, 3))
    check_training(model, *random_calls(4, 3))
    model.critic.requires_grad_(False)
    with pytest.raises(UnsupportedError, match="changes requires_grad of 'critic"):
        torchkiln.compile_training(model, (torch.randn(4, 3),))
