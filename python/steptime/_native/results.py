"""Traces and reports. Both are handles on C++ values, and need no torch."""

import json
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from . import core

PathLike = str | os.PathLike[str]


class _JsonDocument:
    def to_json(self) -> str:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(self.to_json())
        return document

    def save(self, path: PathLike) -> None:
        """Write the JSON form, atomically."""
        core.write_file(os.fsencode(path), self.to_json())

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied; use save() or to_dict()")


class Trace(_JsonDocument):
    """A recorded step, from VirtualGpu.trace() or Trace.load()."""

    def __init__(self, handle: int, gpu: str = "") -> None:
        self._handle = handle
        self._gpu = gpu  # the trace itself knows only an id, which does not find a device file
        weakref.finalize(self, core.free_trace, handle).atexit = False

    @classmethod
    def load(cls, path: PathLike) -> "Trace":
        return cls(core.load_trace(os.fsencode(path)))

    def to_json(self) -> str:
        return str(core.trace_json(self._handle))


class Report(_JsonDocument):
    """Estimates of a trace. str() gives the terminal report, and to_dict() the JSON one."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        weakref.finalize(self, core.free_report, handle).atexit = False

    def to_json(self) -> str:
        return str(core.report_json(self._handle))

    def __repr__(self) -> str:
        return str(core.report_text(self._handle))


def estimate(
    trace: Trace | PathLike,
    gpu: PathLike | Iterable[PathLike] | None = None,
    estimator: str | None = None,
    *,
    blocking_launches: bool = False,
    samples_per_step: int | None = None,
    advice: bool = True,
    device: str | None = None,
    benchmarks: PathLike | None = None,
    fresh: bool = False,
    interconnect: str | None = None,
    network_gbps: float | None = None,
    network: str | None = None,
    nccl_log: PathLike | None = None,
    power_limit: float | None = None,
    host_speed: float | None = None,
) -> Report:
    """Price a trace, a saved one or a profiler file, for its own GPU or for others (names or device files).

    `device` ("cuda" or "cpu") asks for this machine's own. The "benchmark" estimator times each operator in a child
    process, and keeps the timings in the file `benchmarks`, else in the cache; `fresh` times them again.

    For a trace of several GPUs, `interconnect` ("nvlink" or "pcie") joins those in a node, and `network_gbps` is one
    node's bandwidth to the others. Both default to what is usual for the GPU. The rest are as the command's options.
    """
    if isinstance(trace, str | os.PathLike):
        trace = Trace.load(trace)
    if not isinstance(trace, Trace):
        raise TypeError(f"expected a Trace or the path of one, not {type(trace).__name__}")
    if gpu is None:
        gpus = "" if device or benchmarks else trace._gpu
    else:
        # The comma keeps an empty list from meaning the trace's own GPU.
        names: Iterable[PathLike] = [gpu] if isinstance(gpu, str | os.PathLike) else gpu
        gpus = ",".join(os.fspath(name) for name in names) or ","
    arguments = core.EstimateArguments(
        gpus=gpus,
        estimator=estimator,
        blocking_launches=blocking_launches,
        samples_per_step=samples_per_step,
        advice=advice,
        device=device,
        benchmarks=os.fsencode(benchmarks or ""),
        fresh=fresh,
        python=os.fsencode(sys.executable),
        interconnect=interconnect,
        network_gbps=network_gbps,
        network=network,
        nccl_log=os.fsencode(nccl_log or ""),
        power_limit=power_limit,
        host_speed=host_speed,
    )
    return Report(core.estimate(trace._handle, arguments))
