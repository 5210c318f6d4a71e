"""The routes to a GPU. `scripts/test-gpu` runs these, and without a GPU they are skipped."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from torch import nn
from torchkiln import backends, dynamo
from torchkiln.dynamo import settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA device")

ROUTES = [backend for backend in backends.all_backends() if backend.device == "cuda"]


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "_said", set())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=ROUTES, ids=lambda backend: backend.name)
def route(request):
    if reason := request.param.why_not():
        pytest.skip(reason)
    return request.param


class Network(nn.Module):
    """It has what PyTorch traces differently on a GPU: BatchNorm, attention and a tensor made on the spot."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        tokens = self.trunk(x).flatten(2).transpose(1, 2)[:, None].contiguous()
        tokens = tokens + torch.arange(8, device=x.device) / 8
        return self.head(F.scaled_dot_product_attention(tokens, tokens, tokens).mean((1, 2)))


def assert_close(got, expected, route):
    bound = (route.rtol or 1e-4) * float(expected.detach().abs().max())
    torch.testing.assert_close(got, expected, rtol=0, atol=bound)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@torch.no_grad()
def test_torch_compile_takes_tensors_on_either_device(route, device):
    model = Network().eval().to(device)
    options = {"runtime": route.name, "freeze": True, "strict": True}
    run = torch.compile(model, backend=dynamo.backend, options=options)
    inputs = [torch.randn(batch, 3, 6, 6, device=device) for batch in (2, 2, 2, 2, 3)]
    for result, x in zip([run(x) for x in inputs], inputs, strict=True):
        assert_close(result, model(x), route)
    model.head.bias.data += 1
    assert_close(run(x), model(x), route)
    with torch.inference_mode():
        assert_close(run(x.clone()), model(x), route)


def test_torch_compile_gives_eagers_gradients(route):
    theirs, x = Network().cuda(), torch.randn(4, 3, 6, 6, device="cuda")
    ours = copy.deepcopy(theirs)
    run = torch.compile(ours, backend=dynamo.backend, options={"runtime": route.name, "strict": True})
    for call in (run, theirs) * 2:
        call(x).square().sum().backward()
    for got, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad, expected.grad, route)
    assert_close(ours.trunk[1].running_var, theirs.trunk[1].running_var, route)


@pytest.mark.parametrize("train", [False, True])
def test_a_model_on_the_gpu_is_compared_and_stays_there(train):
    model, x = Network().train(train).cuda(), torch.randn(4, 3, 6, 6, device="cuda")
    names = ["kiln", *(backend.name for backend in ROUTES if not backend.why_not(train))]
    example, loss = ((x, torch.arange(4, device="cuda")), F.cross_entropy) if train else ((x,), None)
    report = torchkiln.compare(model, example, backends=names, train=train, loss=loss, rounds=1, threads=2)
    assert all(row.status == "ok" for row in report.rows), str(report)
    assert model.head.weight.is_cuda


def test_an_iree_file_keeps_its_state_on_the_gpu(tmp_path):
    pytest.importorskip("iree.compiler")
    model, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    loaded = torchkiln.export(model, (x,), tmp_path / "model.vmfb", device="cuda").load()
    for _ in range(2):
        torch.testing.assert_close(loaded(x), model(x).detach())
    torch.testing.assert_close(torch.from_numpy(loaded.runner.state()["running_mean"]), model.running_mean)


def test_the_engine_says_that_it_needs_the_cpu(caplog):
    model, x = Network().eval(), torch.randn(2, 3, 6, 6)
    program, moved = torchkiln.compile(model, (x,)), copy.deepcopy(model).cuda()
    for refused in (
        lambda: program(x.cuda()),
        lambda: torchkiln.compile(moved, (x.cuda(),)),
        lambda: torchkiln.compile(moved, (x,)),
        lambda: torchkiln.compile_training(moved, (x, torch.arange(2)), loss=F.cross_entropy),
    ):
        with pytest.raises(torchkiln.InputError, match=r"on 'cuda:0'"):
            refused()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(moved, backend=dynamo.backend)(x.cuda()), moved(x.cuda()))
    said = [record.getMessage() for record in caplog.records if record.name.startswith("torchkiln")]
    assert said == ["Kiln cannot run tensors on 'cuda' with runtime='kiln', so PyTorch does."]
