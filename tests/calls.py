"""One call of each op, as a function of its input."""

import pytest
import torch
from exact import DEVICE, E4M3, integers

import cutegemm
from cutegemm import LoRA, quantize

N, K = 2880, 256


def values(*shape, seed=0):
    return integers(*shape, seed=seed).bfloat16() / 4


def indices(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def mm_plain():
    weight, bias = values(N, K), values(N)
    return lambda x: cutegemm.mm(x, weight.T, bias=bias, activation="relu")


def mm_raw_scales():
    weight = quantize(values(N, K), "fp8_row")
    data, scale = weight.data.T, weight.scale.T
    return lambda x: cutegemm.mm(x.detach().to(E4M3), data, 0.5, scale)


def quantize_then_mm():
    weight = quantize(values(N, K), "nvfp4")
    return lambda x: cutegemm.mm(quantize(x, "nvfp4", layout="swizzled"), weight.T)


def mm_batched_with_a_residual():
    weights = values(3, 64, K)
    return lambda x: cutegemm.mm(x, weights.mT, residual=x[:, :64].expand(3, -1, -1))


def gated_mlp():
    gate_up, down = quantize(values(512, K), "fp8_block"), quantize(values(K, 256), "fp8_block")

    def call(x):
        options = {"activations": "fp8_group", "activation": "swiglu", "out_format": "fp8_group"}
        hidden = cutegemm.linear(x.detach(), gate_up, **options)
        return cutegemm.linear(hidden, down, residual=x)

    return call


def linear():
    weight = quantize(values(N, K), "fp8_block")
    return lambda x: cutegemm.linear(x, weight, activations="fp8_group")


def fp8_training():
    return cutegemm.nn.Linear.from_weight(values(N, K).requires_grad_(), fp8_training=True)


def quantised_layer():
    return cutegemm.nn.Linear.from_weight(quantize(values(N, K), "mxfp4"), values(N))


def grouped_mm():
    weights, offsets = values(3, N, K).requires_grad_(), indices(5, 5, 20)
    return lambda x: cutegemm.grouped_mm(x, weights.mT, offsets)


def lora_layer():
    layer = cutegemm.nn.LoRALinear(torch.nn.Linear(K, N, device=DEVICE).bfloat16(), 8)
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    return layer


def multi_lora():
    weight = quantize(values(N, K), "fp8_block")
    adapters = [LoRA(values(r, K).requires_grad_(), values(N, r), 2.0) for r in (8, 16)]
    return lambda x: cutegemm.multi_lora_linear(x, weight, adapters, [(1, 7), (0, x.shape[0] - 7)])


def attention():
    return lambda x: cutegemm.attention(*[x.detach().view(1, -1, 4, 64)] * 3, causal=True)


def decode():
    def run(x):
        new = x.detach().view(1, -1, 4, 64)
        caches = [x.new_zeros(1, 64, 4, 64, dtype=E4M3) for _ in range(2)]
        scales = {"k_scale": x.new_zeros(1, 64, 4, 1, dtype=torch.float32), "v_scale": 0.5}
        lengths = x.new_full((1,), x.shape[0], dtype=torch.int32)
        cutegemm.append_kv(new, new, *caches, lengths, **scales)
        return cutegemm.decode_attention(new[:, -1:], *caches, lengths, **scales)

    return run


def normed_linear():
    weight, gain = quantize(values(N, K), "fp8_block"), values(K)
    return lambda x: cutegemm.linear(x, weight, activations="fp8_group", norm=(gain, 1e-6))


def rotary_of(x):
    tables = x.detach()[None, :, :64], x.detach()[None, :, 64:128]
    return cutegemm.Rotary(*tables)


def rotate():
    def run(x):
        q, k = x.view(1, -1, 4, 64).split([3, 1], 2)
        return torch.cat(cutegemm.rotate(q, k, rotary_of(x)), 2)

    return run


def append_and_decode():
    def run(x):
        q, k, v = x.detach()[-1:].view(1, 1, 4, 64).split([2, 1, 1], 2)
        caches = [x.new_ones(1, 64, 1, 64, dtype=torch.bfloat16) for _ in range(2)]
        lengths = x.new_full((1,), x.shape[0], dtype=torch.int32)
        out = cutegemm.decode_attention(q, *caches, lengths, k=k, v=v, rotary=rotary_of(x[-1:]))
        return torch.cat([out.flatten(), caches[0].flatten()])

    return run


def causal_conv1d():
    weight, bias = values(K, 4), values(K)
    return lambda x: cutegemm.causal_conv1d(x.T[None], weight, bias)


def gated_delta():
    h = values(1, 1, 4, 64, 64)

    def run(x):
        x = x.detach().view(1, -1, 4, 64)
        return cutegemm.gated_delta_chunk_output(x, x, x, h, x[..., 0].float())

    return run


CALLS = [mm_plain, mm_raw_scales, quantize_then_mm, linear, fp8_training, quantised_layer]
CALLS += [mm_batched_with_a_residual, gated_mlp, normed_linear, rotate, append_and_decode]
CALLS += [grouped_mm, lora_layer, multi_lora, attention, decode, causal_conv1d, gated_delta]
every_call = pytest.mark.parametrize("make", CALLS)


def with_gradient(call, rows):
    x = values(rows, K, seed=1).requires_grad_()
    y = call(x)
    return [y, *(torch.autograd.grad(y, x, torch.ones_like(y)) if y.requires_grad else [])]
