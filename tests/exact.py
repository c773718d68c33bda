"""Operands whose product is exact, and a check of `mm` against it.

Data are small integers and scales are powers of two that differ from block to block.
Every buffer is surrounded by NaN. Nothing here decodes with the library's code.
"""

from math import prod

import pytest
import torch
from chips import CHIP
from torch.nn.functional import scaled_dot_product_attention

import cutegemm
from cutegemm import Quantized
from cutegemm.core import settings
from cutegemm.core.build import torch_cuda
from cutegemm.dispatch import choice, record
from cutegemm.formats.numeric import as_bytes
from cutegemm.jit import cache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP4 = torch.float4_e2m1fn_x2
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
PLAIN = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BLOCKS = {"tensor": (0, 0), "row": (1, 0), "group": (1, 128), "block": (128, 128)}
MICRO = {"mxfp8": (32, E8M0), "mxfp4": (32, E8M0), "nvfp4": (16, E4M3)}
MARGIN = 256
SCALED_MMA = ["mxfp8", "mxfp4", "mxfp8:mxfp4", "nvfp4"] if CHIP.gpu.arch.startswith("sm1") else []


def guarded(x, pitch=None, offset=0):
    """A copy of `x` amid bytes of 0xFF, which every float type reads as NaN."""
    width = x.shape[-1] if x.dim() else 1
    pitch, rows = pitch or width, prod(x.shape[:-1])
    size = (rows * pitch + offset) * x.itemsize
    memory = torch.full([size + 2 * MARGIN], 0xFF, dtype=torch.uint8, device=DEVICE)
    inner = memory[MARGIN : MARGIN + size]
    inner = inner.view(x.dtype) if x.itemsize > 1 else inner
    view = inner[offset:].view(rows, pitch)[:, :width].view(x.shape)
    return view.copy_(x if x.itemsize > 1 else x.view(torch.uint8)).view(x.dtype)


def integers(*shape, top=2, seed=0):
    generator = torch.Generator(DEVICE).manual_seed(seed + prod(shape))
    return torch.randint(-top, top + 1, shape, generator=generator, device=DEVICE).double()


def hard_values(dtype, k):
    """Rows of all sizes, ties, zeros, and the largest and least values."""
    torch.manual_seed(0)
    x = torch.randn(2, 131, k + 16)
    x *= 2.0 ** torch.randint(-12, 4, (2, 131, 1)) * 2.0 ** torch.randint(-9, 1, x.shape)
    x[0, 0], x[0, 1] = 0, torch.arange(k + 16) % 29 * 0.25 - 3
    x[0, 2], x[1, 3, 5] = torch.finfo(dtype).smallest_normal / 4, -(torch.finfo(dtype).max ** 0.5)
    x[1, 4, :9] = -0.0
    return x.to(dtype).to(DEVICE)[..., :k]


def swizzled(scale):
    """The layout's formula as documented, with NaN in the padding."""
    rows, columns = scale.shape
    across = -(-columns // 4)
    r, c = torch.arange(rows, device=DEVICE)[:, None], torch.arange(columns, device=DEVICE)
    place = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    flat = torch.full([-(-rows // 128) * across * 512], 0xFF, dtype=torch.uint8, device=DEVICE)
    flat[place] = scale.view(torch.uint8)
    return guarded(flat).view(scale.dtype)


def operand(
    format, rows, k, *, seed=0, fp8=E4M3, scale_dtype=torch.float32, group=None, layout="linear"
):
    """A `[rows, k]` tensor or Quantized, and its float64 value."""
    if format.startswith(("int4", "int8-", "int8_group")):
        return integer_operand(format, rows, k, seed, scale_dtype)
    value = integers(rows, k, seed=seed)
    if format.endswith("fp4"):
        codes = (integers(rows, k, top=8, seed=seed) % 16).to(torch.uint8)
        value = torch.tensor(FP4_VALUES, device=DEVICE).double()[codes.long()]
        data = guarded(codes[:, 0::2] | codes[:, 1::2] << 4).view(FP4)
    else:
        data = guarded(value.to(PLAIN.get(format, torch.int8 if "int8" in format else fp8)))
    if format in MICRO:
        run, (group, scale_dtype) = 1, MICRO[format]
    elif "_" in format:
        run, usual = BLOCKS[format.split("_")[1]]
        run, group = min(run, group or run), usual and (group or usual)
    else:
        return data, value

    down, across = run or rows or 1, group or k or 1
    shape = -(-rows // down) if run else 1, -(-k // across) if group else 1
    scale = 2 ** integers(*shape, top=1, seed=seed + 1)
    value = value * scale.repeat_interleave(down, 0)[:rows].repeat_interleave(across, 1)[:, :k]
    scale = scale.float().to(scale_dtype)
    scale = swizzled(scale) if layout == "swizzled" else guarded(scale)
    return Quantized(data, scale, format, layout=layout, group_size=group or None), value


def integer_operand(name, rows, k, seed, scale_dtype):
    """A name such as "int4-64z" gives the group, or "K", and then a "z" for zero points."""
    size = name.partition("-")[2].removesuffix("z") or 128
    group = k if size == "K" else int(size)
    middle, shape = 8 if name.startswith("int4") else 128, (rows, -(-k // group))
    codes = integers(rows, k, top=middle, seed=seed) % (2 * middle)
    scale = 2 ** integers(*shape, top=1, seed=seed + 1)
    zeros = integers(*shape, top=middle, seed=seed + 2) % (2 * middle)
    zeros = zeros if name.endswith("z") else 0 * scale + middle
    value = codes - zeros.repeat_interleave(group, 1)[:, :k]
    data = codes[:, 0::2] + 16 * codes[:, 1::2] if middle == 8 else codes
    weight = Quantized(
        guarded(data.byte()), guarded(scale.to(scale_dtype)), f"{name[:4]}_group", group_size=group,
        zero_point=guarded(zeros.byte()) if name.endswith("z") else None,
    )  # fmt: skip
    return weight, value * scale.repeat_interleave(group, 1)[:, :k]


def both_formats(formats):
    left, _, right = formats.partition(":")
    return (left, right) if right else (left.replace("block", "group"), left)


def operands(formats, m, n, k, **options):
    """`a`, `weight.T` and their exact product. `formats` is as the commands take it."""
    left, right = both_formats(formats)
    a, a_value = operand(left, m, k, **options)
    weight, weight_value = operand(right, n, k, seed=7, **options)
    return a, weight.T, a_value @ weight_value.T


def stacked(operands, *leading):
    """Tensors or `Quantized`s of one shape, as one with these leading dimensions."""

    def stack(parts):
        joined = torch.stack([as_bytes(x) for x in parts]).view(*leading, *parts[0].shape)
        return guarded(joined).view(parts[0].dtype)

    first = operands[0]
    if not isinstance(first, Quantized):
        return stack(operands)
    data, scale = stack([x.data for x in operands]), stack([x.scale for x in operands])
    zeros = None if first.zero_point is None else stack([x.zero_point for x in operands])
    return Quantized(data, scale, first.format, group_size=first.group_size, zero_point=zeros)


def batches(formats, leading_a, leading_b, m, n, k):
    """`a`, `weights.mT` and their exact product."""
    left, right = both_formats(formats)
    found = []
    for format, leading, rows, seed in ((left, leading_a, m, 0), (right, leading_b, n, 50)):
        each = [operand(format, rows, k, seed=seed + 2 * i) for i in range(prod(leading))]
        found.append([stacked(parts, *leading) for parts in zip(*each, strict=True)])
    (a, a_values), (b, b_values) = found
    return a, b.mT, a_values @ b_values.mT


def same_bits(x, y):
    parts = zip(x.parts.tensors().values(), y.parts.tensors().values(), strict=True)
    return x.format == y.format and all(torch.equal(*(as_bytes(t).cpu() for t in p)) for p in parts)


def explain(*arguments, **options):
    return cutegemm.explain(*arguments, gpu=CHIP.gpu, **options)


def prepare(plan, forced=None):
    """Let a run with no GPU fill the cache for one with a GPU."""
    record.note(plan.problem, forced)
    for build in plan.builds() if CHIP.builds else []:
        cache.ensure(build, torch_cuda(), settings.cache_dir())


def skip_unless_tested_here(plan):
    """Other tests see to it that each chip gets the kernels that it should."""
    a = plan.problem.a
    if CHIP.gpu.arch in ("sm80", "sm86") and "float8" in a.dtype and a.format != "mxfp8":
        pytest.skip("this chip has no FP8 MMA")
    if CHIP.emulated and CHIP.folder == "sm120" and plan.builds():
        spec = plan.builds()[-1].spec
        is_float = any(x in spec.mma_a.dtype for x in ("float4", "float8"))
        converts = spec.dequantizes and is_float and spec.mma_b.bits == 16
        if not (getattr(spec, "unit_scales", False) or spec.block_scaled_mma or converts):
            pytest.skip("`--chip sm120` runs this kernel with no emulator")


def own_plans(problem, kind):
    """Every config of the chip's own kernels for a grouped or a low-rank product."""
    plans = choice.plans(problem, CHIP.gpu)
    skip_unless_tested_here(plans[0])
    assert plans[0].kernel.startswith(
        "triton" if CHIP.folder == "triton" else f"{CHIP.folder}.{kind}"
    )
    return plans


def run(*arguments, runs=None, kernel=None, **options):
    """`mm`, asserting which kernel the chip runs. The CPU runs the reference in its place."""
    skip_unless_tested_here(explain(*arguments, **options))
    plan = explain(*arguments, kernel=kernel, **options)
    assert plan.kernel.startswith(runs or CHIP.folder), plan
    if DEVICE == "cpu":
        prepare(plan, kernel)
    return cutegemm.mm(*arguments, kernel=kernel if DEVICE == "cuda" else None, **options)


def check(expected, *arguments, out_dtype=torch.float32, pitch=None, rtol=0.0, **options):
    """`mm` writes exactly `expected` into a NaN-filled output, and nothing around it.

    Only a smooth activation needs `rtol`.
    """
    out = guarded(torch.empty(expected.shape, dtype=out_dtype, device=DEVICE), pitch)
    memory = torch.tensor([], dtype=torch.uint8, device=DEVICE).set_(out.untyped_storage())
    memory.fill_(0xFF)
    assert run(*arguments, out=out, **options) is out
    wrong = (~torch.isclose(out, expected.to(out_dtype), rtol, rtol)).nonzero()
    assert not len(wrong), f"{len(wrong)} wrong, from {wrong[0]} to {wrong[-1]}, with {options}"
    out.view(torch.int32 if out.itemsize == 4 else torch.int16).fill_(-1)
    assert (memory == 0xFF).all(), f"wrote outside the output, with {options}"


def forced(name):
    """Options for `check` that force a back end, and assert that it ran."""
    return {"kernel": name, "runs": name}


def backends(formats):
    """Each kernel that serves these formats on the chip. Triton's does not depend on `--chip`."""
    left, _, right = formats.partition(":")
    folder, micro = CHIP.folder, left in MICRO
    has_scaled_mma = CHIP.gpu.arch.startswith(("sm10", "sm11", "sm12"))
    if left == "fp32" or folder == "triton":
        names = []
    elif micro and has_scaled_mma and right in ("", left, "mxfp4"):
        names = [f"{folder}.block_scaled"]
    elif micro or (left in PLAIN and right) or right.startswith(("int4", "mxfp4")):
        names = [f"{folder}.weight_only"]
    else:
        names = [
            f"{folder}.{'multistage' if folder == 'sm80' else 'persistent'}",
            f"{folder}.skinny",
        ]
    return names + ["triton_fallback"] * (not CHIP.stands_in)


GEMV = f"{CHIP.folder}.gemv"


def on_each_backend(*formats):
    pairs = [(name, backend) for name in formats for backend in backends(name)]
    return pytest.mark.parametrize(("formats", "backend"), pairs)


def by_torch(q, k, v, causal=False, scale=None):
    """`[..., S, H, D]`, with the mask at the bottom right and zeros for a row with no keys."""
    queries, keys = q.shape[-3], k.shape[-3]
    seen = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE)
    seen = seen.tril(keys - queries) if causal else seen
    if not seen.any():
        return torch.zeros_like(q, dtype=torch.float64)
    q, k, v = (x.double().transpose(-2, -3) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return out.transpose(-2, -3).where(seen.any(1)[:, None, None], 0)


def relative_error(result, expected):
    return float((result.double() - expected).norm() / expected.norm().clamp(min=1e-30))


def copied(plan):
    """What a plan copies, in order."""
    return [copy.of for copy in plan.copies]


def plan_of(op, inputs):
    """The plan of an op that has no public call, for a record of its inputs."""
    return cutegemm.explain(lambda x, kernel: op.run(x), inputs, gpu=CHIP.gpu, kernel=inputs.kernel)
