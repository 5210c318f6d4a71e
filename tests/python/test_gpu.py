"""The routes to a GPU, which `scripts/test-gpu` runs. With no GPU, the same code drives stand-ins on the CPU."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from torch import nn
from torchkiln import backends, dynamo
from torchkiln.backends import iree, onnxruntime_gpu
from torchkiln.backends.common import on_gpu, sgd_step
from torchkiln.dynamo import settings
from torchkiln.exporting import onnx_providers

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="PyTorch finds no CUDA device")
slow_without_gpu = (lambda test: test) if HAS_GPU else pytest.mark.slow


class StandIn(backends.Backend):
    def why_not(self, train=False):
        return "it does not train" if train and not self.prepare_training else None


STAND_INS = [
    StandIn(
        "eager_stand_in",
        "",
        on_gpu(lambda job: job.model, "cpu"),
        on_gpu(lambda job: sgd_step(job, job.model), "cpu"),
        device="cuda",
    ),
    StandIn(
        "onnxruntime_stand_in",
        "",
        functools.partial(onnxruntime_gpu.prepare, providers=[("CPUExecutionProvider", {})]),
        device="cuda",
    ),
]
ROUTES = [backend for backend in backends.all_backends() if backend.device == "cuda"] if HAS_GPU else STAND_INS


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "_said", set())
    monkeypatch.setattr(backends, "_registered", {backend.name: backend for backend in STAND_INS})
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


@pytest.mark.parametrize("device", sorted({DEVICE, "cpu"}))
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


@slow_without_gpu
def test_torch_compile_gives_eagers_gradients(route):
    theirs, x = Network().to(DEVICE), torch.randn(4, 3, 6, 6, device=DEVICE)
    ours = copy.deepcopy(theirs)
    run = torch.compile(ours, backend=dynamo.backend, options={"runtime": route.name, "strict": True})
    for call in (run, theirs) * 2:
        call(x).square().sum().backward()
    for got, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad, expected.grad, route)
    assert_close(ours.trunk[1].running_var, theirs.trunk[1].running_var, route)


@slow_without_gpu
@pytest.mark.parametrize("train", [False, True])
def test_a_model_on_the_gpu_is_compared_and_stays_there(train):
    model, x = Network().train(train).to(DEVICE), torch.randn(4, 3, 6, 6, device=DEVICE)
    names = ["kiln", *(backend.name for backend in ROUTES if not backend.why_not(train))]
    example, loss = ((x, torch.arange(4, device=DEVICE)), F.cross_entropy) if train else ((x,), None)
    report = torchkiln.compare(model, example, backends=names, train=train, loss=loss, rounds=1, threads=2)
    assert all(row.status == "ok" for row in report.rows), str(report)
    assert model.head.weight.device.type == DEVICE


@needs_gpu
def test_an_iree_file_keeps_its_state_on_the_gpu(tmp_path):
    pytest.importorskip("iree.compiler")
    model, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    loaded = torchkiln.export(model, (x,), tmp_path / "model.vmfb", device="cuda", cuda_arch=iree._cuda_arch()).load()
    for _ in range(2):
        torch.testing.assert_close(loaded(x), model(x).detach())
    torch.testing.assert_close(torch.from_numpy(loaded.runner.state()["running_mean"]), model.running_mean)


@pytest.fixture
def in_onnx_runtime(tmp_path):
    backend = backends.backend_named("onnxruntime_cuda" if HAS_GPU else "onnxruntime_stand_in")
    if reason := backend.why_not():
        pytest.skip(reason)
    return lambda model, *inputs: backend.prepare(backends.Job(model, inputs, 1, tmp_path))


def test_onnx_runtimes_bound_results_follow_a_changing_shape(in_onnx_runtime):
    class Positive(nn.Module):
        def forward(self, x, wanted, nothing):
            return x[(x > 0) & wanted], x > 0, nothing + 1

    others = torch.ones(3, dtype=torch.bool), torch.ones(0, dtype=torch.int64)
    run = in_onnx_runtime(Positive(), torch.ones(3), *others)
    columns = torch.tensor([[1.0, -1, -1, 4], [2, 2, -2, -5], [3, -3, -3, 6]]).unbind(1)
    calls = [[tensor.to(DEVICE) for tensor in (x, *others)] for x in columns]
    # Every call is made before any is looked at, so that none may overwrite another's results.
    for results, call in zip([run(*call) for call in calls], calls, strict=True):
        torch.testing.assert_close(results, list(Positive()(*call)))


def test_onnx_runtime_refuses_state_and_a_provider_that_does_not_start(in_onnx_runtime, tmp_path):
    with pytest.raises(torchkiln.BackendError, match="state"):
        in_onnx_runtime(nn.BatchNorm1d(3), torch.randn(4, 3))
    job = backends.Job(nn.ReLU(), (torch.ones(2),), 1, tmp_path)
    with pytest.warns(match="not in available"), pytest.raises(torchkiln.BackendError, match="could not start"):
        onnxruntime_gpu.prepare(job, [("CoreMLExecutionProvider", {}), ("CPUExecutionProvider", {})])


def test_a_missing_release_of_tensorrt_is_named(tmp_path):
    (tmp_path / "provider.so").write_bytes(b"\0libcudart.so.13\0libnvinfer.so.99\0")
    assert "pip install 'tensorrt==99.*'" in onnx_providers._lacks_tensorrt(tmp_path / "provider.so")


def test_pytorchs_routes_turn_tf32_off_only_while_they_run(tmp_path):
    job = backends.Job(nn.Identity(), (), 1, tmp_path)
    run = on_gpu(lambda job: lambda: torch.tensor(torch.backends.cudnn.conv.fp32_precision == "tf32"), DEVICE)(job)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert not run()[0] and torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=needs_gpu)])
def test_the_engine_says_that_it_needs_the_cpu(device, tmp_path):
    model, x, labels = nn.Linear(3, 2), torch.randn(2, 3), torch.arange(2)
    program, moved = torchkiln.compile(model, (x,)), copy.deepcopy(model).to(device)
    trainer = torchkiln.compile_training(model, (x, labels), loss=F.cross_entropy)
    for refused in (
        lambda: program(x.to(device)),
        lambda: program.with_precision("int8", [x.to(device)]),
        lambda: trainer.step(x, labels.to(device)),
        lambda: trainer.load_state_dict(moved.state_dict()),
        lambda: torchkiln.compile(moved, (x.to(device),)),
        lambda: torchkiln.compile(moved, (x,)),
        lambda: torchkiln.compile(model, (x.to(device),)),
        lambda: torchkiln.compile_training(moved, (x, labels), loss=F.cross_entropy),
        lambda: torchkiln.export(moved, (x,), tmp_path / "model.onnx"),
    ):
        with pytest.raises(torchkiln.InputError, match=f"on '{device}'.* CPU"):
            refused()


@needs_gpu
@torch.no_grad()
def test_the_engine_leaves_a_gpus_tensors_to_pytorch(caplog):
    model, x = Network().eval().cuda(), torch.randn(2, 3, 6, 6, device="cuda")
    torch.testing.assert_close(torch.compile(model, backend=dynamo.backend)(x), model(x))
    said = [record.getMessage() for record in caplog.records if record.name.startswith("torchkiln")]
    assert said == ["Kiln cannot run tensors on 'cuda' with runtime='kiln', so PyTorch does."]
