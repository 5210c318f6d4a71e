"""What has been measured on one CPU, kept from one run to the next."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.race import Race, Result


@dataclass
class Measurement:
    date: str
    versions: dict[str, str]
    race: Race


@dataclass
class Results:
    # The CPU, its instruction set and the number of threads.
    machine: str
    # By section, and then by case.
    sections: dict[str, dict[str, Measurement]] = field(default_factory=dict)
    # What the figures cannot say for themselves, such as how a peer was built.
    note: str = ""

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path, machine: str) -> "Results":
        """Empty if there is no such file."""
        if not path.exists():
            return cls(machine)
        saved = json.loads(path.read_text())
        if saved["machine"] != machine:
            raise SystemExit(
                f"{path} is from {saved['machine']}, but this is {machine}. Measure every section, or delete that file."
            )
        for cases in saved["sections"].values():
            for case, entry in cases.items():
                race = {name: Result(**result) for name, result in entry.pop("race").items()}
                cases[case] = Measurement(**entry, race=race)
        return cls(**saved)
