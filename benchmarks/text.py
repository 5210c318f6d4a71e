"""Kiln against ONNX Runtime on text models in fp32, with dynamic lengths and a KV cache."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import paired
import torchkiln
from paired import Work
from torchkiln._cache import cpu_name

ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
DECODERS = {"distilgpt2": "distilbert/distilgpt2"}
LENGTHS = (16, 128, 384)
PROMPT, NEW_TOKENS = 16, 50


def tokens(length: int) -> Any:
    return np.random.default_rng(0).integers(1000, 20_000, (1, length))


def session_for(stem: Path, threads: int) -> Any:
    import onnxruntime as runtime

    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    return runtime.InferenceSession(stem.with_suffix(".onnx"), options)


def encoder_inputs(length: int) -> dict[str, Any]:
    return {"input_ids": tokens(length), "attention_mask": np.ones((1, length), np.int64)}


def kiln_encoder(stem: Path, threads: int, length: int) -> Work:
    program, inputs = torchkiln.load(stem.with_suffix(".kiln"), threads), encoder_inputs(length)
    return lambda: program(**inputs)[0][0]


def onnx_encoder(stem: Path, threads: int, length: int) -> Work:
    session, inputs = session_for(stem, threads), encoder_inputs(length)
    return lambda: session.run(None, inputs)[0][0]


def kiln_decoder(stem: Path, threads: int) -> Work:
    program = torchkiln.load(stem.with_suffix(".kiln"), threads)

    def work() -> Any:
        program.reset_state()  # or the prompt would be in the cache already
        return torchkiln.generate(program, tokens(PROMPT), NEW_TOKENS, eos_token_id=[])[0, PROMPT:]

    return work


def onnx_decoder(stem: Path, threads: int) -> Work:
    session = session_for(stem, threads)
    caches = session.get_inputs()[1:]

    def work() -> Any:
        past = [np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32) for cache in caches]
        ids, new = tokens(PROMPT), []
        for _ in range(NEW_TOKENS):
            feed = {cache.name: value for cache, value in zip(caches, past, strict=True)}
            scores, *past = session.run(None, {"input_ids": ids, **feed})
            new.append(scores.argmax())
            ids = np.array([new[-1:]])
        return np.array(new)

    return work


def write_files(name: str, stem: Path) -> None:
    """They are kept if they are there, since a .kiln file holds nothing about kernels."""
    if not stem.with_suffix(".npz").exists():
        import text_exports

        if name in ENCODERS:
            expected = text_exports.write_encoder(ENCODERS[name], stem, [encoder_inputs(n) for n in LENGTHS])
        else:
            expected = text_exports.write_decoder(DECODERS[name], stem, tokens(PROMPT), NEW_TOKENS)
        np.savez(stem.with_suffix(".npz"), *expected)


def report(label: str, ours: Work, theirs: Work, expected: Any, count: int, steps: int = 1) -> None:
    for runtime, work in (("Kiln", ours), ("ONNX Runtime", theirs)):
        if not np.abs(work() - expected).max() <= 1e-4 * min(np.abs(expected).max(), 1e3):
            raise SystemExit(f"{label}: {runtime} is wrong")
    *medians, ratio = paired.summary(paired.in_turns(ours, theirs, count))
    times = " | ".join(f"{1e3 * seconds / steps:.2f} ms" for seconds in medians)
    print(f"| {label} | {ratio:.2f} | {times} |", flush=True)


def first_call_costs(stem: Path, threads: int) -> list[float]:
    """How much longer each new length's first call takes than its second, in milliseconds."""
    program = torchkiln.load(stem.with_suffix(".kiln"), threads)
    program(**encoder_inputs(LENGTHS[0]))
    costs = []
    for length in np.random.default_rng(0).permutation(np.arange(LENGTHS[0] + 1, LENGTHS[1], 3)):
        inputs, times = encoder_inputs(length), [time.perf_counter()]
        for _ in range(2):
            program(**inputs)
            times.append(time.perf_counter())
        costs.append(1e3 * ((times[1] - times[0]) - (times[2] - times[1])))
    return costs


def measure(name: str, stem: Path, threads: int, count: int) -> None:
    expected = list(np.load(stem.with_suffix(".npz")).values())
    if name in DECODERS:
        ours, theirs = kiln_decoder(stem, threads), onnx_decoder(stem, threads)
        report(f"{name}, each token", ours, theirs, expected[0], count, NEW_TOKENS)
        return
    for length, result in zip(LENGTHS, expected, strict=True):
        ours, theirs = kiln_encoder(stem, threads, length), onnx_encoder(stem, threads, length)
        report(f"{name}, {length} tokens", ours, theirs, result, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*ENCODERS, *DECODERS])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="0 only writes the files")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the exported files here for the next run")
    options = parser.parse_args()
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        stems = {name: Path(folder) / name for name in options.models}
        for name, stem in stems.items():
            write_files(name, stem)
        if options.rounds == 0:
            return
        print(f"{cpu_name()}, batch 1, {options.threads} threads\n")
        print("| Model | Speed-up | Kiln | ONNX Runtime |\n|---|--:|--:|--:|")
        for name, stem in stems.items():
            measure(name, stem, options.threads, options.rounds)
        for name in [name for name in stems if name in ENCODERS]:
            costs = first_call_costs(stems[name], options.threads)
            print(
                f"\n{name}: over {len(costs)} new lengths, a first call takes {statistics.median(costs):.2f} ms more "
                f"than the second (median; from {min(costs):.2f} to {max(costs):.2f})"
            )


if __name__ == "__main__":
    main()
