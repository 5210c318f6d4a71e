"""Operators that have no rule, which PyTorch is asked to decompose."""

import pytest
import torch
import torch.nn.functional as F
import torchkiln
from helpers import Function, check, run_without_pytorch
from torch._decomp import register_decomposition
from torch.export import Dim

LIBRARY = torch.library.Library("kiln_decomposed", "DEF")
LIBRARY.define("composite(Tensor x, float scale) -> (Tensor, Tensor)")
LIBRARY.impl("composite", lambda x, scale: (x.sin() * scale, x.sum(0)), "CompositeImplicitAutograd")


@torch.library.custom_op("kiln_decomposed::opaque", mutates_args=())
def opaque(x: torch.Tensor, shift: int) -> torch.Tensor:
    return torch.from_numpy(x.numpy().copy()) + torch.tensor([shift, 1, 2])


opaque.register_fake(lambda x, shift: torch.empty_like(x))
register_decomposition(torch.ops.kiln_decomposed.opaque.default)(lambda x, shift: x + torch.tensor([shift, 1, 2]))


def test_custom_operators_with_a_decomposition():
    check(lambda x: (torch.ops.kiln_decomposed.composite(x, 1.5), opaque(x, 4)), (torch.randn(2, 3),))


def test_decompositions_follow_dynamic_sizes():
    def function(x):
        return F.cosine_similarity(x, x.flip(0)), F.normalize(x), torch.diff(x, dim=0), torch.diag_embed(x), x.nansum(0)

    shapes = {"args": ({0: Dim("rows", min=3, max=40), 1: Dim("columns", min=2, max=40)},)}
    check(function, *[(torch.randn(shape),) for shape in [(4, 5), (3, 2), (9, 9)]], dynamic_shapes=shapes)


def test_a_decomposed_view_or_write_reaches_the_storage():
    def function(x):
        before = x.sum(0)
        torch.atleast_3d(x).mul_(2)
        x.hsplit(2)[1].nan_to_num_(7.0)
        return before, x + 1

    check(function, (torch.tensor([[1.0, 2.0], [torch.nan, torch.nan]]),))


def test_the_operator_at_the_bottom_is_named():
    with pytest.raises(torchkiln.UnsupportedError, match=r"linalg_matrix_norm.*decomposition needs aten._linalg_svd"):
        torchkiln.compile(Function(lambda x: torch.linalg.matrix_norm(x, 2)), (torch.eye(3),))


def test_without_pytorch_the_error_says_to_install_it(tmp_path):
    torch.export.save(torch.export.export(Function(torch.diag_embed), (torch.ones(3),)), tmp_path / "m.pt2")
    code = "try: torchkiln.compile(sys.argv[1])\nexcept torchkiln.UnsupportedError as error: print(error)"
    assert "install PyTorch" in run_without_pytorch(code, tmp_path / "m.pt2")
