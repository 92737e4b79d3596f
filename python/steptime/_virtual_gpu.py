"""The Python API for tracing. torch is imported only on entering a VirtualGpu."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from . import _core
from ._core import InputError
from ._results import PathLike, Trace

if TYPE_CHECKING:
    from ._session import Session


class VirtualGpu:
    """A context in which torch sees a CUDA device whose tensors hold no memory.

    `gpu` is a name or a device file. `assume` gives the value, or the share of its input's size, to take at
    source lines where the result depends on data, as in {"train.py:42": 0.15}. With `gpus` above 1, this process is
    rank 0 of that many, in nodes of `gpus_per_node` (by default, up to 8).
    """

    def __init__(
        self,
        gpu: PathLike = "h100-sxm-80gb",
        gpus: int = 1,
        *,
        assume: Mapping[str, float] | None = None,
        gpus_per_node: int | None = None,
    ) -> None:
        name = os.fspath(gpu)
        self._identity = json.loads(_core.find_gpu(name, gpus))
        self._gpu = os.path.abspath(name) if name.endswith(".json") or os.sep in name else name
        self._world = gpus, _core.gpus_per_node(gpus, gpus_per_node or 0)
        self._assume = dict(assume or {})
        self._session: Session | None = None

    def __enter__(self) -> "VirtualGpu":
        from ._distributed import World
        from ._session import Session

        self._session = Session(self._identity, self._assume, world=World(*self._world)).__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def trace(self, step: Callable[[], object], *, watch: int = 0) -> Trace:
        """Call step() until it is steady, and at least `watch` times, and record one call, or a few that differ."""
        if watch < 0:
            raise InputError("the steps to watch cannot be negative")
        if self._session is None:
            raise InputError("trace() must be called inside `with VirtualGpu(...) as gpu:`")
        return Trace(self._session.trace(step, watch), self._gpu)


def mark_step() -> None:
    """Say that a step ends here, where steptime's own choice is wrong. Outside a traced script it does nothing."""
    session = sys.modules.get(f"{__package__}._session")
    if session is not None and session.Session.current is not None:
        session.Session.current.mark_step()
