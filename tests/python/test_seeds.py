import copy
import multiprocessing
import pickle

import pytest
import torch
import torchkiln
from helpers import Function
from torch import nn

X = torch.ones(32)


def noisy(**options):
    return torchkiln.compile(Function(torch.randn_like), (X,), **options)


def copies_of(program, folder):
    program.save(folder / "m.kiln")
    data = pickle.dumps(program)
    loaded = [torchkiln.load(folder / "m.kiln"), torchkiln.compile(folder / "m.kiln"), pickle.loads(data)]
    return [program.clone(), program.clone(), copy.deepcopy(program), pickle.loads(data), *loaded, program]


def distinct(results):
    return len({tuple(result.tolist()) for result in results})


def test_without_a_seed_every_copy_draws_its_own_noise(tmp_path):
    program = noisy()
    results = [each(X) for _ in range(2) for each in (noisy(), *copies_of(program, tmp_path))]
    program.reset_state()
    assert distinct([*results, program(X)]) == len(results) + 1


def test_with_a_seed_copies_go_on_alike(tmp_path):
    program, other = noisy(seed=3), noisy()
    first = program(X)
    assert distinct(each(X) for each in copies_of(program, tmp_path)) == 1
    program.reset_state()
    other.manual_seed(3)
    assert distinct([first, program(X), other.clone()(X), torchkiln.compile(tmp_path / "m.kiln", seed=3)(X)]) == 1


class Dropping(nn.Linear):
    def forward(self, x):
        kept = nn.functional.dropout(super().forward(x))
        return kept.sum(), kept


def test_pytorchs_seed_repeats_a_run_and_compiling_draws_nothing():
    def run():
        torch.manual_seed(1)
        model = Dropping(32, 32)
        generator = torch.get_rng_state()
        program, trainers = noisy(), [torchkiln.compile_training(model, (X,)) for _ in range(2)]
        assert torch.equal(generator, torch.get_rng_state())
        return torch.stack([program(X), *(trainer.step(X)[1] for trainer in trainers)])

    assert torch.equal(first := run(), run()) and distinct(first) == 3


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_children_draw_their_own_noise():
    program, context = noisy(threads=1), multiprocessing.get_context("fork")
    program(X)
    results = context.Queue()
    children = [context.Process(target=lambda: results.put(program(X.numpy()))) for _ in range(2)]
    for child in children:
        child.start()
    assert distinct([results.get(timeout=120), results.get(timeout=120), program(X)]) == 3
    for child in children:
        child.join()


@pytest.mark.parametrize("suffix", ["kiln", "onnx"])
def test_separate_exports_differ_and_pass_their_check(suffix, tmp_path):
    files = [torchkiln.export(Function(torch.rand_like), (X,), tmp_path / f"{n}.{suffix}", check=True) for n in "ab"]
    assert distinct(file.load()(X) for file in files) == 2
