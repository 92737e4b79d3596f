"""The same tests on the CPU, on a real GPU, and over the stand-in CUDA runtime, which has no values and no profiler.

They need only the standard library, as tools/gpu-check runs them.
"""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch

# pause() gives each phase a known time without waiting. On the CPU it moves an invented clock, by a second for each
# unit. On a GPU it queues a kernel that spins for at least a millisecond for each. Two backward passes make one step.
SCRIPT = """
import time, torch
from torch import nn
torch.set_num_threads(1)
assert torch.cuda.is_available()
gpu, now = torch.cuda.get_device_properties(0), [0]
if not torch.ones(1, device="cuda").is_cuda:
    time.perf_counter = lambda: now[0]
def pause(units):
    now[0] += units
    if type(gpu).__name__ == "_CudaDeviceProperties":  # the virtual GPU's are of another type
        torch.cuda._sleep(units * gpu.clock_rate)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=True)
optimizer.register_step_pre_hook(lambda *_: pause(12))
for step in range(10_000):
    for _ in range(2):
        pause(10)
        loss = model(torch.randn(64, 256, device="cuda")).sum()
        loss.register_hook(lambda _: pause(4))
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(model.state_dict(), "best.pt") if step == 0 else None
"""
PAUSES = {"forward": 20, "backward": 8, "optimizer": 12}
OVER_THE_STAND_IN = "DRY_CUDA_DEVICE" in os.environ
FLOPS = 2 * 2 * 64 * (2 * 256 * 512 + 3 * 512 * 10)
WEIGHT_BYTES = 4 * (257 * 512 + 513 * 10)


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def replay_outcomes(device):
    return json.loads(python(Path(__file__).with_name("replay_check.py"), device).stdout)


class OnADevice:
    device: str

    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.folder = Path(scratch.name)
        (cls.folder / "train.py").write_text(SCRIPT)
        (cls.folder / "best.pt").write_text("real weights")
        line = "compare", "train.py", "--device", cls.device, "--steps", 5, "--benchmarks", "kept.jsonl"
        cls.text = cls.steptime(*line, "--json", "report.json", "--save-trace", "measured.json").stdout
        cls.report = json.loads((cls.folder / "report.json").read_text())

    @classmethod
    def steptime(cls, *arguments):
        return python("-m", "steptime", *arguments, cwd=cls.folder)

    def test_the_step_is_measured_by_phase(self):
        measured = self.report["measured"]
        self.assertEqual((len(measured["steps_ms"]), measured["samples_per_step"]), (5, 128))
        self.assertAlmostEqual(sum(measured["phases_ms"].values()), measured["step_ms"])
        self.check_phases(measured["phases_ms"])
        self.assertGreater(measured["memory"]["peak_allocated_bytes"], 2 * WEIGHT_BYTES)
        self.assertEqual((self.folder / "best.pt").read_text(), "real weights")

    @unittest.skipIf(OVER_THE_STAND_IN, "needs the profiler")
    def test_the_operators_are_measured(self):
        measured = self.report["measured"]
        self.assertLess(measured["gpu_busy_ms"], measured["step_ms"])
        self.assertEqual({row["name"]: row["calls"] for row in measured["operators"]}["aten::addmm"], 4)
        for entry in self.report["comparison"]["estimators"]:
            misses = [abs(row["estimated_ms"] - row["measured_ms"]) for row in entry["classes"]]
            self.assertEqual(misses, sorted(misses, reverse=True))
            self.assertIn("matmul", [row["class"] for row in entry["classes"] if row["measured_ms"] > 0])

    def test_every_estimator_stands_beside_the_measurement(self):
        results = {result["estimator"]: result for result in self.report["results"]}
        self.assertLessEqual({"roofline", "benchmark"}, set(results))
        self.assertEqual(results["benchmark"]["unmodelled"], [])
        step = self.report["measured"]["step_ms"]
        for entry in self.report["comparison"]["estimators"]:
            result = results[entry["estimator"]]
            self.assertEqual(result["matmul_flops"], FLOPS)
            self.assertAlmostEqual(entry["step"]["error"], result["step_ms"] / step - 1)
            self.assertAlmostEqual(entry["step"]["measured_over_estimated"], step / result["step_ms"])
            self.assertRegex(self.text, rf"\n{entry['estimator']} .* ms +[-+]\d")
        self.assertFalse(self.report["comparison"]["trace_differences"])

    def test_timings_keep_their_evidence(self):
        header, *records = map(json.loads, (self.folder / "kept.jsonl").read_text().splitlines())
        self.assertEqual(header["versions"]["torch"], torch.__version__)
        self.assertGreater(len(records), 8)
        for record in records:
            self.assertGreater(min(record["warm_us"] + record["cold_us"]), 0)
            self.assertTrue(record["launch_hidden"], record)

    def test_the_trace_is_saved_with_its_measured_time(self):
        (step,) = json.loads((self.folder / "measured.json").read_text())["measured"]
        self.assertEqual(
            (step["gpu"], step["step_ms"]), (self.report["results"][0]["gpu"], self.report["measured"]["step_ms"])
        )

    def test_timings_serve_where_the_device_is_absent(self):
        gpu = ["--device", "cpu"] if self.device == "cpu" else ["--gpu", "a100"]
        self.steptime("trace", "train.py", *gpu, "-o", "trace.json")
        (self.folder / "no-torch").mkdir()
        (self.folder / "no-torch" / "torch.py").write_text("raise ImportError('no torch here')")
        call = "steptime.estimate('trace.json', estimator='benchmark', benchmarks='kept.jsonl').to_json()"
        path = os.pathsep.join(["no-torch", os.environ.get("PYTHONPATH", "")])
        code = f"import os, steptime; os.environ['PYTHONPATH'] = {path!r}; print({call})"
        (result,) = json.loads(python("-c", code, cwd=self.folder).stdout)["results"]
        self.assertAlmostEqual(result["step_ms"], self.report["results"][-1]["step_ms"], delta=0.01)

    def test_calibration_gives_a_device_file(self):
        summary = self.steptime("calibrate", "--device", self.device, "--seconds", 0.5, "-o", "device.json").stdout
        self.assertIn("matmul_tflops fp32", summary)
        self.assertNotIn("CUDA error", summary)
        self.check_rates(json.loads((self.folder / "device.json").read_text()))
        sample = Path(__file__).resolve().parents[1] / "samples" / "trace-v1.json"
        self.assertIn(" ms", self.steptime("estimate", sample, "--gpu", "device.json").stdout)


class OnCpu(OnADevice, unittest.TestCase):
    device = "cpu"

    def check_phases(self, phases_ms):
        for phase, units in PAUSES.items():
            self.assertAlmostEqual(phases_ms[phase], 1000 * units)

    def check_rates(self, device):
        """A CPU has no datasheet to hold them against, so tests/cpp/real_devices_test.cpp checks the arithmetic."""
        sustained = device["calibration"]
        self.assertLessEqual(sustained["matmul_tflops"]["fp32"], device["vector_tflops"]["fp32"])
        self.assertLessEqual(sustained["memory_bandwidth_gb_s"], device["memory_bandwidth_gb_s"])

    def test_awkward_operators_replay_or_are_cuda_only(self):
        outcomes = replay_outcomes("cpu")
        failed = {name: set(failures) for name, failures in outcomes.items() if any(failures)}
        self.assertGreater(len(outcomes), 50)
        for name, failures in failed.items():
            self.assertRegex(name, "cudnn|_scaled_dot_product")
            self.assertEqual(failures, {"it is CUDA-only; its inputs fit its schema"})


@unittest.skipUnless(torch.cuda.is_available(), "needs a real GPU")
class OnGpu(OnADevice, unittest.TestCase):
    device = "cuda"

    def check_phases(self, phases_ms):
        for phase, units in PAUSES.items():
            self.assertGreater(phases_ms[phase], 0.8 * units)  # a GPU may boost above its rated clock

    def check_rates(self, device):
        sustained = device["calibration"]
        if OVER_THE_STAND_IN:  # whose every library call takes 0.2 ms, and whose copies move 25 GB/s
            self.assertAlmostEqual(sustained["matmul_tflops"]["bf16"] / (2 * 8192**3 / 2e-4 / 1e12), 1, delta=0.02)
            self.assertAlmostEqual(sustained["pinned_link_gb_s"] / 25, 1, delta=0.02)
            return
        for rate, peak in (
            (sustained["matmul_tflops"]["fp32"], device["vector_tflops"]["fp32"]),
            (sustained["memory_bandwidth_gb_s"], device["memory_bandwidth_gb_s"]),
        ):
            self.assertTrue(0.4 < rate / peak < 1.15, (rate, peak))  # no sound board is further from its datasheet

    def test_awkward_operators_replay(self):
        outcomes = replay_outcomes("cuda")
        failed = {name: failures for name, failures in outcomes.items() if any(failures)}
        if OVER_THE_STAND_IN:
            del failed["nonzero"]  # its size depends on values
        self.assertEqual(failed, {})
        if torch.cuda.get_device_capability()[0] in (9, 10):
            self.assertIn("_scaled_dot_product_cudnn_attention_backward", outcomes)

    @unittest.skipUnless(OVER_THE_STAND_IN, "needs a profiler that fails")
    def test_the_times_stand_without_the_profiler(self):
        self.assertIn("operators' times are unknown", self.text)
        self.assertGreater(self.report["measured"]["step_ms"], 0)


if __name__ == "__main__":
    unittest.main()
