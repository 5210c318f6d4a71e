"""Each stated limit is refused by name under a memory cap, and long use keeps memory bounded."""

import json
import struct
import zipfile
import zlib

import pytest
import torch
import torchkiln
from helpers import Function, run_without_pytorch
from torch import nn
from torch.export import Dim

UNDER_A_CAP = """
import resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
try:
    program = torchkiln.compile(sys.argv[1], threads=1)
    program(*(np.ones(spec.shape, spec.dtype) for spec in program.inputs))
except (torchkiln.Error, MemoryError) as error:
    print(error)
"""


@pytest.fixture(scope="module")
def description(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "m.kiln"
    torchkiln.compile(Function(torch.sin), (torch.ones(1),)).save(path)
    return path.read_bytes()[40:].decode()


def write_kiln(path, text, claimed=None):
    data = text.encode()
    length = claimed or len(data)
    header = struct.pack("<8sIIqqI", b"\x89KILN\r\n\x1a", 1, zlib.crc32(data), length, 40 + length, 0)
    with path.open("wb") as file:
        file.write(header + struct.pack("<I", zlib.crc32(header)) + data)
        file.truncate(40 + length)


def with_shape(dims):
    return lambda text: text.replace('{"dims":[1]}', json.dumps({"dims": dims}))


def nested_loops(text):
    whole = json.loads(text)
    method = whole["methods"][0]
    flag = {"op": "input", "operands": [], "origin": 0}
    flag["attributes"] = {"index": {"integer": 0}, "dtype": {"dtype": "bool"}, "shape": {"dims": []}}
    method["subgraphs"] = [{"nodes": [flag], "outputs": [0], "origins": method["origins"]}]
    for inner in range(40):
        branches = {
            "then": {"subgraph": inner},
            "else": {"subgraph": inner},
            "of": {"integer": 0},
            **flag["attributes"],
        }
        choice = {"op": "cond", "operands": [0, 0], "origin": 0, "attributes": branches}
        method["subgraphs"].append({"nodes": [flag, choice], "outputs": [1], "origins": method["origins"]})
    return json.dumps(whole)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (with_shape([1] * 17), "16"),
        (with_shape([2**21, 2**21]), "2^40"),
        (with_shape(["(" * 5000 + "1" + ")" * 5000]), "deep"),
        (lambda text: "[" * 10**6, "200 deep"),
        (nested_loops, "32 deep"),
        (lambda text: text.replace('"tensors":[]', '"tensors":[{"dtype":"int8","shape":[1000000000000]}]'), "beyond"),
    ],
    ids=["axes", "elements", "size expression", "json", "branches", "absent weights"],
)
def test_a_file_past_a_limit(description, tmp_path, edit, complaint):
    assert edit(description) != description
    write_kiln(tmp_path / "m.kiln", edit(description))
    assert complaint in run_without_pytorch(UNDER_A_CAP, tmp_path / "m.kiln")


def test_a_huge_description_and_a_zip_bomb(description, tmp_path):
    write_kiln(tmp_path / "m.kiln", description, 2**31)
    assert "1 GiB" in run_without_pytorch(UNDER_A_CAP, tmp_path / "m.kiln")
    archive = zipfile.ZipFile(tmp_path / "m.pt2", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("m/archive_format", "w") as entry:
        for _ in range(300):
            entry.write(bytes(2**20))
    assert "compressed" in run_without_pytorch(UNDER_A_CAP, tmp_path / "m.pt2")


@pytest.mark.parametrize(("side", "count", "complaint"), [(2**14, 1, "Out of memory"), (2**20, 5, "16 TiB")])
def test_too_much_working_memory(tmp_path, side, count, complaint):
    def squares(x):
        parts = [(x[:, None] * (x + number)).cumsum(0) for number in range(count)]
        return torch.stack([part[:, 0] @ other for part in parts for other in parts]).sum()

    torchkiln.compile(Function(squares), (torch.ones(side),), verify=False).save(tmp_path / "m.kiln")
    assert complaint in run_without_pytorch(UNDER_A_CAP, tmp_path / "m.kiln")


def test_ten_thousand_shapes_and_many_threads_keep_memory_flat(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.Softmax(1))
    shapes = ({2: Dim("height", min=2), 3: Dim("width", min=2)},)
    torchkiln.compile(model, (torch.ones(1, 3, 8, 9),), dynamic_shapes=shapes).save(tmp_path / "m.kiln")
    code = """
import itertools, resource
from concurrent.futures import ThreadPoolExecutor
program, x = torchkiln.load(sys.argv[1], threads=2), np.random.default_rng(0).random((1, 3, 101, 101), np.float32)
sizes = np.random.default_rng(0).permutation(list(itertools.product(range(2, 102), repeat=2)))
def work(part):
    for height, width in part:
        assert program(x[..., :height, :width]).shape == (1, 8, height, width)
with ThreadPoolExecutor(8) as pool:
    for part in (sizes[:2000], sizes[2000:]):
        list(pool.map(work, np.array_split(part, 8)))
        print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""
    early, late = map(int, run_without_pytorch(code, tmp_path / "m.kiln").split())
    assert late - early < 16 * 2**20
