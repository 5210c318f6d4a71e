"""Fake quantisation trains as it does in PyTorch, and the trained program has integers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import assert_same
from quantized_models import convnet, has_integer_kernels, integer_layers, mlp, pt2e_prepared
from torch import nn
from torch.ao import quantization as eager_mode


def train_both(model, batches, tolerance=1e-4):
    """Returns the trainer and an eager twin, after the same steps."""
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.05)
    own = torch.optim.SGD(model.parameters(), 0.05)
    trainer = torchkiln.compile_training(model, batches[0], loss=F.mse_loss, optimizer=own)
    for x, target in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(twin(x), target)
        loss.backward()
        optimizer.step()
        assert_same(trainer.step(x, target)[0], loss, tolerance)
    return trainer, twin


def assert_same_state(trainer, twin, tolerance):
    state = trainer.state_dict()
    for name, value in twin.state_dict().items():
        assert_same(state[name], value, tolerance)


class EveryForm(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = nn.Parameter(torch.randn(6, 5, 7))
        self.scale, self.zero = nn.Parameter(torch.tensor([0.2])), nn.Parameter(torch.tensor([6.3]))
        self.scales, self.zeros = nn.Parameter(torch.rand(5) / 5 + 0.1), nn.Parameter(torch.randn(5) * 2)

    def forward(self, x):
        a, b, c, d, e, f = self.inputs * x
        scales, zeros = self.scales.detach(), self.zeros.detach()
        return torch.stack(
            [
                torch.fake_quantize_per_tensor_affine(a, 0.01, 3, -128, 127),
                torch.fake_quantize_per_tensor_affine(b, self.scale.detach(), self.zero.int(), 0, 15),
                torch.fake_quantize_per_channel_affine(c, scales, zeros.int(), 0, -8, 7),
                torch.fake_quantize_per_channel_affine(d, scales, zeros, 0, -8, 7),
                torch._fake_quantize_learnable_per_tensor_affine(e, self.scale, self.zero, 0, 15, 0.5),
                torch._fake_quantize_learnable_per_channel_affine(f, self.scales, self.zeros, 0, -8, 7, 0.25),
            ]
        )


def test_values_and_gradients_of_every_form():
    batches = [(torch.randn(5, 7), torch.randn(6, 5, 7)) for _ in range(3)]
    assert_same_state(*train_both(EveryForm(), batches), 1e-5)


OBSERVERS = {
    "fused": eager_mode.get_default_qat_qconfig("x86"),
    "fused symmetric": eager_mode.default_symmetric_qnnpack_qat_qconfig,
    "plain": eager_mode.get_default_qat_qconfig("qnnpack", version=0),
}


@pytest.mark.parametrize("name", OBSERVERS)
def test_observers_follow_their_ranges(name):
    model = nn.Sequential(eager_mode.QuantStub(), *mlp())
    model.qconfig = OBSERVERS[name]
    model = eager_mode.prepare_qat(model)
    batches = [(torch.randn(4, 128) * size, torch.randn(4, 128)) for size in (1, 2, 3)]
    trainer, twin = train_both(model, batches, 1e-3)
    assert_same_state(trainer, twin, 2e-3)
    program, x = trainer.to_program(), torch.randn(48, 128)
    assert_same(program(x), twin.apply(eager_mode.disable_observer)(x), 2e-2)
    assert (program.precision, program.state_dict()) == ("int8", {})
    assert integer_layers(program, x) >= 1 or not has_integer_kernels()
    assert torchkiln.compile(twin, (x,)).precision == "int8"


@pytest.mark.slow
def test_pt2e_with_batch_norm():
    from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval

    batches = [(torch.randn(4, 16, 12, 12), torch.randn(4, 10)) for _ in range(3)]
    x, model = batches[0][0], convnet()
    model[1].weight.data = torch.randn(32)
    trainer, twin = train_both(pt2e_prepared(model, x, is_per_channel=True, is_qat=True), batches, 5e-3)
    program = trainer.to_program()
    twin.load_state_dict(trainer.state_dict())
    assert_same(program(x), move_exported_model_to_eval(twin).apply(disable_observer)(x), 2e-2)
    assert (program.precision, program.state_dict()) == ("int8", {})
    assert integer_layers(program, x) >= 2 or not has_integer_kernels()


def test_torchao_with_groups_and_dynamic_inputs():
    ao = pytest.importorskip("torchao.quantization")
    from torchao.quantization.qat import QATConfig

    model, config = mlp(), ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    ao.quantize_(model, QATConfig(config, step="prepare"))
    trainer, twin = train_both(model, [(torch.randn(4, 128), torch.randn(4, 128)) for _ in range(3)], 1e-3)
    assert_same_state(trainer, twin, 1e-3)
    program, x = trainer.to_program(), torch.randn(48, 128)
    twin.load_state_dict(trainer.state_dict())
    assert_same(program(x), twin(x), 5e-3)
    assert program.precision == "int4"
    assert integer_layers(program, x) == 2 or not has_integer_kernels()


def test_an_observer_that_has_seen_nothing_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4), eager_mode.FusedMovingAvgObsFakeQuantize()), torch.randn(2, 4)
    with pytest.raises(torchkiln.CaptureError, match="has seen no data"):
        torchkiln.compile_training(model, (x, x), loss=F.mse_loss).to_program()
