"""The calibrated model's formulas, which binding.cpp evaluates: their times and derivatives under any coefficients."""

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from steptime._core import checked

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
        self._library = library = ctypes.CDLL(str(Path(__file__).parents[2] / "build" / "libsteptime_fitting.so"))
        functions: list[tuple[str, Any, list[Any]]] = [
            ("free", None, []),
            ("add_trace", c_char_p, [c_char_p, c_char_p, c_double, c_int]),
            ("add_timings", c_char_p, [c_char_p, c_int, c_double]),
            ("add_profile", c_char_p, [c_char_p, c_int]),
            ("add_collective", c_char_p, [c_char_p, c_char_p, c_char_p, c_double, c_char_p, c_int, c_int, c_double]),
            ("coefficients", c_char_p, []),
            ("labels", c_char_p, []),
            ("formula_count", c_size_t, []),
            ("table", POINTER(c_double), [c_char_p, POINTER(c_size_t)]),
            ("times", None, [c_void_p, c_void_p]),
            ("step_time", c_double, [c_size_t, c_void_p, c_void_p]),
        ]
        for name, result, arguments in functions:
            function = getattr(library, f"fitting_{name}")
            function.restype, function.argtypes = result, [c_void_p, *arguments]
        library.fitting_new.restype = c_void_p
        self._handle = library.fitting_new()
        weakref.finalize(self, library.fitting_free, self._handle)
        self.workloads = 0

    def _added(self, reply: bytes) -> int:
        checked(reply)
        self.workloads += 1
        return self.workloads - 1

    def add_trace(self, path: Path, gpu: str, network_gbps: float, context: int) -> int:
        """Returns the workload's number, as the next two do."""
        files = os.fsencode(path), os.fsencode(gpu)
        return self._added(self._library.fitting_add_trace(self._handle, *files, network_gbps, context))

    def add_timings(self, path: Path, context: int, copies: float) -> int:
        return self._added(self._library.fitting_add_timings(self._handle, os.fsencode(path), context, copies))

    def add_profile(self, path: Path, context: int) -> int:
        return self._added(self._library.fitting_add_profile(self._handle, os.fsencode(path), context))

    def add_collective(self, row: dict[str, str]) -> None:
        """The row has a file's labels, and the call's `op`, `n_gpus` and `bytes`."""
        links = b"pcie" if row["link"] == "pcie" else b"nvlink", row.get("network", "").encode()
        gpus = int(row["n_gpus"]), int(row.get("gpus_per_node", row["n_gpus"]))
        call = float(row.get("network_gbps", 0)), row["op"].removeprefix("nccl::").encode(), *gpus, float(row["bytes"])
        checked(self._library.fitting_add_collective(self._handle, row["gpu"].encode(), *links, *call))

    def coefficients(self) -> list[str]:
        return str(self._library.fitting_coefficients(self._handle).decode()).splitlines()

    def labels(self) -> list[str]:
        return str(self._library.fitting_labels(self._handle).decode()).splitlines()

    def formula_count(self) -> int:
        return int(self._library.fitting_formula_count(self._handle))

    def table(self, name: str) -> Floats:
        size, columns = c_size_t(), len(TABLES[name])
        data = self._library.fitting_table(self._handle, name.encode(), byref(size))
        return np.ctypeslib.as_array(data, (size.value,)).reshape(-1, columns) if size.value else np.empty((0, columns))

    def times(self, exponents: Floats) -> Floats:
        """Seconds for each formula, from its row of SLOTS exponents."""
        seconds = np.empty(len(exponents))
        self._library.fitting_times(self._handle, exponents.ctypes.data, seconds.ctypes.data)
        return seconds

    def step_times(self, workloads: Indices, times: Floats, hosts: Floats) -> Floats:
        """Seconds through the timeline. `hosts` has a row of HOST_PARTS exponents for each workload."""
        step_time, pairs = self._library.fitting_step_time, zip(workloads, hosts, strict=True)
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
