"""What a program keeps of a hub model's tokenizer and feature extractor, so that it takes text and sound by itself."""

import dataclasses
from typing import Any

from torchkiln.data import sound_formats, text
from torchkiln.data.preparation import SOUND_INPUTS, UNKNOWN_EXTRACTOR, UNKNOWN_TOKENIZER
from torchkiln.models import hub_inputs
from torchkiln.models.hub_files import Repository

_TRIAL_TEXTS = (' A Kiln\'s  1,200 °C:\n"très" hot 窯 ', "It gets very hot.")


def _ctc_labels(model: Any, tokenizer: Any) -> list[str]:
    pieces = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
    spoken = {tokenizer.pad_token: "", getattr(tokenizer, "word_delimiter_token", None): " "}
    return [spoken.get(piece, piece) or "" for piece in pieces]


def _is_all_data(tokenizer: Any) -> bool:
    """Whether the `tokenizers` package does all of its work."""
    try:
        core, expected = tokenizer.backend_tokenizer, [tokenizer(each)["input_ids"] for each in _TRIAL_TEXTS]
        return bool(core.to_str()) and [core.encode(each).ids for each in _TRIAL_TEXTS] == expected
    except Exception:  # it has no such core, a part of that is in Python, or it wants more than text
        return False


def metadata_of(model: Any, repository: Repository | None, tokenizer: Any) -> dict[str, str]:
    """`tokenizer` is that of the model's input, if it takes text."""
    if tokenizer is not None and not _is_all_data(tokenizer):
        return {UNKNOWN_TOKENIZER: type(tokenizer).__name__}
    is_ctc = type(model).__name__.endswith("ForCTC")
    if model.main_input_name != "input_ids" and (is_ctc or model.can_generate()):
        tokenizer = hub_inputs.processor("AutoTokenizer", repository)
        tokenizer = tokenizer if tokenizer is not None and tokenizer.vocab_size > 4 else None  # as for a folder without
    no_timestamps = getattr(getattr(model, "generation_config", None), "no_timestamps_token_id", None)
    metadata = text.as_metadata(tokenizer, no_timestamps and no_timestamps + 1)
    if model.main_input_name not in SOUND_INPUTS:
        return metadata
    extractor = hub_inputs.processor("AutoFeatureExtractor", repository)
    form = sound_formats.of_extractor(extractor) if extractor is not None else None
    if extractor is not None and form is None:
        metadata[UNKNOWN_EXTRACTOR] = type(extractor).__name__
    if form and is_ctc and tokenizer is not None:
        form = dataclasses.replace(form, labels=_ctc_labels(model, tokenizer))
    return metadata | sound_formats.as_metadata(form)
