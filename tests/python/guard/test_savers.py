"""What real savers write can be loaded, and does not last."""

import io
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from guarded_files import snapshot
from safetensors.torch import load_file, save_file
from steptime import VirtualGpu
from torch import save

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WEIGHTS = {"w": torch.arange(6.0)}


def assert_weights(loaded):
    assert torch.equal(loaded["w"], WEIGHTS["w"])


def save_to_stream(path):
    with open(path, "wb") as file:
        save(WEIGHTS, file)


def save_to_descriptor(path):
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        save(WEIGHTS, file)


def save_by_mkstemp(path):
    descriptor, name = tempfile.mkstemp(dir=".")
    save(WEIGHTS, name)
    assert os.fstat(descriptor).st_size > 0
    os.close(descriptor)
    os.replace(name, path)


def save_by_named_temporary_file(path):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        save(WEIGHTS, file)
    shutil.move(file.name, path)


def save_legacy(path):
    save(WEIGHTS, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("name", ["old.pt", "new.pt"])
@pytest.mark.parametrize(
    "write",
    [
        lambda path: save(WEIGHTS, path),
        save_to_stream,
        save_to_descriptor,
        save_by_mkstemp,
        save_by_named_temporary_file,
        save_legacy,
    ],
)
def test_torch_save_is_temporary(work, unchanged, write, name):
    with VirtualGpu():
        write(name)
        assert_weights(torch.load(name, weights_only=False))
        assert os.path.getsize(name) > 100 and not os.path.islink(name) and name in os.listdir()


@pytest.mark.parametrize("stem", ["old", "öld", "new"])
def test_other_savers_are_temporary(unchanged, stem):
    path = f"{stem}.pt"
    with VirtualGpu():
        save(WEIGHTS, Path(path))
        assert_weights(torch.load(path, mmap=True))
        save_file(WEIGHTS, path)
        assert_weights(load_file(path))
        np.save(stem, np.ones(3))
        np.savez(stem, a=np.ones(4))
        assert np.load(f"{stem}.npy").size == 3 and np.load(f"{stem}.npz")["a"].size == 4
        with open("stream.npy", "wb") as file:
            np.save(file, np.ones(3))


@pytest.mark.parametrize("name", ["old.pt", "new.pt"])
def test_torchscript(unchanged, name):
    # Recent versions of torch no longer export these from torch.jit.
    from torch.jit import _serialization, _trace

    module = _trace.trace(torch.nn.Linear(2, 3), torch.ones(2))
    with VirtualGpu():
        _serialization.save(module, name)
        assert _serialization.load(name).weight.shape == (3, 2)
        with open("stream.pt", "wb") as file:
            _serialization.save(module, file)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_export_and_distributed_checkpoint(work):
    from torch.distributed import checkpoint

    checkpoint.save({"w": torch.zeros(6)}, checkpoint_id="sharded")
    program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
    before = snapshot()
    with VirtualGpu():
        torch.export.save(program, "new.pt2")
        torch.export.load("new.pt2")
        for folder in ("sharded", "new/sharded"):
            checkpoint.save(WEIGHTS, storage_writer=checkpoint.FileSystemWriter(folder, thread_count=2))
            loaded = {"w": torch.zeros(6)}
            checkpoint.load(loaded, checkpoint_id=folder)
            assert_weights(loaded)
    assert snapshot() == before


@pytest.mark.parametrize("name", ["old.pt", "new.onnx"])
def test_onnx(unchanged, name):
    onnx = pytest.importorskip("onnx")
    with VirtualGpu():
        torch.onnx.export(torch.nn.Linear(2, 3), (torch.ones(2),), name, dynamo=False)
        assert onnx.load(name).graph.node


@pytest.mark.parametrize("name", ["old.pt", "new.h5"])
def test_h5py(unchanged, name):
    h5py = pytest.importorskip("h5py")
    with VirtualGpu():
        for mode in "wa":
            with h5py.File(name, mode) as file:
                file[mode] = np.ones(3)
        with h5py.File(name) as file:
            assert sorted(file) == ["a", "w"]


@pytest.mark.parametrize("size", [0, 1 << 30])
def test_save_pretrained_over_a_checkpoint(work, size):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")

    def write(width, **options):
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=width, vocab_size=16, n_positions=8)
        transformers.GPT2LMHeadModel(config).save_pretrained("model", **options)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": width}, "a"))
        tokenizer.save("model/tokenizer.json")

    write(4, max_shard_size=600)
    before = snapshot()
    with VirtualGpu():
        _model = torch.empty(size, dtype=torch.uint8, device="cuda")
        write(8)
        assert transformers.GPT2LMHeadModel.from_pretrained("model").config.n_embd == 8
        assert tokenizers.Tokenizer.from_file("model/tokenizer.json").token_to_id("a") == 8
    assert snapshot() == before


def test_large_checkpoints_are_sparse(unchanged):
    state = {"large": torch.ones(8 << 20), "random": torch.get_rng_state(), "step": torch.tensor(3)}
    with VirtualGpu():
        _model = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        save(state, "old.pt")
        with open("stream.pt", "wb") as file:
            save(state, file)
        shutil.copy("old.pt", "best.pt")
        save_file(state, "a.safetensors", {"format": "pt"})
        for name in ("old.pt", "stream.pt", "best.pt", "a.safetensors"):
            assert os.stat(name).st_blocks * 512 < 4 << 20
            loaded = torch.load(name) if name.endswith(".pt") else load_file(name)
            assert loaded["large"].shape == state["large"].shape and loaded["step"] == 3
            assert torch.equal(loaded["random"], state["random"])
        buffer = io.BytesIO()
        save(state, buffer)
        assert torch.load(io.BytesIO(buffer.getvalue()))["large"].all()
