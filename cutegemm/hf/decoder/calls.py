"""The calls that a fused decoder layer makes, for `warmup`."""

from collections.abc import Iterator
from itertools import product
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.norm import PostNorm
from cutegemm.core.rotary import Rotary
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.numeric import HALVES
from cutegemm.formats.quantized import Matrix, as_operand, as_quantized
from cutegemm.hf.decoder.layer import Attention, decode, norm_of
from cutegemm.hf.decoder.proofs import PROJECTIONS, LayerForm
from cutegemm.hf.masks import CausalMask
from cutegemm.nn import joining
from cutegemm.nn.calls import Call
from cutegemm.nn.gated_mlp import Mlp
from cutegemm.nn.projection import FEW_ROWS, Projection
from cutegemm.ops.attention.decode import decode_attention
from cutegemm.ops.attention.prefill import attention
from cutegemm.ops.attention.rotate import rotate
from cutegemm.ops.norm import rms_norm
from cutegemm.ops.quantize import QUANTIZE, Quantize
from cutegemm.stages import RmsNorm
from cutegemm.stages.quantize import swizzles_input


def calls_of(layer: Module, form: LayerForm) -> Iterator[Call]:
    children = cast(dict[str, Module], layer._modules)
    like = cast(Tensor, children[str(form.norms[0])].weight)
    if not (found := Attention.of(children["self_attn"])):
        return
    like = like if like.dtype in HALVES else next(found.module.parameters())
    if like.dtype not in HALVES:
        return
    norms = [norm_of(children[x], like) if x else None for x in form.norms]
    before, after, before_mlp, after_mlp = norms
    parts = [x for each in found.layers() if (x := Projection.of(each, like))]
    whole = found.joined(like)
    qkv = whole[0] if whole else joining.joined_on_meta(parts) if len(parts) == 3 else None
    if qkv and before:
        options: dict = {"activations": qkv.activations, "norm": before, "after": after_mlp}
        yield Call(_normed, _matrix(qkv), (qkv.bias,), options, like.dtype, found.layers())
    for name in PROJECTIONS[3 if qkv and before else 0 :]:
        if own := Projection.of(child := found.module.get_submodule(name), like):
            adds = name == PROJECTIONS[3] and not form.norms[1]
            options = {
                "activations": own.activations,
                "adds": adds,
                "is_last": name == PROJECTIONS[3],
            }
            yield Call(_projected, _matrix(own), (own.bias,), options, like.dtype, [child])
    if before_mlp and (mlp := Mlp.of(children["mlp"], like)):
        tensors = _matrix(mlp.up), _matrix(mlp.down), *(x.bias for x in mlp[:3])
        options = {"activations": mlp.gate.activations, "norm": before_mlp, "after": after}
        options |= {"last": mlp.down.activations, "gate": mlp.activation, "adds": not form.norms[3]}
        covered = list(children["mlp"].modules())
        yield Call(_mlp, _matrix(mlp.gate), tensors, options, like.dtype, covered)
    if before:
        options = {"offset": before.offset, "adds": after is not None}
        yield Call(_norms, before.gain, (), options, like.dtype, is_same_at_any_m=True)
        yield _attention_call(found, before.gain, like)


def _matrix(projection: Projection) -> Matrix:
    weight = projection.b.T
    return as_quantized(weight.typed()) if weight.is_quantized else weight.data


def _projection(weight: Matrix, bias: Tensor | None, activations: str | None) -> Projection:
    return Projection(as_operand(weight).T, bias, activations)


def _post_norm(x: Tensor, after: RmsNorm | None, norm: RmsNorm) -> tuple[PostNorm, ...]:
    is_shared = after is not None and after.gain.dtype == norm.gain.dtype
    return (PostNorm(x.clone(), x.clone(), *after),) if after and is_shared else ()


def _normed(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activations: str | None,
    norm: RmsNorm,
    after: RmsNorm | None,
) -> Tensor:
    """`after` is the norm that ends the layer before."""
    own = _projection(weight, bias, activations)
    if post_norm := _post_norm(x, after, norm):
        own.normalized(x, norm, post_norm)
    return own.run(own.normalized(x, norm), x.dtype)


def _projected(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activations: str | None,
    adds: bool,
    is_last: bool,
) -> Tensor:
    residual = x.new_zeros(len(x), weight.shape[0]) if adds else None
    own = _projection(weight, bias, activations)
    if not is_last:
        return own.run(as_operand(x), x.dtype)
    if format := own.format_in_groups(x):  # as in a step, whose attention quantises
        swizzled = swizzles_input(format, own.b, gpu_for(x.device))
        a = QUANTIZE.run(Quantize.to(x, format, swizzled))
        own.after_kernel(a, x.dtype, residual)
    return own.after_kernel(as_operand(x), x.dtype, residual)


def _mlp(
    x: Tensor,
    *tensors: Matrix | None,
    activations: str | None,
    norm: RmsNorm,
    after: RmsNorm | None,
    last: str | None,
    gate: str,
    adds: bool,
) -> Tensor:
    """`tensors` has the three weights, and then their biases."""
    formats = activations, activations, last
    first, up, down = map(_projection, tensors[:3], tensors[3:], formats)  # type: ignore[arg-type]
    return Mlp(first, up, down, gate).run(x, norm, adds, _post_norm(x, after, norm))


def _norms(x: Tensor, gain: Tensor, offset: float, adds: bool) -> Tensor:
    return rms_norm(rms_norm(x, gain, offset=offset), gain, residual=x if adds else None)


def _attention_call(found: Attention, gain: Tensor, like: Tensor) -> Call:
    module, own = found.module, found.options()
    size = cast(int, module.head_dim)
    heads = [cast(int, x.out_features) // size for x in found.layers()[:2]]
    table = like.new_empty(1, 1, size // (1 + found.form.has_half_tables), device=gain.device)
    options = {"window": own.get("sliding_window"), "softcap": own.get("softcap")}
    options |= {"sinks": own.get("s_aux"), "rotary": found.rotary(table, table, like)}
    output = Projection.of(module.get_submodule(PROJECTIONS[3]), like)
    options |= {"shape": (*heads, size), "activations": output and output.activations}
    return Call(
        _attend, gain, (output and _matrix(output),), options, like.dtype, is_same_at_any_m=True
    )


def _attend(
    x: Tensor,
    _: Tensor,
    weight: Matrix | None,
    activations: str | None,
    rotary: Rotary,
    shape: tuple[int, int, int],
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """A prompt and a step, each with and without padding. `weight` is the output layer's."""
    output = None if weight is None else _projection(weight, None, activations)
    for batch, is_padded in product((1, FEW_ROWS + 1), (False, True)):
        q, k = (x.new_zeros(batch, 1, heads, shape[2]) for heads in shape[:2])
        lengths = x.new_ones(batch, dtype=torch.int32)
        key_mask = x.new_ones(batch, 1, dtype=torch.bool) if is_padded else None
        options: dict = {"window": window, "softcap": softcap, "sinks": sinks, "key_mask": key_mask}
        attention(q, k, k, causal=True, **options)
        decode_attention(q, k.clone(), k.clone(), lengths, **options)
        mask = CausalMask(lengths, None, key_mask, window, 1, 1, x.dtype)
        caches, own = (k.clone(), k.clone(), None, None), {"softcap": softcap, "s_aux": sinks}
        decode([q, k, k], rotary, caches, mask, own, output)
    return rotate(q, k, rotary)[0]
