"""The eight models as .pte files in the stock runtime, for inference and for training."""

import executorch.runtime  # before `training`, or XNNPACK misreads the CPU
import pytest
import torch
import torch.nn.functional as F
import torchkiln
from executorch.extension import training
from helpers import MODELS, assert_same, smooth, zoo_model

EACH_MODEL = [name if name == "mobilenet_v2" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


def batch():
    return torch.randn(1, 3, 224, 224), torch.tensor([3])


def training_module(model, args, path):
    torchkiln.export(model.train(), args, path, train=True, loss=F.cross_entropy)
    return training._load_for_executorch_for_training(str(path))


def norm(tensors):
    return torch.stack([tensor.norm() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("name", EACH_MODEL)
def test_inference_then_training(name, tmp_path):
    model, args, path = zoo_model(name), batch(), tmp_path / "m.pte"
    torchkiln.export(model.eval(), args[:1], path)
    with torch.no_grad():
        assert_same(
            executorch.runtime.Runtime.get().load_program(path).load_method("forward").execute(args[:1]),
            model(args[0]),
            1e-4,
        )

    module = training_module(model, args, path)
    losses = [module.forward_backward("forward", args)[0].item()]
    # A rate that takes about a tenth off the loss in each step.
    rate = 0.1 * losses[0] / norm(module.named_gradients().values()) ** 2
    optimizer = training.get_sgd_optimizer(module.named_parameters(), rate, 0, 0, 0, False)
    for _ in range(10):
        optimizer.step(module.named_gradients())
        losses.append(module.forward_backward("forward", args)[0].item())
    assert max(losses[-3:]) < 0.95 * losses[0], losses

    module = training_module(smooth(model), args, path)
    loss = F.cross_entropy(model(args[0]), args[1])
    loss.backward()
    assert_same(module.forward_backward("forward", args)[0], loss, 1e-4)
    expected = {key: parameter.grad for key, parameter in model.named_parameters()}
    gradients, whole = module.named_gradients(), norm(expected.values())
    assert gradients.keys() == expected.keys()
    for key, gradient in gradients.items():
        assert (gradient - expected[key]).norm() <= 1e-3 * expected[key].norm() + 1e-5 * whole, key
    path.unlink()
