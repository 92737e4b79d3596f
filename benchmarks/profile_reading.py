"""Reads a profiler file, and one ten times as long, with steptime and with Python's json: profile_reading.py FILE

Exits with 1 if steptime's memory grows by more than half.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import steptime._native.core

COPIES = 10
# A small parent of its own, since a child's peak memory starts at its parent's.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
assert status == 0
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def write_copies(document: dict[str, Any], copies: int, path: Path) -> None:
    events = document["traceEvents"]
    times = [event["ts"] + event.get("dur", 0) for event in events if "ts" in event]
    span = max(times) - min(event["ts"] for event in events if "ts" in event) + 1000
    ids = 1 + max(event.get("args", {}).get("correlation", 0) for event in events)
    with path.open("w") as file:
        file.write(json.dumps({"deviceProperties": document["deviceProperties"]})[:-1] + ', "traceEvents": [{}')
        for copy in range(copies):
            for event in events:
                moved = {**event, "ts": event.get("ts", 0) + copy * span}
                if "correlation" in event.get("args", {}):
                    moved["args"] = {**event["args"], "correlation": event["args"]["correlation"] + copy * ids}
                file.write(",\n" + json.dumps(moved))
        file.write("]}")


def cost_of(*line: object) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    output = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *map(str, line)], text=True)
    seconds, mebibytes = output.split()[-2:]
    return float(seconds), float(mebibytes)


def main() -> int:
    data = Path(sys.argv[1]).read_bytes()
    document = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        for copies in (1, COPIES):
            write_copies(document, copies, path)
            seconds, peak = cost_of(steptime._native.core.NATIVE / "bin" / "steptime", "estimate", path)
            their_seconds, their_peak = cost_of(
                sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", path
            )
            print(
                f"{path.stat().st_size / 2**20:.0f} MiB: steptime estimate {seconds:.2f} s in {peak:.0f} MiB; "
                f"json.load {their_seconds:.2f} s in {their_peak:.0f} MiB"
            )
            peaks.append(peak)
    return int(peaks[1] > 1.5 * peaks[0])


if __name__ == "__main__":
    sys.exit(main())
