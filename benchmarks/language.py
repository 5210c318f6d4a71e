"""Kiln against llama.cpp on a Llama: tokens a second at each precision, and int4's distance from float32.

It needs `gguf`, and `llama-cpp-python` built on this CPU.
"""

import argparse
import ctypes
import functools
import logging
import pydoc_data.topics
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import paired
import torch
import torchkiln
import transformers

SEEDED = "seeded-1b"
FILE_TYPES = {
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "int8": gguf.LlamaFileType.MOSTLY_Q8_0,
    "int4": gguf.LlamaFileType.MOSTLY_Q4_0,
}
PROMPTS, NEW_TOKENS, ROWS, CONTEXT = (256, 2048), 64, 16, 2304


def seeded_llama(folder: Path) -> str:
    if not folder.exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=4096, tie_word_embeddings=True)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def write_gguf(name: str, path: Path) -> None:
    """Only for timing: there is no tokenizer, and the rotary pairs are not in llama.cpp's order."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    for field, value in {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
    }.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():
        own = f"{names.get_name(key.removesuffix('.weight'))}.weight"
        if weight.dim() == 1:
            writer.add_tensor(own, weight.float().numpy())
        else:
            writer.add_tensor(own, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(name: str, precision: str, folder: Path) -> Path:
    source, path = folder / "bf16.gguf", folder / f"{precision}.gguf"
    if not source.exists():
        write_gguf(name, source)
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[precision]
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
            raise SystemExit("llama.cpp could not quantise the model.")
    return path


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._contexts = []
        for flash_attention in (0, 1):
            settings = llama_cpp.llama_context_default_params()
            settings.n_ctx, settings.flash_attn_type = CONTEXT, flash_attention
            settings.n_threads = settings.n_threads_batch = threads
            self._contexts.append(llama_cpp.llama_init_from_model(self._model, settings))

    def _read(self, context: Any, length: int, calls: int) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens = (llama_cpp.llama_token * length)(*range(100, 100 + length))
        for _ in range(calls):
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, length)):
                raise SystemExit("llama.cpp could not decode.")

    def rate(self, length: int, calls: int = 1) -> float:
        """With the faster of its two kinds of attention."""
        runs = (functools.partial(self._read, context, length, calls) for context in self._contexts)
        return length * calls / min(map(paired.seconds, runs))

    def close(self) -> None:
        for context in self._contexts:
            llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(self._model)


def token_times(program: Any, rows: int, length: int, count: int) -> list[float]:
    """When it started, and when each token came. The prompts are new each time, so the cache holds none of them."""
    prompts, times = np.random.default_rng().integers(100, 1000, (rows, length)), [time.perf_counter()]
    torchkiln.generate(
        program, prompts, count, temperature=0, eos_token_id=[], callback=lambda *_: times.append(time.perf_counter())
    )
    return times


def reading_rate(program: Any, length: int) -> float:
    start, end = token_times(program, 1, length, 1)
    return length / (end - start)


def writing_rate(program: Any, rows: int) -> float:
    times = token_times(program, rows, 1, NEW_TOKENS + 1)
    return rows * NEW_TOKENS / (times[-1] - times[rows])


def race(name: str, precision: str, folder: Path, options: argparse.Namespace) -> None:
    path = folder / f"{precision}.kiln"
    if not path.exists():
        torchkiln.compile(f"hf:{name}", precision=precision, cache_length=CONTEXT, verify=False).save(path)
    program = torchkiln.load(path, threads=options.threads)
    peer = LlamaCpp(gguf_file(name, precision, folder), options.threads)
    token_times(program, 1, 32, 2)
    peer.rate(32)

    def cell(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> str:
        rates = [(ours(), theirs()) for _ in range(rounds)]
        ratio = statistics.median(own / other for own, other in rates)
        return f"{ratio:.2f} ({statistics.median(own for own, _ in rates):.0f})"

    one_row = functools.partial(writing_rate, program, 1)
    cells = [cell(one_row, functools.partial(peer.rate, 1, NEW_TOKENS), options.rounds)]
    for length, rounds in zip(PROMPTS, (options.rounds, options.long_rounds), strict=True):
        ours, theirs = functools.partial(reading_rate, program, length), functools.partial(peer.rate, length)
        cells.append(cell(ours, theirs, rounds) if rounds else "")
    cells.append(cell(functools.partial(writing_rate, program, ROWS), one_row, max(options.long_rounds, 1)))
    print(f"| {Path(name).name} | {precision} | {' | '.join(cells)} |", flush=True)
    peer.close()


@torch.no_grad()
def divergences(name: str) -> None:
    """On Python's own manual. Calibration and scoring share no paragraph."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    topics = sorted(set(pydoc_data.topics.topics.values()))
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for topic in topics for part in topic.split("\n\n")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    calibration, scored = (
        tokenizer("\n".join(paragraphs[half::2]), return_tensors="pt", verbose=False)
        .input_ids[0, :2048]
        .view(-1, 1, 512)
        for half in (0, 1)
    )

    def log_probabilities(run: Any) -> Any:
        return torch.cat([run(tokens).logits[0] for tokens in scored]).log_softmax(-1)

    exact, plain = log_probabilities(model), torchkiln.compile(model, cache_length=0, verify=False)
    runs = {"Kiln int8": plain.with_precision("int8"), "Kiln int4": plain.with_precision("int4")}
    runs["Kiln int4, calibrated"] = plain.with_precision("int4", list(calibration))
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        kind = gguf.GGMLQuantizationType.Q4_0
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    for label, run in (runs | {"Q4_0's weights": model}).items():
        divergence = (exact.exp() * (exact - log_probabilities(run))).sum(-1).mean()
        print(f"{label}: KL divergence {divergence:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct", SEEDED])
    parser.add_argument("--precisions", nargs="*", default=list(FILE_TYPES))
    parser.add_argument("--divergence", action="store_true", help="measure that, and not the speed")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="for the long prompt and the batch")
    parser.add_argument("--keep", type=Path, help="a folder for the converted models, to reuse them")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.divergence:
        divergences(options.models[0])
        return
    print(f"| Model | Precision | Decoding | Prompt of {PROMPTS[0]} | Of {PROMPTS[1]} | {ROWS} rows over one |")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(options.keep or scratch) / Path(name).name
            folder.mkdir(parents=True, exist_ok=True)
            source = seeded_llama(folder / SEEDED) if name == SEEDED else name
            for precision in options.precisions:
                race(source, precision, folder, options)


if __name__ == "__main__":
    main()
