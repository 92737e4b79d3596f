"""A child that prints, as JSON, what the measurements depend on. It also shows that steptime's libraries load."""

import importlib
import importlib.metadata
import json
import os
import platform
import sys

LIBRARIES_DO_NOT_LOAD = 3  # its exit status


def main() -> None:
    import torch
    from steptime import InputError
    from steptime._real.probe import describe_cpu, describe_gpu

    try:
        gpu = describe_gpu()
    except InputError as error:
        sys.exit(f"gpu-check: {error}")
    try:
        importlib.import_module("steptime._real.library")  # compiled now, unless it was carried
    except OSError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(LIBRARIES_DO_NOT_LOAD)
    machine = gpu | {
        "cpu": describe_cpu()["hardware"]["name"],
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: importlib.metadata.version(name) for name in ("transformers", "timm", "peft")},
        "mem_get_info": torch.cuda.mem_get_info(),  # free and total bytes, with nothing but CUDA's context
    }
    print(json.dumps(machine), flush=True)
    os._exit(0)  # unloading torch takes longer than the rest


if __name__ == "__main__":
    main()
