import copy
import gc
import importlib.metadata
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchkiln import backends, dynamo
from torchkiln.dynamo import engine, settings


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch, caplog):
    """Those that the engine compiled or loaded. No warning may go unread."""
    torch._dynamo.reset()
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "_said", set())
    monkeypatch.setattr(backends, "_registered", {})
    made = []
    monkeypatch.setattr(engine, "Program", lambda core: made.append(torchkiln.Program(core)) or made[-1])
    yield made
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("torchkiln")]


def warnings_of(caplog):
    said = [r.getMessage() for r in caplog.records if r.name.startswith("torchkiln") and r.levelno >= logging.WARNING]
    caplog.clear()
    return said


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=dynamo.backend, dynamic=dynamic, options=options)


def network():
    trunk = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8), nn.SiLU()]
    return nn.Sequential(*trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(8, 5))


@torch.library.custom_op("kiln_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 3)


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda context, gradient: gradient * 3)


def test_the_name_is_an_entry_point():
    found = importlib.metadata.entry_points(group="torch_dynamo_backends", name="kiln")
    assert [entry.load() for entry in found] == [dynamo.backend]


@torch.no_grad()
def test_weights_are_read_on_every_call(programs):
    model, x = network().eval(), torch.randn(2, 3, 12, 12)
    run, before = compiled(model), model(x)
    assert_same(run(x), before)
    model[0].weight.data[0] *= 2
    assert (model(x) - before).abs().max() > 1e-4
    assert_same(run(x), model(x))
    assert len(programs) == 1


@torch.no_grad()
def test_frozen_modules_of_one_class_keep_their_own_weights():
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    x, blocks = torch.randn(2, 4), [Block(4, 4) for _ in range(3)]
    run = compiled(lambda block, x: block(x), freeze=True)
    for block in blocks * 2:
        assert_same(run(block, x), block(x))


@pytest.mark.parametrize(
    "make, shape", [(network, (3, 12, 12)), (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0), (3, 8))]
)
def test_training_follows_eager_as_the_batch_changes(make, shape, programs):
    theirs = make()
    ours = copy.deepcopy(theirs)
    runs = [(compiled(ours, strict=True), ours), (theirs, theirs)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for _, model in runs]
    for batch in (4, 3, 5, 2):
        x, losses = torch.randn(batch, *shape), []
        for (run, _), optimizer in zip(runs, optimizers, strict=True):
            torch.manual_seed(batch)
            optimizer.zero_grad()
            losses.append(F.softplus(run(x)[:, 0]).mean())
            losses[-1].backward()
            optimizer.step()
        assert_same(*losses, 1e-4)
    for key, value in theirs.state_dict().items():
        torch.testing.assert_close(ours.state_dict()[key], value, atol=1e-5, rtol=1e-4)
    assert 4 <= len(programs) <= 6


def test_graph_breaks_and_graphs_that_return_nothing_or_one_value(programs):
    def function(x, total):
        total.add_(x.sin())
        torch._dynamo.graph_break()
        y = x.cos() if total.sum() > 0 else x.exp()
        return y * 2, x.shape[0]

    run = compiled(function)
    for sign in (5.0, -5.0):
        x, total = torch.randn(3), torch.full((3,), sign)
        copied = total.clone()
        ours, theirs = run(x, total), function(x, copied)
        assert_same((ours[0], total), (theirs[0], copied))
        assert ours[1] == 3
    assert len(programs) >= 3


def test_results_have_eagers_strides_and_aliases():
    def function(x, image):
        y = (x.t() * 2).sin()
        return y, y[0], x[1:], image.relu()

    x, image = torch.randn(3, 4), torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    ours, theirs = compiled(function)(x, image), function(x, image)
    assert_same(ours, theirs)
    assert [result.stride() for result in ours] == [result.stride() for result in theirs]
    assert (ours[1].data_ptr(), ours[2].data_ptr()) == (ours[0].data_ptr(), x[1:].data_ptr())


def test_one_program_serves_every_size(programs):
    def function(x, count):
        y = F.avg_pool1d(x, 2).flatten()
        return y[: y.shape[0] // 2] * count + y.shape[0]

    run = compiled(function, dynamic=True, strict=True)
    for rows, length, count in ((3, 11, 7), (4, 17, 2), (9, 7, 5)):
        x = torch.randn(rows, length)
        assert_same(run(x, count), function(x, count))
    assert len(programs) == 1


def test_an_unsupported_operator_stays_in_pytorch_with_one_warning(caplog, programs):
    def function(x):
        return opaque(opaque(x.sin()).cos()).exp()

    x = torch.randn(5, requires_grad=True)
    ours, theirs = compiled(function)(x), function(x)
    assert_same((ours, *torch.autograd.grad(ours.sum(), x)), (theirs, *torch.autograd.grad(theirs.sum(), x)), 1e-5)
    assert warnings_of(caplog) == ["Kiln cannot run kiln_tests.opaque, so PyTorch does."]
    assert len(programs) == 4
    with pytest.raises(Exception, match=r"Kiln cannot run kiln_tests\.opaque"):
        compiled(function, strict=True)(x)


def test_a_custom_backward_is_honoured():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return -gradient

    x = torch.randn(3, requires_grad=True)
    compiled(lambda x: Reverse.apply(x.sin()).sum())(x).backward()
    assert_same(x.grad, -x.cos())


def test_graphs_are_cached_on_disk_and_a_damaged_entry_is_replaced(tmp_path, monkeypatch):
    def check():
        torch._dynamo.reset()
        x = torch.randn(4)
        assert_same(compiled(lambda x: x.tanh() + 1)(x), x.tanh() + 1)

    check()
    (entry,) = (tmp_path / "cache" / "graphs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    check()
    monkeypatch.setattr(torchkiln._core, "compile", None)
    check()


@pytest.mark.parametrize(
    "options, complaint", [({"frieze": True}, "no option 'frieze'"), ({"runtime": "ipex"}, "inductor")]
)
def test_bad_options_are_named(options, complaint):
    with pytest.raises(Exception, match=complaint):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


@pytest.mark.parametrize("runtime", ["onnxruntime", "torchscript"])
def test_another_runtime_infers_and_trains(runtime, programs):
    if runtime == "torchscript" and not hasattr(torch.jit, "trace"):
        with pytest.raises(Exception, match="needs TorchScript"):
            compiled(torch.sin, runtime=runtime)(torch.ones(1))
        return
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(3, 4)
    ours, theirs = compiled(model, runtime=runtime)(x), model(x)
    gradients = [torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in (ours, theirs)]
    assert_same(*gradients, 1e-5)
    with torch.no_grad():
        assert_same(compiled(model, runtime=runtime, freeze=True)(x), theirs, 1e-5)
    assert not programs


@torch.no_grad()
def test_fastest_is_measured_once_never_wrong_and_falls_back_saying_so(caplog, tmp_path):
    broken = tmp_path / "broken"

    def remembering(job):
        if broken.exists():
            raise RuntimeError("it has broken down")
        known = {}
        return lambda x: known.get(x[0, 0].item()) or known.setdefault(x[0, 0].item(), job.model(x))

    backends.register_backend("remembering", remembering)
    backends.register_backend("wrong", lambda job: lambda x: (x,))
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(256, 256)

    def said():
        torch._dynamo.reset()
        assert_same(compiled(model, runtime="fastest", freeze=True, backends=["wrong", "remembering"])(x), model(x))
        return warnings_of(caplog)

    assert "Measuring 2 back ends" in said()[0]
    assert said() == []
    broken.touch()
    assert said() == ["The runtime 'remembering' failed, so 'eager' takes over: it has broken down"]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.factor, self.axes = 2.0, (0, 1)

    def forward(self, x):
        return self.inner(x).flip(self.axes[0]) * self.factor


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "one element": lambda model: model[0].inner.weight[0, :1].add_(1),
    "a statistic": lambda model: model[1].running_mean[:1].add_(1),
    "a write through data": lambda model: model[0].inner.weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].inner.weight, "data", torch.randn(4, 4)),
    "a state_dict": lambda model: model[0].load_state_dict(Scaled().state_dict()),
    "a fused optimiser": fused_step,
    "a layer": lambda model: model.__setitem__(2, nn.Sigmoid()),
    "a weight": lambda model: setattr(model[0].inner, "weight", nn.Parameter(torch.randn(4, 4))),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_frozen_model_that_is_changed_is_noticed(change):
    model, x = nn.Sequential(Scaled(), nn.BatchNorm1d(4), nn.Tanh()).eval(), torch.randn(3, 4)
    run = compiled(model, freeze=True)
    before = run(x), run(x)
    CHANGES[change](model)
    assert (model(x) - before[1]).abs().max() > 1e-2
    assert_same(run(x), model(x), 1e-5)


@torch.no_grad()
def test_a_frozen_model_is_not_kept_alive():
    def call(model, x):
        return model(x)

    run, x = compiled(call, freeze=True), torch.randn(3, 4)
    for _ in range(3):
        model = nn.Sequential(Scaled(), nn.BatchNorm1d(4)).eval()
        assert_same(run(model, x), model(x), 1e-5)
    weight = weakref.ref(model[0].inner.weight)
    del model
    gc.collect()
    assert weight() is None


class Cached(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 4)
        if kind == "buffer":
            self.register_buffer("cache", None)
        self.cache = torch.zeros(64, 4)
        torch._dynamo.mark_static_address(self.cache)

    def forward(self, x):
        return super().forward(x + self.cache.sum(0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["buffer", "attribute"])
def test_freezing_follows_a_cache_and_an_input_that_keep_their_addresses(kind, mode, programs):
    with mode():
        model, x = Cached(kind), torch.randn(3, 4)
        torch._dynamo.mark_static_address(x)
        run = compiled(model, freeze=True)
        for step in range(6):
            assert_same(run(x), model(x), 1e-5)
            model.cache[step] = 1
            x[0] += 1
    assert len(programs) == (3 if (kind, mode) == ("buffer", torch.no_grad) else 1)


@torch.no_grad()
def test_a_buffer_that_each_call_replaces_stops_being_frozen(programs):
    class Counter(Cached):
        def forward(self, x):
            self.cache = self.cache + 1
            return super().forward(x)

    ours, x = Counter("buffer"), torch.randn(3, 4)
    ours.cache = torch.zeros(64, 4)
    theirs, run = copy.deepcopy(ours), compiled(ours, freeze=True)
    for _ in range(8):
        assert_same(run(x), theirs(x), 1e-5)
    assert len(programs) <= 4


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                slow.data = 0.7 * slow + 0.3 * fast
        return self.student(x) - self.teacher(x)


class Clipped(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.3, 0.3) * 0.9
        y = super().forward(x - self.mean)
        self.mean.data = 0.5 * self.mean + x.mean(0)
        return y


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.block = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize(
    "make, trains",
    [
        (Teacher, True),
        (Teacher, False),
        (Clipped, True),
        (Clipped, False),
        (lambda: Checkpointed(False), True),
        (lambda: Checkpointed(True), True),
    ],
    ids=["teacher", "frozen teacher", "clipped", "frozen clipped", "checkpoint", "reentrant checkpoint"],
)
def test_state_that_the_call_changes_follows_eager(make, trains, programs, caplog):
    theirs = make()
    ours = copy.deepcopy(theirs)
    run = compiled(ours, freeze=not trains)
    for _ in range(3):
        x = torch.randn(6, 4)
        with torch.set_grad_enabled(trains):
            results = run(x), theirs(x)
        for result in results if trains else ():
            (result * x).sum().backward()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
    if isinstance(ours, Checkpointed):
        assert "a checkpoint around a layer that changes state" in warnings_of(caplog)[0]
    else:
        assert programs


def test_a_checkpoint_without_state_runs_on_the_engine(programs):
    model, x = Checkpointed(False).eval(), torch.randn(6, 4, requires_grad=True)
    assert_same(*(torch.autograd.grad(run(x).sum(), x) for run in (compiled(model, strict=True), model)), 1e-5)
    assert len(programs) == 2


def test_a_write_after_an_assignment_to_data_is_left_to_pytorch(caplog):
    def function(x, state, weight):
        state.data = x * 2
        return state.add_(1) * weight

    x, weight, states = torch.randn(4), torch.randn(4, requires_grad=True), (torch.ones(4), torch.ones(4))
    assert_same((compiled(function)(x, states[0], weight), states[0]), (function(x, states[1], weight), states[1]))
    assert "both assigns to a tensor's .data and writes" in warnings_of(caplog)[0]


def test_what_was_read_before_an_assignment_to_data_keeps_its_value():
    def function(x, w):
        before, view = x * w, w[1:]
        w.data = x + 1
        return before + view.sum(), w * 2

    x, w = torch.randn(2, 4).unbind()
    ours, theirs = w.clone(), w.clone()
    assert_same((*compiled(function, strict=True)(x, ours), ours), (*function(x, theirs), theirs))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("int8", 2e-2)])
def test_a_frozen_graph_takes_the_precision(precision, tolerance, caplog):
    model, x = torch.nn.Linear(64, 32).eval(), torch.randn(4, 64)
    with torch.no_grad():
        got = torch.compile(model, backend="kiln", options={"freeze": True, "precision": precision})(x)
        assert 1e-4 < (got - model(x)).abs().max() / model(x).abs().max() < tolerance
    assert "differ from float32's by" in caplog.text
    caplog.clear()
