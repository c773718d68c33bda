"""`patch_torch`, on exact operands. With no GPU, torch's CPU kernels are the ones it replaces."""

import copy
from itertools import accumulate

import pytest
import torch
from chips import CHIP
from exact import DEVICE, E4M3, E5M2, integers, needs_gpu, operand, relative_error
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

import cutegemm
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import binding
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.ops.patch import aten, patch

M, N, K = 256, 384, 640
ROWS = [48, 0, 272, 16]
BF16 = {"out_dtype": torch.bfloat16}
has_fp8_kernels = pytest.mark.skipif(
    DEVICE == "cuda" and CHIP.gpu.arch != "sm90", reason="torch has these on Hopper"
)


def lacking(*arguments, **options):
    raise NotImplementedError("The call stayed with torch, which has no kernel for it on a CPU.")


@pytest.fixture
def served(monkeypatch):
    """Patches torch, and gives the names of our kernels that have been launched since."""
    names, bind = [], binding.bind

    def watched(plan, forced):
        launch = bind(plan, forced)
        return lambda args: (names.append(plan.kernel), launch(args))

    monkeypatch.setattr(binding, "bind", watched)
    monkeypatch.setattr(patch, "DISPATCH_KEY", DEVICE.upper())
    clear_caches()
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", "CPU"):
            library.impl("_scaled_mm_v2", lacking, "CPU")  # torch 2.11 has none to replace
        with cutegemm.patch_torch():
            yield names
    clear_caches()


def check(served, call, expected, dtype=torch.bfloat16):
    served.clear()
    result = call()
    assert [name.split(".")[0] for name in served] == [
        CHIP.folder if result.is_cuda else "reference"
    ]
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    assert torch.equal(result, expected.to(dtype))
    return result


def pair(left, right, **options):
    (a, a_values), (b, b_values) = operand(left, M, K, **options), operand(right, N, K, seed=7)
    return a, b, a_values @ b_values.T


def by_columns(x):
    return x.T.contiguous().T


def padded_blocks(scale):
    """As `F.scaled_mm` has them: K comes first, and is padded to a multiple of 4."""
    return functional.pad(scale, (0, -scale.shape[1] % 4), value=torch.nan).T


@has_fp8_kernels
@pytest.mark.parametrize(
    "formats", ["tensor tensor", "row row", "group block", "group group", "block group"]
)
def test_each_kind_of_fp8_scale(served, formats):
    left, right = formats.split()
    a, b, product = pair(f"fp8_{left}", f"fp8_{right}")
    scale_b = b.scale.T if b.scale.dim() else b.scale
    check(served, lambda: torch._scaled_mm(a.data, b.data.T, a.scale, scale_b, **BF16), product)

    def described(kind, scale):
        if kind == "group":
            return by_columns(scale), ScalingType.BlockWise1x128
        if kind == "block":
            return padded_blocks(scale), ScalingType.BlockWise128x128
        return scale, ScalingType.RowWise if kind == "row" else ScalingType.TensorWise

    scales = *described(left, a.scale), *described(right, scale_b if right == "row" else b.scale)
    check(served, lambda: functional.scaled_mm(a.data, b.data.T, *scales), product)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_swizzled_scales(served, format):
    (a, left), (b, right) = (operand(format, x, K, seed=x, layout="swizzled") for x in (M, N))
    product = left @ right.T
    check(served, lambda: torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, **BF16), product)
    is_nvfp4, swizzle = format == "nvfp4", [SwizzleType.SWIZZLE_32_4_4]
    recipe = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    recipe = recipe if is_nvfp4 else [ScalingType.BlockWise1x32]
    more = [torch.tensor([0.5], device=DEVICE)] * is_nvfp4
    scales = [a.scale, *more], recipe, [b.scale, *more], recipe, swizzle, swizzle
    check(served, lambda: functional.scaled_mm(a.data, b.data.T, *scales), product / 4**is_nvfp4)


def test_a_bias_e5m2_and_out(served):
    a, b, product = pair("fp8_tensor", "fp8_tensor", fp8=E5M2)
    bias, out = integers(N).half(), torch.empty(M, N, dtype=torch.float16, device=DEVICE)
    inputs, options = (
        (a.data, b.data.T, a.scale, b.scale, bias),
        {"out_dtype": out.dtype, "out": out},
    )
    result = check(served, lambda: torch._scaled_mm(*inputs, **options), product + bias, out.dtype)
    assert result is out


def test_int8(served):
    a, b, product = pair("int8", "int8")
    check(served, lambda: torch._int_mm(a, b.T), product, torch.int32)


def grouped_case(form, n=N):
    """The operands in float64, the offsets, and each group's product."""
    offsets = torch.tensor(list(accumulate(ROWS)), dtype=torch.int32, device=DEVICE)
    total, count = sum(ROWS), len(ROWS)
    if form == "along M":
        a, b = integers(total, K), integers(count, n, K).mT
        return a, b, offsets, torch.cat([x @ y for x, y in zip(a.split(ROWS), b, strict=True)])
    if form == "along K":
        a, b = integers(M, total), integers(n, total).T
        groups = zip(a.split(ROWS, 1), b.split(ROWS), strict=True)
        return a, b, offsets, torch.stack([x @ y for x, y in groups])
    a, b = integers(count, M, K), integers(count, n, K).mT
    return a, b, None, a @ b


FORMS = pytest.mark.parametrize("form", ["along M", "along K", "two stacks"])


@FORMS
@pytest.mark.parametrize("n", [N, 100])
def test_grouped_products_keep_torchs_strides(served, form, n):
    a, b, offsets, expected = grouped_case(form, n)
    a, b = a.bfloat16(), b.bfloat16()
    result = check(served, lambda: torch._grouped_mm(a, b, offsets), expected)
    assert result.stride(-2) == (104 if n == 100 and result.is_cuda else n)


@FORMS
def test_scaled_grouped_products(served, form):
    a, b, offsets, product = grouped_case(form)
    scale_a, scale_b = (2 ** integers(*x, top=1) for x in (product.shape[:-1], (len(ROWS), N)))
    by_column = scale_b[:, None]
    if form == "along M":
        by_column = scale_b.repeat_interleave(torch.tensor(ROWS, device=DEVICE), 0)
    expected = product * scale_a[..., None] * by_column
    scales = [x.float().flatten() if form == "along K" else x.float() for x in (scale_a, scale_b)]
    function = torch._scaled_grouped_mm if DEVICE == "cuda" else aten.scaled_grouped_mm
    check(served, lambda: function(a.to(E4M3), b.to(E4M3), *scales, offsets, **BF16), expected)


def test_torchs_own_gradient_of_a_grouped_product(served):
    a, b, offsets, product = grouped_case("along M")
    inputs, dy = [x.bfloat16().requires_grad_() for x in (a, b)], integers(*product.shape)
    da, db = torch.autograd.grad(torch._grouped_mm(*inputs, offsets), inputs, dy.bfloat16())
    assert len(served) == 3
    for x, weight, own, ours in zip(a.split(ROWS), b, dy.split(ROWS), db, strict=True):
        assert torch.equal(ours, (x.T @ own).bfloat16())
        assert torch.equal(da[: len(x)], (own @ weight.T).bfloat16())
        da = da[len(x) :]


def test_a_call_that_is_lacking_stays_with_torch(served):
    a, b, product = pair("fp8_tensor", "fp8_tensor")
    scales = a.scale / 16, b.scale
    result = torch._scaled_mm(a.data, b.data.T, *scales, out_dtype=E4M3)
    assert torch.equal(result.float(), (product / 16).to(E4M3).float())
    torchs_words = "Invalid scaling configuration|only supports per-tensor scaling for CPU"
    with pytest.raises((RuntimeError, ValueError), match=torchs_words):
        torch._scaled_mm(a.data, b.data.T, torch.ones(3, 5, device=DEVICE), b.scale, **BF16)
    assert not served


@pytest.mark.parametrize(("m", "is_ours"), [(1024, False), (128, True), (4096, True)])
def test_a_call_that_torch_runs_faster_stays_with_it(m, is_ours, monkeypatch):
    monkeypatch.setattr(aten, "gpu_for", lambda device: NAMED["H100"])
    a, b = (torch.empty(x, 7168, dtype=torch.float8_e4m3fn, device="meta") for x in (m, 896))
    scale_a, scale_b = (torch.empty(x, 56, device="meta") for x in (m, 896))
    result = aten.scaled_mm(a, b.T, scale_a, scale_b.T, **BF16)
    assert (result is not None) == is_ours


def test_the_patch_lasts_until_its_last_handle_is_removed(monkeypatch):
    calls, x = [], integers(32, 64).to(torch.int8)
    monkeypatch.setitem(aten.OVERLOADS, "_int_mm", lambda *inputs: calls.append(1))
    monkeypatch.setattr(patch, "DISPATCH_KEY", DEVICE.upper())
    first, second = cutegemm.patch_torch(), cutegemm.patch_torch()
    for handle, count in (first, 1), (first, 2), (second, 2):
        handle.remove()
        assert torch.equal(torch._int_mm(x, x.T).double(), x.double() @ x.double().T)
        assert len(calls) == count


def test_compiled_code(served):
    a, b, product = pair("fp8_row", "fp8_row")
    x, weights, offsets, grouped = grouped_case("along M")
    left, right, integer_product = pair("int8", "int8")

    @torch.compile(fullgraph=True)
    def run(a, b, scale_a, scale_b, x, weights, left, right):
        scaled = torch._scaled_mm(a, b.T, scale_a, scale_b.T, **BF16)
        return scaled, torch._grouped_mm(x, weights, offsets), torch._int_mm(left, right.T)

    inputs = a.data, b.data, a.scale, b.scale, x.bfloat16(), weights.bfloat16(), left, right
    inputs = [x.clone() for x in inputs]
    run(*inputs)
    served.clear()
    for result, expected in zip(run(*inputs), (product, grouped, integer_product), strict=True):
        assert torch.equal(result, expected.to(result.dtype))
    assert len(served) == 3


@needs_gpu
def test_torchs_own_sample_inputs(served):
    samples = pytest.importorskip("torch.testing._internal.common_methods_invocations")
    found = [x for x in samples.op_db if "scaled_mm" in x.name]
    inputs = [(x, y) for x in found for y in x.sample_inputs(DEVICE, E4M3)]
    assert inputs
    for info, sample in inputs:
        arguments = sample.input, *sample.args
        ours = info.op(*arguments, **sample.kwargs)
        with pytest.MonkeyPatch.context() as unpatched:
            unpatched.setattr(aten, "_multiply", lambda *_: None)
            theirs = info.op(*arguments, **sample.kwargs)
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert relative_error(ours.float(), theirs.double()) < 0.01
    assert served


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_fp8_training(served, recipe):
    float8 = pytest.importorskip("torchao.float8")
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(K, N, False, DEVICE, torch.bfloat16))
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    model = float8.convert_to_float8_training(copy.deepcopy(plain), config=config)
    x = torch.randn(M, K, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(each(x).square().sum(), [x, each[0].weight]) for each in (model, plain)
    )
    assert len(served) == 3
    assert all(relative_error(a, b.double()) < 0.1 for a, b in zip(ours, theirs, strict=True))


@needs_gpu
@pytest.mark.parametrize("granularity", ["PerTensor", "PerRow"])
def test_torchaos_fp8_inference(served, granularity):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(K, N, True, DEVICE, torch.bfloat16))
    x = torch.randn(M, K, dtype=torch.bfloat16, device=DEVICE)
    expected, kind = model(x).detach().double(), getattr(quantization, granularity)
    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=kind(),
        set_inductor_config=False,  # which would turn on TF32 for every later test
    )
    quantization.quantize_(model, config)
    with torch.no_grad():
        assert relative_error(model(x), expected) < 0.06
    assert [name.split(".")[0] for name in served] == [CHIP.folder]


def test_transformers_grouped_experts(served):
    decoders = pytest.importorskip("decoders")
    model = decoders.decoder("qwen3_moe", torch.bfloat16)
    with torch.no_grad():
        model.set_experts_implementation("eager")
        expected = model(decoders.PROMPT).logits.double()
        model.set_experts_implementation("grouped_mm")
        assert relative_error(model(decoders.PROMPT).logits, expected) < 0.03
    assert len(served) == 2 * model.config.num_hidden_layers
