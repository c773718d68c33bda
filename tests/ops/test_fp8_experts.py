"""`fp8_training` for experts, and its MXFP8 recipe."""

from copy import deepcopy

import pytest
import torch
from chips import CHIP
from exact import DEVICE, integers, relative_error
from moe_cases import by_loop, layer, noise

import cutegemm
from cutegemm.core.gpu import NAMED
from cutegemm.core.memory_bound import QuantizeBothWaysArgs
from cutegemm.dispatch.choice import choose
from cutegemm.dispatch.launch import launch_like
from cutegemm.ops.explain import explanation_of
from cutegemm.ops.gemm.both_ways import BothWays, allocate
from cutegemm.stages import Gate

RECIPES = pytest.mark.parametrize("recipe", [True, "mxfp8"])
ROWS, SPARE = [3, 0, 300, 129], 21


def signs(*shape, seed=0):
    """Both recipes hold these exactly, in any grouping."""
    return 448 * (integers(*shape, top=4, seed=seed) % 3 - 1) / 2**8


@RECIPES
@pytest.mark.parametrize(("n", "k"), [(256, 384), (160, 96)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_grouped_product_and_its_gradients_are_exact(recipe, n, k, compiled):
    total, offsets = sum(ROWS), torch.tensor(ROWS, device=DEVICE).cumsum(0).int()
    x, weights, bias = wide = signs(total + SPARE, k), signs(4, n, k), integers(4, n)
    inputs, dy = [y.float().requires_grad_() for y in wide], signs(total + SPARE, n, seed=1)
    inputs[0].data[total:] = dy[total:] = torch.nan  # these rows are in no group

    def product(x, weights, bias):
        return cutegemm.grouped_mm(x, weights.mT, offsets, bias=bias, fp8_training=recipe)

    function = torch.compile(product, fullgraph=True, backend="aot_eager") if compiled else product
    result = function(*inputs)
    ours = result, *torch.autograd.grad(result, inputs, dy.float())
    groups = zip(x.requires_grad_()[:total].split(ROWS), weights.requires_grad_(), strict=True)
    parts = [rows @ w.T + b for (rows, w), b in zip(groups, bias.requires_grad_(), strict=True)]
    expected = torch.cat([*parts, x.new_zeros(SPARE, n)])
    theirs = expected, *torch.autograd.grad(expected, wide, dy.nan_to_num())
    for found, right in zip(ours, theirs, strict=True):
        assert torch.equal(found.double(), right)


@RECIPES
def test_a_layer_of_experts_is_rounded_to_fp8(recipe):
    x, gate_up, down, ids, weights = layer(tokens=70)
    leaves, dy = [y.requires_grad_() for y in (x, gate_up, down, weights)], noise(*x.shape, seed=5)
    result = cutegemm.moe(x, gate_up, down, ids, weights, fp8_training=recipe)
    expected = by_loop(x, gate_up, down, ids, weights)
    ours, theirs = (
        (y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))) for y in (result, expected)
    )
    for found, right in zip(ours, theirs, strict=True):
        assert 0.02 < relative_error(found.detach(), right.detach().double()) < 0.09


def test_fp32_experts_under_autocast_get_fp32_gradients():
    x, gate_up, down, ids, weights = layer()
    stacks = [y.float().requires_grad_() for y in (gate_up, down)]
    with torch.autocast(DEVICE, torch.bfloat16):
        result = cutegemm.moe(x.float(), *stacks, ids, weights, fp8_training=True)
    assert result.dtype == torch.bfloat16
    for gradient in torch.autograd.grad(result.float().square().sum(), stacks):
        assert not torch.equal(gradient, gradient.bfloat16().float())


def test_a_linear_layer_in_mxfp8_is_exact_on_groups_of_32():
    sizes = 2.0 ** (8 * (torch.arange(128, device=DEVICE) // 32) - 12)  # too far apart for a block
    x, weight, dy = signs(50, 128) * sizes, signs(96, 128, seed=1) / sizes, signs(50, 96, seed=2)
    inputs = [y.float().requires_grad_() for y in (x, weight)]
    result = cutegemm.linear(*inputs, fp8_training="mxfp8")
    ours = result, *torch.autograd.grad(result, inputs, dy.float())
    for found, right in zip(ours, (x @ weight.T, dy @ weight, dy.T @ x), strict=True):
        assert torch.equal(found.double(), right)


@pytest.mark.parametrize(("gpu", "back_end"), [("B200", "sm100"), ("RTX5090", "sm120")])
def test_mxfp8_takes_the_block_scaled_mma_on_blackwell(gpu, back_end):
    x, weight = (torch.empty(n, 512, dtype=torch.bfloat16) for n in (200, 256))

    def step(x, weight, **options):
        leaves = [y.requires_grad_() for y in (x, weight)]
        with torch.enable_grad():
            y = cutegemm.linear(*leaves, fp8_training="mxfp8")
            return torch.autograd.grad(y, leaves, torch.empty_like(y))

    calls = explanation_of(step, NAMED[gpu], x, weight).calls
    kernels = [choose(problem, NAMED[gpu]).kernel for problem, _ in calls]
    assert kernels.count(f"{back_end}.block_scaled") == 3
    assert kernels.count(f"{back_end}.quantize_both_ways") == 3


def test_refused():
    x, weight = noise(8, 40), noise(32, 40)
    with pytest.raises(ValueError, match="multiples of 32"):
        cutegemm.linear(x, weight, fp8_training="mxfp8")
    with pytest.raises(ValueError, match="mxfp8"):
        cutegemm.moe(*layer(), fp8_training="fp4")
    with pytest.raises(TypeError, match="Pass both unquantised"):
        cutegemm.moe(*layer("fp8_block"), fp8_training=True)


@pytest.mark.parametrize("kernel", [CHIP.folder, "triton_fallback"][: 1 + (DEVICE == "cuda")])
@pytest.mark.parametrize("gate", ["swiglu", "geglu"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("recipe", "dtype"), [("fp8", torch.bfloat16), ("mxfp8", torch.float32)])
def test_the_quantiser_applies_a_gate_or_its_gradient(recipe, dtype, backward, gate, kernel):
    x, dy = 2 * noise(200, 768).to(dtype), noise(200, 384, seed=1).to(dtype)
    expected = Gate(gate).reference(wide := x.double().requires_grad_())
    expected = (
        torch.autograd.grad(expected, wide, dy.double())[0] if backward else expected.detach()
    )
    x[190:], expected[190:], valid = torch.nan, 0, torch.tensor(190, device=DEVICE).int()
    inputs = BothWays(x, "dy" if backward else "x", recipe, valid, gate, dy if backward else None)
    args = QuantizeBothWaysArgs(*allocate(inputs), x, *inputs[3:])
    assert choose(args.problem(), CHIP.gpu, kernel).kernel == f"{kernel}.quantize_both_ways"
    launch_like(args, kernel if DEVICE == "cuda" else None)(args)
    assert relative_error(args.result.values(torch.float32), expected) < 0.03
    assert relative_error(args.transposed.values(torch.float32).T[:200], expected) < 0.03


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(96, 256, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = torch.nn.Linear(256, 96, bias=False), torch.nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@RECIPES
@pytest.mark.parametrize("compiled", [False, True])
def test_a_dense_mlp_trains_as_one_op(recipe, compiled, monkeypatch):
    def results(model):
        leaves = [noise(2, 35, 96).requires_grad_(), *model.parameters()]
        y = model(leaves[0])
        return y.detach(), *torch.autograd.grad(y, leaves, noise(2, 35, 96, seed=1))

    torch.manual_seed(0)
    plain = Mlp().to(DEVICE)
    fused, apart = (
        cutegemm.quantize_model(deepcopy(plain), fp8_training=recipe, fuse=x) for x in (True, False)
    )
    x = noise(5, 96).requires_grad_()
    (dx,) = torch.autograd.grad(fused(x).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(dx.sum(), x)[0].any()
    expected = results(apart)
    monkeypatch.setattr(cutegemm.nn.Linear, "forward", None)
    model = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused
    for found, same, right in zip(results(model), expected, results(plain), strict=True):
        assert relative_error(found, same.double()) < 0.01
        assert 0.02 < relative_error(found, right.double()) < 0.1
