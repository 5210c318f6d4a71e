"""The page's sections, in its order, by the names that the command takes."""

from benchmarks.sections import (
    calls,
    exports,
    fine_tuning,
    inference,
    language,
    layers,
    memory,
    precision,
    speech,
    text,
    torch_compile,
    training,
)

SECTIONS = {
    "inference": inference.SECTION,
    "precision": precision.SECTION,
    "language": language.SECTION,
    "training": training.SECTION,
    "fine-tuning": fine_tuning.SECTION,
    "memory": memory.SECTION,
    "text": text.SECTION,
    "layers": layers.SECTION,
    "speech": speech.SECTION,
    "exports": exports.SECTION,
    "torch-compile": torch_compile.SECTION,
    "calls": calls.SECTION,
}
