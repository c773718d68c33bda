"""An MLP over several ranks: `torchrun --standalone --nproc-per-node 2 tensor_parallel.py`."""

import os

import torch
import torch.distributed as dist

import cutegemm

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # every rank starts from the same weights, as it would from a checkpoint
up = cutegemm.quantize(torch.randn(2048, 512) / 23, "fp8_block")
down = cutegemm.quantize(torch.randn(512, 2048) / 45, "fp8_block")
x = torch.randn(16, 512, dtype=torch.bfloat16).to(device)

# Column-parallel: each rank has some outputs of `up`, and so some inputs of `down`.
hidden = cutegemm.linear(x, up.shard(0, rank, ranks).to(device), activation="silu")
# Row-parallel: each rank has a part of every sum, which FP32 keeps from rounding twice.
y = cutegemm.linear(hidden, down.shard(1, rank, ranks).to(device), out_dtype=torch.float32)
dist.all_reduce(y)

whole = cutegemm.linear(x, up.to(device), activation="silu")
whole = cutegemm.linear(whole, down.to(device), out_dtype=torch.float32)
error = (y - whole).norm() / whole.norm()
if rank == 0:
    print(f"{ranks} ranks agree with one, to {error:.1e}")
assert error < 1e-2
dist.destroy_process_group()
