"""The kinds of operator that public tables lack. They are traced, and the operator benchmark times each call.

The shapes are seeded, so that every GPU gets the same ones. Operands are made in their final layouts, since a copy
would be timed too.
"""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

MOST_ELEMENTS = 2**28  # in one tensor, so that a 16 GB card can run the sweep


def blank(*sizes: int, dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
    return torch.empty(sizes, device="cuda", dtype=dtype, memory_format=layout)


def convolutions(chance: random.Random) -> None:
    """The forward pass and each gradient alone, in half precision and TF32."""
    for _ in range(260):
        dtype = chance.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        layout = chance.choice([torch.channels_last, torch.channels_last, torch.contiguous_format])
        batch, side = chance.choice([8, 32, 64, 128, 256]), chance.choice([7, 14, 28, 32, 56, 64, 112])
        widths = [width for width in (32, 64, 96, 128, 256, 320, 512, 1024, 2048) if width * side <= 2**14]
        inputs, outputs = chance.choice(widths), chance.choice(widths)
        kernel, groups = chance.choice([(1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 32), (3, inputs), (7, inputs)])
        outputs = inputs if groups == inputs else outputs
        stride, padding = [chance.choice([1, 1, 1, 2])] * 2, [kernel // 2] * 2
        if batch * max(inputs, outputs) * side**2 > MOST_ELEMENTS:
            continue
        images = blank(batch, inputs, side, side, dtype=dtype, layout=layout)
        weight = blank(outputs, inputs // groups, kernel, kernel, dtype=dtype, layout=layout)
        result = F.conv2d(images, weight, None, stride, padding, 1, groups)
        for wanted in [True, False, False], [False, True, False]:
            torch.ops.aten.convolution_backward(
                result, images, weight, None, stride, padding, [1, 1], False, [0, 0], groups, wanted
            )


def batched_products(chance: random.Random) -> None:
    sides = 16, 64, 77, 128, 197, 256, 512, 1024, 2048, 4096
    for _ in range(320):
        dtype, batch = chance.choice([torch.bfloat16, torch.float16]), chance.choice([2, 8, 32, 96, 384, 1536])
        m, n, k = chance.choices(sides, k=3)
        if batch * max(m * n, m * k, n * k) <= MOST_ELEMENTS:
            left = blank(batch, k, m, dtype=dtype).mT if chance.random() < 0.3 else blank(batch, m, k, dtype=dtype)
            right = blank(batch, n, k, dtype=dtype).mT if chance.random() < 0.5 else blank(batch, k, n, dtype=dtype)
            torch.bmm(left, right)


def linear_layers(chance: random.Random) -> None:
    """The three products of a layer, in TF32 and in bfloat16. Some widths are unaligned."""
    torch.set_float32_matmul_precision("high")
    widths = 16, 256, 768, 1000, 1024, 2048, 3072, 4096, 8192, 14336, 50257
    for dtype in [torch.float32] * 110 + [torch.bfloat16] * 70:
        rows, (inputs, outputs) = chance.choice([32, 200, 512, 2048, 4096, 8192, 16384]), chance.choices(widths, k=2)
        if max(rows * inputs, rows * outputs, inputs * outputs) <= MOST_ELEMENTS:
            x, weight = blank(rows, inputs, dtype=dtype), blank(outputs, inputs, dtype=dtype)
            result = F.linear(x, weight)
            torch.mm(result, weight)
            torch.mm(result.T, x)
    torch.set_float32_matmul_precision("highest")


def _attend(backend: SDPBackend, batch: int, length: int, heads: tuple[int, int], width: int, **options: Any) -> None:
    """Forward and backward. `heads` are those of the queries, and of the keys and values."""
    q, k, v = (
        blank(batch, length, count, width, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for count in (*heads, heads[1])
    )
    with sdpa_kernel(backend):
        result = F.scaled_dot_product_attention(q, k, v, enable_gqa=heads[0] != heads[1], **options)
    torch.autograd.grad(result, (q, k, v), torch.empty_like(result))


def attention(chance: random.Random) -> None:
    """Through each fused backend: plain, grouped-query, long and masked."""
    flash, cudnn, efficient = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION

    def sizes(lengths: list[int], group: int = 1) -> tuple[int, int, tuple[int, int], int]:
        length, heads = chance.choice(lengths), chance.choice([8, 16, 32])
        batch = max(chance.choice([4096, 16384]) // length, 1)
        return batch, length, (heads, heads // group), chance.choice([64, 128])

    usual = [128, 197, 512, 1024, 2048, 4096, 8192]
    for backend in [flash, cudnn, efficient] * 20:
        _attend(backend, *sizes(usual), is_causal=chance.random() < 0.6)
    for backend in [flash, cudnn] * 12:
        _attend(backend, *sizes(usual, chance.choice([2, 4, 8])), is_causal=True)
    for backend, length in itertools.product([flash, cudnn], [16384, 32768, 65536]):
        _attend(backend, *sizes([length], 4), is_causal=True)
    for backend in [cudnn, efficient] * 12:
        batch, length, heads, width = sizes([128, 256, 512, 1024, 2048])
        mask = blank(batch, chance.choice([1, 1, heads[0]]), length, length, dtype=torch.bfloat16)
        _attend(backend, batch, length, heads, width, attn_mask=mask)


def float8_products(chance: random.Random) -> None:
    """With one scale for each operand, or one for each row."""
    for _ in range(80 if torch.cuda.get_device_capability() >= (8, 9) else 0):
        m, n, k = chance.choices([256, 1024, 2048, 4096, 8192, 14336], k=3)
        left, right = blank(m, k, dtype=torch.float8_e4m3fn), blank(n, k, dtype=torch.float8_e4m3fn).T
        by_row, is_fast = chance.random() < 0.5, chance.random() < 0.5
        left_scale = blank(m, 1, dtype=torch.float32) if by_row else blank(dtype=torch.float32)
        right_scale = blank(1, n, dtype=torch.float32) if by_row else blank(dtype=torch.float32)
        torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=torch.bfloat16, use_fast_accum=is_fast)


def grouped_products(chance: random.Random) -> None:
    """The three products of a layer of experts."""
    for _ in range(40):
        experts, rows = chance.choice([8, 32, 64, 128]), chance.choice([2048, 8192, 32768])
        inputs, outputs = chance.choices([512, 768, 1408, 2048, 4096], k=2)
        if experts * inputs * outputs <= 2 * MOST_ELEMENTS:
            x, weights = (
                blank(rows, inputs, dtype=torch.bfloat16),
                blank(experts, outputs, inputs, dtype=torch.bfloat16),
            )
            ends = blank(experts, dtype=torch.int32)
            result = torch._grouped_mm(x, weights.mT, ends)
            torch._grouped_mm(result, weights, ends)
            torch._grouped_mm(result.T, x, ends)


def row_gathers(chance: random.Random) -> None:
    """Embeddings, and the gathers that send tokens to experts, with their backward passes."""
    for _ in range(30):
        dtype, width = chance.choice([torch.bfloat16, torch.float32]), chance.choice([64, 768, 2048, 4096])
        table = blank(chance.choice([512, 8192, 50257]), width, dtype=dtype).requires_grad_()
        rows = blank(chance.choice([256, 8192, 32768]), dtype=torch.long)
        for result in F.embedding(rows, table), table[rows], table.index_select(0, rows):
            torch.autograd.grad(result, table, torch.empty_like(result))


def sorting(_: random.Random) -> None:
    """From a router's short rows to a vocabulary's long ones."""
    shapes = (8192, 8), (32768, 64), (8192, 256), (4096, 4096), (1, 32768), (1, 128256), (64, 128256), (1, 2**24)
    for dtype, (rows, length) in itertools.product([torch.bfloat16, torch.float32, torch.long], shapes):
        values = blank(rows, length, dtype=dtype)
        values.sort()
        for k in 2, min(length, 50):
            values.topk(k)


def row_kernels(chance: random.Random) -> None:
    """A language model's norms, rotary halves, gates and loss, forward and backward."""
    for _ in range(40):
        dtype = chance.choice([torch.bfloat16, torch.bfloat16, torch.float32])
        rows, width = chance.choice([200, 2048, 8192, 32768]), chance.choice([128, 768, 2048, 4096, 8192])
        x, weight = (blank(*sizes, dtype=dtype).requires_grad_() for sizes in ((rows, width), (width,)))
        first, second = x.chunk(2, -1)
        results = [F.rms_norm(x, [width], weight), F.layer_norm(x, [width], weight, weight), x.softmax(-1)]
        results += [torch.cat([-second, first], -1) * weight, F.silu(first) * second, x.float().pow(2).mean(-1)]
        for result in results:
            torch.autograd.grad(result, x, torch.empty_like(result))
    for dtype, rows, words in itertools.product([torch.bfloat16, torch.float32], [200, 2048], [32000, 50257, 128256]):
        logits = blank(rows, words, dtype=dtype).requires_grad_()
        torch.autograd.grad(F.cross_entropy(logits, blank(rows, dtype=torch.long)), logits)


def bursts(_: random.Random) -> None:
    """The product that `steptime calibrate` sustains, and smaller ones, with rests between their samples."""
    for dtype, side in itertools.product([torch.bfloat16, torch.float16, torch.float32], [2048, 4096, 8192]):
        torch.mm(blank(side, side, dtype=dtype), blank(side, side, dtype=dtype).T)


def optimizers(_: random.Random) -> None:
    makers: list[Callable[..., torch.optim.Optimizer]] = [
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(torch.optim.AdamW, foreach=True),
        functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
    ]
    lists = (400, 2**10), (200, 2**16), (100, 2**19), (16, 2**22), (2, 2**25)
    for make, dtype, (count, size) in itertools.product(makers, [torch.float32, torch.bfloat16], lists):
        weights = [blank(size, dtype=dtype).requires_grad_() for _ in range(count)]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer = make(weights)
        for _step in range(2):  # the first makes the state
            optimizer.step()


def run_sweeps() -> None:
    """The most wanted first, since time may run out."""
    products = linear_layers, float8_products, grouped_products, bursts
    for sweep in *products, attention, row_kernels, row_gathers, sorting, convolutions, batched_products, optimizers:
        sweep(random.Random(sweep.__name__))
