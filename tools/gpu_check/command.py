"""Measures steps and operators on this machine's GPU, with no network, and then checks steptime's commands there.

The results are one archive, which is written again after every stage. A run that finds its archive does what is left.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

from . import ROOT, carried
from .archive import Results, write_json
from .machine import LIBRARIES_DO_NOT_LOAD
from .score import score_table
from .stages import STAGES, Stages


def _say(message: str) -> None:
    print(f"gpu-check: {message}", file=sys.stderr, flush=True)


def _describe_machine(scratch: Path) -> dict[str, Any]:
    """Builds only what was not carried here, or does not load."""
    if not carried.core_runs():
        _say("building steptime, since no build that runs here was carried")
        carried.build_core()
    for cache in carried.CACHE, scratch / "cache":
        if carried.CACHE.exists():  # with nothing carried, the usual cache serves
            os.environ["STEPTIME_CACHE"] = str(cache)
        done = subprocess.run([sys.executable, "-m", "gpu_check.machine"], stdout=subprocess.PIPE)
        if done.returncode != LIBRARIES_DO_NOT_LOAD:
            break
    if done.returncode != 0:
        sys.exit(2)  # the child has said why
    machine: dict[str, Any] = json.loads(done.stdout)
    return machine


def archive_name(machine: dict[str, Any]) -> str:
    """A run on another board or other software begins an archive of its own, since their times must not be mixed."""
    versions = (f"{name} {version}" for name, version in machine["versions"].items() if name in ("torch", "driver"))
    return re.sub(r"[^a-z0-9.]+", "-", " ".join([machine["hardware"]["name"], *versions]).lower()) + ".zip"


def check(options: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether every chosen stage is done."""
    began = time.monotonic()
    machine = _describe_machine(scratch)
    options.output.mkdir(parents=True, exist_ok=True)
    archive, results = options.output / archive_name(machine), Results(scratch / "results")
    history_file = results.records / "runs.json"
    history: dict[str, Any] = {"format": "steptime-gpu-check", "version": 2, "done": [], "runs": []}
    if archive.exists():
        results.unpack(archive)
        history = json.loads(history_file.read_bytes())
    run: dict[str, Any] = {
        "began": time.time(),
        "machine": machine,
        "start_seconds": time.monotonic() - began,
        "stages": [],
    }
    history["runs"].append(run)
    left = [name for name in options.stages if name not in history["done"]]
    with Stages(results, scratch, began + options.seconds, options.match, options.step_seconds) as stages:
        stages.start_logging_power()
        stages.start_tracing(machine["hardware"]["name"], left)
        for name in list(left):
            stage_began = time.monotonic()
            try:
                outcome = "done" if getattr(stages, name)() else "incomplete"
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                outcome = "cut short"
            seconds = time.monotonic() - stage_began
            _say(f"{name}: {outcome} ({seconds:.0f} s)")
            run["stages"].append({"name": name, "outcome": outcome, "seconds": seconds})
            if outcome == "done":
                left.remove(name)
                if not options.match:
                    history["done"].append(name)
            results.add_traces(stages.traces)
            write_json(history_file, history)
            results.pack(archive)
            if outcome == "cut short":
                break
    print(f"The results are in {archive}.")
    if left:
        print(f"Not done: {', '.join(left)}. The archive's records/logs say why, and another run goes on from it.")
    return not left


def _stage_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(STAGES):
        raise argparse.ArgumentTypeError(f"there is no stage '{unknown.pop()}'; the stages are {','.join(STAGES)}")
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(), help="the folder for the archive")
    parser.add_argument("--seconds", type=float, default=580, help="the limit for this run")
    parser.add_argument("--stages", type=_stage_names, default=STAGES, help=f"default: {','.join(STAGES)}")
    parser.add_argument("--match", default="", help="measure only the steps with this in their names")
    parser.add_argument("--step-seconds", type=float, default=8, help="how long each step is timed")
    parser.add_argument("--prepare", action="store_true", help=carried.prepare.__doc__)
    parser.add_argument("--score", type=Path, metavar="ARCHIVE", help="print the errors on the steps set aside")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / "python"))
    paths = ROOT / "python", ROOT / "tools", os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # either way, what has been measured is kept
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if options.prepare:
                carried.prepare()
            elif options.score:
                results = Results(Path(scratch))
                results.unpack(options.score)
                print(*score_table(results), sep="\n")
            elif not check(options, Path(scratch)):
                sys.exit(1)
    except (OSError, ValueError, zipfile.BadZipFile, subprocess.CalledProcessError) as error:
        parser.exit(2, f"gpu-check: {error}\n")
