"""A LoRA step of a language model in Kiln and in PyTorch eager with peft: its time, and its memory."""

import argparse
import ctypes
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paired
import torchkiln


def lora_model(options: argparse.Namespace) -> tuple[Any, Any]:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4, fused=True)


def batch_of(options: argparse.Namespace) -> dict[str, Any]:
    tokens = np.random.default_rng(0).integers(100, 10_000, (options.batch, options.length))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": tokens.copy()}


def eager_step(options: argparse.Namespace) -> Callable[[], float]:
    model, optimizer = lora_model(options)
    batch = {name: sys.modules["torch"].from_numpy(array) for name, array in batch_of(options).items()}

    def step() -> float:
        (loss := model(**batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def kiln_step(options: argparse.Namespace, precision: str) -> Callable[[], float]:
    trainer, batch = torchkiln.load(options.folder / f"{precision}.kiln", options.threads), batch_of(options)
    # Weights are packed in the first call, which leaves only a small arena behind.
    trainer.gradients(**{name: array[:1, :2] for name, array in batch.items()})
    return lambda: float(trainer.step(**batch).loss)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def print_memory(options: argparse.Namespace) -> None:
    """What the model holds at rest, and what two steps add to that at their peak."""
    if options.memory_of == "eager":
        import peft  # noqa: F401 (its code is not the model's memory)
    empty = resident("RssAnon")
    step = eager_step(options) if options.memory_of == "eager" else kiln_step(options, options.memory_of)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    at_rest, held = resident("VmRSS"), resident("RssAnon") - empty
    step()
    step()
    print(f"{held / 1e6:.0f} | {(resident('VmHWM') - at_rest) / 1e6:.0f}")


def report(options: argparse.Namespace) -> None:
    adamw = torchkiln.Optimizer("adamw", 5e-4)
    if not (wide := options.folder / "fp32.kiln").exists():
        torchkiln.compile_training(lora_model(options)[0], optimizer=adamw, cache_length=0).save(wide)
    for precision in options.precisions:
        if not (path := options.folder / f"{precision}.kiln").exists():
            torchkiln.compile_training(wide, optimizer=adamw, precision=precision).save(path)
    if options.rounds:
        print("| Base | Kiln, s | Eager, s | Speed-up |\n|---|--:|--:|--:|")
        theirs = eager_step(options)
        for precision in options.precisions:
            times = paired.summary(paired.in_turns(kiln_step(options, precision), theirs, options.rounds))
            print(f"| {precision} |", *(f"{number:.2f} |" for number in times), flush=True)
    if options.memory:
        print("\n| Base | At rest, MB | Added by a step, MB |\n|---|--:|--:|")
        command = [sys.executable, *sys.argv, "--folder", str(options.folder), "--memory-of"]
        for name in ("eager", *options.precisions):
            print(f"| {name} | {subprocess.check_output([*command, name], text=True).strip()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["fp32", "bf16", "int8", "int4"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    number = functools.partial(parser.add_argument, type=int)
    number("--batch", default=4)
    number("--length", default=128)
    number("--threads", default=2)
    number("--rounds", default=5, help="of timing; 0 for none")
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", type=Path, help="keeps the compiled checkpoints for the next run")
    parser.add_argument("--memory-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.folder = options.folder or Path(folder)
        (print_memory if options.memory_of else report)(options)


if __name__ == "__main__":
    main()
