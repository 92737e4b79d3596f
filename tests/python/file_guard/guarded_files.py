"""What the guard's tests share."""

import os
from pathlib import Path

import torch

WEIGHTS = {"w": torch.arange(6.0)}


def snapshot(folder="."):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        info = path.stat()
        return None if path.is_dir() else (path.read_bytes(), info.st_mode, info.st_mtime_ns, info.st_ino)

    return {str(path): describe(path) for path in Path(folder).rglob("*")}


def assert_weights(loaded):
    assert torch.equal(loaded["w"], WEIGHTS["w"])
