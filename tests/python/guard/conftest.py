"""A working folder with an earlier run in it, and a server on the loopback."""

import http.server
import os
import threading
from pathlib import Path

import pytest
from guarded_files import snapshot


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The current folder, which holds an earlier run's files."""
    folder = tmp_path / "work"
    (folder / "run/inner").mkdir(parents=True)
    monkeypatch.chdir(folder)
    for name in ("old.pt", "old.npy", "old.npz", "öld.pt", "notes.txt", "run/model.pt", "run/inner/a.txt"):
        Path(name).write_text("real")
    os.symlink("run", "latest")
    return folder


@pytest.fixture
def unchanged(work):
    before = snapshot()
    yield
    assert snapshot() == before


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("content-length") or 0))
        self.server.seen.append(f"{self.command} {self.path}")
        body = self.server.files.get(self.path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        if body is None:
            self.send_header("X-Error-Code", self.server.missing)
        else:  # as the Hub describes a file
            self.send_header("ETag", f'"{len(body):040x}"')
        self.send_header("X-Repo-Commit", "c" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It serves `files`, and lists in `seen` every request that reached it. Every library's endpoint points to it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.files, running.missing = [], {"/data": b"real"}, "RepoNotFound"
        running.url = f"http://127.0.0.1:{running.server_port}"
        for name in "MOCK", "HF_ENDPOINT", "AWS_ENDPOINT_URL", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI":
            monkeypatch.setenv(name, running.url)
        monkeypatch.setenv("COMET_URL_OVERRIDE", running.url + "/clientlib/")
        for name in "HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY", "COMET_API_KEY":
            monkeypatch.setenv(name, "a" * 40)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
