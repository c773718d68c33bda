"""Version 1 of an exported program, which calls the default overloads of `torch.ops.cutegemm`.

`schemas.txt` has their schemas. Each is defined here as a composite of today's ops, which gives it
its fake and its gradients. An operand was its data, its scale, either its global scale or its zero
points, and a label such as "float4_e2m1fn_x2 float8_e4m3fn nvfp4,usual,swizzled,T".
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace as Arguments

import torch
from torch import Tensor

from cutegemm.core import torch_private
from cutegemm.dispatch.choice import Forced
from cutegemm.formats.descriptors import FORMATS, RAW, VARIANTS
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.operand import Operand
from cutegemm.ops import sequence
from cutegemm.ops.attention.decode import APPEND_KV, DECODE, AppendKv, Decode
from cutegemm.ops.attention.prefill import ATTENTION, Attention
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.both_ways import BOTH_WAYS, BothWays
from cutegemm.ops.gemm.dequantize import values_of
from cutegemm.ops.gemm.fp8_training import FP8_PRODUCT, QuantizeBoth, fp8_product
from cutegemm.ops.gemm.gated import GATED_PRODUCT, GatedProduct
from cutegemm.ops.gemm.grouped import GROUPED_PRODUCT, GroupedProduct, outer
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.lora.inputs import LoRA, LoraGradients, LoraProduct, Settings
from cutegemm.ops.lora.op import LORA, LORA_GRADIENTS, gradient_dtype
from cutegemm.ops.moe.fused import Moe
from cutegemm.ops.moe.moe import MOE
from cutegemm.ops.quantize import QUANTIZE, Quantize
from cutegemm.stages import QuantizeInput


def _operand(data: Tensor, scale: Tensor | None, aux: Tensor | None, label: str) -> Operand:
    data_name, scale_name, words = label.split()
    dtypes = getattr(torch, data_name), getattr(torch, scale_name, None)
    if words == "raw":
        return Operand(RAW, data, scale, dtypes=None if dtypes[0] in FLOATS else dtypes)
    name, group, layout, order, *fnuz = words.split(",")
    format = VARIANTS[name, FORMATS[name].group if group == "usual" else int(group), bool(fnuz)]
    return Operand(
        format,
        data,
        scale,
        global_scale=None if format.has_zero_point else aux,
        swizzled=layout == "swizzled",
        zero_point=aux if format.has_zero_point else None,
        dtypes=None if dtypes[0] in FLOATS else dtypes,
        transposed=order == "T",
    )


def _weight(op: Arguments) -> Operand:
    return _operand(op.data, op.scale, op.global_scale, op.label)


def _forced(op: Arguments) -> Forced:
    return Forced(vars(op).get("kernel", vars(op).get("kernel_name")), op.config)


def _flat(*results: Tensor | Operand) -> list[Tensor]:
    parts = [x.as_bits().tensors().values() if isinstance(x, Operand) else [x] for x in results]
    return [x for each in parts for x in each]


def _result(x: Tensor | Operand) -> Tensor | list[Tensor]:
    return _flat(x) if isinstance(x, Operand) else x


def _output(op: Arguments) -> dict:
    """The ops whose names end in "_quantized" have a format as their `out_dtype`."""
    format = op.out_dtype if isinstance(op.out_dtype, str) else None
    after = output_stages(op.bias, vars(op).get("activation"), vars(op).get("residual"), format)
    return {"after": after, "out_dtype": None if format else op.out_dtype, "kernel": _forced(op)}


def _operands(op: Arguments) -> dict:
    return {
        "a": _operand(op.a, op.scale_a, op.global_a, op.label_a),
        "b": _operand(op.b, op.scale_b, op.global_b, op.label_b),
        "scale_layout": op.layout_a if op.one_layout else (op.layout_a, op.layout_b),
    }


def _sums(op: Arguments) -> dict:
    return {"accumulate": op.accumulate, "batch_invariant": op.batch_invariant}


def _mm(op: Arguments) -> object:
    return _result(PRODUCT.without_autocast(Product(**_operands(op), **_output(op), **_sums(op))))


def _grouped_mm(op: Arguments) -> object:
    product = GroupedProduct(offsets=op.offsets, **_operands(op), **_output(op))
    return _result(GROUPED_PRODUCT.without_autocast(product))


def _linear(op: Arguments) -> object:
    """An unquantised weight stood for `fp8_training`."""
    weight, before = _weight(op), (QuantizeInput(op.activations),)
    if op.amax is not None:
        weight = weight._replace(input_format=op.activations, input_amax=op.amax)
    product = Product(Operand(RAW, op.x), weight.T, before, **_output(op), **_sums(op))
    if weight.is_float:
        return _result(fp8_product(product._replace(before=(QuantizeInput(None),)), True))
    return _result(PRODUCT.without_autocast(product))


def _fp8_linear(op: Arguments) -> object:
    """Only the first result was ever read."""
    a, b = Operand(RAW, op.x), Operand(RAW, op.weight).T
    both = QuantizeBoth(op.wants_dx or op.x.requires_grad, op.wants_dw or op.weight.requires_grad)
    product = Product(a, b, (both,), **_output(op), **_sums(op))  # type: ignore[arg-type]
    return _flat(*FP8_PRODUCT.every_result(product))


def _fp8_weight_gradient(op: Arguments) -> object:
    a, b = (BOTH_WAYS.run(BothWays(x, "dy"))[1] for x in (op.dy, op.x))
    return PRODUCT.without_autocast(Product(a, b.T, out_dtype=op.dtype))


def _gated_linear(op: Arguments) -> object:
    gate = _operand(op.data, op.scale, op.aux, op.label)
    up = _operand(op.up_data, op.up_scale, op.up_aux, op.label)
    options = op.bias, op.up_bias, op.activations, op.activation, op.out_dtype
    return GATED_PRODUCT.run(GatedProduct(Operand(RAW, op.x), gate.T, up.T, *options))


def _moe(op: Arguments) -> object:
    """Each product had its own format of activations, which its weight can declare."""
    gate_up, down = (
        _operand(*(getattr(op, name + x) for x in ("", "_scale", "_aux", "_label")))
        for name in ("gate_up", "down")
    )
    gate_up, down = (
        x._replace(input_format=None if name == "auto" else name or "none")
        for x, name in ((gate_up, op.gate_up_input), (down, op.down_input))
    )
    weights = gate_up, down, op.gate_up_bias, op.down_bias
    options = op.activation, op.interleaved, "auto", _forced(op)
    return MOE.without_autocast(Moe(op.x, op.ids, op.weights, *weights, *options))


def _quantize(op: Arguments) -> object:
    """MX scales were rounded down."""
    layout, rounding = (
        "swizzled" if op.swizzled else "linear",
        FORMATS[op.name].rounding and "floor",
    )
    options = op.group or None, layout, op.symmetric, rounding, _forced(op)
    return _flat(QUANTIZE.run(Quantize(op.x, None, op.name, *options)))


def _lora(op: Arguments) -> object:
    adapters = tuple(map(LoRA, op.a, op.b, op.scalings, op.dropouts))
    segments = tuple(
        (None if x < 0 else x, rows) for x, rows in zip(op.owners, op.rows, strict=True)
    )
    given = Operand(RAW, op.x), _weight(op), op.bias, op.seed, adapters, segments
    return LORA.every_result(LoraProduct(*given, op.activations, _forced(op)))[:3]


def _lora_backward(op: Arguments) -> object:
    ranks = tuple(len(x) for x in op.a)
    settings = Settings(ranks, *map(tuple, (op.scalings, op.dropouts, op.owners, op.rows)))
    spare = op.s.shape[1] - sum(ranks)
    down = torch.nn.functional.pad(torch.cat(op.a), (0, 0, 0, spare)).to(op.x.dtype)
    up = torch.nn.functional.pad(torch.cat(op.b, 1), (0, spare)).to(op.x.dtype)
    kept, dtypes = (op.x, op.s, op.mask, down, up), (gradient_dtype(op.a), gradient_dtype(op.b))
    return LORA_GRADIENTS.run(
        LoraGradients(_weight(op), op.dy, *kept, settings, dtypes, op.wants_dx)
    )


def _attention(op: Arguments, return_lse: bool = False) -> object:
    tensors = op.q, op.k, op.v, op.q_starts, op.k_starts, op.sinks, op.key_mask
    options = op.causal, op.scale, op.qk, op.pv, "fp16" if op.half_sums else "fp32"
    softmax = op.window, op.softcap, return_lse
    return ATTENTION.without_autocast(Attention(*tensors, *options, *softmax, _forced(op)))


def _cache(op: Arguments) -> tuple:
    return op.k, op.v, op.lengths, op.table, op.k_scale, op.k_shift, op.v_scale, op.v_shift


def _decode(op: Arguments, return_lse: bool = False) -> object:
    rest = op.sinks, op.key_mask, op.scale, op.window, op.softcap, return_lse, _forced(op)
    fields: tuple = op.q, *_cache(op), *rest
    return DECODE.without_autocast(Decode(*fields))


def _append_kv(op: Arguments) -> None:
    APPEND_KV.without_autocast(AppendKv._make((op.new_k, *_cache(op), op.new_v, _forced(op))))


def _conv1d(op: Arguments) -> object:
    inputs = sequence.Conv1d(op.x, op.weight, op.bias, op.activation, _forced(op))
    return sequence.CONV1D.without_autocast(inputs)


def _conv1d_backward(op: Arguments) -> object:
    inputs = sequence.Conv1dGradients(op.gradient, op.x, op.weight, op.bias, op.activation)
    return list(sequence.CONV1D_GRADIENTS.run(inputs))


def _gated_delta(op: Arguments) -> object:
    inputs = sequence.GatedDelta(op.q, op.k, op.v, op.h, op.g, op.scale, _forced(op))
    return sequence.GATED_DELTA.without_autocast(inputs)


OPS: dict[str, Callable[[Arguments], object]] = {
    "append_kv": _append_kv,
    "attention": _attention,
    "attention_lse": lambda op: _attention(op, return_lse=True),
    "causal_conv1d": _conv1d,
    "causal_conv1d_backward": _conv1d_backward,
    "decode_attention": _decode,
    "decode_attention_lse": lambda op: _decode(op, return_lse=True),
    "dequantize": lambda op: values_of(_weight(op), op.dtype, op.name, op.layout),
    "fp8_linear": _fp8_linear,
    "fp8_weight_gradient": _fp8_weight_gradient,
    "gated_delta_chunk_output": _gated_delta,
    "gated_linear": _gated_linear,
    "grouped_mm": _grouped_mm,
    "grouped_outer": lambda op: outer(op.left, op.right, op.offsets),
    "linear": _linear,
    "lora": _lora,
    "lora_backward": _lora_backward,
    "mm": _mm,
    "moe": _moe,
    "quantize": _quantize,
    "quantize_both_ways": lambda op: _flat(*BOTH_WAYS.run(BothWays(op.x, op.role))),
}


def _define(library: torch.library.Library, schema: str) -> None:
    name = library.define(schema)
    arguments = torch_private.arguments_of(getattr(torch.ops.cutegemm, name).default)
    function = OPS[name.removesuffix("_quantized")]

    def run(*values: object) -> object:
        return function(Arguments(**arguments | dict(zip(arguments, values, strict=False))))

    library.impl(name, run, "CompositeImplicitAutograd")


_library = torch.library.Library("cutegemm", "FRAGMENT")
for _schema in Path(__file__).with_name("schemas.txt").read_text().splitlines():
    _define(_library, _schema)
