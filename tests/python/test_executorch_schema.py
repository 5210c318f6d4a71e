"""Holds Kiln's own FlatBuffers schemas against those in the ExecuTorch wheel, by slot, type and number."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pytest

OURS = Path(__file__).parents[2] / "src" / "formats" / "executorch"
ALIASES = {"int8": "byte", "uint8": "ubyte", "int32": "int", "uint32": "uint", "int64": "long", "uint64": "ulong"}
# Where Kiln's name for a member of an enum or union is not simply part of the wheel's.
SYNONYMS = {
    **{
        "UInt8": "BYTE",
        "Int8": "CHAR",
        "Int16": "SHORT",
        "Int64": "LONG",
        "Float64": "DOUBLE",
        "BFloat16": "bf16|BFLOAT16",
    },
    **{"Int32": "INT|int32", "Float16": "HALF|fp16", "Float32": "FLOAT|fp32", "Fixed": "STATIC", "Bounded": "_BOUND"},
    **{"Unbounded": "UNBOUND", "InFile": "SEGMENT", "Elsewhere": "EXTERNAL", "Nothing": "Null", "Integer": "Int"},
    **{"Truth": "Bool", "Real": "Double", "Text": "String", "Integers": "IntList", "Reals": "DoubleList"},
    **{
        "Truths": "BoolList",
        "Tensors": "TensorList",
        "OptionalTensors": "OptionalTensorList",
        "CallKernel": "KernelCall",
    },
    **{"CallDelegate": "DelegateCall", "JumpUnless": "JumpFalse", "Release": "Free", "Convolution": "XNNConv2d"},
    **{"Divide": "Div", "AveragePool": "XNNAvgPool", "GlobalAverage": "GlobalAvg", "Sqrt": "XNNSquareRoot"},
    **{"Rsqrt": "Reciprocal", "BatchMatMul": "BatchMatrix", "Deconvolution": "ConvTranspose", "GeluTanh": "ApproxGelu"},
    **{"TensorInt8": "_qint8", "TensorUInt8": "quint8", "TensorInt32": "_qint32", "ChannelInt8": "qcint8"},
    **{"ChannelInt32": "qcint32", "ChannelInt4": "qcint4", "DynamicInt8": "qdint8", "GroupInt4": "qbint4"},
    **{"PerChannel": "PerChannelQuant", "PerGroup": "Group"},
    **{f"Concat{count}": f"Concatenate{count}" for count in range(2, 6)},
}


class Schema:
    def __init__(self, *files):
        text = re.sub(r"//.*", "", "\n".join(file.read_text() for file in files))
        self.identifier = re.search(r'file_identifier "(\w+)"', text)[1]
        self.root = re.search(r"root_type (\w+)", text)[1]
        self.tables, self.choices = {}, {}
        for kind, name, base, body in re.findall(r"(table|enum|union) (\w+)\s*(?::\s*(\w+))?\s*\{([^}]*)\}", text):
            if kind == "table":
                self.tables[name] = re.findall(r"\w+\s*:\s*([\w.\[\]]+)\s*(=\s*[\w.]+)?\s*(\(deprecated)?[^;]*;", body)
                continue
            members, number = {}, 0 if kind == "union" else -1
            for member, table, given in re.findall(r"(\w+)(?:\s*:\s*(\w+))?(?:\s*=\s*(\d+))?", body):
                number = int(given) if given else number + 1
                members[number] = member, (table or member) if kind == "union" else None
            self.choices[name] = ALIASES.get(base, base), members


def compare(ours, theirs, our_type, their_type):
    """Returns how many fields and members it compared."""
    assert our_type.startswith("[") == their_type.startswith("["), (our_type, their_type)
    our_type, their_type = our_type.strip("[]"), their_type.strip("[]").rpartition(".")[2]
    count = 1
    if our_type in ours.tables:
        assert len(ours.tables[our_type]) <= len(theirs.tables[their_type]), our_type
        for (mine, _, skipped), (other, default, _) in zip(
            ours.tables[our_type], theirs.tables[their_type], strict=False
        ):
            assert other not in theirs.choices or not skipped or theirs.choices[other][0], "a union takes two slots"
            if not skipped:
                assert default.strip("= ") in ("", "0", "SEGMENT", "INLINE"), (our_type, default)
                count += compare(ours, theirs, mine, other)
    elif our_type in ours.choices:
        (base, members), (their_base, their_members) = ours.choices[our_type], theirs.choices[their_type]
        assert base == their_base, our_type
        for number, (name, table) in members.items():
            their_name, their_table = their_members[number]
            assert re.search(SYNONYMS.get(name, name), their_name, re.IGNORECASE), (name, their_name)
            count += compare(ours, theirs, table, their_table) if table else 1
    else:
        assert ALIASES.get(our_type, our_type) == ALIASES.get(their_type, their_type)
    return count


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("program.fbs", ("exir/_serialize/program.fbs", "exir/_serialize/scalar_type.fbs")),
        ("xnnpack.fbs", ("backends/xnnpack/serialization/schema.fbs",)),
    ],
)
def test_schema_agrees_with_the_wheels(name, files):
    wheel = Path(distribution("executorch").locate_file("executorch"))
    ours, theirs = Schema(OURS / name), Schema(*(wheel / file for file in files))
    assert ours.identifier == theirs.identifier
    assert compare(ours, theirs, ours.root, theirs.root) > 100
