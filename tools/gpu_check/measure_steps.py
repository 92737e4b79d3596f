"""A child that times and profiles many steps, so that torch and CUDA's libraries are loaded once.

Arguments: RESULTS ATTEMPTS SECONDS STEP... It passes over what is done, and over what the file ATTEMPTS lists, so
that it can be started again after a crash.
"""

import gc
import gzip
import itertools
import math
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from .archive import Results, write_json, write_whole
from .steps import Step, build_step

WARM_UP_STEPS = 3
FEWEST_STEPS = 6
SECONDS_TO_HANG = 90  # for building, compiling and warming up one step


def _step_times(step: Step, count: int) -> list[float]:
    """In milliseconds. The marks are events, so the host may run ahead, as it does in training."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    marks[0].record()
    for mark in marks[1:]:
        step()
        mark.record()
    torch.cuda.synchronize()
    return [earlier.elapsed_time(later) for earlier, later in itertools.pairwise(marks)]


def _warm_up(step: Step, seconds: float) -> int:
    """Returns how many steps fill that time."""
    return math.ceil(1000 * seconds / _step_times(step, WARM_UP_STEPS)[-1])


def time_step(name: str, results: Results, seconds: float) -> None:
    began, left_over = time.time(), torch.cuda.memory_allocated()
    step = build_step(name)
    count = max(_warm_up(step, seconds), FEWEST_STEPS)
    torch.cuda.reset_peak_memory_stats()
    timing_began = time.time()
    times = _step_times(step, count)
    record = {
        "step_ms": statistics.median(times[count // 2 :]),  # by then the power limit has set the clock
        "steps_ms": [round(milliseconds, 4) for milliseconds in times],
        "set_up_seconds": timing_began - began,
        "timed_between": [timing_began, time.time()],  # Unix times, to find the step in power.csv
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "left_by_earlier_steps_bytes": left_over,
        "mem_get_info": torch.cuda.mem_get_info(),
    }
    write_json(results.record(name), record)
    print(f"{name}: {record['step_ms']:.3f} ms", flush=True)


def profile_step(name: str, results: Results, seconds: float) -> None:
    step = build_step(name)
    _step_times(step, _warm_up(step, seconds / 4))  # so that the clock is that of a busy GPU
    kinds = torch.profiler.ProfilerActivity
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA], schedule=schedule, record_shapes=True) as profiler:
        for _ in range(2):
            step()
            torch.cuda.synchronize()
            profiler.step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/profile.json")
        text = Path(folder, "profile.json").read_bytes()
    if b'"kernel"' not in text:
        raise RuntimeError("PyTorch's profiler recorded no kernels")
    write_whole(results.profile(name), gzip.compress(text, compresslevel=6))


def _release_memory() -> None:
    """So that each step's figures are those of a process of its own. It raises if a fault has ruined CUDA's context."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def main() -> None:
    folder, attempts, seconds, *names = sys.argv[1:]
    results = Results(Path(folder))
    attempted = Path(attempts).read_text().splitlines()
    gc.freeze()  # or each collection would walk through all of torch and transformers
    # Every step is timed before any is profiled, since launches stay slower once the profiler has run.
    for (work, result), name in itertools.product(
        [(time_step, results.record), (profile_step, results.profile)], names
    ):
        attempt = f"{work.__name__} {name}"
        if result(name).exists() or attempt in attempted:
            continue
        with open(attempts, "a") as file:
            print(attempt, file=file)
        signal.alarm(SECONDS_TO_HANG + math.ceil(float(seconds)))
        try:
            work(name, results, float(seconds))
        except Exception:
            print(f"{attempt} failed:\n{traceback.format_exc()}", flush=True)
        _release_memory()
    os._exit(0)  # unloading torch takes seconds


if __name__ == "__main__":
    main()
