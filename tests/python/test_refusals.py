import pytest
import torch
import torchkiln
from helpers import Function, check, in_a_library, run_without_pytorch
from torch import nn


@torch.library.custom_op("kiln_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mystery.register_fake(torch.empty_like)


def test_every_unsupported_operator_is_listed_with_its_place():
    class Head(nn.Module):
        def forward(self, x):
            return mystery(x).relu()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([Head()])

        def forward(self, x):
            return self.parts[0](torch.linalg.eigvalsh(x))

    with pytest.raises(torchkiln.UnsupportedError) as caught:
        torchkiln.compile(Model(), (torch.eye(3),))
    caught.match(r"aten.linalg_eigvalsh.default.*\n +in the model at test_refusals.py:\d+: return self.parts")
    caught.match(
        r"kiln_tests.mystery.default: a custom operator.*\n"
        r" +in module 'parts.0' at test_refusals.py:\d+: return mystery"
    )


def test_an_argument_that_a_rule_lacks_is_decomposed_or_refused_but_not_dropped(tmp_path):
    def aligned(x):
        return torch.stft(x, 8, 2, 4, center=False, return_complex=True, align_to_window=True).abs()

    check(aligned, (torch.randn(32),))
    torch.export.save(torch.export.export(Function(aligned), (torch.ones(32),)), tmp_path / "m.pt2")
    code = "try: torchkiln.compile(sys.argv[1])\nexcept torchkiln.UnsupportedError as error: print(error)"
    assert "align_to_window" in run_without_pytorch(code, tmp_path / "m.pt2")


def test_a_capture_failure_has_its_cause_line_and_fix(capfd):
    def branch(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(
        torchkiln.CaptureError,
        match=r"(?s)Cause: .*data-dependent.*At test_refusals.py:\d+: return x if.*Fix: .*torch.where",
    ):
        torchkiln.compile(Function(branch), (torch.ones(2),))
    assert capfd.readouterr().err == ""


def test_the_fix_for_a_librarys_line_is_no_change_to_it():
    model, x = Function(in_a_library(lambda x: x.sin() if x.sum() > 0 else -x)), torch.ones(2)
    with pytest.raises(torchkiln.CaptureError, match=r'(?s)At library.py.*Fix: That line .*backend="kiln"'):
        torchkiln.compile(model, (x,))
    torch.testing.assert_close(torch.compile(model, backend="kiln")(x), model(x))


def test_examples_that_do_not_fit_the_model():
    with pytest.raises(torchkiln.CaptureError, match="runs on these example inputs"):
        torchkiln.compile(nn.Linear(3, 3), (torch.ones(2, 4),))
    with pytest.raises(torchkiln.InputError, match="needs example inputs"):
        torchkiln.compile(nn.Linear(3, 3))
    with pytest.raises(torchkiln.InputError, match="but is a builtin_function"):
        torchkiln.compile(torch.relu, (torch.ones(1),))


def test_a_last_offset_that_leaves_indices_over():
    tokens = torch.arange(8)
    program = torchkiln.compile(nn.EmbeddingBag(8, 2, include_last_offset=True), (tokens, torch.tensor([0, 8])))
    with pytest.raises(torchkiln.InputError, match="last offset must be the number of indices"):
        program(tokens, torch.tensor([0, 4]))
