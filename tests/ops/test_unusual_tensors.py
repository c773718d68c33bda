"""Tensors whose memory does not say all that they mean. Each case follows a warm, plain call."""

import pytest
import torch
from calls import K, N, every_call, values
from exact import DEVICE, relative_error
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import cutegemm
from cutegemm import quantize
from cutegemm.core.checks import has_tangent


def warm(make):
    call, x = make(), values(24, K, seed=1)
    with torch.no_grad():
        return call, x, call(x)


@every_call
@torch.no_grad()
def test_lazy_negation(make):
    call, x, expected = warm(make)
    assert torch.equal(call((-x)._neg_view()), expected)


@every_call
@torch.no_grad()
def test_a_subclass_with_no_memory_of_its_own(make):
    call, x, expected = warm(make)
    other = values(24, K, seed=2)
    result = call(TwoTensor(x, other))
    assert torch.equal(result.a, expected)
    assert torch.equal(result.b, call(other))


@every_call
@torch.no_grad()
def test_a_graph_from_make_fx_runs_on_new_inputs(make):
    call, x, _ = warm(make)
    other = values(24, K, seed=2)
    graph = make_fx(lambda x: call(x))(x)
    assert torch.equal(graph(other), call(other))
    assert "ops.cutegemm" in graph.code or (make.__name__ == "causal_conv1d" and DEVICE == "cpu")


def test_a_dispatch_mode_sees_a_warm_call():
    x, weight, seen = values(24, K), values(N, K).T, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, options=None):
            seen.append(op.namespace)
            return op(*arguments, **options or {})

    expected = cutegemm.mm(x, weight)
    with Watch():
        result = cutegemm.mm(x, weight)
    assert seen == ["cutegemm"]
    assert torch.equal(result, expected)


def test_no_tangent_is_looked_for_inside_a_kernel():
    """Under torch 2.11, the ops that write run their checks there."""
    x = values(24, K)
    with forward_ad.dual_level(), torch._C._AutoDispatchBelowADInplaceOrView():
        assert not has_tangent(x)


@every_call
def test_a_tangent_is_right_or_refused(make):
    call, x, _ = warm(make)
    direction = values(24, K, seed=2)
    with forward_ad.dual_level():
        try:
            tangent = forward_ad.unpack_dual(call(forward_ad.make_dual(x, direction))).tangent
        except NotImplementedError:
            assert make.__name__ not in ("linear", "quantised_layer")
            return
    y = call(x.requires_grad_())
    if not y.requires_grad:  # the call detaches its input
        assert tangent is None
        return
    (dx,) = torch.autograd.grad(y, x, tangent)
    product = (dx.detach().double() * direction).sum()
    assert relative_error(tangent.detach().double().square().sum(), product) < 0.02


def test_the_tangents_of_a_product():
    primals, tangents = ([values(*x, seed=s) for x in ((24, K), (K, 64), (64,))] for s in (0, 1))
    ours = torch.func.jvp(
        lambda a, b, bias: cutegemm.mm(a, b, bias=bias, out_dtype=torch.float32),
        tuple(primals), tuple(tangents),
    )  # fmt: skip
    doubles = (tuple(x.double() for x in each) for each in (primals, tangents))
    theirs = torch.func.jvp(lambda a, b, bias: a @ b + bias, *doubles)
    assert all(torch.equal(x.double(), y) for x, y in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("format", ["bf16", "fp8_row", "nvfp4"])
def test_a_weight_on_the_meta_device_is_refused(format, needs_gradient):
    x, weight = values(24, K).requires_grad_(needs_gradient), values(N, K)
    weight = weight if format == "bf16" else quantize(weight, format)
    cutegemm.linear(x, weight)
    with pytest.raises(ValueError, match="meta"):
        cutegemm.linear(x, weight.to("meta"))
    with pytest.raises(ValueError, match="meta"):
        cutegemm.nn.Linear.from_weight(weight).to("meta")(x)


def test_a_weight_whose_memory_was_freed_is_refused():
    x, weight = values(24, K), values(N, K)
    cutegemm.linear(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        cutegemm.linear(x, weight)


def test_a_sparse_tensor_is_refused():
    x, weight = values(24, K), values(N, K).T
    cutegemm.mm(x, weight)
    with pytest.raises(TypeError, match="to_dense"):
        cutegemm.mm(x.to_sparse(), weight)


@every_call
def test_training_after_inference_mode(make):
    def gradient(call):
        y = call(x := values(24, K, seed=1).requires_grad_())
        return torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else y

    torch.manual_seed(0)
    expected = gradient(make())
    cutegemm.dispatch.launch_cache.clear_caches()
    torch.manual_seed(0)
    call = make()
    with torch.inference_mode():
        call(values(24, K, seed=1))
    assert torch.equal(gradient(call), expected)


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("has_adapter", [False, True])
@torch.no_grad()
def test_a_weight_that_is_replaced_after_a_call(format, has_adapter):
    def make(seed):
        torch.manual_seed(seed)
        layer = cutegemm.nn.Linear(K, N, False, DEVICE, torch.bfloat16, format=format)
        return cutegemm.nn.LoRALinear(layer, 8) if has_adapter else layer

    x, layer, other = values(24, K), make(0), make(1)
    assert not torch.equal(layer(x), other(x))
    for name, new in other.state_dict(keep_vars=True).items():
        layer.state_dict(keep_vars=True)[name].data = new.data
    assert torch.equal(layer(x), other(x))
