"""What a .pte file holds besides operators. The stock runtime is the judge."""

import copy
import json
import runpy
from pathlib import Path

import executorch.runtime  # before `training`, or XNNPACK misreads the CPU
import pytest
import torch
import torch.nn.functional as F
import torchkiln
import torchvision
from executorch.extension import training
from executorch.extension.pybindings import portable_lib
from helpers import Function, assert_same, run_without_pytorch
from torch import nn
from torch.export import Dim
from torchkiln.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "executorch_modules.py"
MODULES = ["Peak", "Pick", "PassThrough", "ScaledSum", "ScaledSumHalf", "AppendRow", "Affine", "TwoMethods", "Joint"]


def load(path):
    return executorch.runtime.Runtime.get().load_program(Path(path))


def inspected(path, capsys):
    capsys.readouterr()
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["methods"]


@pytest.fixture(scope="module", params=[[], ["--no-delegate"]], ids=["xnnpack", "portable"])
def examples(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    assert main(["export", str(EXAMPLES), "--modules", ",".join(MODULES), "--outdir", str(folder), *request.param]) == 0
    return folder


@pytest.mark.parametrize("name", MODULES)
def test_example_runs_in_the_stock_runtime_and_on_the_engine(name, examples):
    module = runpy.run_path(str(EXAMPLES))[name]()  # under the same seed
    stock, program = load(examples / f"{name}.pte"), torchkiln.compile(examples / f"{name}.pte")
    for method in ("forward", "forward2") if name == "TwoMethods" else ("forward",):
        args = module.get_random_inputs()
        expected = getattr(module, method)(*args)
        if name == "Joint":
            parameters = dict(module.named_parameters())
            names = stock.load_method("__et_training_fqn_forward").execute(())
            assert sorted(names) == sorted(parameters)
            ordered = [parameters[key] for key in names]
            expected = expected, torch.autograd.grad(expected, ordered), ordered
        tolerance = 2e-3 if name == "ScaledSumHalf" else 1e-5
        assert_same(stock.load_method(method).execute(args), expected, tolerance)
        assert_same(program.methods[method](*args), expected, tolerance)


def test_dynamic_rows_in_the_callers_memory(examples):
    method = load(examples / "AppendRow.pte").load_method("forward")
    assert not method.metadata.input_tensor_meta(0).is_memory_planned()
    assert not method.metadata.output_tensor_meta(0).is_memory_planned()
    program = torchkiln.compile(examples / "AppendRow.pte")
    for rows in (3, 1, 0, 2):
        x = torch.randn(rows, 4)
        assert_same([method.execute((x,))[0], program(x)], [torch.cat([x, torch.ones(1, 4)])] * 2)
    with pytest.raises(RuntimeError):
        method.execute((torch.randn(4, 4),))


def test_an_empty_batch_never_reaches_a_kernel_that_cannot_take_it(tmp_path):
    model = Function(lambda x: ((x @ x).softmax(1), x.amax(1), x[:, 0].T @ x[:, 1]))
    x, shapes = torch.randn(3, 2, 2), (({0: Dim("batch", max=4)},),)
    run = torchkiln.export(model, (x,), tmp_path / "m.pte", dynamic_shapes=shapes).load()
    with pytest.raises(torchkiln.BackendError, match="index_select"):
        run(x[:0])
    assert_same(run(x), model(x))
    run = torchkiln.export(model, (x,), tmp_path / "portable.pte", dynamic_shapes=shapes, delegate=None).load()
    assert_same([run(x[:0]), run(x)], [model(x[:0]), model(x)])


def test_another_value_for_a_scalar_argument_is_refused(examples):
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError):
        load(examples / "ScaledSum.pte").load_method("forward").execute((x, x, 2.0))
    with pytest.raises(torchkiln.InputError, match=r"fixed at 1\.5"):
        torchkiln.compile(examples / "ScaledSum.pte")(x, x, 2.0)


def test_unknown_classes_and_keywords_are_refused(tmp_path, capsys):
    assert main(["export", str(EXAMPLES), "--modules", "Peak,Nope", "--outdir", str(tmp_path)]) == 1
    assert f"no module class 'Nope'. Its modules are: {', '.join(MODULES)}." in capsys.readouterr().err
    (tmp_path / "more.py").write_text(
        "import torch\n"
        "class Plain(torch.nn.ReLU):\n"
        "    get_random_inputs = lambda self: (torch.randn(3),)\n"
        "    get_export_kwargs = lambda self: {'ignore_to_out_var_failure': True, 'delegate': None}\n"
        "class Split(Plain):\n"
        "    get_export_kwargs = lambda self: {'external_constants': True}\n"
    )
    command = ["export", str(tmp_path / "more.py"), "--modules", "Split,Plain", "--outdir", str(tmp_path), "--check"]
    assert main(command) == 1
    assert "Split: A .pte file has no option 'external_constants'" in capsys.readouterr().err
    assert inspected(tmp_path / "Plain.pte", capsys)["forward"]["delegates"] == []


def test_writing_needs_neither_executorch_nor_pytorch(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    code = "sys.modules['executorch'] = None; torchkiln.export(*sys.argv[1:])"
    run_without_pytorch(code, tmp_path / "m.pt2", tmp_path / "m.pte")
    assert_same(load(tmp_path / "m.pte").load_method("forward").execute((x,)), model(x))


def test_nested_and_fixed_arguments_and_results(tmp_path):
    class Model(nn.Module):
        def forward(self, pair, count, flag, *, scale):
            return {"sum": pair[0] + pair[1] * count, "rest": (None, pair[0].shape[0] * 2, scale * flag, "text")}

    args, kwargs = ([torch.randn(3), torch.randn(3)], 4, True), {"scale": torch.randn(2)}
    shapes = [{0: Dim("n", max=9)}] * 2, None, None, None
    written = torchkiln.export(Model(), args, tmp_path / "m.pte", kwargs, dynamic_shapes=shapes, plan_outputs=False)
    args[0][:] = torch.randn(2, 5)
    expected = Model()(*args, **kwargs)
    assert_same(load(written).load_method("forward").execute((*args[0], 4, True, kwargs["scale"])), expected)
    assert_same(written.load()(*args, **kwargs), expected)
    assert_same(torchkiln.compile(written.path)(*args, **kwargs)["rest"], expected["rest"])
    with pytest.raises(RuntimeError):
        load(written).load_method("forward").execute((torch.ones(1), torch.ones(5), 4, True, kwargs["scale"]))


@pytest.mark.parametrize("delegate", ["xnnpack", None])
def test_methods_share_one_copy_of_the_weights(delegate, tmp_path):
    class Model(nn.Linear):
        def squashed(self, x):
            return self(x).tanh()

    model, x = Model(300, 300), torch.randn(2, 300)
    written = torchkiln.export(
        model, (x,), tmp_path / "m.pte", methods={"squashed": (x,)}, delegate=delegate, check=True
    )
    assert written.path.stat().st_size < 1.1 * model.weight.nbytes


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.tensor([1.0, 2.0]))
        self.register_buffer("second", torch.tensor([10.0, 20.0]))

    def forward(self, x):
        before = self.first.clone()
        self.first.copy_(self.second)
        self.second.copy_(before)
        x.add_(1)
        return before, self.first * x

    def bump(self, x):
        return self.second.add_(x)


@pytest.mark.parametrize("methods", [("forward",), ("forward", "bump")])
def test_state_starts_from_its_value_and_carries_over(methods, tmp_path):
    path = torchkiln.export(Counter(), None, tmp_path / "m.pte", methods=dict.fromkeys(methods, (torch.ones(2),))).path
    stock, program, eager = load(path), torchkiln.compile(path), Counter()
    for method in methods * 3:  # the second is loaded only after the first has run
        x = torch.randn(2).repeat(3, 1).unbind()
        expected = getattr(eager, method)(x[0])
        assert_same(stock.load_method(method).execute((x[1],)), expected)
        assert_same(program.methods[method](x[2]), expected)
        assert_same(x[1:], x[:1] * 2)


def test_shared_state_fails_where_each_method_has_its_own_arena(tmp_path):
    x = torch.ones(2)
    path = torchkiln.export(Counter(), (x,), tmp_path / "m.pte", methods={"bump": (x,)}).path
    with pytest.raises(RuntimeError):
        portable_lib._load_for_executorch(str(path)).run_method("bump", (x,))  # a plain C++ Module
    assert list(torchkiln.compile(path).methods) == ["forward", "bump"]


def test_an_index_out_of_range_fails_and_leaves_the_state(tmp_path):
    class Model(Counter):
        def forward(self, index):
            return self.first.add_(1)[index]

    run = torchkiln.export(Model(), (torch.tensor([0]),), tmp_path / "m.pte").load()
    with pytest.raises(torchkiln.BackendError):
        run(torch.tensor([2]))
    assert run(torch.tensor([-1])).item() == 3


def test_what_the_runtime_cannot_do_is_refused_at_export(tmp_path):
    class Boxes(nn.Module):
        def forward(self, x):
            return torchvision.ops.nms(x, x[:, 0], 0.5)

    with pytest.raises(
        torchkiln.UnsupportedError, match=r"non_max_suppression .*test_executorch\.py:\d+: return torchvision"
    ):
        torchkiln.export(Boxes(), (torch.rand(5, 4),), tmp_path / "m.pte")
    with pytest.raises(torchkiln.UnsupportedError, match=r"'input'.* batch has no upper bound"):
        torchkiln.export(nn.ReLU(), (torch.ones(3),), tmp_path / "m.pte", dynamic_shapes=({0: Dim("batch")},))
    with pytest.raises(torchkiln.InputError, match="must be 'xnnpack'"):
        torchkiln.export(nn.ReLU(), (torch.ones(3),), tmp_path / "m.pte", delegate="coreml")
    assert not list(tmp_path.iterdir())


def test_independent_work_shares_partitions_and_the_stages_are_dumped(tmp_path, capsys):
    def function(x):
        return [(x * factor).cumsum(0).tanh() for factor in (2, 3, 4)]

    written = torchkiln.export(Function(function), (torch.randn(5),), tmp_path / "m.pte", dump=tmp_path, check=True)
    method = inspected(written.path, capsys)["forward"]
    assert [delegate["operators"] for delegate in method["delegates"]] == [{"Multiply": 3}, {"Tanh": 3}]
    assert method["delegated_share"] == pytest.approx(2 / 3)
    for stage, sign in {
        "lowered": "cumsum",
        "edge": "xnnpack::Tanh",
        "partition": "XnnpackBackend",
        "memory": "@1+",
    }.items():
        assert sign in (tmp_path / f"m_forward_{stage}.txt").read_text()
    assert main(["inspect", str(written.path)]) == 0
    printed = capsys.readouterr().out
    assert "3 aten::cumsum.out" in printed and "2 XnnpackBackend" in printed and "67%" in printed


def test_the_memory_plan_reuses_space(tmp_path, capsys):
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(20))), torch.randn(1000)
    written = torchkiln.export(model, (x,), tmp_path / "m.pte", delegate=None, check=True)
    assert inspected(written.path, capsys)["forward"]["arena_bytes"][0] < 2.1 * x.nbytes


def small_classifier():
    layers = nn.Conv2d(3, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(24, 4)), (torch.randn(5, 3, 8, 8), torch.randint(4, (5,)))


@pytest.mark.parametrize("delegate", ["xnnpack", None])
def test_the_stock_training_module_follows_eager(delegate, tmp_path):
    model, batch = small_classifier()
    model[-1].bias.requires_grad = False
    written = torchkiln.export(model, batch, tmp_path / "m.pte", train=True, loss=F.cross_entropy, delegate=delegate)
    module, ours = training._load_for_executorch_for_training(str(written.path)), None
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    theirs = torch.optim.SGD(trained.values(), lr=0.1)
    for _ in range(4):
        theirs.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        assert_same(module.forward_backward("forward", batch)[0], loss, 1e-4)
        assert module.named_gradients().keys() == trained.keys()
        assert_same([module.named_gradients()[name] for name in trained], [p.grad for p in trained.values()], 1e-3)
        ours = ours or training.get_sgd_optimizer(module.named_parameters(), 0.1, 0, 0, 0, False)
        ours.step(module.named_gradients())
        theirs.step()


def test_batch_norm_statistics_update(tmp_path):
    model, batch = small_classifier()
    run = torchkiln.export(model, batch, tmp_path / "m.pte", train=True, loss=F.cross_entropy).load()
    for _ in range(3):
        run(*batch)
        model(batch[0])
    state = run.runner.state()
    assert_same([state[name] for name, _ in model.named_buffers()], list(model.buffers()))


def test_dropout_is_fresh_on_each_step_and_its_gradient_has_the_same_mask(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4000))

        def forward(self, x):
            dropped = F.dropout(self.weight * x, 0.25, training=True)
            return dropped.sum(), dropped

    x = torch.ones(4000)
    written = torchkiln.export(Model(), (x,), tmp_path / "m.pte", train=True, check=True)
    method = load(written).load_method("forward")
    (_, first, gradient, _), (_, second, _, _) = method.execute((x,)), method.execute((x,))
    assert_same(gradient, first)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.02)


def test_a_step_can_hold_its_own_optimizer(tmp_path):
    model, batch = small_classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    options = {"train": True, "loss": F.cross_entropy, "optimizer": optimizer, "check": True}
    run = torchkiln.export(model, batch, tmp_path / "m.pte", **options).load()
    eager = copy.deepcopy(model)
    assert_same(run(*batch)[0], F.cross_entropy(eager(batch[0]), batch[1]))
    assert [run(*batch)[0] for _ in range(10)][-1] < 0.7 * F.cross_entropy(eager(batch[0]), batch[1])
