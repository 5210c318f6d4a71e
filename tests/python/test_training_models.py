import copy

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import MODELS, each_model, smooth, zoo_model


def problem():
    return torch.randn(2, 3, 224, 224), torch.tensor([3, 7])


def exact_gradients(model, x, labels):
    exact = copy.deepcopy(model).double()
    F.cross_entropy(exact(x.double()), labels).backward()
    return {name: parameter.grad for name, parameter in exact.named_parameters()}


def norm(tensors):
    return torch.stack([tensor.norm() for tensor in tensors]).norm()


@pytest.mark.parametrize("name", each_model(slow=("vgg16", "alexnet", "vit_b_16", "efficientnet_b0", "mobilevit_s")))
def test_smooth_twin_has_each_gradient_and_tracks_five_steps(name):
    model, (x, labels) = smooth(zoo_model(name)).train(), problem()
    expected = exact_gradients(model, x, labels)
    whole = norm(expected.values())
    # A rate that takes about a fiftieth off the loss in the first step.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.15 / whole.item() ** 2, momentum=0.5)
    trainer = torchkiln.compile_training(model, (x, labels), loss=F.cross_entropy, optimizer=optimizer)
    gradients = trainer.gradients(x, labels)
    assert gradients.keys() == expected.keys()
    for key, gradient in gradients.items():
        assert (gradient - expected[key]).norm() <= 1e-3 * expected[key].norm() + 1e-5 * whole, key
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()
        assert trainer.step(x, labels)[0].item() == pytest.approx(losses[-1].item(), rel=1e-3)
    assert losses[-1] < 0.98 * losses[0]


@pytest.mark.parametrize("name", each_model(slow=set(MODELS) - {"resnet18"}))
def test_real_model_has_the_whole_gradient(name):
    model, (x, labels) = zoo_model(name).train(), problem()
    for module in model.modules():
        if "Dropout" in type(module).__name__ or type(module).__name__ == "StochasticDepth":
            module.eval()
    gradients = torchkiln.compile_training(model, (x, labels), loss=F.cross_entropy).gradients(x, labels)
    expected = exact_gradients(model, x, labels)
    assert norm(gradients[key] - expected[key] for key in expected) <= 5e-2 * norm(expected.values())
