"""A decoder layer in few launches. Each call checks again which of its children it may stand for.

A child that has a hook or an adapter is called as it is, between the fused parts.
"""

from operator import attrgetter, itemgetter
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cutegemm.core.checks import MAX_HEAD_DIM, needs_gradient
from cutegemm.core.norm import PostNorm
from cutegemm.core.rotary import Rotary
from cutegemm.core.torch_private import has_global_hooks, has_hooks, is_any_autocast_enabled
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.numeric import HALVES
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.hf.attention import NAME
from cutegemm.hf.decoder import proofs
from cutegemm.hf.decoder.proofs import PROJECTIONS, AttentionForm, LayerForm
from cutegemm.hf.deferred import described
from cutegemm.hf.hooks import has_own_hooks
from cutegemm.hf.masks import CausalMask
from cutegemm.hf.step_cache import Caches, StepCache
from cutegemm.nn import joining
from cutegemm.nn.gated_mlp import Mlp
from cutegemm.nn.projection import Projection, plain_class_of
from cutegemm.ops.attention.decode import APPEND_AND_DECODE, Decode
from cutegemm.ops.attention.rotate import rotate
from cutegemm.ops.norm import RMS_NORM, Normalize
from cutegemm.stages import RmsNorm
from cutegemm.stages.quantize import swizzles_input

QKV = itemgetter(*PROJECTIONS[:3])


def is_fusable(x: object, module: Module) -> bool:
    """Compiled code has Inductor's fusions, and training needs the values between the stages."""
    if is_compiling() or type(x) is not Tensor or x.dtype not in HALVES or not x.numel():
        return False
    if is_any_autocast_enabled() or has_global_hooks():
        return False
    return not needs_gradient(x, *(module.parameters() if torch.is_grad_enabled() else ()))


def norm_of(module: Module, x: Tensor) -> RmsNorm | None:
    """The stage that a module stands for, or None if it must be called."""
    kind, gain = plain_class_of(module), module._parameters.get("weight")
    form = proofs.norm_form(kind, kind.forward)  # type: ignore[arg-type]
    if form is None or type(gain) is not Parameter or has_hooks(module):
        return None
    if not (form.keeps_dtype or gain.dtype == x.dtype):
        return None
    return new_tuple(RmsNorm, (gain, getattr(module, form.eps_name), form.offset))


def normalize(module: Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
    if x.dtype in HALVES and (norm := norm_of(module, x)):
        return RMS_NORM.run(Normalize(x, *norm, residual)).data
    return cast(Tensor, module(x) if residual is None else residual + module(x))


def post_norm_of(
    module: Module, branch: Tensor, residual: Tensor, following: RmsNorm | None
) -> tuple[PostNorm, ...]:
    """The stage that adds a branch's norm to the residual, if it can share the following norm's."""
    norm = norm_of(module, branch) if branch.dtype == residual.dtype else None
    if not (norm and following) or norm.gain.dtype != following.gain.dtype:
        return ()
    if branch.shape != residual.shape or not norm.gain.is_contiguous():
        return ()
    return (new_tuple(PostNorm, (branch.contiguous(), residual.contiguous(), *norm)),)


class Attention(NamedTuple):
    module: Module
    form: AttentionForm
    scope: dict  # the globals of its `forward`

    @staticmethod
    def of(module: Module) -> "Attention | None":
        forward = plain_class_of(module).forward
        if not (form := proofs.attention_form(forward)) or has_own_hooks(module):
            return None
        scope = proofs.unwrapped(forward).__globals__
        is_same = scope.get(proofs.ROTATION) is form.rotation
        drops = module.training and bool(getattr(module, "attention_dropout", 0))
        fits = cast(int, module.head_dim) <= MAX_HEAD_DIM
        return Attention(module, form, scope) if is_same and fits and not drops else None

    def layers(self) -> list[Module]:
        """Those of Q, K and V."""
        return list(QKV(self.module._modules))

    def joined(self, like: Tensor) -> tuple[Projection, list[int]] | None:
        """One projection for Q, K and V, and the width of each."""
        layers = self.layers()
        parts = [found for x in layers if (found := Projection.of(x, like))]
        whole = joining.joined(layers[0], parts) if len(parts) == len(layers) else None
        return None if whole is None else (whole, [x.b.data.shape[0] for x in parts])

    def options(self) -> dict[str, object]:
        """What the module passes to the attention function."""
        return {keyword: attrgetter(source)(self.module) for keyword, source in self.form.options}

    def rotary(self, cos: Tensor, sin: Tensor, like: Tensor) -> Rotary:
        """It has no gains if the norms of the heads must be called."""
        if self.form.has_norms:
            q, k = (
                norm_of(cast(Module, self.module._modules[x]), like) for x in ("q_norm", "k_norm")
            )
            if q and k and q[1:] == k[1:] and q.gain.dtype == k.gain.dtype:
                return Rotary(cos, sin, q.gain, k.gain, q.eps, q.offset)
        return Rotary(cos, sin)

    def project(self, x: Tensor, norm_module: Module, a: Operand | None) -> list[Tensor]:
        """The queries, keys and values, as `[B, S, H, D]`. The layer before may have made `a`."""
        size = cast(int, self.module.head_dim)
        norm, found = norm_of(norm_module, x), self.joined(x)
        if not (norm and found):
            x = normalize(norm_module, x)
            return [_call(layer, x).unflatten(2, (-1, size)) for layer in self.layers()]
        projection, widths = found
        a = a or projection.normalized(x, norm)
        (batch, length, _), counts = x.shape, [width // size for width in widths]
        heads = projection.run(a, x.dtype).view(batch, length, -1, size)
        return list(heads.split_with_sizes(counts, 2))

    def attend(
        self, name: str, qkv: list[Tensor], rotary: Rotary, mask: object, cache: object,
        others: dict, output: Projection | None,
    ) -> Operand:  # fmt: skip
        """The input of `output`, as `[B, S, H * D]`. `name` is the model's attention back end."""
        (q, k, v), module, options = qkv, self.module, self.options()
        if self.form.has_norms and rotary.q_gain is None:
            q, k = (
                normalize(module.get_submodule(norm), x).to(v.dtype)
                for norm, x in (("q_norm", q), ("k_norm", k))
            )
        index = cast(int, module.layer_idx)
        if type(cache) is StepCache and name == NAME:
            causal, layer = described(mask), cache.layers[index]
            if isinstance(causal, CausalMask) and (caches := layer.for_decoding()):
                return decode([q, k, v], rotary, caches, causal, options, output)
        q, k = rotate(q, k, rotary)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            passed = {"kwargs": others} if self.form.updates_with_kwargs else {}
            k, v = cache.update(k, v, index, **passed)  # type: ignore[attr-defined]
        function = ALL_ATTENTION_FUNCTIONS.get_interface(
            name, self.scope["eager_attention_forward"]
        )
        attended = function(module, q, k, v, mask, dropout=0.0, **options, **others)[0]
        return as_operand(attended.flatten(2))


def decode(
    qkv: list[Tensor],
    rotary: Rotary,
    caches: Caches,
    mask: CausalMask,
    options: dict,
    output: Projection | None,
) -> Operand:
    """One launch rotates, appends, attends, and quantises where `output` takes groups."""
    (q, k, v), (k_cache, v_cache, k_scale, v_scale) = qkv, caches
    format = output.format_in_groups(q[:, :, 0]) if output else None
    swizzled = bool(output and format and swizzles_input(format, output.b, gpu_for(q.device)))
    cache = k_cache, v_cache, mask.lengths, None, k_scale, None, v_scale, None
    softmax = options.get("s_aux"), mask.key_mask, options.get("scaling"), mask.window
    rest = options.get("softcap"), False, None, k, v, (rotary,), format, swizzled
    result = APPEND_AND_DECODE.run(new_tuple(Decode, (q, *cache, *softmax, *rest)))
    return result if isinstance(result, Operand) else as_operand(cast(Tensor, result).flatten(2))


def run_layer(layer: Module, form: LayerForm, x: Tensor, inputs: dict) -> Tensor | None:
    """The layer's result, or None if it needs its own `forward`."""
    children = cast("dict[str, Module]", layer._modules)
    if not is_fusable(x, layer) or not (attention := Attention.of(children["self_attn"])):
        return None
    others, config = dict(inputs), attention.module.config
    cache, mask = others.pop(form.cache_name, None), others.pop("attention_mask", None)
    cos, sin = cast(tuple, others.pop("position_embeddings", None) or (None, None))
    width = cast(int, attention.module.head_dim) // (1 + attention.form.has_half_tables)
    if type(cos) is not Tensor or x.dim() != 3 or cos.shape[1:] != (x.shape[1], width):
        return None
    # A config's attributes are slow to read, and it can ask for attentions only where they exist.
    back_end = cast(str, config._attn_implementation)  # type: ignore[union-attr]
    is_usual = back_end == "eager" and getattr(config, "output_attentions", False)
    is_recorded = others.get("output_attentions", is_usual)
    is_recomputed = layer.training and getattr(layer, "gradient_checkpointing", False)
    if is_recorded or is_recomputed or not others.keys().isdisjoint(proofs.CACHE_NAMES):
        return None

    before, after, before_mlp, after_mlp = [name and children[name] for name in form.norms]
    a = cache.take_input(layer, x) if type(cache) is StepCache else None
    qkv, rotary = attention.project(x, cast(Module, before), a), attention.rotary(cos, sin, x)
    output = cast(Module, attention.module._modules[PROJECTIONS[3]])
    projection, residual = Projection.of(output, x), None if after else x
    a = attention.attend(back_end, qkv, rotary, mask, cache, others, projection)
    if projection and (a.is_quantized or a.data.dtype == x.dtype):
        result = projection.after_kernel(a, x.dtype, residual)
    else:
        result = output(a.data) if residual is None else residual + output(a.data)

    mlp, norm = Mlp.of(children["mlp"], result), norm_of(cast(Module, before_mlp), result)
    post_norm = post_norm_of(after, result, x, norm) if after and mlp else ()
    if post_norm:
        x = x.new_empty(x.shape)  # the MLP's norm fills it
    elif after:
        x = normalize(after, result, x)
    else:
        x = result
    if mlp and norm and x.dtype == result.dtype in HALVES:
        result = mlp.run(x, norm, not after_mlp, post_norm)
        if not after_mlp:
            return result
    else:
        result = children["mlp"](normalize(cast(Module, before_mlp), x))
        result = result[0] if form.mlp_returns_pair else result
        if not after_mlp:
            return x + result
    if type(cache) is StepCache and type(following := cache.following.get(layer)) is type(layer):
        if (x_out := _with_next_norm(following, form, after_mlp, result, x, cache)) is not None:
            return x_out
    return normalize(after_mlp, result, x)


def _with_next_norm(
    following: Module, form: LayerForm, module: Module, branch: Tensor, x: Tensor, cache: StepCache
) -> Tensor | None:
    """One launch ends a layer with the norm `module`, and normalises the following one's input."""
    attention = Attention.of(following.get_submodule("self_attn"))
    norm = norm_of(following.get_submodule(str(form.norms[0])), x)
    found, post_norm = attention and attention.joined(x), post_norm_of(module, branch, x, norm)
    if not (found and norm and post_norm):
        return None
    with torch.inference_mode(False):  # so that it has a version, which shows any later change
        result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    cache.leave_input(following, result, found[0].normalized(result, norm, post_norm))
    return result


def _call(layer: Module, x: Tensor) -> Tensor:
    if x.dtype in HALVES and (projection := Projection.of(layer, x)):
        return projection.run(as_operand(x), x.dtype)
    return cast(Tensor, layer(x))
