import copy
import html.parser
import json
import os
import time

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from torch import nn
from torchkiln import backends, cli
from torchkiln.backends.common import sgd_step
from torchkiln.benchmark import Report, Row, compare, results, runner, summary
from torchkiln.benchmark.case import make_case
from torchkiln.benchmark.page import save_html
from torchkiln.benchmark.settings import Settings, choose_backends
from torchkiln.verify.arrays import as_numpy
from torchkiln.verify.first_difference import first_difference

# Each of these takes from ten seconds to minutes.
SLOW = (
    "inductor",
    "inductor_bf16",
    "aot_inductor",
    "tvm",
    "tvm_tuned",
    "tensorflow",
    "ncnn",
    "onnxruntime_int8",
    "openvino_int8",
)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "_registered", {})
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Dropout(), nn.Linear(144, 5)
    )


def case_of(train, normalizes=True):
    x = torch.randn(2, 3, 8, 8)
    example = torchkiln.Method((x, torch.tensor([1, 3])) if train else (x,))
    model = network().train(train)
    model[1] = model[1] if normalizes else nn.Identity()
    return make_case(model, example, train, F.cross_entropy if train else None)


def verdict(prepare, case, folder, rtol=None):
    inputs = tuple(tensor.clone() for tensor in case.calls[0])
    threads = torch.get_num_threads()
    job = backends.Job(copy.deepcopy(case.model), inputs, threads, folder, case.learning_rate or 0, {"trials": 8})
    with torch.no_grad():
        run = prepare(job)
        return case.check([[as_numpy(result).copy() for result in run(*call)] for call in case.calls], 0, rtol or 1e-4)[
            1
        ]


def each_backend():
    for backend in backends.all_backends():
        for train in (False, True) if backend.prepare_training else (False,):
            marks = [pytest.mark.slow] if backend.name in SLOW or backend.name.endswith(":stock") else []
            yield pytest.param(backend, train, marks=marks, id=f"{backend.name}-{'train' if train else 'infer'}")


@pytest.mark.parametrize("backend, train", list(each_backend()))
def test_each_back_end_matches_eager(backend, train, tmp_path):
    if reason := backend.why_not():
        pytest.skip(reason)
    # ExecuTorch's own route has no kernel to train BatchNorm with.
    case = case_of(train, normalizes=not (train and backend.name == "executorch:stock"))
    torch._dynamo.reset()
    assert verdict(backend.prepare_training if train else backend.prepare, case, tmp_path, backend.rtol) == ""


def test_a_constant_answer_and_a_step_that_does_not_learn_are_wrong(tmp_path):
    def constant(job):
        answer = job.model(*job.inputs)
        return lambda x: answer

    def timid(job):
        job.learning_rate /= 2
        return sgd_step(job, job.model)

    assert "result 0 differs" in verdict(constant, case_of(False), tmp_path)
    assert "a step lowers the loss by" in verdict(timid, case_of(True), tmp_path)


def test_a_constant_answer_to_whole_numbers_is_wrong_too(tmp_path):
    def constant(job):
        answer = job.model(*job.inputs)
        return lambda ids: answer

    case = make_case(nn.Embedding(5, 3), torchkiln.Method((torch.tensor([[1, 4, 2]]),)), False, None)
    assert "result 0 differs" in verdict(constant, case, tmp_path)


def test_a_wrong_a_crashing_a_hanging_and_a_failing_back_end_are_each_one_row(monkeypatch):
    def hanging(job):
        calls = iter(range(5))  # enough to be checked and warmed up
        return lambda x: job.model(x) if next(calls, None) is not None else time.sleep(1000)

    ask = runner.WorkerProcess.ask

    def impatient(worker, request):
        worker._timeout = 10 if request is True else 300
        return ask(worker, request)

    monkeypatch.setattr(runner.WorkerProcess, "ask", impatient)
    backends.register_backend("wrong", lambda job: lambda x: (x[:, 0, 0, :5],))
    backends.register_backend("crashing", lambda job: os.abort())
    backends.register_backend("hanging", hanging)
    backends.register_backend("failing", lambda job: 1 / 0)
    backends.register_backend("absent", lambda job: job.model, needs=["no_such_module"], install="pip install it")
    names = ["wrong", "crashing", "hanging", "failing", "absent", "kiln"]
    report = compare(network().eval(), (torch.randn(2, 3, 8, 8),), backends=names, rounds=2, threads=1)
    assert [report[name].status for name in names] == ["wrong", "crashed", "timed out", "failed", "unavailable", "ok"]
    assert sorted(report.ranking) == ["eager", "kiln"]
    assert "Aborted" in report["crashing"].note and "division by zero" in report["failing"].note
    assert "pip install it" in report["absent"].note
    row = report["kiln"]
    assert (
        row.error < 1e-5 and row.p10_ms <= row.median_ms <= row.p90_ms and row.file_bytes > 2880 and row.peak_bytes > 0
    )
    assert (row.peer, row.speed_up_over_peer) == ("eager", row.speed_up)
    assert report["eager"].speed_up == 1 and "timed out" in str(report)


def test_files_are_reused_only_for_the_same_model_and_inputs(tmp_path, capsys):
    source = tmp_path / "nets.py"
    source.write_text(
        "import torch\nclass A(torch.nn.Linear):\n    def __init__(self): super().__init__(4, 3)\n"
        "def B():\n    model = A()\n    model.bias.data += 1\n    return model\n"
    )

    def prepare(job):
        def write(folder):
            time.sleep(0.05)
            torch.save(job.model(*job.inputs)[0] - job.inputs[0] @ job.model.model.weight.T, folder / "bias")

        bias = torch.load(job.kept_files("biases", ["numpy"], write) / "bias")
        return lambda x: (x @ job.model.model.weight.T + bias,)

    backends.register_backend("keeps", prepare)
    names, figures, kept = [f"{source}:{name}" for name in "ABA"], tmp_path / "figures.json", tmp_path / "kept"
    flags = f"--shape 2,4 --batch-size 5 --backends kiln,keeps --rounds 1 --keep {kept} --json {figures}".split()
    assert cli.main(["compare", *names, *flags]) == 0
    shown, found = capsys.readouterr().out, json.loads(figures.read_text())
    assert shown.count("reused:") == 1 and "geometric mean" in shown and len(list(kept.iterdir())) == 2
    assert [report["inputs"] for report in found["reports"]] == [["float32[5, 4]"]] * 3
    _, ours, theirs = zip(*(report["rows"] for report in found["reports"]), strict=True)
    assert [(row["status"], row["reused"]) for row in theirs] == [("ok", False), ("ok", False), ("ok", True)]
    assert theirs[2]["compile_seconds"] > 0.05 and theirs[2]["file_bytes"] and not any(row["reused"] for row in ours)
    assert len(found["summaries"][0]["models"]) == 3


def test_the_fingerprint_follows_weights_settings_and_inputs():
    def fingerprint(slope=0.1, weight=1.0, value=1.0):
        model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.LeakyReLU(slope))
        model[0].weight.data.fill_(weight)
        return make_case(model, torchkiln.Method((torch.full((1, 1), value),)), False, None).fingerprint()

    assert (
        len({fingerprint(), fingerprint(), fingerprint(slope=0.2), fingerprint(weight=2), fingerprint(value=2.0)}) == 4
    )


def test_the_summary_takes_the_fastest_right_peer_at_no_lower_precision(tmp_path):
    def report_of(name, kiln_status):
        times = {"eager": 8, "kiln": 2, "wrong": 1, "onnxruntime_int8": 1, "<b>": 4}
        statuses = {"eager": "ok", "kiln": kiln_status, "wrong": "wrong", "onnxruntime_int8": "ok", "<b>": "ok"}
        report = Report(name, False, [], 1, "CPU", [Row(key, statuses[key], median_ms=times[key]) for key in statuses])
        known = [backends.Backend(key, "", print, rtol=0.25 if "int8" in key else None) for key in statuses]
        runner._find_peers(report, known)
        return report

    reports = [report_of("<script>a", "ok"), report_of("<script>b", "wrong")]
    assert reports[0].speed_up("onnxruntime_int8", over="<b>") == 4
    (found,) = summary.summarize(reports)
    assert [row[:2] + row[3:4] for row in found.table()] == [
        ["<script>a", "2.00", "<b>"],
        ["<script>b", "wrong", ""],
        ["geometric mean of 1 out of 2", "2.00", ""],
    ]
    save_html(reports, tmp_path / "page.html")
    assert "<script" not in (page := (tmp_path / "page.html").read_text()) and page.count("<b>") == 1


def test_the_headline_agrees_with_the_times_beside_it(tmp_path, monkeypatch):
    # Kiln wins two rounds of three, but its median is the longer. Eager's one quiet turn holds most of its calls.
    turns = {"eager": [[1.0] * 50, [2.004], [9.0]], "kiln": [[0.9], [8.0], [8.1]]}

    class Scripted:
        def __init__(self, launcher, modules, folder, timeout):
            self.turns = iter(turns.pop(next(iter(turns))))

        def ask(self, request):
            if request is True:
                return {"times": [milliseconds / 1e3 for milliseconds in next(self.turns)], "peak_bytes": 1}
            return {"answers": case.expected, "compile_seconds": 1, "reused": False, "file_bytes": None}

        def close(self):
            pass

    monkeypatch.setattr(runner, "WorkerProcess", Scripted)
    case, settings = case_of(False), Settings(1, 0, None, 3, 10, {}, None)
    report = runner.measure("net", case, choose_backends("kiln", False), settings, None, lambda report: None)
    assert report.headline == "fastest that is right: eager, at 2.00 ms; kiln takes 8.00 ms, 4.00 times as long"
    assert (report["kiln"].speed_up, report.to_dict()["fastest"]) == (0.25, "eager")
    assert "noise" in report["kiln"].note
    assert summary.summarize([report])[0].table() == [["net", "0.250", "8.00", "eager", "2.00"]]
    report.save_html(tmp_path / "page.html")
    assert report.headline in (tmp_path / "page.html").read_text() and report.headline in str(report)


@pytest.mark.parametrize(
    "ours, theirs, said",
    [
        (1.004, 2.996, "1.00 against 3.00: 3.00 times faster"),
        (12345.6, 0.0099996, "12346 against 0.0100: 1234600 times slower"),
        (9.996, 10.04, "10.0 against 10.0: as fast"),
    ],
)
def test_a_verdict_follows_the_figures_as_shown(ours, theirs, said):
    assert f"{results.figure(ours)} against {results.figure(theirs)}: {results.verdict(ours, theirs)}" == said


def test_seeded_weights_are_not_fetched(monkeypatch):
    from torchkiln.models import open_model, weights

    monkeypatch.setattr(weights, "_fetched", None)
    named = open_model("torchvision:shufflenet_v2_x0_5", pretrained=False)
    assert named.module(*named.example.args).std() > 1e-2


def test_the_command_trains_and_a_models_name_stays_text(tmp_path, capsys):
    source = tmp_path / "<script>alert(1)<" / "script>.py"
    source.parent.mkdir()
    source.write_text("import torch\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(4, 3)\n")
    name, page, figures = f"{source}:Net", tmp_path / "page.html", tmp_path / "figures.json"
    flags = [
        "--shape",
        "2,4",
        "--train",
        "--backends",
        "kiln",
        "--rounds",
        "1",
        "--html",
        str(page),
        "--json",
        str(figures),
    ]
    assert cli.main(["compare", name, *flags]) == 0
    assert "fastest that is right" in capsys.readouterr().out
    (report,) = json.loads(figures.read_text())["reports"]
    assert report["train"] and [row["status"] for row in report["rows"]] == ["ok", "ok"]
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    parser.feed(page.read_text())
    assert "script" not in tags and "table" in tags and name in texts


def test_backends_are_listed_and_retired_names_give_their_successors(capsys):
    assert cli.main(["backends"]) == 0
    assert "onnxruntime:stock" in capsys.readouterr().out
    for name in ("nvfuser", "ipex", "taso", "ansor", "fx2trt", "torch2trt"):
        assert cli.main(["backends", name]) == 1
        assert "Its successor is" in capsys.readouterr().err


@pytest.mark.parametrize(
    "model, settings, complaint",
    [
        (nn.Dropout(), {}, "draws random numbers"),
        (nn.Linear(9, 2), {}, "fails on these inputs in PyTorch"),
        (nn.Linear(3, 2), {"train": True}, "first result is a loss"),
        (nn.Linear(3, 2), {"backends": ["kilm"]}, "no back end 'kilm'"),
        ("model.pt2", {}, "holds no PyTorch model"),
    ],
)
def test_what_cannot_be_compared_is_refused(model, settings, complaint):
    with pytest.raises(torchkiln.InputError, match=complaint):
        compare(model, (torch.ones(2, 3),), **settings)


def test_the_first_module_that_differs_is_named():
    class TwoFaced(nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_exporting()

    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Sequential(TwoFaced(), nn.Tanh()))
    assert "that of '2.0' (TwoFaced)" in first_difference(model, "forward", ((torch.randn(2, 3),), {}), 1e-4, 1)
