"""Models as people write them, on other inputs and later calls than the example's."""

import math

import pytest
import torch
import torch.distributions as D
import torchkiln
from helpers import Function, Net, check, check_training, each_of, random_calls
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import nn
from torch.export import Dim
from torchkiln import InputError


def max_norm(self, x):
    self.layer.weight.data = torch.renorm(self.layer.weight.data, 2, 0, 0.5)
    return self.layer(x)


def clipped(self, x):
    self.layer.weight.data.clamp_(-0.2, 0.2)
    self.layer.bias.data *= 0.5
    return self.layer(x) * self.layer.weight.data.sum()


def decayed_after_use(self, x):
    y = self.layer(x)
    with torch.no_grad():
        self.layer.bias.mul_(0.9)
    return y * self.layer.bias


def by_lists(self, x):
    with torch.no_grad():
        slow, fast = list(self.teacher.parameters()), list(self.layer.parameters())
        torch._foreach_mul_(slow, 0.9)
        torch._foreach_add_(slow, fast, alpha=0.1)
        torch._foreach_lerp_(slow, fast, 0.2)
        torch._foreach_addcdiv_(slow, fast, torch._foreach_exp(fast), [0.1, 0.2])
        torch._foreach_maximum_(slow, [-0.3, -0.1])
        torch._foreach_copy_(slow[:1], torch._foreach_pow(0.5, slow[:1]))
    return sum(torch._foreach_mul([self.layer(x), self.teacher(x)], [x, x])) / sum(torch._foreach_norm(fast, 1))


def scored(self, x):
    y = self.layer(x)
    normal, choice = D.Normal(y, y.exp()), D.Categorical(logits=y)
    scores = [
        normal.log_prob(x) + D.kl_divergence(normal, D.Normal(0.0, 1.0)) + D.Beta(y.exp(), 2.0).log_prob(x.sigmoid()),
        choice.entropy() + D.MixtureSameFamily(choice, normal).log_prob(x[:, 0]),
        D.MultivariateNormal(y, torch.diag_embed(y.exp()), validate_args=True).log_prob(x),
        D.TransformedDistribution(normal, [D.TanhTransform(cache_size=1)]).log_prob(x.tanh() / 2),
    ]
    return sum(each.mean() for each in scores) / 20


@pytest.mark.parametrize("step", each_of([max_norm, clipped, decayed_after_use, by_lists, scored], quick=range(4)))
def test_an_idiom_trains(step):
    teacher = nn.Linear(3, 3).requires_grad_(False)
    model = Net(lambda self, x: step(self, x).sin().mean(), layer=nn.Linear(3, 3), teacher=teacher)
    check_training(model, *random_calls(5, 3))


def test_an_embedding_with_a_largest_norm_trains():
    model = Net(lambda self, x: self.table(x).sin().mean(), table=nn.Embedding(5, 3, max_norm=1.0))
    check_training(model, (torch.tensor([1, 2, 2]),), (torch.tensor([0, 2, 4]),))


def test_batch_norm_with_a_cumulative_average():
    body = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2, momentum=None), BatchNormAct2d(2, momentum=None))
    body[1].bias.data.normal_()
    check_training(
        Net(lambda self, x: (self.body(x) * self.body(x + 1)).sin().mean(), body=body), *random_calls(3, 2, 2, 2)
    )


def test_sizes_are_rounded_as_python_rounds_them():
    def sized(x):
        n, count = x.shape[0], x.sum().item()
        ones = [x.new_ones(size) for size in (math.floor(n * 0.7), round(n / 2), abs(n - 6), math.ceil(n / 3))]
        return *ones, x * abs(n - 6) * round(count)

    check(sized, *((torch.full((n,), 0.5),) for n in (9, 4, 5, 7, 6)), dynamic_shapes=(({0: Dim.AUTO},),))
    sides = {2: Dim("height", min=3, max=64), 3: Dim("width", min=3, max=64)}
    layers = nn.Sequential(Conv2dSame(2, 2, 3, 2), Conv2dSame(2, 2, 1, 2))
    check(layers, *((torch.randn(1, 2, n, n + 3),) for n in (9, 4, 12)), dynamic_shapes=(sides,))


def test_a_distribution_still_checks_its_arguments():
    program = check(lambda x: D.Normal(0.0, x, validate_args=True).entropy(), (torch.ones(2),))
    with pytest.raises(InputError, match="constraint"):
        program(-torch.ones(2))


DRAWS = 4000
SAMPLED = {
    "gamma": (lambda x: D.Gamma(x, 2.0), [0.2, 1.0, 30.0]),
    "beta": (lambda x: D.Beta(x, 2.0), [0.5, 7.0]),
    "poisson": (D.Poisson, [0.0, 0.7, 9.9, 10.0, 900.0]),
    "binomial": (lambda x: D.Binomial(80, x), [0.0, 0.02, 0.3, 0.8, 0.95, 1.0]),
}


@pytest.mark.parametrize("name", each_of(SAMPLED, quick=[0]))
def test_draws_have_pytorchs_distribution(name):
    make, x = SAMPLED[name][0], torch.tensor(SAMPLED[name][1])
    ours = torchkiln.compile(Function(lambda x: make(x).sample((DRAWS,))), (x,), seed=0)(x)
    theirs = make(x).sample((DRAWS,))
    points = theirs[:200, None]
    gaps = (ours <= points).float().mean(1) - (theirs <= points).float().mean(1)
    assert gaps.abs().max() < 2.2 * (2 / DRAWS) ** 0.5  # the Kolmogorov-Smirnov test, at 1e-4


def test_a_gamma_draw_has_pytorchs_gradient():
    def drawn(self):
        x = D.Gamma(self.shape, 1.0).rsample()
        return x.sum(), x

    shapes = torch.logspace(-1, 3, 200)
    model = Net(drawn, shape=nn.Parameter(shapes.clone()))
    trainer = torchkiln.compile_training(model, (), optimizer=torch.optim.SGD(model.parameters(), lr=1.0), seed=0)
    x = trainer.step()[1]
    moved = shapes - trainer.state_dict()["shape"]
    torch.testing.assert_close(moved, torch._standard_gamma_grad(shapes, x), rtol=5e-3, atol=1e-6)
