"""Training where memory is the limit: LoRA on a language model, and a large batch under `memory_limit`."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchkiln
import transformers
from torchkiln.backends.backend import Runner

from benchmarks import cases, hub, zoo
from benchmarks.cache import Prepared, recipe
from benchmarks.race import FLOAT32_TOLERANCE, Contender, Result, Settings, Trial, resident_bytes
from benchmarks.report import Races, Report, cell, error_text, median_seconds, megabytes, number
from benchmarks.section import Section
from benchmarks.sections import training
from benchmarks.worker import Failure

_LORA, _VIT = "SmolLM2-135M with LoRA", "ViT-B/16 at batch 16"
_ROWS, _LENGTH, _RANK, _RATE = 4, 64, 8, 2e-3
_EAGER, _LIMITED = "PyTorch eager", "Kiln, `memory_limit`"
# For each precision of the frozen base, how far its losses may be from those of eager in float32.
_TOLERANCES = {"fp32": FLOAT32_TOLERANCE, "bf16": 0.01, "int8": 0.05, "int4": 0.25}


def _with_adapters(name: str) -> Any:
    import peft

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    return peft.get_peft_model(model, config).train()


def _eager_lora(name: str, threads: int) -> Callable[[Any], float]:
    torch.set_num_threads(threads)
    model = _with_adapters(name)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], _RATE, fused=True)

    def step(tokens: Any) -> float:
        tokens = torch.from_numpy(tokens)
        loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def _kiln_lora(saved: Prepared, threads: int) -> Callable[[Any], float]:
    def batch(tokens: Any) -> dict[str, Any]:
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": tokens.copy()}

    trainer = torchkiln.load(saved.file(), threads)
    trainer.gradients(**batch(np.array([[100, 101]])))  # the first call packs the weights
    return lambda tokens: float(trainer.step(**batch(tokens)).loss)


@recipe
def lora_reference(folder: Path, name: str, revision: str) -> list[float]:
    """Gives eager's first two losses."""
    tokens = np.concatenate(hub.passages(transformers.AutoTokenizer.from_pretrained(name), "scoring", _ROWS, _LENGTH))
    np.save(folder / "tokens.npy", tokens)
    step = _eager_lora(name, torch.get_num_threads())
    return [step(tokens), step(tokens)]


@recipe
def lora_checkpoint(folder: Path, name: str, revision: str) -> None:
    adamw = torchkiln.Optimizer("adamw", _RATE)
    trainer = torchkiln.compile_training(_with_adapters(name), optimizer=adamw, verify=False)
    trainer.save(folder / "model.kiln")


@recipe
def narrowed(folder: Path, saved: Prepared, precision: str) -> None:
    adamw = torchkiln.Optimizer("adamw", _RATE)
    torchkiln.compile_training(saved.file(), optimizer=adamw, precision=precision).save(folder / "model.kiln")


def _lora_trial(start: Callable[[], Callable[[Any], float]], source: Prepared, precision: str) -> Trial:
    empty = resident_bytes()
    step = functools.partial(start(), np.load(source.file("tokens.npy")))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    at_rest = resident_bytes() - empty
    error = max(abs(step() / expected - 1) for expected in source.value)
    return Trial(step, error, error <= _TOLERANCES[precision], {"at_rest": at_rest})


def _lora_contenders(threads: int) -> dict[str, Contender]:
    model = hub.LANGUAGE_MODEL, hub.revision(hub.LANGUAGE_MODEL)
    source, wide = lora_reference(*model), lora_checkpoint(*model)
    found: dict[str, Contender] = {}
    for precision in _TOLERANCES:
        start = functools.partial(_kiln_lora, wide if precision == "fp32" else narrowed(wide, precision), threads)
        found[f"Kiln, {precision} base"] = functools.partial(_lora_trial, start, source, precision)
    eager = functools.partial(_eager_lora, hub.LANGUAGE_MODEL, threads)
    return found | {_EAGER: functools.partial(_lora_trial, eager, source, "fp32")}


def _vit(name: str) -> tuple[Any, ...]:
    return zoo.build(name), zoo.images(16)


@recipe
def halved(folder: Path, source: Prepared, unlimited: Prepared) -> None:
    needed = torchkiln.load(unlimited.file()).memory_needed(*cases.case_of(source).calls[0])
    training.trainer_of(source, memory_limit=needed // 2).save(folder / "model.kiln")


def _vit_trial(step: Runner, source: Prepared) -> Trial:
    """A step takes so long that the second, which shows the first's update, is both checked and timed."""
    case = cases.case_of(source)
    losses: list[list[Any]] = []

    def work() -> None:
        losses.append([np.array(np.asarray(result)) for result in step(*case.calls[0])])
        if len(losses) == len(case.calls) and (complaint := case.check(losses, 0, FLOAT32_TOLERANCE)[1]):
            raise Failure("failed", complaint)

    work()
    error = float(abs(losses[0][0] / case.expected[0][0] - 1))
    return Trial(work, error, error <= FLOAT32_TOLERANCE)


def _vit_contenders(threads: int) -> dict[str, Contender]:
    def step_of(saved: Prepared) -> Runner:
        step: Runner = torchkiln.load(saved.file(), threads).step
        return step

    source = cases.reference(_vit, "vit_b_16", True)
    unlimited = training.checkpoint(source)
    limited = halved(source, unlimited)
    return {
        "Kiln": lambda: _vit_trial(step_of(unlimited), source),
        _LIMITED: lambda: _vit_trial(step_of(limited), source),
        _EAGER: lambda: _vit_trial(cases.start("eager", source, threads, cases.model_of(source)), source),
    }


def contenders(case: str, settings: Settings) -> dict[str, Contender]:
    return (_lora_contenders if case == _LORA else _vit_contenders)(settings.threads)


def _step_megabytes(result: Result) -> str:
    return f"{(result.peak_bytes - result.facts['at_rest']) / 1e6:.0f}"


def report(page: Report, races: Races) -> None:
    descriptions = {
        _LORA: f"""An AdamW step of SmolLM2-135M with adapters of rank {_RANK} on every linear layer, on {_ROWS} rows of
            {_LENGTH} tokens, against PyTorch eager with `peft` in float32. The error is that of the first two
            losses.""",
        _VIT: """An SGD step of all of ViT-B/16 at batch 16. The limit is half of what `memory_needed` gives without
            one.""",
    }
    for case, race in races.items():
        page.text(descriptions[case])
        columns: dict[str, Callable[[Result], str]] = {
            "Step, s": lambda result: number(median_seconds(result)),
            "Peak, MB": megabytes,
            **({"Of that, beyond the loaded model": _step_megabytes} if case == _LORA else {}),
            "Error": error_text,
        }
        rows = []
        for name in race:
            leads = ["", ""]
            if name != _EAGER:
                label = f"{case}, {name}"
                leads = [str(page.lead(label, race, name)), str(page.memory_lead(label, race, name))]
            rows.append([name, *leads, *(cell(race, name, show) for show in columns.values())])
        page.table([case, "Speed-up", "Eager's memory over this", *columns], rows)


SECTION = Section("Fine-tuning", [_LORA, _VIT], contenders, report, 2, ["peft"])
