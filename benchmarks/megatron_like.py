"""A transformer as Megatron-LM, NeMo or nanotron runs it, for a row of their measurements: its JSON is the argument.

Their fused kernels are declared as passes over their tensors. Only shapes and the order of work matter, so this runs on
steptime's virtual GPU alone.
"""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from steptime._kernels.described import launch_sweep
from steptime._named_models.passes import Repeats
from steptime._native import tracer
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

ROW = json.loads(sys.argv[1])
EXTRA, SOURCE = ROW["extra"], ROW["source"]
DP, TP, PP, CP, EP = (EXTRA[key] for key in ("dp", "tp", "pp", "cp", "ep"))


def size(*names: str, usual: int = 0) -> int:
    return next((int(EXTRA["config"][name]) for name in names if name in EXTRA["config"]), usual)


WIDTH, LAYERS = size("hidden_size"), size("layer_num", "num_layers", "num_hidden_layers")
HEADS = size("head_num", "num_attention_heads")
KEY_HEADS = size("kv_head_num", "num_query_groups", "num_key_value_heads", usual=HEADS)
HIDDEN = size("intermediate_size", "ffn_hidden_size", usual=4 * WIDTH)
EXPERTS, CHOSEN = size("num_moe_experts", usual=1), size("moe_router_topk", usual=1)
IS_GPT = ROW["model"].startswith("gpt")
WORDS = size("vocab_size", usual={"gpt": 50257, "lla": 128256, "gro": 128256}[ROW["model"][:3]])
BATCH, LENGTH = int(ROW["batch"]), int(ROW["size"])
BY_TOKENS = EXTRA.get("sequence_parallel", False) and TP > 1
IS_OLD = SOURCE == "vtrain"  # unfused attention, dropout, and gradients in half precision
OVERLAPS_TENSORS = SOURCE == "ultrascale" or (SOURCE == "dgxc" and EXPERTS == 1)
HALF = torch.float16 if IS_OLD else torch.bfloat16

dist.init_process_group("nccl")
MESH = init_device_mesh("cuda", (PP, DP, CP, TP), mesh_dim_names=("pp", "dp", "cp", "tp"))
REPLICAS = init_device_mesh("cuda", (PP, DP * CP, TP), mesh_dim_names=("pp", "all", "tp"))["all"].get_group()
ROUTES = init_device_mesh("cuda", (PP * DP * CP // EP, EP, TP), mesh_dim_names=("others", "ep", "tp"))["ep"].get_group()
TENSORS, CONTEXT = MESH["tp"].get_group(), MESH["cp"].get_group()
torch.set_default_device("cuda")


class Fused(torch.autograd.Function):
    """One kernel each way. The backward one reads the gradient and, with `keeps`, the first input."""

    @staticmethod
    def forward(context: Any, name: str, width: int, keeps: bool, *inputs: Tensor) -> Tensor:
        output = inputs[0].new_empty(*inputs[0].shape[:-1], width)
        launch_sweep(f"fused::{name}", inputs, [output], 8)
        context.name, context.shape, context.count = name, inputs[0].shape, len(inputs)
        context.save_for_backward(*inputs[:keeps])
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        result = gradient.new_empty(context.shape)
        launch_sweep(f"fused::{context.name}_backward", [gradient, *context.saved_tensors], [result], 8)
        return None, None, None, result, *[gradient] * (context.count - 1)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any) -> Tensor:
        context.group = group
        dist.all_to_all_single(received := torch.empty_like(rows), rows, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return Exchange.forward(context, gradient, context.group), None


def product(left: Tensor, right: Tensor, narrow: bool) -> Tensor:
    """In float8, one operand is cast on the way, with its transpose."""
    if not narrow:
        return left @ right
    operands = (
        left.new_empty(left.shape, dtype=torch.float8_e4m3fn),
        left.new_empty(right.shape[::-1], dtype=torch.float8_e4m3fn).T,
    )
    return torch._scaled_mm(*operands, ONE, ONE, out_dtype=HALF)


ONE = torch.ones(())


def cast(rows: Tensor) -> None:
    launch_sweep("fused::cast_transpose", [rows], [rows.new_empty(2, *rows.shape, dtype=torch.uint8)], 4)


def finish(work: Any) -> None:
    if work is not None:
        work.wait()


def gathered(rows: Tensor) -> tuple[Tensor, Any]:
    if not BY_TOKENS:
        return rows, None
    whole = rows.new_empty(len(rows) * TP, rows.shape[1])
    return whole, dist.all_gather_into_tensor(whole, rows, TENSORS, OVERLAPS_TENSORS)


def summed(shape: tuple[int, int], compute: Any, overlaps: bool = OVERLAPS_TENSORS) -> Tensor:
    """What `compute` gives, summed over the GPUs. An overlapped sum goes chunk by chunk beside it."""
    partial = torch.empty(shape, dtype=HALF, device="cuda") if overlaps and TP > 1 else compute()
    if TP == 1:
        return partial
    part = partial.new_empty(shape[0] // TP, shape[1]) if BY_TOKENS else partial
    options: dict[str, Any] = {"group": TENSORS, "async_op": overlaps}
    work = dist.reduce_scatter_tensor(part, partial, **options) if BY_TOKENS else dist.all_reduce(part, **options)
    if overlaps:
        compute()
        finish(work)
    return part


class Product(torch.autograd.Function):
    """A linear layer that is split by its outputs, or else by its inputs."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, by_outputs: bool, narrow: bool) -> Tensor:
        context.saved = weight, by_outputs, narrow
        context.save_for_backward(rows)
        if narrow:
            cast(rows)
        if not by_outputs:
            return summed((len(rows), len(weight)), lambda: product(rows, weight.T, narrow))
        whole, work = gathered(rows)
        result = product(whole, weight.T, narrow)
        finish(work)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (rows,), (weight, by_outputs, narrow) = context.saved_tensors, context.saved
        if narrow:
            cast(gradient)
        if by_outputs:
            rows, work = gathered(rows)
            result = summed((len(gradient), weight.shape[1]), lambda: product(gradient, weight, narrow))
        else:
            gradient, work = gathered(gradient)
            result = product(gradient, weight, narrow)
        finish(work)
        own = product(gradient.T, rows, narrow)
        if SOURCE in ("vtrain", "ultrascale"):  # Transformer Engine adds within the product
            weight.total.add_(own)
        return result, None, None, None


class Linear(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, by_outputs: bool, narrow: bool = ROW["precision"] == "fp8-te"
    ) -> None:
        super().__init__()
        self.options = by_outputs, narrow
        self.weight = torch.empty((outputs // TP, inputs) if by_outputs else (outputs, inputs // TP), dtype=HALF)
        self.weight.total = torch.empty_like(self.weight, dtype=HALF if IS_OLD else torch.float32)  # type: ignore[attr-defined]

    def forward(self, rows: Tensor) -> Tensor:
        return Product.apply(rows, self.weight, *self.options)  # type: ignore[no-any-return]


def attend(mixed: Tensor) -> Tensor:
    """Under context parallelism each GPU has the whole sequence and some heads; a ring does the same work."""
    head = WIDTH // HEADS
    counts = [max(count // TP // CP, 1) for count in (HEADS, KEY_HEADS, KEY_HEADS)]
    exchanges = EXTRA.get("cp_comm") == "all-to-all"
    if exchanges:
        mixed = Exchange.apply(Fused.apply("reorder", mixed.shape[1], False, mixed), CONTEXT)
    if not IS_GPT:
        mixed = Fused.apply("rotary", mixed.shape[1], False, mixed)
    query, key, value = Split.apply(mixed, [(BATCH, LENGTH, count, head) for count in counts])
    if IS_OLD:
        scores = Fused.apply("masked_softmax", LENGTH, True, query @ key.mT)
        attended = F.dropout(scores, 0.1) @ value
    else:
        backend = (
            nn.attention.SDPBackend.FLASH_ATTENTION
            if SOURCE == "ultrascale"
            else nn.attention.SDPBackend.CUDNN_ATTENTION
        )
        with nn.attention.sdpa_kernel(backend):
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    rows: Tensor = attended.transpose(1, 2).reshape(len(mixed), -1)
    return Exchange.apply(Fused.apply("reorder", rows.shape[1], False, rows), CONTEXT) if exchanges else rows


class Split(torch.autograd.Function):
    """The query, key and value are views, and their gradients are joined by one copy."""

    @staticmethod
    def forward(context: Any, mixed: Tensor, shapes: list[tuple[int, ...]]) -> Any:
        context.shape = mixed.shape
        if IS_OLD:
            return tuple(mixed.new_empty(shape[0], shape[2], shape[1], shape[3]) for shape in shapes)
        return tuple(mixed.new_empty(shape).transpose(1, 2) for shape in shapes)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        launch_sweep("fused::join", gradients, [joined := gradients[0].new_empty(context.shape)], 1)
        return joined, None


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH, dtype=HALF))
        self.mix = Linear(WIDTH, WIDTH + 2 * KEY_HEADS * WIDTH // HEADS, True)
        self.out, self.down = Linear(WIDTH, WIDTH, False), Linear(HIDDEN, WIDTH, False)
        self.up = Linear(WIDTH, HIDDEN * (1 if IS_GPT else 2), True)

    def norm(self, rows: Tensor) -> Tensor:
        return (F.layer_norm if IS_GPT else F.rms_norm)(rows, (WIDTH,), self.gain)

    def add(self, branch: Tensor, rows: Tensor) -> Tensor:
        return Fused.apply("dropout_add", WIDTH, False, branch, rows) if IS_OLD else branch + rows

    def forward(self, rows: Tensor) -> Tensor:
        rows = self.add(self.out(attend(self.mix(self.norm(rows)))), rows)
        hidden = self.norm(rows)
        if EXPERTS > 1:  # they are padded to capacity, so together they work as one layer on more rows
            hidden = Exchange.apply(Fused.apply("permute", WIDTH * CHOSEN, False, hidden).view(-1, WIDTH), ROUTES)
        hidden = self.down(Fused.apply("activation", HIDDEN // TP, True, self.up(hidden)))
        if EXPERTS > 1:
            hidden = Fused.apply("unpermute", WIDTH, True, Exchange.apply(hidden, ROUTES).view(len(rows), -1))
        return self.add(hidden, rows)


class Stage(nn.Module):
    def __init__(self, blocks: int, is_first: bool, is_last: bool) -> None:
        super().__init__()
        words = -(-WORDS // (128 * TP)) * 128 * TP
        self.table = nn.Embedding(words // TP, WIDTH, dtype=HALF) if is_first else None
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = Linear(WIDTH, words, True, narrow=False) if is_last else None

    def forward(self, rows: Tensor) -> Tensor:
        if self.table:
            rows = self.table(rows)[: len(rows) // (TP if BY_TOKENS else 1)].clone()
        for block in self.blocks:
            rows = (
                checkpoint(block, rows, use_reentrant=False, early_stop=False)
                if EXTRA["checkpointed"] == "full"
                else block(rows)
            )
        return self.head(rows) if self.head else rows


class Loss(torch.autograd.Function):
    """Over a split vocabulary, in float32: its largest logit, the exponentials, their sum, and the quotient."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        wide = logits.float()
        wide.sub_(wide.amax(-1, keepdim=True)).exp_()
        total = wide.sum(-1, keepdim=True)
        for _ in range(3 * (TP > 1)):
            dist.all_reduce(total, group=TENSORS)
        context.save_for_backward(wide.div_(total))
        return total.mean()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return context.saved_tensors[0].mul_(gradient).to(HALF)  # type: ignore[no-any-return]


def blocks_by_stage(stages: int) -> list[int]:
    """nanotron balances the stages by their FLOPs. The others give the first and the last any that are short."""
    head = WORDS / (4 * WIDTH + 3 * HIDDEN) if SOURCE == "ultrascale" else 0
    if head:
        owners = [min(int(layer * stages / (LAYERS + head)), stages - 1) for layer in range(LAYERS)]
        return [owners.count(stage) for stage in range(stages)]
    each = -(-LAYERS // stages)
    short = each * stages - LAYERS
    return [each - (stage == 0 and short > 0) - (stage == stages - 1) * max(short - 1, 0) for stage in range(stages)]


class Update(torch.optim.Optimizer):
    """Reduces the gradients, then clips them and runs a fused Adam on float32 copies."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters() if any(True for _ in model.parameters()) else [ONE], {})
        count = sum(module.weight.numel() for module in model.modules() if isinstance(module, Linear | nn.Embedding))
        count += sum(block.up.weight.numel() * 3 // 2 for block in model.modules() if isinstance(block, Block)) * (
            EXPERTS // EP - 1
        )
        self.shards = DP * CP if EXTRA["parallel"].endswith("zero1") else 1
        count -= count % self.shards
        self.weights, self.gradients = (
            torch.empty(count, dtype=HALF),
            torch.empty(count, dtype=HALF if IS_OLD else torch.float32),
        )
        self.state_parts = [torch.empty(count // self.shards) for _ in range(4)]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        exchanges = DP * CP > 1 and SOURCE != "dgxc"  # which hides these behind its passes
        if exchanges and self.shards > 1:
            dist.reduce_scatter_tensor(self.state_parts[0], self.gradients, group=REPLICAS)
        elif exchanges:
            dist.all_reduce(self.gradients, group=REPLICAS)
        if IS_OLD:
            self.state_parts[0].copy_(self.gradients).mul_(0.5)
        dist.all_reduce(norm := torch.linalg.vector_norm(self.state_parts[0]), group=MESH["pp"].get_group())
        norm.item()
        launch_sweep("fused::adam", self.state_parts, self.state_parts[1:], 12)
        own = self.weights[: len(self.state_parts[1])].copy_(self.state_parts[1])
        if exchanges and self.shards > 1:
            dist.all_gather_into_tensor(self.weights, own, REPLICAS)
        self.gradients.zero_()


def main() -> None:
    rank, chunks = MESH["pp"].get_local_rank(), EXTRA.get("stages_per_rank", 1)
    counts = blocks_by_stage(PP * chunks)
    parts = {
        index: Stage(counts[index], index == 0, index == len(counts) - 1) for index in range(rank, len(counts), PP)
    }
    update = Update(nn.ModuleList(parts.values()))
    passes = EXTRA["micro_batches"]
    repeats = Repeats(passes, steady_from=passes if chunks > 1 else PP)
    tokens = torch.zeros(repeats.passes_run * BATCH * LENGTH // CP, dtype=torch.long)
    tracer.declare_step("", DP, BATCH * passes, BATCH * passes * LENGTH, ())
    device = torch.device("cuda", 0)
    stages: Any = [
        pipelining.PipelineStage(part, index, len(counts), device, group=MESH["pp"].get_group())
        for index, part in parts.items()
    ]
    forward = stages[0].forward_one_chunk

    def counted_forward(index: int, *args: Any, **kwargs: Any) -> Any:
        repeats.begin_pass(index)
        return forward(index, *args, **kwargs)

    stages[0].forward_one_chunk = counted_forward
    kind: Any = pipelining.Schedule1F1B if passes >= PP else pipelining.ScheduleGPipe
    kind, own = (pipelining.ScheduleInterleaved1F1B, stages) if chunks > 1 else (kind, stages[0])
    schedule = kind(own, repeats.passes_run, lambda logits, _: Loss.apply(logits), scale_grads=False)
    while True:
        schedule.step(*[tokens] * (rank == 0), target=tokens if rank == PP - 1 else None, return_outputs=False)
        update.step()


main()
