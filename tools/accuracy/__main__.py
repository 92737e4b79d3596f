"""The commands behind tools/fit and tools/score."""

import argparse
import collections
import json
import re
import subprocess
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from steptime import InputError

from . import dataset, scores
from .collectives import BetweenNodes, WithinNodes
from .fit import Problem
from .formulas import Floats
from .importers import imported

ROOT = Path(__file__).parents[2]
COEFFICIENTS = ROOT / "data" / "coefficients.json"
SMALLEST_WEIGHT = 0.002


def _kinds(data: dataset.Dataset) -> list[str]:
    labels = data.binding.labels()
    return [labels[int(kind)] for kind in data.binding.table("kernels")[:, -1]]


def timed_kinds(problem: Problem, weights: Floats) -> dict[str, list[str]]:
    """For each GPU, the kinds of kernel that make up at least a twentieth of some measurement on it."""
    data = problem.data
    times, kind_of = data.kernels.times(weights), _kinds(data)
    counts, gpus = data.counts.tocoo(), data.column("gpu")
    shares: collections.Counter[tuple[int, str]] = collections.Counter()
    for row, kernel, count in zip(counts.row.tolist(), counts.col.tolist(), counts.data.tolist(), strict=True):
        shares[row, kind_of[kernel]] += count * times[kernel] / problem.measured[row]
    kinds = collections.defaultdict(set)
    for (row, kind), share in shares.items():
        is_not_torchs = data.measurements[row].suite == "llmfoundry" and kind.startswith("attention")
        if share >= 0.05 and problem.importance[row] > 0 and not is_not_torchs:
            kinds[str(gpus[row])].add(kind)
    return {gpu: sorted(found) for gpu, found in kinds.items()}


def timed_extents(problem: Problem, weights: Floats) -> dict[str, dict[str, list[float]]]:
    """For each kind of kernel, the sizes of those that make up at least a hundredth of some measurement."""
    data = problem.data
    counts = data.counts.tocoo()
    shares = counts.data * data.kernels.times(weights)[counts.col] / problem.measured[counts.row]
    timed = set(counts.col[(shares >= 0.01) & (problem.importance[counts.row] > 0)].tolist())
    names, kind_of = data.binding.labels(), _kinds(data)
    extents: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for kernel, name, extent in data.binding.table("extents").tolist():
        if int(kernel) in timed:
            span = extents[kind_of[int(kernel)]].setdefault(names[int(name)], [extent, extent])
            span[:] = min(span[0], extent), max(span[1], extent)
    return extents


def update_coefficients(**sections: Any) -> None:
    document = json.loads(COEFFICIENTS.read_text()) | sections
    COEFFICIENTS.write_text(json.dumps(document, indent=0, sort_keys=True) + "\n")


def save_fit(problem: Problem, weights: Floats, links: WithinNodes, network: BetweenNodes) -> None:
    shipped = problem.data.kernels.shipped(weights) | links.shipped_weights() | network.shipped_weights()
    kept = {name: round(weight, 3) for name, weight in shipped.items() if abs(weight) >= SMALLEST_WEIGHT}
    update_coefficients(weights=kept, timed=timed_kinds(problem, weights), extents=timed_extents(problem, weights))
    print(f"Wrote {len(kept)} coefficients. Run tools/score --save for their ranges.")


def score(problem: Problem, links: WithinNodes, network: BetweenNodes, save: bool) -> None:
    data = problem.data
    by_family, by_gpu = scores.leave_out_families(problem), scores.leave_out_gpus(problem)
    shipped = json.loads(COEFFICIENTS.read_text())["weights"]
    collectives, between_nodes = links.leave_out_gpus(), network.leave_out_clusters()
    ranges = {
        "nvlink": links.likely_factors(collectives, links.scored & (links.column("link") == "nvswitch")),
        "network": network.likely_factors(between_nodes, network.scored),
        "measured": scores.likely_factors(problem, by_family.today, scores.RANGED),
        "inferred": scores.likely_factors(problem, by_gpu.today, scores.BY_GPU),
        "host": scores.host_factors(problem, data.kernels.weights_from(shipped), by_family.today),
    }
    if save:  # first, so that the table scores the ranges that will ship
        update_coefficients(ranges=ranges)
        subprocess.run([ROOT / "tools" / "setup"], check=True)
    product = scores.reported(data)
    roofline = product.roofline
    print("", *scores.step_table(problem, by_family, by_gpu, product, detailed=True), sep="\n")
    print("", *scores.float8_table(problem, by_family), sep="\n")
    print("", *scores.speed_up_table(problem, by_family, by_gpu), sep="\n")
    print("", *links.table(collectives), links.disagreement(), sep="\n")
    print("", *network.table(between_nodes), sep="\n")
    print("", *scores.profile_table(problem, by_family), sep="\n")
    print(f"\nLikely factors: {ranges}")
    print(f"The roofline's high factor: {scores.likely_factors(problem, roofline, scores.RANGED, (0, 0.8))[1]}")
    if save:
        from .plot import plot_predictions

        table = "\n".join(scores.step_table(problem, by_family, by_gpu, product, detailed=False))
        page = ROOT / "docs" / "accuracy.md"
        page.write_text(re.sub(r"(?<=<!-- tools/score -->\n)(\|.*\n)+", table + "\n", page.read_text()))
        plot_predictions(problem, roofline, by_family.today, by_gpu.today, ROOT / "docs" / "accuracy.png")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the calibrated model, or score it by cross-validation.")
    parser.add_argument("command", choices=("fit", "score"))
    parser.add_argument("folders", nargs="+", type=Path, help="the public measurements, and any of steptime's own")
    parser.add_argument("--cache", type=Path, default=ROOT / "build" / "traces", help="where traces are kept")
    parser.add_argument("--save", action="store_true", help="score: write the ranges, and the table and plot in docs/")
    arguments = parser.parse_args()
    if missing := [folder for folder in arguments.folders if not folder.is_dir() and not zipfile.is_zipfile(folder)]:
        parser.error(f"{missing[0]} is neither a folder nor an archive from tools/gpu-check")
    files = [file for folder in arguments.folders for file in sorted(imported(folder, arguments.cache).rglob("*"))]
    try:
        links, network = WithinNodes(files), BetweenNodes(files)
        problem = Problem(dataset.load(files))
    except InputError as error:
        parser.error(str(error))
    if arguments.command == "fit":
        save_fit(problem, problem.fit(np.ones(len(problem.measured), bool)), links, network)
    else:
        score(problem, links, network, arguments.save)


if __name__ == "__main__":
    main()
