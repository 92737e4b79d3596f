"""tools/gpu-check: its archive, who reads it, and a short rehearsal over the stand-in CUDA runtime."""

import gzip
import json
import random
import subprocess
import sys
import zipfile

import pytest
import steptime
import torch
from support import ROOT, SAMPLES, command, launches_of

sys.path.insert(0, str(ROOT / "tools"))
sys.path.insert(0, str(ROOT / "tests"))
from accuracy import dataset
from accuracy.fit import Problem
from accuracy.importers import imported
from dry_cuda import stand_in
from gpu_check import sweeps
from gpu_check.archive import Results, is_set_aside, write_json, write_whole
from gpu_check.catalogue import STEPS
from gpu_check.stages import Stages, with_operators_of_all

FITTED, SET_ASIDE = "resnet-18-short", "mobilenet-v3-short"


def test_a_third_of_the_steps_are_set_aside():
    assert len(STEPS) >= 30
    assert sum(map(is_set_aside, STEPS)) == pytest.approx(len(STEPS) / 3, abs=2)
    assert (is_set_aside(FITTED), is_set_aside(SET_ASIDE)) == (False, True)


@pytest.fixture
def results(tmp_path):
    """One step of each kind, measured at 2 ms and 50 ms, with profiles and timings."""
    made = Results(tmp_path / "results")
    for step, step_ms in (FITTED, 2), (SET_ASIDE, 50):
        write_whole(tmp_path / "traces" / f"{step}.json", (SAMPLES / "trace-v1.json").read_bytes())
        write_json(made.record(step), {"step_ms": step_ms})
        write_whole(made.profile(step), gzip.compress((SAMPLES / "profile.json").read_bytes()))
    made.add_traces(tmp_path / "traces")
    write_whole(made.step_timings, (SAMPLES / "benchmarks-v2.jsonl").read_bytes())
    return made


def test_the_fit_and_learn_read_the_archive_and_leave_out_what_is_set_aside(results, tmp_path):
    results.pack(archive := tmp_path / "check.zip")
    data = dataset.load(sorted(imported(archive, tmp_path / "cache").rglob("*")))
    assert {(row.suite, row.name, row.family) for row in data.measurements} == {
        ("own steps", FITTED, "resnet"),
        ("profile", f"{FITTED}.json.gz", "resnet"),
        ("own steps set aside", SET_ASIDE, "mobilenet"),
    }
    assert set(data.column("name")[Problem(data).importance == 0]) == {SET_ASIDE}
    learnt = command("learn", archive, "-o", "-")
    assert learnt.returncode == 0, learnt.stderr
    assert learnt.stdout == command("learn", results.trace(FITTED), "-o", "-").stdout
    archive.write_bytes(archive.read_bytes()[:100])
    assert "cannot unpack" in command("learn", archive, "-o", "-").stderr


def test_profiles_beyond_the_size_limit_travel_in_a_second_archive(results, tmp_path):
    write_whole(results.profile("t5-short"), large := random.Random(0).randbytes(200_000))
    results.pack(tmp_path / "check.zip", most_bytes=100_000)
    assert (tmp_path / "check.zip").stat().st_size < 100_000
    assert f"profiles/resnet/{FITTED}.json.gz" in zipfile.ZipFile(tmp_path / "check.zip").namelist()
    resumed = Results(tmp_path / "resumed")
    resumed.unpack(tmp_path / "check.zip")
    assert resumed.profile("t5-short").read_bytes() == large


def test_a_stage_ends_at_the_deadline(results, tmp_path):
    stages = Stages(results, tmp_path, deadline=0, match="", step_seconds=1)
    with stages, pytest.raises(subprocess.TimeoutExpired):
        stages.calibrate()


def test_joined_traces_keep_each_operators_shapes(gpu):
    def trace_of(rows):
        x = torch.empty(rows, 8, device="cuda")
        return gpu.trace(lambda: torch.cat([x, x])[:, torch.arange(3, device="cuda")].neg()).to_dict()

    joined = with_operators_of_all([trace_of(2), trace_of(5)])
    cat, _, index, neg = joined["operators"][4:]

    def sizes(number):
        return joined["tensors"][number]["sizes"]

    assert [sizes(number) for number in cat["arguments"][0]["tensors"]] == [[5, 8], [5, 8]]
    assert joined["tensors"][index["arguments"][1]["list"][1]["tensor"]]["dtype"] == "int64"
    assert index["arguments"][1]["list"][1]["tensor"] >= len(trace_of(2)["tensors"])
    assert sizes(neg["arguments"][0]["value"]["tensor"]) == sizes(neg["outputs"][0]) == [10, 3]


def test_the_sweep_of_convolutions_times_no_set_up(gpu):
    trace = gpu.trace(lambda: sweeps.convolutions(random.Random(0)))
    assert {launch["name"] for launch in launches_of(trace)} == {"convolution", "convolution_backward"}


@pytest.mark.skipif(bool(stand_in.why_unavailable()), reason=stand_in.why_unavailable())
def test_a_rehearsal_goes_on_from_its_archive(tmp_path):
    def rehearse(*options):
        line = "-o", tmp_path / "out", "--match", FITTED, "--step-seconds", "0.01", *options
        done = stand_in.run_python(ROOT / "tools" / "gpu-check", *line)
        (archive,) = (tmp_path / "out").iterdir()
        return done.stderr, zipfile.ZipFile(archive)

    said, first = rehearse("--stages", "steps")
    assert "steps: incomplete" in said, "the stand-in gives no profile"
    record = json.loads(first.read(f"records/steps/{FITTED}.json"))
    trace = first.read(f"{FITTED}.json")
    assert json.loads(trace)["measured"][0]["step_ms"] == record["step_ms"]
    traced = steptime.estimate(first.extract(f"{FITTED}.json", tmp_path)).to_dict()["results"][0]
    assert record["peak_allocated_bytes"] == pytest.approx(traced["memory"]["peak_allocated_bytes"], rel=0.1)

    said, second = rehearse("--stages", "step_operators,tests", "--seconds", "0")
    assert "step_operators: cut short" in said
    assert second.read(f"{FITTED}.json") == trace
    assert len(json.loads(second.read("records/runs.json"))["runs"]) == 2
