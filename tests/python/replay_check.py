"""Replays a step of awkward operators once each, and prints as JSON what became of them: {name: [failure or ""]}.

The argument is "cpu", "cuda", or "virtual" for the CUDA code's own path on the virtual GPU. Replaying sets torch's
global flags, and a real GPU needs a process that has had no virtual one, so this is a program of its own.
"""

import collections
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import steptime
import torch
import torch.nn.functional as F
from steptime._real.worker import ONCE, time_operators
from torch import nn


def awkward_step():
    """Indices, masks, lists, out= arguments and the private state of fused kernels."""
    with torch.device("cuda"):
        words, bag, lstm = nn.Embedding(7, 16), nn.EmbeddingBag(5, 4), nn.LSTM(16, 8, 2, dropout=0.5)
        images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.AdaptiveMaxPool2d(2))
    everything = nn.ModuleList([words, bag, lstm, images.to(memory_format=torch.channels_last)])
    optimizers = torch.optim.AdamW(everything.parameters(), fused=True), torch.optim.Adam(everything.parameters())

    def step():
        ids = torch.randint(5, (6, 3), device="cuda")
        x = words(ids)
        heads = x.view(1, 6, 3, 16).transpose(1, 2)
        rows = x.flatten(0, 1)
        results = [
            F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1),
            F.scaled_dot_product_attention(*[heads.half()] * 3, is_causal=True),
            lstm(x)[0],
            bag(ids),
            images(torch.randn(2, 3, 10, 10, device="cuda")),
            F.cross_entropy(rows[:, :5], ids.flatten()),
            x.gather(0, ids[:, :, None].expand(-1, -1, 2)),
            x[:, ids[0] % 3],
            x.index_select(2, ids[0]),
            x[x > 0],
            rows.repeat_interleave(ids.flatten(), dim=0, output_size=40),
            x.topk(2).values.masked_fill(ids[:, :, None] > 2, float("-inf")).softmax(-1),
            torch.cat([x, x.abs().log()]) / 2,
            F.dropout(x) + torch.arange(16, device="cuda"),
            torch.empty(4, dtype=torch.bool, device="cuda").fill_(True),
        ]
        loss = sum(result.float().sum() for result in results)
        loss.backward()
        nn.utils.clip_grad_norm_(everything.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        loss.item()

    return step


def save_trace(gpu, path):
    with steptime.VirtualGpu(gpu) as virtual:
        virtual.trace(awkward_step()).save(path)


def outcomes_of(path, device):
    document = json.loads(path.read_text())
    if device == "cpu":
        document["gpu"].update(id="cpu", sm_count=1)
    path.write_text(json.dumps(document))
    lines = []
    with steptime.VirtualGpu("h100") if device == "virtual" else contextlib.nullcontext():
        if device == "virtual":
            torch.cuda._sleep = lambda cycles: None
            state = "aten::_cudnn_init_dropout_state"
            torch.library.impl(state, "Meta", lambda *_, **__: torch.empty(1, dtype=torch.uint8, device="meta"))
        time_operators(steptime.Trace.load(path), 0, ONCE, lines.append)
    outcomes = collections.defaultdict(list)
    for operator, line in zip(document["operators"], lines[1:], strict=True):
        outcomes[operator["name"].removeprefix("aten::")].append(json.loads(line).get("failure", ""))
    return outcomes


if __name__ == "__main__" and sys.argv[1] == "trace":
    save_trace(*sys.argv[2:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        if sys.argv[1] == "cuda":
            major = torch.cuda.get_device_capability()[0]
            gpu = "h100" if major in (9, 10) else "a100" if major >= 8 else "t4"
            subprocess.run([sys.executable, __file__, "trace", gpu, trace], check=True)
        else:
            save_trace("h100", trace)
        print(json.dumps(outcomes_of(trace, sys.argv[1])))
