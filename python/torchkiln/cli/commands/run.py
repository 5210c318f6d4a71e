"""Run a model, and optionally check it against PyTorch or profile it."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import defaults
from torchkiln._arrays import Array
from torchkiln.cli import (
    check,
    compiling,
    generating,
    inputs,
    model_options,
    profiling,
    program_cache,
    terminal,
    timing,
)
from torchkiln.data import images, random_inputs, sound_formats, tensor_files, text
from torchkiln.data.labels import SCORING_KEY
from torchkiln.errors import InputError
from torchkiln.program import CompiledMethod, Program
from torchkiln.verify.arrays import as_numpy

_TOP_CLASSES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser)
    model_options.add_shape_argument(parser)
    model_options.add_method_argument(parser)
    model_options.add_precision_arguments(parser)
    parser.add_argument(
        "--input",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, .npz or .safetensors file, or pictures or sounds for a model that takes them "
        "(default: seeded random inputs)",
    )
    parser.add_argument(
        "--text", action="append", default=[], help="for an hf: model's tokenizer to read; several make a batch"
    )
    parser.add_argument(
        "--text-pair", action="append", default=[], metavar="TEXT", help="the second text of a pair, as for a reranker"
    )
    parser.add_argument("--truncate", action="store_true", help="cut a --text that is too long for the model")
    parser.add_argument("--prompt-name", metavar="NAME", help="one of a sentence-transformers model's prompts")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="write the results to a .npy, .npz or .safetensors file"
    )
    parser.add_argument("--check", action="store_true", help="compare with PyTorch, and show its time too")
    profiling.add_arguments(parser)
    model_options.add_engine_arguments(parser)
    parser.add_argument("--low-memory", action="store_true", help="keep no Winograd transforms of weights; slower")
    group = generating.add_arguments(parser)
    group.add_argument("--raw", action="store_true", help="continue --text as it is, without the chat template")
    group.add_argument("--language", metavar="NAME", help="of the speech, such as german or de (default: detect it)")
    group.add_argument("--translate", action="store_true", help="turn the speech into English text")
    group.add_argument("--timestamps", action="store_true", help="show when each part of the speech starts and ends")


def _first_inputs(found: compiling.CompiledModel, method: CompiledMethod) -> list[Array]:
    if found.example is not None:
        from torchkiln.capture.tracing import example_call

        return [as_numpy(tensor) for tensor in method.signature.flatten(*example_call(found.example))]
    names = [spec.name for spec in method.inputs]
    if not found.given:
        return random_inputs.made_up_inputs(method, random_inputs.typical_sizes(method), np.random.default_rng(0))
    given = defaults.filled_in(found.given, method.signature.defaults, method.inputs)
    if set(given) != set(names):
        raise InputError(f"{method.name}() takes {', '.join(names)}, but --input gave {', '.join(found.given)}.")
    return [given[name] for name in names]


def _calls_for(method: CompiledMethod, arrays: list[Array], count: int) -> list[list[Array]]:
    """A program for a batch of one takes `count` pictures, texts or sounds in turn."""
    is_single = all(spec.shape[:1] == (1,) for spec in (*method.inputs, *method.outputs))
    if count > 1 and is_single and all(array.shape[:1] == (count,) for array in arrays):
        return [[array[index : index + 1] for array in arrays] for index in range(count)]
    return [arrays]


def _show_result(name: str, result: Array) -> None:
    head = f"{name}: {result.dtype}{list(result.shape)}"
    if result.size <= 8:
        terminal.say(f"{head} = {np.array2string(result.ravel(), precision=5, separator=', ')}")
    else:
        terminal.say(f"{head}, from {result.min():.4g} to {result.max():.4g}")


def _show_classes(logits: Array, classes: Sequence[str], samples: Sequence[str], scoring: str) -> None:
    for sample, row in zip(samples, logits.astype(np.float64), strict=True):
        chances = np.exp(-np.logaddexp(0, -row) if scoring == "sigmoid" else row - np.logaddexp.reduce(row))
        terminal.say(sample)
        for index in np.argsort(-row, kind="stable")[:_TOP_CLASSES]:
            score = f"{row[index]:6.4g}" if scoring == "none" else f"{chances[index]:6.1%}"
            terminal.say(f"  {score}  {classes[index]}")


def _show_tags(program: Program, logits: Array, given: Mapping[str, Array], texts: Sequence[str]) -> None:
    """The likeliest label of each token, if that is what the results are."""
    tokens, labels = given.get("input_ids"), program.labels
    if tokens is None or not labels or logits.shape != (len(texts), tokens.shape[-1], len(labels)):
        return
    tokenizer, mask = text.Tokenizer(program.metadata), given.get("attention_mask", np.ones_like(tokens))
    for sample, row, tags, kept in zip(texts, tokens, logits.argmax(-1), mask != 0, strict=True):
        terminal.say(sample)
        for token, tag in zip(row[kept], tags[kept], strict=True):
            terminal.say(f"  {tokenizer.piece(int(token)):16} {labels[tag]}")


def _generation_flags(options: argparse.Namespace, has_sound: bool) -> list[str]:
    """Those that were given. Each must have something to work on."""
    general = list(generating.given_options(options))
    for_speech = [name for name in ("language", "translate", "timestamps") if getattr(options, name)]
    if general and not (options.text or has_sound):
        raise InputError(f"{generating.flag_of(general[0])} needs a --text to continue, or a sound file as --input.")
    if for_speech and not has_sound:
        raise InputError(f"--{for_speech[0]} needs a sound file as --input.")
    for name in ("raw", "text_pair", "truncate", "prompt_name"):
        if getattr(options, name) and not options.text:
            raise InputError(f"{generating.flag_of(name)} needs a --text.")
    return general + for_speech + ["raw"] * options.raw


def _show_generation(program: Program, options: argparse.Namespace, sounds: Sequence[Path]) -> None:
    settings: dict[str, Any] = generating.given_options(options)
    if len(sounds) < len(options.input) or (sounds and options.text):
        raise InputError("To generate, give either --text or sound files, and no other --input.")
    if options.text_pair or options.truncate or options.prompt_name:
        raise InputError("--text-pair, --truncate and --prompt-name do not apply to generating.")
    if not sounds:
        return generating.show_texts(program, options.text, settings, options.raw)
    settings |= {"language": options.language} if options.language else {}
    settings |= {"task": "translate"} if options.translate else {}
    return generating.show_transcripts(program, sounds, settings, options.timestamps)


def _show_ctc_transcripts(program: Program, logits: Array, sounds: Sequence[Path]) -> None:
    form = sound_formats.from_metadata(program.metadata)
    if form and logits.ndim == 3 and (len(logits), logits.shape[2]) == (len(sounds), len(form.labels)):
        for path, row in zip(sounds, logits, strict=True):
            terminal.say(f"{path}\n  {form.transcript(row)}")


def execute(options: argparse.Namespace) -> None:
    if options.output:
        tensor_files.check_writable(options.output, 1)
    sounds = inputs.sounds_among(options.input)
    flags = _generation_flags(options, bool(sounds))
    examines = options.check or options.profile or options.trace or options.output or options.method != "forward"
    only_prompts = (options.text or sounds) and len(sounds) == len(options.input) and not examines
    found = (
        program_cache.compile_to_generate(options) if only_prompts else compiling.compile_model(options, bool(flags))
    )
    if flags or (only_prompts and generating.is_language_model(found.program)):
        _show_generation(found.program, options, sounds)
        if not examines:
            return
    method = found.program.clone().method(options.method)
    pictures = [str(path) for _, path in map(inputs.split_option, options.input) if images.is_image(path)]
    texts = [each if isinstance(each, str) else " | ".join(each) for each in inputs.texts_of(options)]
    samples = pictures or texts or list(map(str, sounds))
    arrays, *_ = calls = _calls_for(method, _first_inputs(found, method), len(samples))
    with terminal.working("Running"):
        parts = [method.run_flat([array.copy() for array in call]) for call in calls]
    results = parts[0] if len(parts) == 1 else [np.concatenate(rows) for rows in zip(*parts, strict=True)]
    named_results = dict(zip((spec.name for spec in method.outputs), results, strict=True))
    for name, result in named_results.items():
        _show_result(name, result)
    if sounds:
        _show_ctc_transcripts(found.program, results[0], sounds)
    if samples and (labels := found.program.labels) and results[0].shape == (len(samples), len(labels)):
        _show_classes(results[0], labels, samples, found.program.metadata.get(SCORING_KEY, "softmax"))
    if texts and len(calls) == 1 and text.KEY in found.program.metadata:
        given = {spec.name: array for spec, array in zip(method.inputs, arrays, strict=True)}
        _show_tags(found.program, results[0], given, texts)
    if options.output:
        tensor_files.write_tensors(options.output, named_results)
    if options.check:
        check.check(found, options.method, arrays)
    timing.show_times(found, options.method, arrays, with_eager=options.check and found.named is not None)
    profiling.report(options, method, arrays)
