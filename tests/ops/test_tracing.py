"""Every public call under torch.compile, torch.export, opcheck, autocast, graphs and threads."""

import re
from concurrent.futures import ThreadPoolExecutor
from inspect import isfunction, signature

import pytest
import torch
from calls import (
    CALLS,
    K,
    N,
    causal_conv1d,
    decode,
    every_call,
    mm_raw_scales,
    values,
    with_gradient,
)
from exact import DEVICE, needs_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import cutegemm
from cutegemm import quantize

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"  # the CPU's inductor takes minutes


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


@every_call
def test_one_whole_graph_serves_every_m(make):
    torch.compiler.reset()
    call = make()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=BACKEND)
    for rows, stance in ((24, "default"), (37, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            pairs = zip(with_gradient(compiled, rows), with_gradient(call, rows), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)


@every_call
def test_export_and_opcheck(make, monkeypatch):
    if make is decode:  # opcheck looks for changed inputs with `allclose`, which lacks FP8
        usual = torch.allclose
        monkeypatch.setattr(torch, "allclose", lambda x, y, **k: usual(x.double(), y.double(), **k))
    model, x = Model(make()), values(24, K)
    rows = {0: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        exported = torch.export.export(model, (x,), dynamic_shapes=[rows]).module()
        assert torch.equal(exported(values(37, K)), model(values(37, K)))

    seen = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, options=None):
            if op.namespace == "cutegemm":
                # A backward op has no backward of its own.
                is_last = "backward" in op.name() or "gradient" in op.name() or "outer" in op.name()
                kept = (
                    tree_map_only(torch.Tensor, torch.detach, arguments) if is_last else arguments
                )
                seen[op] = kept, options
            return op(*arguments, **options or {})

    with Watch():
        with_gradient(exported, 24)
    assert seen or (make is causal_conv1d and DEVICE == "cpu")
    for op, call in seen.items():
        torch.library.opcheck(op, *call)


@pytest.mark.parametrize("make", [x for x in CALLS if x is not mm_raw_scales])
def test_autocast_takes_fp32(make):
    call, x = make(), values(24, K)
    with torch.no_grad():
        with torch.autocast(DEVICE, torch.bfloat16):
            result = call(x.float())
        assert result.dtype == torch.bfloat16
        assert torch.equal(result, call(x))


@needs_gpu
@every_call
def test_a_cuda_graph(make):
    call, x, graph = make(), values(24, K), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            result = call(x)
        x.copy_(values(24, K, seed=1))
        graph.replay()
        assert torch.equal(result, call(x))


@needs_gpu
@every_call
def test_a_side_stream_sees_what_was_just_written_on_it(make):
    call, x, side = make(), values(24, K), torch.cuda.Stream()
    with torch.no_grad():
        expected, late = call(x), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            result = call(late.copy_(x))
        side.synchronize()
        assert torch.equal(result, expected)


@every_call
def test_first_calls_from_several_threads(make):
    call, inputs = make(), [values(25 + i % 2, K, seed=i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, inputs))
    assert all(torch.equal(result, call(x)) for result, x in zip(results, inputs, strict=True))


def test_inductor_can_call_every_op():
    """It passes arguments that have defaults by keyword, to a function of its own."""
    from torch._inductor.ir import FallbackKernel

    taken = set(signature(FallbackKernel.create).parameters)
    names = [x for x in torch._C._dispatch_get_all_op_names() if x.startswith("cutegemm::")]
    assert names
    for name in names:
        op, _, overload = name.split("::")[1].partition(".")
        schema = getattr(getattr(torch.ops.cutegemm, op), overload or "default")._schema
        assert not taken & {x.name for x in schema.arguments if x.has_default_value()}, name


def test_a_quantized_can_cross_a_graphs_edge():
    x, weight = values(24, K), quantize(values(N, K), "fp8_block")
    made = torch.compile(lambda x: quantize(x, "fp8_group"), fullgraph=True, backend=BACKEND)(x)
    assert torch.equal(made.dequantize(), quantize(x, "fp8_group").dequantize())

    class Product(torch.nn.Module):
        def forward(self, a, weight):
            return cutegemm.mm(a, weight.T)

    exported = torch.export.export(Product(), (made, weight)).module()
    assert torch.equal(exported(made, weight), cutegemm.mm(made, weight.T))


@pytest.mark.parametrize("name", ["mm", "linear"])
def test_a_traced_call_never_broadcasts_into_out(name):
    x, weight = values(1, K), quantize(values(N, K), "fp8_block")

    def call(out):
        if name == "mm":
            return cutegemm.mm(x, weight.T, out=out)
        return cutegemm.linear(x, weight, activations="fp8_group", out=out)

    whole = torch.compile(call, fullgraph=True, backend=BACKEND)
    assert torch.equal(whole(x.new_empty(1, N)), call(x.new_empty(1, N)))
    torch.compiler.reset()
    with pytest.raises(ValueError, match=rf"out has shape \[4, {N}\], but the result is \[1,"):
        torch.compile(call, backend=BACKEND)(x.new_empty(4, N))


@every_call
def test_kernels_stay_out_of_graphs_when_dynamo_gives_up_on_a_call(make, monkeypatch):
    """It then runs the call as it is, but compiles each function that the call reaches."""
    call, x, captured = make(), values(24, K), []

    def backend(graph, _):
        captured.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    for name in cutegemm.__all__:
        if isfunction(public := getattr(cutegemm, name)):
            monkeypatch.setattr(cutegemm, name, torch.compiler.disable(public, recursive=False))
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(call, backend=backend)(x), call(x))
    inner = r"cutegemm/(triton_fallback|common|sm\d+|reference)/"
    assert not [trace for trace in captured if re.search(inner, trace)]


def test_an_option_that_cannot_be_traced_runs_outside_the_graph():
    x, weight = values(24, K), quantize(values(N, K), "fp8_block")
    plan = cutegemm.explain(quantize(x, "fp8_group"), weight.T)

    def call(x):
        return cutegemm.linear(x, weight, activations="fp8_group", kernel=plan)

    torch.compiler.reset()
    assert torch.equal(torch.compile(call, backend=BACKEND)(x), call(x))
