"""Each estimator's error on the steps that were set aside. It needs no GPU."""

import statistics
from collections.abc import Iterator

from .archive import Results, is_set_aside


def score_table(results: Results) -> Iterator[str]:
    """Markdown. The benchmark cannot replay compiled kernels, so it prices those by the calibrated model."""
    import steptime

    errors: dict[str, list[float]] = {"roofline": [], "calibrated": []}
    if results.step_timings.exists():
        errors["benchmark"] = []
    steps = [step for step in results.measured_steps() if is_set_aside(step) and results.trace(step).exists()]
    if not steps:
        raise steptime.InputError("the archive holds no step that was set aside")
    yield f"| Step | Measured ms | {' | '.join(errors)} |"
    yield "|---" * (len(errors) + 2) + "|"
    for step in steps:
        trace = steptime.Trace.load(results.trace(step))
        (measured,) = trace.to_dict()["measured"]
        for estimator, found in errors.items():
            timings = results.step_timings if estimator == "benchmark" else None
            report = steptime.estimate(trace, measured["gpu"], estimator, advice=False, benchmarks=timings)
            found.append(report.to_dict()["results"][0]["step_ms"] / measured["step_ms"] - 1)
        yield f"| {step} | {measured['step_ms']:.2f} | {' | '.join(f'{found[-1]:+.1%}' for found in errors.values())} |"
    means = (f"{statistics.mean(map(abs, found)):.1%}" for found in errors.values())
    yield f"| **Mean absolute error** | | {' | '.join(means)} |"
