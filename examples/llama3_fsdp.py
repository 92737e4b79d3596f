"""Llama-3 under FSDP2, from its configuration. For real: torchrun --nproc-per-node 8 llama3_fsdp.py"""

import argparse
import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

SIZES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--batch-size", type=int, default=1, help="on each GPU")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--replicas", type=int, default=1, help="above 1, shard within each replica alone (HSDP)")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    shape = args.replicas, dist.get_world_size() // args.replicas
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard"))

    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=128256, num_key_value_heads=8, use_cache=False, **SIZES[args.size]
    )
    with torch.device("meta"):  # the whole model may not fit on one GPU
        model = transformers.AutoModelForCausalLM.from_config(config)
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh if args.replicas > 1 else mesh["shard"], mp_policy=precision)
    model.to_empty(device="cuda")
    model.init_weights()  # each rank fills its own shards; a fine-tuning run would load them here

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for step in range(args.steps):
        ids = torch.randint(config.vocab_size, (args.batch_size, args.length), device="cuda")
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
