"""How a checkpoint trains, and how far it has come."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torchkiln.cli import resuming, terminal
from torchkiln.cli.inspecting.summaries import counted
from torchkiln.errors import FileError
from torchkiln.training.optimizers import kind_of
from torchkiln.training.trainer import Trainer


def _epochs(trainer: Trainer) -> int | None:
    with contextlib.suppress(FileError):  # the user's own note under that key
        if type(epochs := resuming.progress_of(trainer).get("epochs")) is int:
            return epochs
    return None


def facts_of(trainer: Trainer) -> dict[str, Any]:
    core = trainer._core
    optimizer, flags, state = core.optimizer(), core.requires_grad(), core.optimizer_state()
    moments = {key: value for key, value in state.items() if key[1] != "step"}
    trained = [value for name, value in core.state_dict(with_frozen=False).items() if flags.get(name)]
    return {
        "steps": trainer.steps_taken,
        "optimizer_steps": max((int(value) for (_, role), value in state.items() if role == "step"), default=None),
        "epochs": _epochs(trainer),
        "optimizer": kind_of(optimizer),
        "learning_rates": [group.learning_rate for group in optimizer.groups],
        "weight_decays": [group.weight_decay for group in optimizer.groups],
        "accumulation_steps": optimizer.accumulation_steps,
        "trained_tensors": sum(flags.values()),
        "trained_values": sum(value.size for value in trained),
        "frozen_tensors": len(flags) - sum(flags.values()),
        "optimizer_roles": sorted({role for _, role in moments}),
        "optimizer_tensors": len(moments),
        "optimizer_bytes": sum(value.nbytes for value in moments.values()),
    }


def _steps_text(facts: Mapping[str, Any]) -> str:
    if facts["steps"] is not None:
        return f"{facts['steps']:,}"
    # An earlier release kept no count, but most optimisers do.
    return (
        f"not recorded, but its optimiser has made {updates:,}"
        if (updates := facts["optimizer_steps"])
        else "not recorded"
    )


def _optimizer_text(facts: Mapping[str, Any]) -> str:
    if facts["optimizer"] == "external":
        return "it ran in PyTorch, and is not in the file"
    rates, decays = (
        " and ".join(f"{x:g}" for x in dict.fromkeys(facts[key])) for key in ("learning_rates", "weight_decays")
    )
    every = f", an update every {facts['accumulation_steps']} steps" * (facts["accumulation_steps"] > 1)
    return f"{facts['optimizer']}, learning rate {rates}, weight decay {decays}{every}"


def lines_of(facts: Mapping[str, Any]) -> Iterator[str]:
    epochs = f" ({counted(facts['epochs'], 'whole epoch')})" if facts["epochs"] is not None else ""
    yield f"steps taken: {_steps_text(facts)}{epochs}"
    yield f"optimiser: {_optimizer_text(facts)}"
    if facts["optimizer_tensors"]:
        count, size = counted(facts["optimizer_tensors"], "tensor"), terminal.size_text(facts["optimizer_bytes"])
        yield f"optimiser's state: {count}, {size} ({', '.join(facts['optimizer_roles'])})"
    frozen = f"; {counted(facts['frozen_tensors'], 'other')} frozen" * bool(facts["frozen_tensors"])
    values, tensors = counted(facts["trained_values"], "parameter"), counted(facts["trained_tensors"], "tensor")
    yield f"trains: {values} in {tensors}{frozen}"
