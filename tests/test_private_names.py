"""Each of torch's private names, so that a test says which one a new torch has changed."""

import pkgutil
import subprocess
import sys

import pytest
import torch
from exact import DEVICE, needs_gpu
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode

from cutegemm.core import torch_private as private


@pytest.mark.parametrize("name", private.NAMES)
def test_this_torch_has_it(name):
    assert pkgutil.resolve_name(name) is not None


def test_the_import_survives_their_loss_and_a_call_names_the_fix():
    script = """
import pkgutil, sys, torch, torch._dynamo
for name in sys.argv[1:]:
    owner, _, last = name.rpartition(".")
    delattr(pkgutil.resolve_name(owner), last)
import cutegemm
print("imported")
cutegemm.mm(torch.ones(2, 2), torch.ones(2, 2))
"""
    # torch's own code cannot lose the others.
    names = [x for x in private.NAMES if x.startswith("torch._C._dynamo.guards") or "_mm" in x]
    names += ["torch._assert_async", "torch._C._is_any_autocast_enabled"]
    child = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True)
    assert child.stdout == "imported\n"
    assert "cutegemm needs torch._C._is_any_autocast_enabled" in child.stderr


def test_the_state_of_the_thread():
    x = torch.ones(2)
    assert private.is_plain([x])
    assert not private.is_plain([torch._neg_view(x)])
    assert (private.is_any_autocast_enabled(), private.dispatch_mode_count()) == (False, 0)
    assert not any(
        [private.is_exporting(), private.is_below_autograd(), private.has_global_hooks()]
    )
    with torch.autocast("cpu"), FlopCounterMode(display=False):
        assert (private.is_any_autocast_enabled(), private.dispatch_mode_count()) == (True, 1)
    with forward_ad.dual_level():
        assert private.forward_ad_level() == 0
    with register_module_forward_hook(print):
        assert private.has_global_hooks()


def test_views_guards_and_versions():
    x = torch.arange(6.0, device=DEVICE).view(2, 3)
    assert torch.equal(private.reinterpret(x, (3, 2), (1, 3)), x.T)
    is_like, any_rows = private.tensor_guard(x), private.tensor_guard(x, any_rows_in=0)
    assert (is_like(x + 1), is_like(x[:1]), is_like(x.half()), any_rows(x[:1])) == (1, 0, 0, 1)
    assert private.version_of(x) + 1 == private.version_of(x.add_(1))
    new = private.allocator((2, 3), torch.int8, x.device)()
    assert (new.shape, new.stride(), new.dtype, new.device) == (
        x.shape,
        (3, 1),
        torch.int8,
        x.device,
    )


def test_the_schema_of_an_op():
    op, x, y = torch.ops.aten.add_.Tensor, torch.ones(1), torch.ones(1)
    assert private.arguments_of(op) == {"self": None, "other": None, "alpha": 1}
    assert [id(each) for each in private.written_by(op, (x, y), {})] == [id(x)]


def test_the_hooks_of_a_module():
    module = torch.nn.Identity()
    assert not private.has_hooks(module)
    module.register_full_backward_hook(print)
    assert private.has_hooks(module)
    assert private.hooks_of(module) == [print]


def test_dynamo_skips_an_untraced_function_and_folds_a_constant():
    graphs, calls = [], []
    skipped = private.untraced(lambda x: x + 1)
    constant = private.constant_when_traced(lambda: calls.append(0) or 2)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compile(skipped, backend=backend)(torch.ones(1))
    assert not graphs
    scaled = torch.compile(lambda x: x * constant(), backend=backend, fullgraph=True)
    assert [scaled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert (len(graphs), len(calls)) == (1, 1)


@needs_gpu
def test_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(stream.device.index) == stream.cuda_stream
