"""The calls that a fused decoder layer makes, for `warmup`."""

from collections.abc import Iterator
from itertools import product
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.rotary import Rotary
from cutegemm.formats.numeric import HALVES
from cutegemm.formats.quantized import Matrix, as_operand, as_quantized
from cutegemm.hf.decoder.layer import Attention, norm_of
from cutegemm.hf.decoder.proofs import PROJECTIONS, LayerForm
from cutegemm.nn import joining
from cutegemm.nn.calls import Call
from cutegemm.nn.gated_mlp import Mlp
from cutegemm.nn.projection import Projection
from cutegemm.ops.attention.decode import decode_attention
from cutegemm.ops.attention.prefill import attention
from cutegemm.ops.attention.rotate import rotate
from cutegemm.ops.norm import normalized_input, rms_norm
from cutegemm.stages import RmsNorm


def calls_of(layer: Module, form: LayerForm) -> Iterator[Call]:
    children = cast(dict[str, Module], layer._modules)
    like = cast(Tensor, children[str(form.norms[0])].weight)
    if not (found := Attention.of(children["self_attn"])):
        return
    like = like if like.dtype in HALVES else next(found.module.parameters())
    if like.dtype not in HALVES:
        return
    before, after, before_mlp, _ = (norm_of(children[x], like) if x else None for x in form.norms)
    parts = [x for each in found.layers() if (x := Projection.of(each, like))]
    whole = found.joined(like)
    qkv = whole[0] if whole else joining.joined_on_meta(parts) if len(parts) == 3 else None
    if qkv and before:
        options: dict = {"activations": qkv.activations, "norm": before}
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
        options = {"activations": mlp.gate.activations, "norm": before_mlp}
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


def _normed(
    x: Tensor, weight: Matrix, bias: Tensor | None, activations: str | None, norm: RmsNorm
) -> Tensor:
    own = _projection(weight, bias, activations)
    return own.run(normalized_input(x, norm, own.early_format(x), own.b), x.dtype)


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
    return own.after_kernel(x, residual) if is_last else own.run(as_operand(x), x.dtype)


def _mlp(
    x: Tensor,
    *tensors: Matrix | None,
    activations: str | None,
    norm: RmsNorm,
    last: str | None,
    gate: str,
    adds: bool,
) -> Tensor:
    """`tensors` has the three weights, and then their biases."""
    formats = activations, activations, last
    first, up, down = map(_projection, tensors[:3], tensors[3:], formats)  # type: ignore[arg-type]
    return Mlp(first, up, down, gate).run(x, norm, x if adds else None)


def _norms(x: Tensor, gain: Tensor, offset: float, adds: bool) -> Tensor:
    return rms_norm(rms_norm(x, gain, offset=offset), gain, residual=x if adds else None)


def _attention_call(found: Attention, gain: Tensor, like: Tensor) -> Call:
    module, own = found.module, found.options()
    size = cast(int, module.head_dim)
    heads = [cast(int, x.out_features) // size for x in found.layers()[:2]]
    table = like.new_empty(1, 1, size // (1 + found.form.has_half_tables), device=gain.device)
    options = {"window": own.get("sliding_window"), "softcap": own.get("softcap")}
    options |= {"sinks": own.get("s_aux"), "rotary": found.rotary(table, table, like)}
    options |= {"shape": (*heads, size)}
    return Call(_attend, gain, (), options, like.dtype, is_same_at_any_m=True)


def _attend(
    x: Tensor, _: Tensor, rotary: Rotary, shape: tuple[int, int, int], **options: object
) -> Tensor:
    """A prompt and a step, each with and without padding."""
    q, k = (x.new_zeros(1, 1, heads, shape[2]) for heads in shape[:2])
    lengths, padding = x.new_ones(1, dtype=torch.int32), x.new_ones(1, 1, dtype=torch.bool)
    for key_mask, appends in product((None, padding), (False, True)):
        new: dict = {"k": k, "v": k, "rotary": rotary} if appends else {}
        decode_attention(q, k.clone(), k.clone(), lengths, key_mask=key_mask, **new, **options)  # type: ignore[arg-type]
        attention(q, k, k, causal=True, key_mask=key_mask, **options)  # type: ignore[arg-type]
    return rotate(q, k, rotary)[0]
