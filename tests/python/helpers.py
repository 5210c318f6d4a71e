import copy
import subprocess
import sys
import types

import pytest
import timm
import torch
import torchkiln
import torchvision
from torch.utils._pytree import tree_leaves, tree_map_only
from torchkiln._extras import is_older
from torchkiln.models.weights import calibrate_seeded_weights

MODELS = [
    "vgg16",
    "alexnet",
    "mobilenet_v2",
    "efficientnet_b0",
    "resnet18",
    "vit_b_16",
    "vit_tiny_patch16_224",
    "mobilevit_s",
]


def each_model(slow):
    return [pytest.param(name, marks=pytest.mark.slow) if name in slow else name for name in MODELS]


def each_of(cases, quick):
    """All but those at these positions are slow."""
    return [case if i in quick else pytest.param(case, marks=pytest.mark.slow) for i, case in enumerate(cases)]


def since(library, release, reason):
    return pytest.mark.skipif(is_older(library, release), reason=f"Before {library.__name__} {release}, {reason}.")


def zoo_model(name):
    in_torchvision = name in torchvision.models.list_models()
    model = torchvision.models.get_model(name) if in_torchvision else timm.create_model(name)
    return calibrate_seeded_weights(model, torch.randn(4, 3, 224, 224))


def smooth(model):
    """The model's twin with no dropout and no kinks, where rounding cannot flip a decision and move a gradient."""
    for module in list(model.modules()):
        for rate in ("p", "drop_prob", "dropout"):
            if type(getattr(module, rate, None)) is float:
                setattr(module, rate, 0.0)
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU | torch.nn.ReLU6):
                module.add_module(name, torch.nn.SiLU())
            if isinstance(child, torch.nn.MaxPool2d):
                window = child.kernel_size, child.stride, child.padding
                module.add_module(name, torch.nn.AvgPool2d(*window, ceil_mode=child.ceil_mode))
    return model


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Net(torch.nn.Module):
    """Its forward is `step`, which takes the module first."""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.step(self, *args)


def in_a_library(function):
    """The same function, as if it had been installed."""
    code = function.__code__.replace(co_filename="/site-packages/library.py")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def random_calls(*shape, count=3):
    return [(torch.randn(shape),) for _ in range(count)]


def clones(values):
    return tree_map_only(torch.Tensor, torch.clone, values)


def assert_same(got, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` of the largest finite expected value; all else must be equal."""
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        theirs = theirs.detach()
        scale = theirs.double().nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        bound = tolerance * scale if theirs.is_floating_point() else 0
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=bound, equal_nan=True)


def check(model, *calls, tolerance=1e-5, **options):
    """Compiles with the first call's arguments. Compares each call's results, and what it did to its arguments."""
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    program = torchkiln.compile(model, calls[0], **options)
    eager = copy.deepcopy(model)
    for args in calls:
        ours, theirs = clones(args), clones(args)
        with torch.no_grad():
            assert_same(program(*ours), eager(*theirs), tolerance)
        assert_same(ours, theirs, tolerance)
    return program


def run_without_pytorch(code, *args):
    absent = "torch=None, torchvision=None, transformers=None, timm=None"
    script = f"import sys; sys.modules.update({absent})\nimport numpy as np, torchkiln\n{code}"
    done = subprocess.run([sys.executable, "-c", script, *map(str, args)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_training(model, *calls, tolerance=1e-4, **options):
    """Takes a step on each call, beside PyTorch. The model's result is the loss."""
    eager = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.3) for each in (model, eager))
    trainer = torchkiln.compile_training(model, calls[0], optimizer=ours, **options)
    for args in calls:
        theirs.zero_grad()
        loss = eager(*clones(args))
        loss.backward()
        theirs.step()
        assert_same(trainer.step(*clones(args)), loss, tolerance)
        state = trainer.state_dict()
        assert_same([state[name] for name in eager.state_dict()], list(eager.state_dict().values()), tolerance)
    return trainer
