"""The calibrated model's formulas, which binding.cpp evaluates: their times and derivatives under any coefficients."""

import ctypes
import functools
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from steptime._native.core import raise_failure
from steptime._native.seam import Header

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# A formula takes one exponent for each slot. These are a kernel's, as in costmodel/calibrated/kernel_time.h.
SLOTS = 8
MATH, POWER, MEMORY, CACHE, INSTRUCTIONS, LATENCY, OVERLAP, SCALE = range(SLOTS)
HOST_PARTS = 4  # the first coefficients, where there are kernels

TABLES = {
    "priors": ("spread", "lowest", "highest"),  # by coefficient
    "factors": ("formula * SLOTS + slot", "coefficient", "amount"),
    "kernels": ("context", "family", "variant", "kind"),  # by formula; the last three are labels
    "extents": ("formula", "label", "extent"),
    "operators": ("workload", "calls in a step", "seconds of transfers"),
    "parts": ("operator", "formula"),
    "timed": ("operator of the last workload", "calls", "seconds"),
}


class Binding:
    """A collection in binding.cpp: of workloads and their kernels, or of collectives."""

    def __init__(self) -> None:
        library = ctypes.CDLL(str(Path(__file__).parents[2] / "build" / "libsteptime_fitting.so"))
        header = Header(Path(__file__).with_name("binding.h"))
        self._library = SimpleNamespace(**header.bind(library, "steptime::calibrated", raise_failure))
        self._handle = self._library.new()
        weakref.finalize(self, self._library.free, self._handle)
        self.workloads = 0

    def _new_workload(self) -> int:
        self.workloads += 1
        return self.workloads - 1

    def add_trace(self, path: Path, gpu: str, network_gbps: float, context: int) -> int:
        """Returns the workload's number, as the next two do."""
        self._library.add_trace(self._handle, path, gpu, network_gbps, context)
        return self._new_workload()

    def add_timings(self, path: Path, context: int, copies: float) -> int:
        self._library.add_timings(self._handle, path, context, copies)
        return self._new_workload()

    def add_profile(self, path: Path, context: int) -> int:
        self._library.add_profile(self._handle, path, context)
        return self._new_workload()

    def add_collective(self, row: dict[str, str]) -> None:
        """The row has a file's labels, and the call's `op`, `n_gpus` and `bytes`."""
        links = "pcie" if row["link"] == "pcie" else "nvlink", row.get("network", "")
        gpus = int(row["n_gpus"]), int(row.get("gpus_per_node", row["n_gpus"]))
        call = float(row.get("network_gbps", 0)), row["op"].removeprefix("nccl::"), *gpus, float(row["bytes"])
        self._library.add_collective(self._handle, row["gpu"], *links, *call)

    def coefficients(self) -> list[str]:
        return str(self._library.coefficients(self._handle)).splitlines()

    def labels(self) -> list[str]:
        return str(self._library.labels(self._handle)).splitlines()

    def formula_count(self) -> int:
        return int(self._library.formula_count(self._handle))

    def table(self, name: str) -> Floats:
        table, columns = self._library.table(self._handle, name), len(TABLES[name])
        return (np.ctypeslib.as_array(table.data, (table.size,)) if table.size else np.empty(0)).reshape(-1, columns)

    def times(self, exponents: Floats) -> Floats:
        """Seconds for each formula, from its row of SLOTS exponents."""
        seconds = np.empty(len(exponents))
        self._library.times(self._handle, exponents.ctypes.data, seconds.ctypes.data)
        return seconds

    def step_times(self, workloads: Indices, times: Floats, hosts: Floats) -> Floats:
        """Seconds through the timeline. `hosts` has a row of HOST_PARTS exponents for each workload."""
        step_time, pairs = self._library.step_time, zip(workloads, hosts, strict=True)
        return np.array([step_time(self._handle, int(one), times.ctypes.data, host.ctypes.data) for one, host in pairs])


class Formulas:
    """The binding's formulas as functions of a vector of weights, which has one for each coefficient.

    Beside the model's own coefficients there are those of the measurements' sources. They take up what is peculiar to
    a source, and never ship. Add them all before asking for any time.
    """

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._shipped = len(binding.coefficients())
        self.columns = {name: column for column, name in enumerate(binding.coefficients())}
        self.priors = binding.table("priors").copy()
        self._factors = [binding.table("factors")]

    @property
    def ships(self) -> Mask:
        return np.arange(len(self.columns)) < self._shipped

    def source_column(self, name: str, spread: float) -> int:
        if name not in self.columns:
            self.columns[name] = len(self.columns)
            self.priors = np.vstack([self.priors, (spread, -np.inf, np.inf)])
        return self.columns[name]

    def add_source_factor(self, formulas: Indices, slot: int, name: str, spread: float) -> None:
        ones = np.ones(len(formulas))
        self._factors.append(np.column_stack([formulas * SLOTS + slot, ones * self.source_column(name, spread), ones]))

    @functools.cached_property
    def _amounts(self) -> sparse.csr_array:
        """By (formula * SLOTS + slot) and coefficient."""
        slots, columns, amounts = np.concatenate(self._factors).T
        shape = self._binding.formula_count() * SLOTS, len(self.columns)
        return sparse.csr_array((amounts, (slots.astype(np.int32), columns.astype(np.int32))), shape)

    def times(self, weights: Floats) -> Floats:
        return self._binding.times((self._amounts @ weights).reshape(-1, SLOTS))

    def jacobian(self, weights: Floats) -> sparse.csr_array:
        """Of the times, by formula and coefficient. The slopes by each slot are finite differences."""
        exponents, nudge = (self._amounts @ weights).reshape(-1, SLOTS), 1e-6
        times = self._binding.times(exponents)
        slopes = np.column_stack([self._binding.times(exponents + nudge * unit) - times for unit in np.eye(SLOTS)])
        slopes /= nudge
        kept = np.abs(slopes) > 0.003 * times[:, None]  # leaving out slots that hardly matter halves the work
        pointers = np.concatenate([[0], np.cumsum(kept.sum(axis=1))])
        return (
            sparse.csr_array((slopes[kept], np.flatnonzero(kept), pointers), (len(times), slopes.size)) @ self._amounts
        )

    def weights_from(self, named: dict[str, float]) -> Floats:
        return np.array([named.get(name, 0.0) for name in self.columns])

    def shipped(self, weights: Floats) -> dict[str, float]:
        return {name: float(weights[column]) for name, column in self.columns.items() if column < self._shipped}
