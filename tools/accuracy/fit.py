"""Fits the coefficients of kernels and of the host to timed operators and whole steps."""

import numpy as np
from scipy import linalg, sparse

from . import SET_ASIDE_SUITE
from .dataset import OWN_STEPS, Dataset
from .formulas import HOST_PARTS, Floats, Mask
from .solver import Loss

# For each suite: the log error beyond which a measurement is an outlier, and then a factor and an exponent. A group
# of n measurements shares its errors, so it counts as only factor * n ** exponent independent ones.
WEIGHTING = {
    "timm inference": (0.06, 1.0, 0.6),
    "timm training": (0.08, 1.5, 0.6),
    "timm inference, torch 1.12": (0.08, 0.5, 0.6),
    "timm compiled": (0.06, 2.0, 0.6),
    "neusight compiled": (0.04, 1.0, 0.8),
    "neusight": (0.04, 1.0, 0.8),
    "memrun": (0.05, 1.0, 0.8),
    "lambda": (0.05, 1.0, 0.9),
    "tvbench": (0.2, 1.0, 0.6),
    "optimum": (0.05, 0.0, 0.0),  # never fitted to, as a check on the rest
    "lambda DDP": (0.05, 0.0, 0.0),  # nor this, whose kernels are lambda's
    "llmfoundry": (0.08, 1.0, 0.6),
    # Language models are most of what people rent GPUs for, and their steps are few, so each counts for more.
    "torchtitan": (0.04, 2.0, 1.0),
    "fms": (0.04, 2.0, 0.6),
    "peft_llama": (0.05, 2.0, 0.7),
    "modded": (0.04, 2.0, 0.9),
    "cs336": (0.05, 2.0, 0.7),
    "titan_parallel": (0.04, 2.0, 1.0),
    "titan_parallel compiled": (0.05, 1.0, 0.8),
    "fms_fsdp": (0.05, 1.5, 0.9),
    "torchao_float8": (0.05, 0.0, 0.0),  # its boards are not named, so only its ratios are scored
    "torchtitan compiled": (0.05, 0.0, 0.0),  # nor are these fitted to, as checks
    "rasbt": (0.05, 0.0, 0.0),
    "rasbt compiled": (0.05, 0.0, 0.0),
    OWN_STEPS: (0.04, 1.0, 0.8),
    SET_ASIDE_SUITE: (0.04, 0.0, 0.0),
    "profile": (0.12, 0.5, 0.8),
}
OPERATOR_WEIGHTING = (0.12, 0.5, 0.5)
KEPT = 650  # of the kernels' coefficients; those that the data pin down least are held at zero
ROUNDS, EVALUATIONS = 4, 8  # the timeline is made linear anew for each round, in which SciPy tries this many weights


class Problem:
    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.measured, self.workloads = data.column("seconds"), data.column("workload")
        self.outlier, factor, exponent = np.array(
            [WEIGHTING.get(m.suite, OPERATOR_WEIGHTING) for m in data.measurements]
        ).T
        _, group, sizes = np.unique(data.column("group"), return_inverse=True, return_counts=True)
        # Within a group of operators, the long ones matter most to a step.
        length = np.where(self.workloads < 0, np.clip(self.measured * data.column("calls"), 1e-5, 3e-3) ** 0.4, 1)
        self.importance = factor * sizes[group] ** exponent * length / np.bincount(group, length)[group]

    def predict(self, weights: Floats, chosen: Mask) -> Floats:
        """Seconds, through the timeline for whole steps. Only the chosen measurements' are valid."""
        times = self.data.kernels.times(weights)
        seconds = self.data.counts @ times + self.data.fixed
        steps = chosen & (self.workloads >= 0)
        seconds[steps] = self.data.binding.step_times(self.workloads[steps], times, self.data.host_of(weights)[steps])
        return np.asarray(seconds)

    def fit(self, chosen: Mask) -> Floats:
        """The weights, from the chosen measurements alone."""
        chosen = chosen & (self.importance > 0)
        kernels = self.data.kernels
        loss = Loss(self.measured[chosen], self.outlier[chosen], self.importance[chosen], kernels.priors)
        weights, free = np.zeros(len(kernels.columns)), np.ones(len(kernels.columns), bool)
        for number in range(1, ROUNDS + 1):
            timeline = _LinearTimeline(self, weights, chosen)
            weights, jacobian = loss.minimise(timeline.predict, timeline.jacobian, weights, free, EVALUATIONS)
            if number == ROUNDS // 2:
                # How much the loss would grow if each were zero, and the others made up for it.
                need = weights**2 / np.diag(linalg.inv((jacobian.T @ jacobian).toarray()))
                of_kernels = np.flatnonzero(kernels.ships)[HOST_PARTS:]
                free[of_kernels[np.argsort(-need[of_kernels])[KEPT:]]] = False
        return weights


class _LinearTimeline:
    """Playing every step for each trial would be slow. Near some weights, a step is close to linear in its kernels'
    times and its host's costs. The slope by the kernels is 1 where the GPU is the limit, and 0 where the host is."""

    def __init__(self, problem: Problem, weights: Floats, chosen: Mask) -> None:
        self._data = data = problem.data
        self._chosen, self._hosts = chosen, data.hosts[np.repeat(chosen, HOST_PARTS)]
        times, workloads = data.kernels.times(weights), problem.workloads[chosen]
        busy, host = (data.counts @ times)[chosen], data.host_of(weights)[chosen]

        def step_times(rows: Mask, kernels: float = 1, more: Floats | float = 0) -> Floats:
            return data.binding.step_times(workloads[rows], times * kernels, host[rows] + more)

        steps, now = workloads >= 0, problem.predict(weights, chosen)[chosen]
        slope, by_host = np.ones(len(busy)), np.zeros(host.shape)
        slope[steps] = np.clip((step_times(steps, 1.1) - now[steps]) / (0.1 * busy[steps]), 0, 1)
        waiting = steps & (slope < 0.97)
        for part, nudge in enumerate(np.log(1.2) * np.eye(HOST_PARTS)):
            by_host[waiting, part] = (step_times(waiting, more=nudge) - now[waiting]) / 0.2
        self._counts = sparse.diags_array(slope) @ data.counts[chosen]
        self._offset = np.maximum(now - slope * busy, 0) - by_host.sum(axis=1)
        self._by_host = by_host / np.exp(host)  # at exponents of zero

    def _host_seconds(self, weights: Floats) -> Floats:
        return np.asarray(self._by_host * np.exp(self._hosts @ weights).reshape(-1, HOST_PARTS))

    def predict(self, weights: Floats) -> Floats:
        seconds = self._offset + self._counts @ self._data.kernels.times(weights) + self._host_seconds(weights).sum(1)
        return np.asarray(np.maximum(seconds, 1e-9))

    def jacobian(self, weights: Floats) -> sparse.csr_array:
        host = self._host_seconds(weights).ravel()
        by_part = sparse.csr_array((host, np.arange(host.size), np.arange(0, host.size + 1, HOST_PARTS)))
        return self._counts @ self._data.kernels.jacobian(weights) + by_part @ self._hosts
