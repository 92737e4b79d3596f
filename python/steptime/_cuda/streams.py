"""torch.cuda's Stream and Event over torch's device-neutral ones, which reach the virtual GPU."""

from typing import Any

import torch

from .._native import tracer
from .._native.source import location

_CUDA = 1  # c10::DeviceType


class Event(torch.Event):
    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> "Event":
        return super().__new__(cls, device="cuda", enable_timing=enable_timing)

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream or torch.accelerator.current_stream())

    def wait(self, stream: torch.Stream | None = None) -> None:
        super().wait(stream or torch.accelerator.current_stream())

    def elapsed_time(self, other: torch.Event) -> float:
        tracer.assume("value", "The time between two CUDA events is taken as 1 ms.", location())
        return 1.0


class Stream(torch.Stream):
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._utils._get_device_index(device, optional=True)
        return super().__new__(cls, device=torch.device("cuda", index))

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        event = Event()
        event.record(stream)
        event.wait(self)


def current_stream_identity(device: int) -> tuple[int, int, int]:
    stream = torch.accelerator.current_stream(None if device < 0 else device)
    return stream.stream_id, stream.device_index, _CUDA


def default_stream_identity(device: int) -> tuple[int, int, int]:
    return 0, current_stream_identity(device)[1], _CUDA


def set_stream(**identity: int) -> None:
    torch.accelerator.set_stream(Stream(**identity))
