"""Every precision on pretrained classifiers, and int8 against the peers' quantisers."""

import functools
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchkiln
from torchkiln import models
from torchkiln.precision import INT4_RTOL, INT8_RTOL

from benchmarks import cases, hub, runtimes
from benchmarks.cache import Prepared, recipe
from benchmarks.race import FLOAT32_TOLERANCE, Contender, Race, Result, Settings, Trial
from benchmarks.report import Races, Report, cell, contenders_in, file_megabytes
from benchmarks.section import Section

_MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "mobilenet_v2": "timm/mobilenetv2_100.ra_in1k",
    "vit_tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "DistilBERT": hub.DISTILBERT,
}
_CALIBRATED, _SCORED, _TOKENS = 8, 16, 128
_FLOAT32, _INT8, _OPENVINO = "Kiln fp32", "Kiln int8, calibrated", "OpenVINO at its default precision"
_TOLERANCES = {
    "fp32": FLOAT32_TOLERANCE,
    "bf16x3": 1e-3,
    "bf16": 0.05,
    "fp16": 0.01,
    "int8": INT8_RTOL,
    "int4": INT4_RTOL,
}


@recipe
def samples(folder: Path, name: str, revision: str) -> None:
    """The module, its inputs, and what eager gives for those that are scored."""
    named = models.open_model(f"hf:{name}")
    calibration, scored = (
        hub.passages(named.tokenizer, purpose, count, _TOKENS)
        if named.tokenizer
        else hub.crops(named.preprocess, purpose, count)
        for purpose, count in (("calibration", _CALIBRATED), ("scoring", _SCORED))
    )
    model = hub.FirstResult(named.module).eval()
    with torch.no_grad():
        expected = np.concatenate([model(torch.from_numpy(batch))[0] for batch in scored])
    np.savez(folder / "samples.npz", calibration=calibration, scored=scored, expected=expected)
    cases.save_model(folder, model)


def _batches(source: Prepared, purpose: str = "calibration") -> list[Any]:
    return list(np.load(source.file("samples.npz"))[purpose])


def _example(source: Prepared) -> tuple[Any]:
    return (torch.from_numpy(_batches(source)[0]),)


@recipe
def compiled(folder: Path, source: Prepared) -> None:
    torchkiln.compile(cases.model_of(source), _example(source), verify=False).save(folder / "model.kiln")


@recipe
def calibrated(folder: Path, program: Prepared, source: Prepared, suffix: str) -> None:
    torchkiln.export(program.file(), folder / f"model{suffix}", precision="int8", calibration=_batches(source))


@recipe
def stock_onnx(folder: Path, source: Prepared) -> None:
    torch.onnx.export(cases.model_of(source), _example(source), folder / "model.onnx", input_names=["x"])


@recipe
def quantized_onnx(folder: Path, plain: Prepared, source: Prepared, only_products: bool) -> None:
    """Quantising every operator is usually the faster, and quantising only the products the more accurate."""
    import onnx
    from onnxruntime import disable_telemetry_events, quantization

    disable_telemetry_events()
    feeds, cpu = iter([{"x": batch} for batch in _batches(source)]), torch.cpu.get_capabilities()
    quantization.quantize_static(
        onnx.load(plain.file()),
        folder / "model.onnx",
        types.SimpleNamespace(get_next=functools.partial(next, feeds, None)),
        op_types_to_quantize=["Conv", "Gemm", "MatMul"] if only_products else None,
        per_channel=True,
        # Its manual asks for this on x86 without VNNI, where the full range saturates.
        reduce_range=cpu["architecture"] == "x86_64" and not (cpu["avx512_vnni"] or cpu["avx_vnni"]),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


@recipe
def quantized_pte(folder: Path, source: Prepared) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    program = torch.export.export(cases.model_of(source), _example(source))
    model = prepare_pt2e(program.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    with torch.no_grad():
        for batch in _batches(source):
            model(torch.from_numpy(batch))
    program = torch.export.export(convert_pt2e(model), _example(source))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (folder / "model.pte").write_bytes(lowered.to_executorch().buffer)


@recipe
def scores(folder: Path, open_file: runtimes.Open, model: Prepared, source: Prepared) -> dict[str, float]:
    run, expected = open_file(model.file(), 1), np.array(_batches(source, "expected"))
    got = np.concatenate([np.array(run(batch)[0]) for batch in _batches(source, "scored")])
    return {
        "error": float(np.linalg.norm(got - expected) / np.linalg.norm(expected)),
        "agreement": float(np.mean(got.argmax(1) == expected.argmax(1))),
        "bytes": sum(file.stat().st_size for file in model.folder.glob("model.*")),
    }


def contenders(label: str, settings: Settings) -> dict[str, Contender]:
    source = samples(_MODELS[label], hub.revision(_MODELS[label]))

    def contender(open_file: runtimes.Open, model: Prepared, precision: str = "int8") -> Contender:
        scored = scores(open_file, model, source)

        def trial() -> Trial:
            facts = scored.value
            work = functools.partial(open_file(model.file(), settings.threads), _batches(source, "scored")[0])
            work()
            return Trial(work, facts["error"], facts["error"] <= _TOLERANCES[precision], facts)

        return trial

    program, plain = compiled(source), stock_onnx(source)
    found = {_FLOAT32: contender(runtimes.kiln, program, "fp32")}
    for precision in [*["bf16x3"] * ("amx" in torchkiln.instruction_sets()), "bf16", "fp16", "int4", "int8"]:
        found[f"Kiln {precision}"] = contender(runtimes.kiln, cases.reduced(program, precision), precision)
    found[_INT8] = contender(runtimes.kiln, calibrated(program, source, ".kiln"))
    for peer, open_file in (("ONNX Runtime", runtimes.onnxruntime), ("OpenVINO", runtimes.openvino)):
        found[f"{peer} int8, all operators"] = contender(open_file, quantized_onnx(plain, source, False))
        found[f"{peer} int8, products only"] = contender(open_file, quantized_onnx(plain, source, True))
        found[f"{peer} on Kiln's int8 file"] = contender(open_file, calibrated(program, source, ".onnx"))
    found["ExecuTorch on Kiln's int8 file"] = contender(runtimes.executorch, calibrated(program, source, ".pte"))
    if settings.slow_peers:
        found["ExecuTorch int8, by PT2E"] = contender(runtimes.executorch, quantized_pte(source))
    return found | {_OPENVINO: contender(runtimes.openvino_default, plain, "bf16")}


def _accuracy(result: Result) -> str:
    return f"{100 * result.error:.{2 if result.error < 0.1 else 0}f}%, {result.facts['agreement']:.0%}"


def report(page: Report, races: Races) -> None:
    page.text(f"""Pretrained classifiers, calibrated on {_CALIBRATED} inputs and scored against float32 eager on
        {_SCORED} others: crops of scikit-image's photographs, or {_TOKENS} tokens of Python's manual. Kiln's rules for
        int8 were tuned with such inputs in view, so expect somewhat more error on others. Each cell is the speed-up
        over Kiln in float32, and the file's size.""")
    forms = [name for name in contenders_in(races) if name.startswith("Kiln")]

    def speed_and_size(form: str, case: str, race: Race) -> str:
        lead = "1.00" if form == _FLOAT32 else page.lead(f"{case}, {form}", race, form, [_FLOAT32])
        return cell(race, form, lambda result: f"{lead}, {file_megabytes(result)} MB".removeprefix("wrong, "))

    page.table(["Form", *races], ([form, *(speed_and_size(form, *pair) for pair in races.items())] for form in forms))
    page.text("""On a CPU with no bfloat16 products, 16-bit weights are widened in cache, so they save time only where a
        model waits on memory. int4 is for linear layers: convolutions get 8 bits.""")
    if "Kiln bf16x3" not in forms:
        page.text("`bf16x3` is not measured, since it is float32 on a CPU without AMX.")
    page.text(f"""The logits' relative RMS error, and the share of inputs that keep their top class. An int8 form counts
        as wrong above {INT8_RTOL:.0%}, and int4 above {INT4_RTOL:.0%}. The peers' own int8 files are from ONNX
        Runtime's static quantiser, with weights per channel and with `reduce_range` on x86 without VNNI, where their
        byte products can saturate. OpenVINO's own quantiser, NNCF, is not in the race.""")
    page.grid("Form", races, _accuracy)
    page.text("""Calibrated int8 against the fastest right peer, at any precision and on any file, and bf16 against
        OpenVINO's default, which is 16 bits where the CPU has products for that.""")
    leads = {case: page.lead(f"{case}, {_INT8}", race, _INT8) for case, race in races.items()}
    rows = []
    for case, race in races.items():
        rows.append([case, *leads[case].cells(), str(page.lead(f"{case}, Kiln bf16", race, "Kiln bf16", [_OPENVINO]))])
        quantized = [name for name in race if "int8," in name and not name.startswith("Kiln")]
        if race[_INT8].status == "ok":
            page.accuracy_lead(f"{case}, {_INT8}", race, _INT8, quantized)
    page.table(["Model", "int8", "Fastest right peer", "bf16"], [*rows, page.mean(leads, "Inference, int8")])
    page.text("The milliseconds of every form:")
    page.grid("Form", races)
    page.slow_peers(races, {"ExecuTorch int8, by PT2E": "ExecuTorch's own quantiser"})


SECTION = Section("Reduced precision", list(_MODELS), contenders, report, 5, runtimes.MODULES)
