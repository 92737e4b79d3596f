"""Collects measurements on a rented GPU, which may be offline and ours for ten minutes at a time.

docs/measuring.md says how to use it. The command's own process never imports torch; its children do the work.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
