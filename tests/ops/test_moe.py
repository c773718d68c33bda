"""`moe`, against a loop over the tokens in float64."""

import pytest
import torch
from chips import CHIP
from exact import DEVICE, SCALED_MMA, guarded, needs_gpu, own_plans, prepare, relative_error
from moe_cases import INNER, E, H, by_loop, kernels, layer, noise
from torch.utils._pytree import tree_map_only

import cutegemm
from cutegemm import Quantized, moe
from cutegemm.core.moe import MoeSortArgs
from cutegemm.dispatch import binding
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.samples import sample
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.quantized import as_operand
from cutegemm.ops.moe.fused import Moe
from cutegemm.ops.moe.moe import MOE
from cutegemm.reference.gemm import gemm
from cutegemm.tools import precompile
from cutegemm.tools.cases import format_pair, problem_of

FORMATS = ["bf16", "fp16", "fp8_tensor", "fp8_row", "fp8_block", "int8_row", "mxfp8", "mxfp4"]
FORMATS += ["nvfp4", "int4_group", "int8_group"]


SORTED_AND_NOT = pytest.mark.parametrize("sizes", [{}, {"tokens": 3, "experts": 40}], ids=str)


@SORTED_AND_NOT
@pytest.mark.parametrize("backend", [None, "triton"][: 1 + (DEVICE == "cuda")])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_with_16_bit_activations(format, backend, sizes):
    inputs, options = layer(format, **sizes), {"activations": None, "kernel": backend}
    found = kernels(*inputs, **options)
    product = "triton" if backend or CHIP.folder == "triton" else f"{CHIP.folder}.grouped"
    sort, (first, second, *last) = found[: not sizes], found[not sizes :]
    assert (first[: len(product)], second[: len(product)]) == (product, product)
    assert sort == ["triton_fallback.moe_sort"] * (not sizes)
    assert last == ["triton_fallback.moe_sum"] * (not second.endswith("gemv"))
    result = moe(*inputs, **options)
    assert result.dtype == inputs[0].dtype
    assert relative_error(result, by_loop(*inputs)) < 0.005


@pytest.mark.every_chip
@pytest.mark.parametrize(("tokens", "k"), [(1, 8), (3, 3), (1, 16), (2, 2)])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4_group"])
def test_few_tokens_on_4_bit_experts_take_two_launches(format, tokens, k):
    inputs = layer(format, tokens, k, experts=64, hidden=384, inner=640)
    inputs[3][0, 1], inputs[4][0, 1] = -1, torch.nan  # a pair with no expert may have any weight
    biases = noise(64, 1280, seed=4), noise(64, 384, seed=5)
    options = {"gate_up_bias": biases[0], "down_bias": biases[1], "activations": None}
    assert kernels(*inputs, **options) == [f"{CHIP.folder}.grouped_gemv"] * 2
    expected = by_loop(*inputs, biases=biases)
    assert relative_error(moe(*inputs, **options), expected) < 0.005


@SORTED_AND_NOT
@pytest.mark.parametrize("format", ["bf16", "fp8_row", "nvfp4"])
def test_experts_with_no_gate(format, sizes):
    x, gate_up, down, ids, weights = layer(format, **sizes)
    inputs, options = (x, gate_up[:, :INNER], down, ids, weights), {"activations": None}
    launches = (2 if format == "nvfp4" else 3) if sizes else 4
    assert len(kernels(*inputs, activation="relu2", **options)) == launches
    up, down = (w.dequantize() if isinstance(w, Quantized) else w.float() for w in inputs[1:3])
    hidden = torch.einsum("th,eih->tei", x.float(), up).relu() ** 2
    shares = (weights[..., None] * (ids[..., None] == torch.arange(len(up), device=DEVICE))).sum(1)
    expected = torch.einsum("tei,ehi,te->th", hidden, down, shares).double()
    assert relative_error(moe(*inputs, activation="relu2", **options), expected) < 0.005


@SORTED_AND_NOT
@pytest.mark.parametrize(("format", "inputs"), [("fp8_row", "fp8_tensor"), ("nvfp4", "nvfp4")])
def test_the_widest_calibrated_range_of_the_experts_is_used(format, inputs, sizes):
    x, gate_up, down, ids, weights = layer(format, **sizes)
    gate_up.inputs = inputs, torch.linspace(0.1, 0.75, gate_up.shape[0], device=DEVICE)
    down.inputs = inputs, torch.full([down.shape[0]], 8.0, device=DEVICE)
    expected = by_loop(x.clamp(-0.75, 0.75), gate_up, down, ids, weights)
    limit = 0.06 if format == "fp8_row" else 0.25
    assert relative_error(moe(x, gate_up, down, ids, weights), expected) < limit
    with_gradient = moe(x.requires_grad_(), gate_up, down, ids, weights)
    assert relative_error(with_gradient.detach(), expected) < limit


@pytest.mark.interpreted
@SORTED_AND_NOT
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("format", ["fp16", "fp8_row", "fp8_block", "mxfp4", "int4_group"])
def test_biases_and_the_rows_of_gpt_oss(format, interleaved, sizes):
    x, gate_up, down, ids, weights = layer(format, **sizes)
    x, count = x.half(), gate_up.shape[0]
    biases, order = (noise(count, 2 * INNER), noise(count, H)), torch.arange(2 * INNER)
    order = order.view(-1, 2).T.flatten() if interleaved else order
    values = gate_up.dequantize() if isinstance(gate_up, Quantized) else gate_up
    halves = biases[0][:, order], biases[1]
    expected = by_loop(x, values[:, order], down, ids, weights, "swiglu_oai", halves)
    stacks = as_operand(gate_up), as_operand(down)
    inputs = Moe(x, ids.int(), weights, *stacks, *biases, "swiglu_oai", interleaved, None)
    assert relative_error(MOE.run(inputs), expected) < 0.002


@pytest.mark.interpreted
@pytest.mark.parametrize(("tokens", "k", "experts"), [(1, 1, 1), (500, 10, 7), (30, 3, 64)])
def test_the_sort(tokens, k, experts):
    ids = torch.randint(-2, experts + 2, (tokens, k), device=DEVICE)
    ids[0, 0] = 2**32  # which is no expert's id, though its low half is
    found = [guarded(ids.new_zeros(x, dtype=torch.int32)) for x in (experts, *[tokens * k] * 2)]
    lazy_launch()(MoeSortArgs(*found, ids))
    keys, order = ids.where((ids >= 0) & (ids < experts), experts).flatten(), found[2].argsort()
    assert found[0].tolist() == [int((keys <= e).sum()) for e in range(experts)]
    assert found[1].tolist() == (order // k).tolist()
    assert found[2][order].tolist() == list(range(tokens * k))
    assert keys[order].tolist() == sorted(keys.tolist())


@pytest.mark.every_chip
@pytest.mark.parametrize("options", ["top2 gated", "top2 unsorted"])
@pytest.mark.parametrize(
    "formats",
    ["bf16", "fp8_row", "fp8_block", "bf16:mxfp4", "fp8_row:int4_group", *SCALED_MMA[-2:]],
)
def test_each_config_gathers_rows(formats, options):
    """These are the self-check's inputs, which are exact, ragged, and longer than a pipeline."""
    shape = Shape(14, 768, 1024, *format_pair(formats), bias=True, options=f"experts3 {options}")
    problem, args, rtol, atol = sample(problem_of(shape))
    plans = own_plans(problem, "grouped")
    on_device = tree_map_only(torch.Tensor, guarded, args)
    gemm(problem, args)
    for plan in plans[
        : 2 if "unsorted" in options else None if DEVICE == "cuda" or CHIP.builds else 3
    ]:
        prepare(plan, plan)
        if DEVICE == "cuda":
            on_device.out.fill_(torch.nan)
            binding.bind(plan, True)(on_device)
            assert torch.allclose(on_device.out.cpu(), args.out, rtol, atol), plan


@pytest.mark.every_chip
@pytest.mark.parametrize(
    ("format", "group_size"),
    [("mxfp4", None), ("nvfp4", None), ("int4_group", None), ("int4_group", 32)],
)
def test_a_few_pairs_take_the_gemv(format, group_size):
    gemv = f"{CHIP.folder}.grouped_gemv"
    if gemv not in KERNELS or not KERNELS[gemv].is_native(CHIP.gpu):
        pytest.skip("this chip has no GEMV")
    inputs = layer(format, tokens=2, experts=40, hidden=1280, inner=384, group_size=group_size)
    inputs[3][0, 1] = -1
    options = {"gate_up_bias": noise(40, 768), "down_bias": noise(40, 1280), "activations": None}
    assert kernels(*inputs, **options, kernel=gemv)[:2] == [gemv] * 2
    expected = by_loop(*inputs, biases=list(options.values())[:2])
    result = moe(*inputs, **options, kernel=gemv if DEVICE == "cuda" else None)
    assert relative_error(result, expected) < 0.005


@pytest.mark.parametrize(
    ("format", "activations"),
    [
        *(("fp8_block", "fp8_group"), ("fp8_row", "fp8_row"), ("int8_row", "int8_row")),
        *(("mxfp8", "mxfp8"), ("mxfp4", "fp8_row"), ("int4_group", "fp8_row")),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
@SORTED_AND_NOT
def test_quantised_activations(format, activations, trains, sizes):
    """A different rounding before a quantiser can move a value by a whole step."""
    inputs = layer(format, **sizes)
    expected, exact = by_loop(*inputs, rounded=activations), by_loop(*inputs)
    inputs[0].requires_grad_(trains)
    result = moe(*inputs, activations=activations).detach()
    assert relative_error(result, expected) < 0.75 * relative_error(result, exact)


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "swiglu_oai"])
def test_gates_biases_and_gradients(activation):
    x, gate_up, down, ids, weights = layer()
    ids[ids == 2] = 3  # an expert with no tokens
    ours = [
        y.requires_grad_() for y in (x, gate_up, down, weights, noise(E, 2 * INNER), noise(E, H))
    ]
    wide, dy = [y.detach().double().requires_grad_() for y in ours], noise(*x.shape, seed=4)
    options = {"activation": activation, "gate_up_bias": ours[4], "down_bias": ours[5]}
    result = moe(*ours[:3], ids.int(), weights, **options)
    expected = by_loop(*wide[:3], ids, wide[3], activation, wide[4:])
    found = result, *torch.autograd.grad(result, ours, dy.bfloat16())
    for got, right in zip(
        found, (expected, *torch.autograd.grad(expected, wide, dy.double())), strict=True
    ):
        assert relative_error(got.detach(), right.detach()) < 0.01
    assert not found[2][2].any()
    assert not found[4][(ids < 0) | (ids >= E)].any()


def test_a_gradient_passes_through_frozen_experts():
    x, *rest = layer("nvfp4")
    wide = x.double().requires_grad_()
    moe(x.requires_grad_(), *rest).sum().backward()
    by_loop(wide, *rest).sum().backward()
    assert relative_error(x.grad, wide.grad) < 0.01


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "k": 10},
        {"experts": 1, "k": 1},
        {"experts": 512, "hidden": 64, "inner": 32},
        {"experts": 2, "hidden": 2880, "inner": 96, "tokens": 5},
    ],
    ids=str,
)
def test_uneven_routing_and_sizes(sizes):
    inputs = layer("mxfp4", **sizes)
    assert relative_error(moe(*inputs), by_loop(*inputs)) < 0.005


@pytest.mark.parametrize("activations", [None, "fp8_group"])
def test_no_tokens(activations):
    assert moe(*layer("fp8_block", tokens=0), activations=activations).shape == (0, H)


@SORTED_AND_NOT
@pytest.mark.parametrize("activations", [None, "fp8_group"])
def test_a_nan_stays_where_it_is(activations, sizes):
    x, gate_up, down, ids, weights = inputs = layer("fp8_block", **sizes)
    ids[ids == 2], ids[1, 0], ids[0, 1] = -1, 0, -1
    clean = moe(*inputs, activations=activations)
    x[1, 7] = gate_up.scale[2] = down.scale[2] = weights[ids < 0] = torch.nan
    result, others = moe(*inputs, activations=activations), torch.arange(len(x)) != 1
    assert result[1].isnan().all()
    assert torch.equal(result[others], clean[others])


@pytest.mark.parametrize("trains", [False, True])
def test_it_compiles_to_one_graph_for_any_number_of_tokens(trains):
    torch.compiler.reset()
    compiled = torch.compile(moe, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (37, 9):
        inputs = layer("fp8_block", tokens)
        inputs[0].requires_grad_(trains)
        options = {"activations": "fp8_group"}
        assert torch.equal(compiled(*inputs, **options), moe(*inputs, **options))


@needs_gpu
@SORTED_AND_NOT
def test_one_cuda_graph_serves_any_routing(sizes):
    inputs, graph = layer("fp8_block", **sizes), torch.cuda.CUDAGraph()
    moe(*inputs)
    with torch.cuda.graph(graph):
        result = moe(*inputs)
    inputs[3].fill_(4)
    graph.replay()
    assert torch.equal(result, moe(*inputs))


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_precompile_covers_both_products(format):
    plan = cutegemm.explain(moe, *layer(format), gpu="H100")
    products = [x for x in (*plan.preceded_by, plan) if x.problem.op == "gemm"]
    built = precompile.builds_of(precompile.op_plans("moe", [format], plan.gpu))
    assert len(products) == 2
    assert set(precompile.builds_of(products)) <= set(built)


def test_errors_name_the_argument():
    x, gate_up, down, ids, weights = inputs = layer()
    for message, (index, value) in {
        r"x has shape .* \[T, H\]": (0, x[None]),
        r"gate_up has shape .* \[E, 2I, H=256\]": (1, gate_up[:, 1:]),
        "but gate_up is torch.float32": (1, gate_up.float()),
        r"down has shape .* \[E=6, H=256, I=128\]": (2, down.mT),
        "expert_ids must be a tensor of int32 or int64": (3, weights),
        r"expert_ids has shape .* \[T=37, k\]": (3, ids[1:]),
        r"expert_weights has shape .* \[T=37, k=3\]": (4, weights[:, :2]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            moe(*inputs[:index], value, *inputs[index + 1 :])
    for name, value in {"gate_up_bias": x, "down_bias": x, "activation": "relu"}.items():
        with pytest.raises(ValueError, match=name):
            moe(*inputs, **{name: value})
