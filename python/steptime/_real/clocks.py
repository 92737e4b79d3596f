"""The thin layer in which measuring on a GPU and on the CPU differ."""

import time
from typing import Any

import torch

from .._native.core import InputError
from . import library


class CpuClock:
    def mark(self) -> Any:
        return time.perf_counter()

    def wait(self) -> None:
        pass

    def seconds_between(self, earlier: Any, later: Any) -> float:
        return float(later - earlier)

    def reset_peaks(self) -> None:
        library.reset_cpu_peak()

    def peaks(self) -> tuple[int, int | None]:
        """Of allocated and of reserved memory."""
        return library.cpu_peak_bytes(), None


class GpuClock:
    """An event happens when both the host and the GPU have got that far, and makes neither wait."""

    _earlier_reserved = 0

    def mark(self) -> Any:
        if torch.cuda.is_current_stream_capturing():
            raise InputError("the script captures a CUDA graph, whose steps cannot be found; measure it without")
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait(self) -> None:
        torch.cuda.synchronize()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        return max(float(earlier.elapsed_time(later)), 0) / 1000

    def reset_peaks(self) -> None:
        self._earlier_reserved = torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()

    def peaks(self) -> tuple[int, int | None]:
        """Of allocated memory since the reset, and of reserved memory over the whole run."""
        return torch.cuda.max_memory_allocated(), max(self._earlier_reserved, torch.cuda.max_memory_reserved())


Clock = CpuClock | GpuClock
