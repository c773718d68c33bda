"""`mm` on `DTensor`s: with two ranks on the CPU, and with one on a GPU."""

from itertools import product

import pytest
import torch
from exact import DEVICE, integers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import cutegemm

RANKS = 1 if DEVICE == "cuda" else 2


def on_one_rank(rank, file):
    distributed.init_process_group("gloo", file.as_uri(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh(DEVICE, (RANKS,))
    wholes = [integers(*x, top=1).requires_grad_() for x in ((24, 64), (64, 48), (48,))]
    a, b, bias = wholes
    for of_a, of_b, has_bias in product(*[(Replicate(), Shard(0), Shard(1))] * 2, (False, True)):
        parts = [
            distribute_tensor(x.detach().bfloat16(), mesh, [placement], src_data_rank=None)
            for x, placement in zip(wholes, (of_a, of_b, Replicate()), strict=True)
        ]
        factors = [x.requires_grad_() for x in parts[:2]]
        result = cutegemm.mm(*factors, bias=parts[2] if has_bias else None).full_tensor()
        expected = a @ b + bias * has_bias
        assert torch.equal(result.double(), expected)
        ours, theirs = (
            torch.autograd.grad(y.sum(), x) for y, x in ((result, factors), (expected, (a, b)))
        )
        for gradient, wanted in zip(ours, theirs, strict=True):
            assert torch.equal(gradient.full_tensor().double(), wanted)

    linear = cutegemm.linear(factors[0], factors[1].T).full_tensor()
    assert torch.equal(linear.double(), a @ b)
    with pytest.raises(TypeError, match="must all be"):
        cutegemm.mm(factors[0], b.detach().bfloat16())
    distributed.destroy_process_group()


def test_every_placement_gives_the_product_and_its_gradients(tmp_path):
    torch.multiprocessing.spawn(on_one_rank, (tmp_path / "store",), RANKS)
