"""Inputs and references for the tests of the sequence ops."""

import torch
from exact import DEVICE, guarded, integers


def convolution_inputs(width, dtype, last, shape=(2, 133, 1100)):
    x, weight, bias = integers(*shape), integers(shape[1], width), integers(shape[1], top=9)
    x = guarded(x.mT.to(dtype)).mT if last else guarded(x.to(dtype))
    return x, guarded(weight.to(dtype)), guarded(bias.to(dtype))


def by_torch(x, weight, bias):
    padded = torch.nn.functional.pad(x, (weight.shape[1] - 1, 0))
    return torch.nn.functional.conv1d(padded, weight[:, None], bias, groups=len(weight))


def with_gradients(function, inputs, outer):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, outer.to(result.dtype))


def delta_inputs(dtype, length, keys, values, decay=0.1):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, 3, n, device=DEVICE).to(dtype) for n in (keys, keys, values))
    h = torch.randn(2, -(-length // 64), 3, keys, values, device=DEVICE).to(dtype)
    steps = -decay * torch.rand(2, length, 3, device=DEVICE)
    g = torch.cat([chunk.cumsum(1) for chunk in steps.split(64, 1)], 1)
    return [guarded(q), guarded(k, pitch=keys + 16), guarded(v), guarded(h), guarded(g)]


def by_formula(q, k, v, h, g, scale):
    q, k, v, h, g = (x.double().cpu() for x in (q, k, v, h, g))
    rows = []
    for i in range(q.shape[1]):
        past = slice(i // 64 * 64, i + 1)
        carried = torch.einsum("bh,bhk,bhkv->bhv", g[:, i].exp(), q[:, i], h[:, i // 64])
        weights = (q[:, i, None] * k[:, past]).sum(-1) * (g[:, i, None] - g[:, past]).exp()
        rows.append(scale * (carried + torch.einsum("bjh,bjhv->bhv", weights, v[:, past])))
    return torch.stack(rows, 1)
