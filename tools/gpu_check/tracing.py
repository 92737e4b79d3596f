"""A child that traces steps on the virtual GPU, beside the one that measures. Arguments: FOLDER GPU STEP..."""

import os
import sys
import traceback
from pathlib import Path

import steptime

from .catalogue import COMPILED_STEPS


def trace_of(name: str, gpu: str) -> steptime.Trace:
    with steptime.VirtualGpu(gpu) as virtual:
        from .steps import build_step  # here, so that its libraries find a GPU as they are imported
        from .sweeps import run_sweeps

        trace = virtual.trace(run_sweeps if name == "sweeps" else build_step(name))
    if name in COMPILED_STEPS and not trace.to_dict().get("compiled"):
        raise RuntimeError(f"it was traced eagerly: {trace.to_dict()['assumptions']}")
    return trace


def main() -> None:
    folder, gpu, *names = sys.argv[1:]
    os.nice(10)
    for name in names:
        try:
            trace_of(name, gpu).save(Path(folder, f"{name}.json"))
        except Exception:
            print(f"tracing {name} failed:\n{traceback.format_exc()}", flush=True)


if __name__ == "__main__":
    main()
