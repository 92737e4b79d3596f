"""A language model under tensor, pipeline, context and expert parallelism, as one rank runs it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import loss_parallel

from .._native.core import InputError
from .decoder import Decoder
from .parallel import materialise, mesh_of, shard
from .passes import Repeats
from .tensor_parallel import change_hidden_states, split_layers, spread_experts
from .workload import Options


class Stage(torch.nn.Module):
    """Takes tokens or hidden states, and gives hidden states or logits."""

    def __init__(self, decoder: Decoder, is_first: bool, is_last: bool, length: int) -> None:
        super().__init__()
        table, head = decoder.model.get_input_embeddings(), decoder.model.get_output_embeddings()
        decoder.replace(table, torch.nn.Identity())
        self.embed_tokens = table if is_first else torch.nn.Identity()
        self.model, self.lm_head = decoder.body, head if is_last else torch.nn.Identity()
        self._length = length
        self._entering: list[torch.Tensor] = []
        # Outside the block's own call, which checkpointing runs again.
        kind: Any = type(decoder.blocks[0])
        call, entering = kind.__call__, self._entering
        decoder.blocks[0].__class__ = type(
            kind.__name__,
            (kind,),
            {"__call__": lambda block, _, *args, **kwargs: call(block, entering.pop(), *args, **kwargs)},
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.embed_tokens(inputs)
        # Positions and masks are made for the input's length, so the model is shown one of the whole length. Its first
        # block gets this GPU's part in place of that.
        self._entering.append(hidden)
        shown = hidden.detach()[:, :1].expand(-1, self._length, -1)
        result: torch.Tensor = self.lm_head(self.model(inputs_embeds=shown, use_cache=False).last_hidden_state)
        return result


class _Absent(torch.nn.Module):
    """For the table or the head on a stage of generation that lacks it."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self._dtype = width, dtype

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.new_empty(*inputs.shape[:2], self._width, dtype=self._dtype)


class SplitModel:
    """`module` holds this rank's weights."""

    def __init__(self, decoder: Decoder, length: int, options: Options, compute_dtype: torch.dtype | None) -> None:
        layout = options.layout
        self._decoder, self._options, self._length = decoder, options, length // layout.cp
        self._mesh = mesh = mesh_of(pp=layout.pp, ddp=layout.ddp, shard=layout.shards, tp=layout.tp)
        self._stage = mesh["pp"].get_local_rank()
        self._is_first, self._is_last = self._stage == 0, self._stage == layout.pp - 1
        generates = options.mode == "generate"
        if not generates and length % (parts := layout.tp * layout.cp * (2 if layout.cp > 1 else 1)):
            raise InputError(
                f"--parallel {options.parallel} cuts a sequence into {parts} parts, which {length} tokens do not fill"
            )
        if layout.ep > 1 and not decoder.experts():
            raise InputError(f"{type(decoder.model).__name__} has no experts, so ep must be 1")
        if layout.cp > 1:
            self._context = mesh_of(others=options.gpus // layout.cp // layout.tp, cp=layout.cp, tp=layout.tp)["cp"]
        decoder.keep_stage(self._stage, layout.pp)
        if layout.tp > 1:
            split_layers(decoder, mesh["tp"], by_tokens=not generates)
        self.module = self._generator() if generates else Stage(decoder, self._is_first, self._is_last, self._length)
        is_sharded = options.mode == "train" or layout.fsdp > 1
        # Tensor-parallel ranks share out the experts too.
        experts, spread = decoder.experts(), layout.ep if layout.ep > 1 else layout.tp
        if spread > 1 and experts:
            rest = options.gpus // layout.pp // spread
            shards = rest // layout.ddp if rest % layout.ddp == 0 else 1
            expert_mesh = mesh_of(pp=layout.pp, ddp=rest // shards, shard=shards, ep=spread)
            for module in experts:
                spread_experts(module, expert_mesh["ep"], mesh["tp"] if generates and layout.tp > 1 else None)
            shard(experts if is_sharded else [], expert_mesh, options, compute_dtype)
        shard([*decoder.blocks, self.module] if is_sharded else [], mesh, options, compute_dtype)
        materialise(self.module)

    def _generator(self) -> torch.nn.Module:
        """Each token passes through the stages in turn, and all then get its logits."""
        decoder, group, dtype = self._decoder, self._mesh["pp"].get_group(), self._options.dtype
        table, head = decoder.model.get_input_embeddings(), decoder.model.get_output_embeddings()

        def receive(hidden: torch.Tensor) -> torch.Tensor:
            torch.distributed.recv(hidden, group=group, group_src=self._stage - 1)
            return hidden

        def send(_block: Any, _inputs: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            torch.distributed.send(hidden.to(dtype).contiguous(), group=group, group_dst=self._stage + 1)

        def share(_head: Any, _inputs: Any, logits: torch.Tensor) -> None:
            torch.distributed.broadcast(logits, group=group, group_src=group.size() - 1)

        if not self._is_first:
            decoder.replace(table, _Absent(decoder.config.hidden_size, dtype))
            change_hidden_states(receive, decoder.blocks[0])
        if not self._is_last:
            decoder.replace(head, head := _Absent(decoder.config.vocab_size, dtype))
            decoder.blocks[-1].register_forward_hook(send)
        if group.size() > 1:
            head.register_forward_hook(share)
        return decoder.model  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def parallel_operators(self) -> Iterator[None]:
        """For the forward and backward passes."""
        with contextlib.ExitStack() as stack:
            if self._options.layout.tp > 1:
                stack.enter_context(loss_parallel())
            if self._options.layout.cp > 1:
                whole = torch.empty(1, self._length * self._context.size(), device="cuda")
                stack.enter_context(context_parallel(self._context, buffers=[whole], buffer_seq_dims=[1]))
            yield

    def _tokens(self, samples: int) -> torch.Tensor:
        return torch.randint(self._decoder.config.vocab_size, (samples, self._length), device="cuda")

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        rows = logits.flatten(0, 1).float()
        if self._options.layout.tp == 1:
            return torch.nn.functional.cross_entropy(rows, labels.flatten())
        loss: Any = torch.nn.functional.cross_entropy(
            DTensor.from_local(rows, self._mesh["tp"], [Shard(1)]), labels.flatten()
        )
        return loss.to_local()  # type: ignore[no-any-return]

    def run(self, stage: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """One pass, where there is no pipeline."""
        tokens = self._tokens(self._options.batch_size)
        return self._loss(stage(tokens), tokens) if self._options.mode == "train" else stage(tokens)

    def pipeline(self, scale: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], None]:
        """A function that runs all of a step's passes."""
        options, stages = self._options, self._options.layout.pp
        trains = options.mode == "train"
        # From pass `stages` on, each rank does the same for each.
        repeats = Repeats(options.micro_batches, steady_from=stages)
        stage = pipelining.PipelineStage(
            self.module,
            self._stage,
            stages,
            torch.device("cuda", torch.cuda.current_device()),
            group=self._mesh["pp"].get_group(),
        )
        forward = stage.forward_one_chunk

        def counted_forward(index: int, *args: Any, **kwargs: Any) -> Any:
            repeats.begin_pass(index)
            return forward(index, *args, **kwargs)

        stage.forward_one_chunk = counted_forward  # type: ignore[method-assign, assignment]
        kind = pipelining.Schedule1F1B if trains and repeats.passes_run >= stages else pipelining.ScheduleGPipe
        loss = (lambda logits, labels: scale(self._loss(logits, labels))) if trains else None
        schedule = kind(stage, repeats.passes_run, loss, scale_grads=False)

        def passes() -> None:
            tokens = self._tokens(repeats.passes_run * options.batch_size)
            target = tokens if self._is_last and trains else None
            inputs = [tokens] if self._is_first else []  # later stages receive theirs
            schedule.step(*inputs, target=target, return_outputs=False)

        return passes
