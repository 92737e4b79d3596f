"""The stages of a check. Each does what is left of its work, and returns whether all of it is now done."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from .archive import Results, write_json
from .catalogue import COMPILED_STEPS, EAGER_STEPS
from .children import started

# The first four keep the GPU busy for about ten minutes. The others spend more of their time compiling and starting.
STAGES = "steps", "sweeps", "step_operators", "calibrate", "compiled_steps", "examples", "tests"
EXAMPLES = "gpt", "cnn"
MOST_STARTS = 3  # of the child that measures steps, if it crashes
CALIBRATION_SECONDS = 45
CORES_FOR_EACH_TRACER = 4  # so that most cores stay idle, and the measured steps meet no busy host
STEPTIME = sys.executable, "-m", "steptime"
POWER_FIELDS = "timestamp,power.draw,power.limit,clocks.sm,clocks.mem,temperature.gpu,clocks_throttle_reasons.active"


def with_operators_of_all(traces: list[dict[str, Any]]) -> dict[str, Any]:
    """The first trace, listing the others' operators too, so that one start of the benchmark times them all."""
    first, *others = traces
    for trace in others:
        offset = len(first["tensors"])
        for operator in trace["operators"]:
            operator["outputs"] = [index + offset for index in operator["outputs"]]
            for argument in operator["arguments"]:
                if "tensors" in argument:
                    argument["tensors"] = [index + offset for index in argument["tensors"]]
                for item in argument.get("list", [argument.get("value")]):
                    if isinstance(item, dict) and "tensor" in item:
                        item["tensor"] += offset
        first["tensors"] += trace["tensors"]
        first["operators"] += trace["operators"]
    return first


class Stages(contextlib.ExitStack):
    """A stage raises TimeoutExpired at the deadline. What runs in the background ends with this context."""

    def __init__(self, results: Results, scratch: Path, deadline: float, match: str, step_seconds: float) -> None:
        super().__init__()
        self._results, self._scratch, self._deadline, self._step_seconds = results, scratch, deadline, step_seconds
        self._eager, self._compiled = (
            [name for name in steps if match in name] for steps in (EAGER_STEPS, COMPILED_STEPS)
        )
        self._tracers: list[subprocess.Popen[bytes]] = []
        self.traces = scratch / "traces"

    def _log(self, name: str) -> Path:
        return self._results.records / "logs" / f"{name}.txt"

    def _wait(self, child: subprocess.Popen[bytes]) -> bool:
        return child.wait(max(self._deadline - time.monotonic(), 0)) == 0

    def _run(self, log: str, *line: object) -> bool:
        with started(line, self._log(log)) as child:
            return self._wait(child)

    def start_logging_power(self) -> None:
        if shutil.which("nvidia-smi"):
            line = "env", "TZ=UTC", "nvidia-smi", f"--query-gpu=index,{POWER_FIELDS}", "--format=csv", "--loop-ms=250"
            self.enter_context(started(line, self._results.records / "power.csv"))

    def start_tracing(self, gpu: str, stages: list[str]) -> None:
        """Tracing needs no GPU, so it goes on while the first steps are measured."""
        steps = self._eager if {"steps", "step_operators"} & set(stages) else []
        if "compiled_steps" in stages:
            steps = steps + self._compiled
        names = [step for step in steps if not self._results.trace(step).exists()]
        if "sweeps" in stages:
            names.insert(0, "sweeps")
        self.traces.mkdir()
        count = min(max(len(os.sched_getaffinity(0)) // CORES_FOR_EACH_TRACER, 1), len(names))
        for first in range(count):
            line = sys.executable, "-m", "gpu_check.tracing", self.traces, gpu, *names[first::count]
            self._tracers.append(self.enter_context(started(line, self._log("tracing"))))

    def _finish_tracing(self) -> None:
        for tracer in self._tracers:
            self._wait(tracer)
        self._results.add_traces(self.traces)

    def _measure(self, steps: list[str]) -> bool:
        attempts = self._scratch / "attempts.txt"
        attempts.touch()
        results = self._results
        line = sys.executable, "-m", "gpu_check.measure_steps", results.folder, attempts, self._step_seconds, *steps
        for _ in range(MOST_STARTS):
            if self._run("steps", *line):
                break
        self._finish_tracing()
        return all(results.trace(step).exists() and results.profile(step).exists() for step in steps)

    def _time_operators(self, log: str, trace: Path, timings: Path) -> bool:
        options = "--estimator", "benchmark", "--device", "cuda", "--benchmarks", timings, "--timeout", 30
        return self._run(log, *STEPTIME, "estimate", trace, *options)

    def steps(self) -> bool:
        return self._measure(self._eager)

    def compiled_steps(self) -> bool:
        return self._measure(self._compiled)

    def sweeps(self) -> bool:
        self._finish_tracing()
        return self._time_operators("sweeps", self.traces / "sweeps.json", self._results.sweep_timings)

    def step_operators(self) -> bool:
        """So that the operator benchmark can be scored on the measured steps."""
        self._finish_tracing()
        paths = [path for step in self._eager if (path := self._results.trace(step)).exists()]
        if not paths:
            return False
        every = self._scratch / "operators.json"
        write_json(every, with_operators_of_all([json.loads(path.read_bytes()) for path in paths]))
        return self._time_operators("step_operators", every, self._results.step_timings) and len(paths) == len(
            self._eager
        )

    def calibrate(self) -> bool:
        device = self._results.records / "device.json"
        return self._run("calibrate", *STEPTIME, "calibrate", "--seconds", CALIBRATION_SECONDS, "-o", device)

    def examples(self) -> bool:
        """`steptime compare`, as a user would run it."""
        reports = {example: self._results.records / f"compare-{example}.json" for example in EXAMPLES}
        for example, report in reports.items():
            kept = "--json", report, "--profile", report.with_name(f"profile-{example}.json")
            if not report.exists():
                self._run("examples", *STEPTIME, "compare", f"examples/{example}.py", *kept)
        return all(report.exists() for report in reports.values())

    def tests(self) -> bool:
        return self._run("tests", sys.executable, "tests/python/test_real_devices.py", "-v", "OnGpu")
