"""The folder of results, and the archive that it travels in.

    STEP.json, sweeps.jsonl      traces with their measured times, and operators' timings: what is fitted to
    profiles/FAMILY/STEP.json.gz a profiler file of each of those steps
    set-aside/                   the same for the steps that are only scored, and every step's operator timings
    records/                     the machine, the stages' logs, each step's samples and memory, power and clocks

Only the top level is read by `steptime learn`.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from accuracy import SET_ASIDE_FOLDER, SET_ASIDE_SUITE, share_of

SET_ASIDE_BELOW = 0.25  # the hash below which a third of the first 45 steps fell
MOST_BYTES = 15 << 20  # some rentals hand back no file above 16 MiB


def is_set_aside(step: str) -> bool:
    """By the name alone, so that the choice is made before any measurement, and new steps move no old ones."""
    return share_of(step) < SET_ASIDE_BELOW


def family_of(step: str) -> str:
    return step.partition("-")[0]


def write_whole(path: Path, content: bytes) -> None:
    """A process that is killed leaves no half of a file, which a later run would take for a result."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_bytes(content)
    draft.replace(path)


def write_json(path: Path, document: Any) -> None:
    write_whole(path, json.dumps(document).encode())


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.records = folder / "records"
        self.sweep_timings = folder / "sweeps.jsonl"
        self.step_timings = folder / SET_ASIDE_FOLDER / "operators.jsonl"
        for needed in self.records, self.step_timings.parent:
            needed.mkdir(parents=True, exist_ok=True)

    def _home_of(self, step: str) -> Path:
        return self.folder / SET_ASIDE_FOLDER if is_set_aside(step) else self.folder

    def trace(self, step: str) -> Path:
        return self._home_of(step) / f"{step}.json"

    def profile(self, step: str) -> Path:
        return self._home_of(step) / "profiles" / family_of(step) / f"{step}.json.gz"

    def record(self, step: str) -> Path:
        return self.records / "steps" / f"{step}.json"

    def measured_steps(self) -> list[str]:
        return sorted(path.stem for path in self.records.glob("steps/*.json"))

    def add_traces(self, traces: Path) -> None:
        """Gives each step that has been both traced and measured its trace, with the time in it."""
        for step in self.measured_steps():
            if not (traces / f"{step}.json").exists() or self.trace(step).exists():
                continue
            trace = json.loads((traces / f"{step}.json").read_bytes())
            labels = {"name": step, "family": family_of(step)}
            if is_set_aside(step):
                labels["suite"] = SET_ASIDE_SUITE
            step_ms = json.loads(self.record(step).read_bytes())["step_ms"]
            trace["measured"] = [{"gpu": trace["gpu"]["id"], "step_ms": step_ms, "labels": labels}]
            write_json(self.trace(step), trace)

    def unpack(self, archive: Path) -> None:
        for volume in archive, *filter(Path.exists, [_overflow_of(archive)]):
            with zipfile.ZipFile(volume) as packed:
                packed.extractall(self.folder)

    def pack(self, archive: Path, most_bytes: int = MOST_BYTES) -> None:
        """Where the archive would be too large, its largest profiles go into a second one."""
        files = sorted(path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".part")
        profiles = sorted((path for path in files if path.suffix == ".gz"), key=lambda path: path.stat().st_size)
        first, second = io.BytesIO(), io.BytesIO()
        with zipfile.ZipFile(first, "w") as packed, zipfile.ZipFile(second, "w") as overflow:
            for path in files:
                if path not in profiles:
                    packed.write(path, path.relative_to(self.folder), zipfile.ZIP_DEFLATED)
            for path in profiles:
                has_room = first.tell() + path.stat().st_size <= most_bytes
                (packed if has_room else overflow).write(path, path.relative_to(self.folder))
        if overflow.namelist():
            write_whole(_overflow_of(archive), second.getvalue())
        write_whole(archive, first.getvalue())


def _overflow_of(archive: Path) -> Path:
    return archive.with_name(f"{archive.stem}-more-profiles.zip")
