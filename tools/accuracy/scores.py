"""Cross-validation, and the tables of its errors."""

import dataclasses
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator

import numpy as np
import steptime

from . import SET_ASIDE_SUITE, share_of
from .dataset import OWN_STEPS, Dataset, Measurement
from .fit import Problem
from .formulas import Floats, Mask

FAMILY_FOLDS = 5
WORKERS = min(len(os.sched_getaffinity(0)), 4)
LANGUAGE = ("fms", "peft_llama", "modded", "cs336", "memrun", "neusight")
SHARDED = ("titan_parallel", "titan_parallel compiled", "fms_fsdp", "torchtitan", "llmfoundry")
VISION = ("timm inference", "timm training", "timm compiled", "lambda")
# The ranges come from these. The others are never fitted to, or are slowed by their hosts.
RANGED = (*LANGUAGE, *SHARDED, *VISION)
SCORED: tuple[str, ...] = (*RANGED, "neusight compiled", "tvbench", "lambda DDP", "torchtitan compiled")
SCORED += ("optimum", "rasbt", "rasbt compiled", OWN_STEPS, SET_ASIDE_SUITE)
# Those with several GPUs, so that one can be left out and the suite still be learnt from.
BY_GPU = ("timm inference", "timm compiled", "neusight", "lambda", "fms_fsdp", "llmfoundry")
SHOWN_BY_GPU = (*BY_GPU, "neusight compiled", "lambda DDP")


@dataclasses.dataclass
class Predictions:
    """Seconds for each measurement, or NaN where no fold left it out."""

    today: Floats  # what steptime says
    at_the_time: Floats  # with the terms for the measurement's source and software


@dataclasses.dataclass
class Reported:
    """What steptime says of each whole step."""

    roofline: Floats  # seconds
    low: Floats  # the ends of the likely range, over the estimate
    high: Floats


_problem: Problem  # which the workers inherit


def _predict_left_out(left_out: Mask) -> tuple[Floats, Floats]:
    weights = _problem.fit(~left_out)
    print(".", end="", file=sys.stderr, flush=True)
    return _problem.predict(weights * _problem.data.kernels.ships, left_out), _problem.predict(weights, left_out)


def _cross_validate(problem: Problem, folds: list[Mask]) -> Predictions:
    global _problem
    _problem = problem
    result = Predictions(*np.full((2, len(problem.measured)), np.nan))
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        for fold, (today, at_the_time) in zip(folds, pool.map(_predict_left_out, folds, chunksize=1), strict=True):
            result.today[fold], result.at_the_time[fold] = today[fold], at_the_time[fold]
    return result


def leave_out_families(problem: Problem) -> Predictions:
    fold = np.array([int(share_of(name) * FAMILY_FOLDS) if name else -1 for name in problem.data.column("family")])
    return _cross_validate(problem, [fold == number for number in range(FAMILY_FOLDS)])


def leave_out_gpus(problem: Problem) -> Predictions:
    """A GPU goes with its operator timings and profiles, and with the other boards of its name: all A100s are one."""
    gpus, suites = problem.data.column("gpu"), problem.data.column("suite")
    boards = np.array([re.sub(r"^(v100|a100|h100|rtx-pro-6000)-.*", r"\1", gpu) for gpu in gpus])
    return _cross_validate(problem, [boards == board for board in sorted(set(boards[np.isin(suites, SHOWN_BY_GPU)]))])


def _reported(step: Measurement) -> tuple[float, float, float]:
    if not step.priced_by:
        return np.nan, np.nan, np.nan
    trace, gpu = steptime.Trace.load(step.priced_by[0]), step.priced_by[1]
    roofline, calibrated = (
        steptime.estimate(trace, gpu, name, advice=False, network_gbps=step.network_gbps).to_dict()["results"][0]
        for name in ("roofline", "calibrated")
    )
    low, high = calibrated["step_ms_range"]
    return roofline["step_ms"] / 1e3, low / calibrated["step_ms"], high / calibrated["step_ms"]


def reported(data: Dataset) -> Reported:
    """In new processes, which load steptime as it was last built."""
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        return Reported(*np.array(pool.map(_reported, data.measurements, chunksize=200)).T)


def likely_factors(
    problem: Problem, predicted: Floats, suites: tuple[str, ...], ends: tuple[float, float] = (0.1, 0.9)
) -> list[float]:
    """Quantiles of measured / predicted. A suite counts as the root of its size, or timm's would be all that does."""
    names = problem.data.column("suite")
    chosen = np.isin(names, suites) & ~np.isnan(predicted)
    weights = [np.sum(names[chosen] == name) ** -0.5 for name in names[chosen]]
    ratios = (problem.measured / predicted)[chosen]
    return [round(float(q), 3) for q in np.quantile(ratios, ends, weights=weights, method="inverted_cdf")]


def host_factors(problem: Problem, weights: Floats, predicted: Floats) -> list[float]:
    """From the steps that are predicted to wait for the host. All of those were timed on busy hosts, so that
    the low factor is a judgement: a fast desktop's single-thread speed over a server's."""
    data = problem.data
    busy = data.counts @ data.kernels.times(weights) + data.fixed
    waiting = (problem.workloads >= 0) & (busy < 0.7 * predicted) & (data.column("suite") != SET_ASIDE_SUITE)
    return [0.6, round(float(np.quantile((problem.measured / predicted)[waiting], 0.9)), 3)]


def _line(*cells: object) -> str:
    return "| " + " | ".join(str(cell) for cell in cells) + " |"


def step_table(
    problem: Problem, by_family: Predictions, by_gpu: Predictions, shipped: Reported, detailed: bool
) -> Iterator[str]:
    """Markdown. In detail, it has each GPU too, and after each error that with the terms for the row's software."""
    suites, gpus, measured = problem.data.column("suite"), problem.data.column("gpu"), problem.measured
    in_range = (shipped.low * by_family.today <= measured) & (measured <= shipped.high * by_family.today)

    def cells(rows: Mask, suite: str) -> list[str]:
        def error(seconds: Floats) -> str:
            return f"{np.abs(seconds / measured - 1)[rows].mean():.1%}"

        family, gpu = (error(p.today) + (f", {error(p.at_the_time)}" if detailed else "") for p in (by_family, by_gpu))
        inside = f"{in_range[rows].mean():.0%}"
        return [str(rows.sum()), error(shipped.roofline), family, gpu if suite in SHOWN_BY_GPU else "", inside]

    yield _line("Suite", "Cases", "Roofline", "Family left out", "GPU left out", "In range")
    yield _line(*["---"] * 6)
    for suite in (suite for suite in SCORED if suite in suites):
        mark = "" if problem.importance[suites == suite].any() else "†"  # never fitted to
        yield _line(suite + mark, *cells(suites == suite, suite))
        for gpu in sorted(set(gpus[suites == suite])) if detailed else []:
            yield _line(f"- {gpu}", *cells((suites == suite) & (gpus == gpu), suite))
    yield _line("All", *cells(np.isin(suites, SCORED), ""))


def float8_table(problem: Problem, by_family: Predictions) -> Iterator[str]:
    """Each of torchao's steps over its twin in bfloat16."""
    steps = {row: step for row, step in enumerate(problem.data.measurements) if step.suite == "torchao_float8"}
    twins = {step.gpu: row for row, step in steps.items() if "bf16" in step.name}
    yield _line("Float8 over bfloat16", "Measured", "Family left out")
    yield _line(*["---"] * 3)
    errors = []
    for row in sorted(steps.keys() - twins.values()):
        measured, predicted = (
            times[row] / times[twins[steps[row].gpu]] for times in (problem.measured, by_family.today)
        )
        errors.append(abs(predicted / measured - 1))
        yield _line(steps[row].name, f"{measured:.3f}", f"{predicted:.3f}")
    yield _line("**Mean absolute error**", "", f"{np.mean(errors):.1%}")


def speed_up_table(problem: Problem, by_family: Predictions, by_gpu: Predictions) -> Iterator[str]:
    """Of each compiled step that has an eager twin. The last column is for a guess of the same speed-up for all."""
    steps = problem.data.measurements
    eager = {step.name: index for index, step in enumerate(steps) if not step.suite.endswith("compiled")}
    yield _line("Speed-up by compiling", "Pairs", "Median measured", "Family left out", "GPU left out", "One guess")
    yield _line(*["---"] * 6)
    for suite in "timm compiled", "neusight compiled":
        pairs = [(eager[s.name], index) for index, s in enumerate(steps) if s.suite == suite and s.name in eager]
        before, after = np.array(pairs).T
        measured = problem.measured[before] / problem.measured[after]
        guesses = [predictions.today[before] / predictions.today[after] for predictions in (by_family, by_gpu)]
        errors = (f"{np.median(np.abs(guess / measured - 1)):.1%}" for guess in (*guesses, np.median(measured)))
        yield _line(suite, len(pairs), f"{np.median(measured):.2f}x", *errors)


def profile_table(problem: Problem, by_family: Predictions) -> Iterator[str]:
    """The time of each file's priced operators, which leaves out collectives."""
    data = problem.data
    names, calls = data.column("name"), data.column("calls")
    yield _line("Profiler file", "GPU ms", "Error, family left out")
    yield _line(*["---"] * 3)
    errors = []
    for name in sorted(set(names[data.column("suite") == "profile"])):
        rows = names == name
        measured = float(problem.measured[rows] @ calls[rows])
        errors.append(by_family.today[rows] @ calls[rows] / measured - 1)
        yield _line(name.removesuffix(".json.gz"), f"{measured * 1e3:.3g}", f"{errors[-1]:+.0%}")
    yield _line("**Mean absolute error**", "", f"{np.abs(errors).mean():.1%}")
