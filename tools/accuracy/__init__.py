"""Fits the calibrated model to public measurements, and scores it. docs/accuracy.md gives the method."""

import hashlib

# A third of the steps that tools/gpu-check measures are scored, and never fitted to.
SET_ASIDE_SUITE = "own steps set aside"
SET_ASIDE_FOLDER = "set-aside"


def share_of(text: str) -> float:
    """A number in [0, 1) that depends on the text alone, so that samples and folds never change."""
    return int(hashlib.sha256(text.encode()).hexdigest()[:8], 16) / 2**32
