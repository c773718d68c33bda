"""Experts over several ranks: `torchrun --standalone --nproc-per-node 2 expert_parallel.py`."""

import os

import torch
import torch.distributed as dist

import cutegemm

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every rank starts from the same weights, and routes the same tokens
gate_up = cutegemm.quantize(torch.randn(8, 512, 512) / 23, "fp8_block")
down = cutegemm.quantize(torch.randn(8, 512, 256) / 16, "fp8_block")
x = torch.randn(16, 512, dtype=torch.bfloat16).to(device)
weights, ids = torch.randn(16, 8).to(device).softmax(-1).topk(2)

# Each rank holds some whole experts. Counted from its first one, the others' ids add nothing.
own = [each.shard(0, rank, ranks).to(device) for each in (gate_up, down)]
y = cutegemm.moe(x, *own, ids - rank * own[0].shape[0], weights).float()
dist.all_reduce(y)

whole = cutegemm.moe(x, gate_up.to(device), down.to(device), ids, weights).float()
error = (y - whole).norm() / whole.norm()
if rank == 0:
    print(f"{ranks} ranks agree with one, to {error:.1e}")
assert error < 1e-2
dist.destroy_process_group()
