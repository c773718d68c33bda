"""A block-scaled FP8 product, checked against FP32. It runs on a GPU if there is one."""

import torch

import cutegemm

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(64, 2048, device=device, dtype=torch.bfloat16)
w = torch.randn(1024, 2048, device=device, dtype=torch.bfloat16)

a = cutegemm.quantize(x, "fp8_group")  # a scale for every 128 values of a row
weight = cutegemm.quantize(w, "fp8_block")  # a scale for every 128 x 128 block
y = cutegemm.mm(a, weight.T)

exact = x.float() @ w.float().T
error = (y - exact).norm() / exact.norm()
print(f"relative error: {error:.3f}")
print(cutegemm.explain(a, weight.T, gpu="H100"))
assert error < 0.05
